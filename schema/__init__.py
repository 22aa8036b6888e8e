"""TFLite and Circle files as one validated, immutable model."""

from microtwin.schema.errors import (
    ExecutionError,
    InputError,
    Location,
    MicrotwinError,
    ModelError,
    UsageError,
)
from microtwin.schema.limits import Limits
from microtwin.schema.loading import ModelSource, load_model
from microtwin.schema.model import Model, Operator, Signature, Subgraph
from microtwin.schema.opcodes import Op
from microtwin.schema.options import Activation, Options, Padding
from microtwin.schema.tensor import Quantization, Tensor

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
