"""Kernels written as classes or functions: custom operators, and users' variants of builtins."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import EndRun, Operands
from microtwin.interpreter.core.primitives import Primitive
from microtwin.interpreter.core.registry import CONFIGURE_CUSTOM, Registration
from microtwin.schema import Array, MicrotwinError, Quantization, Tensor, UsageError


class Kernel:
    """One instance serves one node. Only `execute` must be overridden."""

    types: ClassVar[Sequence[str]] = ()
    """The operand types that the device's kernel accepts, such as "int8, int8 -> int8"."""
    extra_types: ClassVar[Sequence[str]] = ()
    """Those that only the simulation accepts. With neither list, any types do."""
    pure: ClassVar[bool] = False
    """Whether the outputs follow from the inputs alone."""

    def configure(self, node: Node) -> None:
        """Check the node, state the output shapes, request scratch, allow in-place."""

    def execute(self, io: Operands) -> None:
        """Write into `io.outputs`."""
        raise NotImplementedError("a Kernel must override execute")

    def reset(self) -> None:
        """Go back to the state after `configure`."""


class Operand(np.ndarray[Any, np.dtype[Any]]):
    """A view of a tensor's values that also carries its quantisation."""

    quantization: Quantization | None = None


KernelFunction = Callable[[list[Operand], list[Operand], bytes], object]
KernelSource = type[Kernel] | KernelFunction

CUSTOM_OPS: dict[str, type[Kernel]] = {}
"""The custom operators that users registered for the whole process, by name."""


class UserKernel(Primitive):
    """A user's custom operator: the one primitive that holds code."""

    kernel: Kernel


def _operand(array: Array, tensor: Tensor | None) -> Operand:
    view = array.view(Operand)
    view.quantization = tensor.quantization if tensor else None
    return view


def kernel_class(source: KernelSource) -> type[Kernel]:
    """Return the class form of a kernel given in either form."""
    if isinstance(source, type) and issubclass(source, Kernel):
        return source
    if isinstance(source, type) or not callable(source):
        fix = "Pass a function fn(inputs, outputs, userdata) or a subclass of Kernel"
        raise UsageError(f"invalid kernel {source!r}", fix=fix)

    function: KernelFunction = source

    class FunctionKernel(Kernel):
        wrapped = function

        def execute(self, io: Operands) -> None:
            node = io.node
            inputs = [_operand(array, node.optional_input(i)) for i, array in enumerate(io.inputs)]
            outputs = [_operand(*pair) for pair in zip(io.outputs, node.outputs, strict=True)]
            function(inputs, outputs, node.userdata)

    return FunctionKernel


def add_custom_op(table: dict[str, type[Kernel]], name: str, source: KernelSource) -> None:
    if name in table or (table is CUSTOM_OPS and name in CONFIGURE_CUSTOM):
        raise UsageError(f"the custom operator {name!r} is already registered")
    table[name] = kernel_class(source)


def register_custom_op(name: str, kernel: KernelSource) -> None:
    """Register a custom operator for every interpreter of this process."""
    add_custom_op(CUSTOM_OPS, name, kernel)


@contextmanager
def _blame(error: Callable[[str], MicrotwinError]) -> Iterator[None]:
    """Name the node in whatever a user's kernel raises."""
    try:
        yield
    except (MicrotwinError, EndRun):
        raise
    except Exception as cause:
        raise error(f"its kernel raised {type(cause).__name__}: {cause}") from cause


def instantiate(kernel: type[Kernel], node: Node) -> Kernel:
    with _blame(node.error):
        instance = kernel()
        instance.configure(node)

    def reset() -> None:
        with _blame(node.failure):
            instance.reset()

    if kernel.reset is not Kernel.reset:
        node.graph.state.on_reset(reset)
    return instance


def registration(kernel: type[Kernel]) -> Registration:
    typed = kernel.types or kernel.extra_types
    return Registration(
        configure=lambda node: UserKernel(instantiate(kernel, node)),
        types=tuple(kernel.types) if typed else ("any?... -> any?...",),
        extra_types=tuple(kernel.extra_types),
        pure=kernel.pure,
    )


def execute_kernel(instance: Kernel, io: Operands) -> None:
    with _blame(io.node.failure):
        instance.execute(io)
