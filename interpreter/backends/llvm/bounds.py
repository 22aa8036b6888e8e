"""Proving that a kernel stays within its memory, since kernels check no bounds.

A lowering hands them only `Region`s, cut to what they will touch. A cut that does not fit, like any
requirement that fails, declines the node and so leaves it to the fallback.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from microtwin.interpreter.core.registry import Decline

T = TypeVar("T")

_MOST_BYTES = 64 << 20
"""The limit of any one table or buffer, so that building it takes little time and memory."""


def require(condition: object) -> None:
    if not condition:
        raise Decline


def present(value: T | None) -> T:
    if value is None:
        raise Decline
    return value


def require_modest(nbytes: int) -> None:
    require(nbytes <= _MOST_BYTES)


@dataclass(slots=True)
class Region:
    """Bytes that a kernel may touch."""

    slot: int | None
    """As in `NativeStep.pending`, or None if `start` is already an address."""
    start: int
    size: int

    def cut(self, start: int, size: int) -> Region:
        if start < 0 or not 0 <= size <= self.size - start:
            raise Decline
        return Region(self.slot, self.start + start, size)

    def part(self, index: int, size: int) -> Region:
        return self.cut(index * size, size)
