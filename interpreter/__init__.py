"""The interpreter, and the interface for extending it."""

from microtwin.interpreter.c_kernel import load_c_kernel
from microtwin.interpreter.custom import Kernel, Operand, register_custom_op
from microtwin.interpreter.findings import Finding, UnsupportedModelError, Verdict
from microtwin.interpreter.interpreter import Interpreter
from microtwin.interpreter.node import Node
from microtwin.interpreter.operands import Operands
from microtwin.interpreter.plugins import load_plugin
from microtwin.interpreter.targets import Decline, register_kernel
from microtwin.schema import MicrotwinError

__all__ = [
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
