"""The interpreter, and the interface for extending it."""

import microtwin.interpreter.backends.numpy  # These two fill the dispatch tables.
import microtwin.interpreter.ops
from microtwin.interpreter.core.advice import FULL_INTEGER, fitted
from microtwin.interpreter.core.context import GraphContext
from microtwin.interpreter.core.custom import Kernel, Operand, UserKernel, register_custom_op
from microtwin.interpreter.core.findings import (
    Cause,
    Finding,
    UnsupportedModelError,
    Verdict,
    unsupported_model,
)
from microtwin.interpreter.core.fixed_point import ARITHMETICS
from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.plugins import load_plugin
from microtwin.interpreter.core.primitives import Axis
from microtwin.interpreter.core.registry import (
    CONFIGURE,
    CONFIGURE_CUSTOM,
    FALLBACK,
    NATIVE,
    Decline,
    execute_once,
    roles_of,
    traits_of,
)
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import any_matches
from microtwin.interpreter.extensions.c_kernel import load_c_kernel
from microtwin.interpreter.extensions.targets import (
    Step,
    TargetChoice,
    TargetSelector,
    register_kernel,
)
from microtwin.interpreter.interpreter import Allocator, Interpreter
from microtwin.interpreter.ops.common.formulas import is_scaled
from microtwin.interpreter.ops.common.movement import with_extent
from microtwin.interpreter.ops.common.quirks import WITHOUT_ASSERTIONS, has_zero_point
from microtwin.interpreter.ops.common.requantization import output_requantization
from microtwin.interpreter.ops.slicing import MOST_CONCATENATED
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
