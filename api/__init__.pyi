from .devices import list_devices as list_devices
from .interpreter import Interpreter as Interpreter
from .schema import MicrotwinError as MicrotwinError
from .tools.calibration import calibrate as calibrate
from .tools.check import (
    check_devices as check_devices,
    check_model as check_model,
    check_models as check_models,
)
from .tools.compiling import compile_model as compile_model
from .tools.devices import describe_devices as describe_devices
from .tools.diff import diff_models as diff_models
from .tools.evaluation import evaluate as evaluate
from .tools.export import export_firmware as export_firmware
from .tools.fix import fix_model as fix_model
from .tools.golden import (
    check_golden as check_golden,
    check_log as check_log,
    record_golden as record_golden,
)
from .tools.inputs import dequantize as dequantize, quantize as quantize
from .tools.inspection import inspect_model as inspect_model
from .tools.latency import predict_latency as predict_latency
from .tools.memory import (
    measure_memory as measure_memory,
    measure_shared_memory as measure_shared_memory,
)
from .tools.optimize import optimize_model as optimize_model
from .tools.profiling import profile as profile
from .tools.quantizing import quantize_model as quantize_model
from .tools.run import run_model as run_model
from .tools.stream import stream_recordings as stream_recordings

__version__: str
