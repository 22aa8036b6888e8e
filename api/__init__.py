"""Run TFLite and Circle models as a microcontroller would: the same integers, the same arena."""

import ast
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
"""The release."""


def load_on_use(package: dict[str, Any]) -> Callable[[str], Any]:
    """The `__getattr__` of a package that imports its names only under TYPE_CHECKING.

    Each loads at its first use, so that a short command does not pay for the others.
    """

    @cache
    def homes() -> dict[str, str]:
        tree = ast.parse(Path(package["__file__"]).read_bytes())
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        return {alias.name: str(node.module) for node in imports for alias in node.names}

    def find(name: str) -> Any:
        if name not in homes():
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        return package.setdefault(name, getattr(import_module(homes()[name]), name))

    return find


if TYPE_CHECKING:
    from microtwin.devices import list_devices
    from microtwin.interpreter import Interpreter
    from microtwin.schema import MicrotwinError
    from microtwin.tools.calibration import calibrate
    from microtwin.tools.check import check_devices, check_model, check_models
    from microtwin.tools.compiling import compile_model
    from microtwin.tools.devices import describe_devices
    from microtwin.tools.diff import diff_models
    from microtwin.tools.evaluation import evaluate
    from microtwin.tools.export import export_firmware
    from microtwin.tools.fix import fix_model
    from microtwin.tools.golden import check_golden, check_log, record_golden
    from microtwin.tools.inputs import dequantize, quantize
    from microtwin.tools.inspection import inspect_model
    from microtwin.tools.latency import predict_latency
    from microtwin.tools.memory import measure_memory, measure_shared_memory
    from microtwin.tools.optimize import optimize_model
    from microtwin.tools.profiling import profile
    from microtwin.tools.run import run_model
    from microtwin.tools.stream import stream_recordings
else:
    __getattr__ = load_on_use(globals())

    def __dir__():
        return __all__


__all__ = [
    "Interpreter",
    "MicrotwinError",
    "__version__",
    "calibrate",
    "check_devices",
    "check_golden",
    "check_log",
    "check_model",
    "check_models",
    "compile_model",
    "dequantize",
    "describe_devices",
    "diff_models",
    "evaluate",
    "export_firmware",
    "fix_model",
    "inspect_model",
    "list_devices",
    "measure_memory",
    "measure_shared_memory",
    "optimize_model",
    "predict_latency",
    "profile",
    "quantize",
    "record_golden",
    "run_model",
    "stream_recordings",
]
