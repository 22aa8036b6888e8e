"""TFLite and Circle files as one validated, immutable model."""

import lazy_loader

import microtwin.schema.pickling  # Registers how a Model is pickled.

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = [
    "Activation",
    "ExecutionError",
    "InputError",
    "Limits",
    "Location",
    "MicrotwinError",
    "Model",
    "ModelError",
    "ModelSource",
    "Op",
    "Operator",
    "Options",
    "Padding",
    "Quantization",
    "Signature",
    "Subgraph",
    "Tensor",
    "UsageError",
    "load_model",
]
