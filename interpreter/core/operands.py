"""What an execute step works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.schema import Array

ABSENT_OPERAND: Array = np.empty(0, np.uint8)


class Caller:
    """The interface through which IF and WHILE run subgraphs. Runtimes implement it."""

    def call(self, subgraph: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Copy the inputs into a subgraph, run it, and copy its results to the outputs."""
        raise NotImplementedError

    def count_iteration(self, node: Node) -> None:
        """Fail once a run has looped more than the limit allows."""
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class Operands:
    """Contiguous arrays that already exist. An output overlaps an input only if `inplace`."""

    node: Node
    inputs: list[Array]
    """By position. An absent one is an empty array."""
    outputs: list[Array]
    scratch: list[Array] = field(default_factory=list)
    """Bytes for each request, with no defined content."""
    inplace: bool = False
    """Whether the first output lies exactly on an input that the kernel allowed."""
    runtime: Caller = field(default_factory=Caller)

    @property
    def output(self) -> Array:
        return self.outputs[0]


Execute = Callable[[Operands], None]


@runtime_checkable
class Linkable(Protocol):
    """An execute step that can join its neighbours of the same class in one call."""

    def __call__(self, io: Operands) -> None: ...

    @staticmethod
    def link(steps: Sequence[tuple["Linkable", Operands]]) -> Callable[[], None]:
        """Return one call that runs these steps in order, on arrays that never move."""


Port = tuple[Array, Array]
"""A contiguous stack of samples, and the tensor that each of them passes through."""


@runtime_checkable
class Repeatable(Protocol):
    """A linked call that can also loop over samples by itself."""

    once: Callable[[], None]
    """The call itself, with no Python frame around it."""

    def repeat(
        self, inputs: Sequence[Port], outputs: Sequence[Port], count: int, arena: Array | None
    ) -> None:
        """Run `count` samples, several at once if given the `arena` of all computed tensors."""


class EndRun(Exception):
    """Raised by a kernel to end the run early without an error, as CIRCULAR_BUFFER does."""


def copy_all(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source if source.shape == target.shape else source.reshape(target.shape)


def write_folded(io: Operands) -> None:
    """Execute a node whose outputs were computed while configuring."""
    for output, index in zip(io.outputs, io.node.operator.outputs, strict=True):
        output[...] = io.node.graph.known(io.node.subgraph, index)
