"""Turning a configured node into descriptors.

Kernels check no bounds. A lowering hands them only `Region`s, cut to what they will touch, and a
cut that does not fit leaves the node to the fallback.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.graph import Graph
from microtwin.interpreter.native.codegen import ir, isa
from microtwin.interpreter.native.codegen.compiler import function_address
from microtwin.interpreter.native.program import (
    CACHE_LINE,
    HEADER_WORDS,
    NativeStep,
    Workspace,
    address_of,
    aligned_bytes,
)
from microtwin.interpreter.node import Node
from microtwin.interpreter.registry import EXECUTE, NATIVE
from microtwin.interpreter.targets import Decline
from microtwin.schema.tensor import Array

T = TypeVar("T")

Kernel = Callable[..., None]
"""Its positional parameters are fixed at compile time, and its keywords are a descriptor's."""

_MOST_CALLS = 20_000
_MOST_BYTES = 64 << 20
"""For any one table or buffer, so that building it takes little time and memory."""

_workspaces: WeakKeyDictionary[Graph, Workspace] = WeakKeyDictionary()


def require(condition: object) -> None:
    if not condition:
        raise Decline


def present(value: T | None) -> T:
    if value is None:
        raise Decline
    return value


def require_modest(nbytes: int) -> None:
    require(nbytes <= _MOST_BYTES)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True, slots=True)
class Region:
    """Bytes that a kernel may touch."""

    slot: int | None
    """As in NativeStep.slots, or None if `start` is already an address."""
    start: int
    size: int

    def cut(self, start: int, size: int) -> Region:
        require(start >= 0 and 0 <= size <= self.size - start)
        return Region(self.slot, self.start + start, size)

    def part(self, index: int, size: int) -> Region:
        return self.cut(index * size, size)


class Lowering:
    """Collects one node's kernel calls."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.isa = isa.host()
        inputs = map(node.optional_input, range(len(node.operator.inputs)))
        self._sizes = [
            tensor.size * tensor.dtype.itemsize if tensor else 0
            for tensor in (*inputs, *node.outputs)
        ]
        self._workspace = _workspaces.setdefault(node.graph, Workspace())
        self._working_bytes = self._constant_bytes = 0
        self._constants: list[Array] = []
        self._calls: list[tuple[Kernel, tuple[object, ...], dict[str, Region | float]]] = []

    def input(self, position: int = 0) -> Region:
        return Region(position, 0, self._sizes[position])

    def output(self, position: int = 0) -> Region:
        slot = len(self.node.operator.inputs) + position
        return Region(slot, 0, self._sizes[slot])

    def working(self, nbytes: int) -> Region:
        """Memory with no defined content."""
        region = Region(len(self._sizes), self._working_bytes, nbytes)
        self._working_bytes += round_up(nbytes, CACHE_LINE)
        require_modest(self._working_bytes)
        return region

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Region:
        array = np.asarray(values)
        array = array if dtype is None else array.astype(dtype, copy=False)
        self._constant_bytes += array.nbytes
        total = self._workspace.constant_bytes + self._constant_bytes
        require(total <= self.node.graph.limits.arena_bytes)
        copy = aligned_bytes(array.nbytes)
        np.ndarray(array.shape, array.dtype, copy)[...] = array
        return self.resident(copy)

    def resident(self, array: Array) -> Region:
        """An array that never moves, such as state."""
        require(array.flags.c_contiguous)
        self._constants.append(array)
        return Region(None, address_of(array), array.nbytes)

    def call(self, kernel: Kernel, *options: object, **fields: Region | float) -> None:
        """A field reaches the kernel as an int64, or as a float64 if it is a float."""
        require(len(self._calls) < _MOST_CALLS)
        self._calls.append((kernel, options, fields))

    def finish(self) -> NativeStep:
        words: list[int] = []
        pending: dict[int, int] = {}
        for kernel, options, fields in self._calls:
            layout = tuple((name, isinstance(value, float)) for name, value in fields.items())
            words += _address(kernel, options, layout, self.isa), 8 * (HEADER_WORDS + len(fields))
            for value in fields.values():
                if isinstance(value, Region) and value.slot is not None:
                    pending[len(words)] = value.slot
                words.append(_word(value))
        workspace = self._workspace
        workspace.needed = max(workspace.needed, self._working_bytes)
        workspace.constant_bytes += self._constant_bytes + 8 * len(words)
        table, positions, slots = (
            np.array(list(column), np.int64) for column in (words, pending, pending.values())
        )
        return NativeStep(
            self.isa, table, positions, slots, self._sizes, workspace, self._constants
        )


def _word(value: Region | float) -> int:
    if isinstance(value, Region):
        return value.start
    if isinstance(value, float):
        return int(struct.unpack("q", struct.pack("d", value))[0])
    return int(value)


@cache
def _address(
    kernel: Kernel,
    options: tuple[object, ...],
    layout: tuple[tuple[str, bool], ...],
    target: isa.Isa,
) -> int:
    def body(descriptor: ir.Value) -> None:
        fields = {
            name: ir.load(descriptor, np.float64 if is_float else np.int64, index=index)
            for index, (name, is_float) in enumerate(layout)
        }
        kernel(*options, **fields)

    return function_address(f"{kernel.__module__}.{kernel.__name__}{options}{layout}", target, body)


Lower = Callable[[Lowering], None]
LowerT = TypeVar("LowerT", bound=Lower)


def lower_first(alternatives: list[Lower], node: Node) -> NativeStep | None:
    for lower in alternatives:
        lowering = Lowering(node)
        try:
            with np.errstate(all="ignore"):
                lower(lowering)
        except Decline:
            continue
        return lowering.finish()
    return None


_LOWERINGS: dict[int, list[Lower]] = {}


def lowers(*opcodes: int) -> Callable[[LowerT], LowerT]:
    """Register `lower(lowering)` as native variant. If it declines, the next one is tried."""

    def register(lower: LowerT) -> LowerT:
        for opcode in opcodes:
            _LOWERINGS.setdefault(opcode, []).append(lower)
            EXECUTE[opcode][NATIVE] = partial(lower_first, _LOWERINGS[opcode])
        return lower

    return register
