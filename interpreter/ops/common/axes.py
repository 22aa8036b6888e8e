"""Axes of the first input that the second input lists, which TFLM reads afresh on each run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.schema import Array, MicrotwinError


@dataclass(frozen=True, slots=True)
class Axes:
    known: tuple[int, ...] | None
    """Ascending and distinct, if they never change."""

    def resolve(self, io: Operands) -> tuple[int, ...]:
        if self.known is None:
            return _normalize(io.inputs[1], io.inputs[0].ndim, io.node.failure)
        return self.known


def configure_axes(node: Node) -> Axes:
    listed, rank = node.known(1), len(node.input(0).shape)
    return Axes(None if listed is None else _normalize(listed, rank, node.error))


def _normalize(listed: Array, rank: int, error: Callable[[str], MicrotwinError]) -> tuple[int, ...]:
    if not rank:  # TFLM reduces a scalar to itself, whatever the axes.
        return ()
    outside = listed[(listed < -rank) | (listed >= rank)]
    if outside.size:
        raise error(f"has the axis {outside[0]}, but its input has rank {rank}")
    return tuple(np.unique(listed % rank).tolist())
