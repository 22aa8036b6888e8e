"""Finding a node's kernel by the class of its primitive."""

from collections.abc import Callable
from functools import partial, singledispatch

from microtwin.interpreter.core import Execute, Node, Operands
from microtwin.interpreter.core.custom import UserKernel, execute_kernel
from microtwin.interpreter.core.node import PrimitiveT
from microtwin.interpreter.core.operands import write_folded
from microtwin.interpreter.core.primitives import Constant, Deferred, Primitive
from microtwin.interpreter.core.registry import BACKENDS, FALLBACK


@singledispatch
def prepare(primitive: Primitive, node: Node) -> Execute:
    """Return the execute step of a primitive of this node."""
    raise AssertionError(f"{type(primitive).__name__} has no NumPy kernel")


BACKENDS[FALLBACK] = lambda node: prepare(node.primitive, node)


def prepares(kind: type[PrimitiveT]) -> Callable[[Callable[[PrimitiveT, Node], Execute]], object]:
    """Register `prepare(primitive, node)`, for a kernel that works something out beforehand."""
    return prepare.register(kind)


def executes(kind: type[PrimitiveT]) -> Callable[[Callable[[PrimitiveT, Operands], None]], object]:
    """Register `execute(primitive, io)`."""
    return lambda execute: prepare.register(kind, lambda op, node: partial(execute, op))


executes(Constant)(lambda op, io: write_folded(io))
executes(UserKernel)(lambda op, io: execute_kernel(op.kernel, io))


@executes(Deferred)
def _deferred(op: Deferred, io: Operands) -> None:
    prepare(io.node.resolve(io.inputs), io.node)(io)
