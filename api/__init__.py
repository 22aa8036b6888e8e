"""Run TFLite and Circle models as a microcontroller would: the same integers, the same arena."""

import lazy_loader

__version__ = "0.3.0"
"""The release."""

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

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
    "quantize_model",
    "record_golden",
    "run_model",
    "stream_recordings",
]
