"""The interpreter, and the interface for extending it."""

from microtwin.interpreter.core.advice import FULL_INTEGER
from microtwin.interpreter.core.context import GraphContext
from microtwin.interpreter.core.findings import (
    Cause,
    Finding,
    UnsupportedModelError,
    Verdict,
    unsupported_model,
)
from microtwin.interpreter.core.fixed_point import ARITHMETICS
from microtwin.interpreter.core.graph import Graph, NoCalls
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.primitives import Axis
from microtwin.interpreter.core.registry import (
    CONFIGURE,
    EXECUTE,
    FALLBACK,
    NATIVE,
    Decline,
    roles_of,
    traits_of,
)
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.interpreter.core.type_rules import any_matches
from microtwin.interpreter.extensions.c_kernel import load_c_kernel
from microtwin.interpreter.extensions.custom import (
    CUSTOM_OPS,
    Kernel,
    Operand,
    is_shipped,
    register_custom_op,
    registration,
)
from microtwin.interpreter.extensions.plugins import load_plugin
from microtwin.interpreter.extensions.targets import (
    Step,
    TargetChoice,
    TargetSelector,
    register_kernel,
)
from microtwin.interpreter.interpreter import Allocator, Interpreter
from microtwin.interpreter.ops.common.affine import is_quantized
from microtwin.interpreter.ops.common.elementwise import ElementMap, every_byte
from microtwin.interpreter.ops.common.movement import affine, with_extent
from microtwin.interpreter.ops.common.output_stage import output_stage
from microtwin.interpreter.ops.common.weight_quirks import has_zero_point
from microtwin.interpreter.ops.detection import DetectionPostProcess
from microtwin.interpreter.ops.joining import MOST_CONCATENATED
from microtwin.interpreter.ops.lstm_cells import BIASES, NORMS
from microtwin.interpreter.ops.softmax import ByteLogSoftmax, ByteSoftmax
from microtwin.interpreter.runtime.arguments import match_inputs
from microtwin.interpreter.runtime.dynamic import DynamicRuntime
from microtwin.schema import MicrotwinError

__all__ = [
    "Cause",
    "Decline",
    "Finding",
    "Interpreter",
    "Kernel",
    "MicrotwinError",
    "Node",
    "Operand",
    "Operands",
    "UnsupportedModelError",
    "Verdict",
    "load_c_kernel",
    "load_plugin",
    "register_custom_op",
    "register_kernel",
]
