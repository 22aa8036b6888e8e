"""Turning a configured node into descriptors."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.backends.llvm.bounds import Region, present, require, require_modest
from microtwin.interpreter.backends.llvm.codegen import ir, isa
from microtwin.interpreter.backends.llvm.codegen.compiler import function_address
from microtwin.interpreter.backends.llvm.codegen.ir import Value, move_bytes
from microtwin.interpreter.backends.llvm.program import HEADER_WORDS, NativeStep
from microtwin.interpreter.backends.llvm.workspace import Workspace, address_of
from microtwin.interpreter.core import Node
from microtwin.interpreter.core.context import GraphContext
from microtwin.interpreter.core.primitives import DType, Primitive
from microtwin.interpreter.core.registry import BACKENDS, NATIVE, Decline
from microtwin.schema import Array, Shape
from microtwin.static_alloc import CACHE_LINE, align

KernelWriter = Callable[..., None]
"""Writes a kernel's code. All its parameters but the last, `Fields`, are compile-time ones."""

_MOST_CALLS = 20_000
_LARGEST_SHARED_BYTES = 4096

_workspaces: WeakKeyDictionary[GraphContext[Node], Workspace] = WeakKeyDictionary()


class Fields:
    """A descriptor's fields as a kernel sees them: under the names given to `call`."""

    def __init__(self, values: dict[str, Value]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Value:
        return self._values[name]


class NativeLowering:
    """Collects one node's kernel calls. Each computed operand is a stack of `samples`."""

    def __init__(self, node: Node, samples: int = 1) -> None:
        self.node, self.samples = node, samples
        self.isa = isa.host()
        self.gains_from_samples = False
        """A lowering sets this if it heeds `samples`, and is faster for each with more."""
        self.after: Callable[[Node, NativeLowering], None] | None = None
        """Another lowering to try once it is known which node runs just before."""
        self._sizes = [
            tensor.nbytes * (samples if tensor.data is None else 1) if tensor else 0
            for tensor in (*node.operands, *node.outputs)
        ]
        graph = node.graph
        self._workspace = _workspaces.get(graph) or _workspaces.setdefault(graph, Workspace())
        self._working_bytes = 0
        self._resident: list[Array] = []
        self._calls: list[tuple[KernelWriter, tuple[object, ...], dict[str, Region | float]]] = []

    def input(self, position: int = 0) -> Region:
        return Region(position, 0, self._sizes[position])

    def output(self, position: int = 0) -> Region:
        slot = len(self.node.operator.inputs) + position
        return Region(slot, 0, self._sizes[slot])

    def working(self, nbytes: int) -> Region:
        """Return working memory with no defined content."""
        region = Region(len(self._sizes), self._working_bytes, nbytes)
        self._working_bytes += align(nbytes, CACHE_LINE)
        require_modest(self._working_bytes)
        return region

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Region:
        """Return a copy that kernels must not write to, since equal small ones are shared."""
        array = np.asarray(values)
        array = array if dtype is None else array.astype(dtype, copy=False)
        content = array.tobytes() if array.nbytes <= _LARGEST_SHARED_BYTES else None
        if content in self._workspace.tables:
            return Region(None, self._workspace.tables[content], array.nbytes)
        copy, region = self.blank_constant(array.shape, array.dtype)
        copy[...] = array
        if content is not None:
            self._workspace.tables[content] = region.start
        return region

    def blank_constant(self, shape: Shape, dtype: DType) -> tuple[Array, Region]:
        """Return zeros for the caller to fill, which spares large weights a second copy."""
        nbytes = prod(shape) * dtype.itemsize
        require(self._workspace.constant_bytes + nbytes <= self.node.graph.limits.arena_bytes)
        zeros, address = self._workspace.allocate(shape, dtype)
        return zeros, Region(None, address, nbytes)

    def resident(self, array: Array) -> Region:
        """Return the region of an array that never moves, such as state."""
        require(array.flags.c_contiguous)
        self._resident.append(array)
        return Region(None, address_of(array), array.nbytes)

    def call(self, kernel: KernelWriter, *options: object, **fields: Region | float) -> None:
        """Add a call of a kernel. A field reaches it as an int64, or a float as a float64."""
        require(len(self._calls) < _MOST_CALLS)
        self._calls.append((kernel, options, fields))

    def copy(self, target: Region, source: Region) -> None:
        """Add a copy between two regions, which may overlap."""
        require(target.size == source.size)
        self.call(_copy, target=target, source=source, count=source.size)

    def finish(self, lower: Lower) -> NativeStep:
        words: list[int] = []
        pending: dict[int, int] = {}
        for kernel, options, fields in self._calls:
            start, reals = len(words), []
            words += 0, 8 * (HEADER_WORDS + len(fields))
            for name, value in fields.items():
                if type(value) is int:  # Most are.
                    words.append(value)
                elif isinstance(value, Region):
                    if value.slot is not None:
                        pending[len(words)] = value.slot
                    words.append(value.start)
                elif isinstance(value, float):
                    reals.append(name)
                    words += struct.unpack("q", struct.pack("d", value))
                else:
                    words.append(int(value))
            words[start] = _address(kernel, options, tuple(fields), tuple(reals), self.isa)
        node, workspace, after = self.node, self._workspace, self.after
        workspace.needed = max(workspace.needed, self._working_bytes)
        workspace.constant_bytes += 8 * len(words)
        return NativeStep(
            self.isa,
            words,
            pending,
            self._sizes,
            workspace,
            self._resident,
            node.multiply_adds,
            for_samples=partial(lower_first, [lower], node) if self.gains_from_samples else None,
            after=after and (lambda previous: lower_first([partial(after, previous)], node)),
        )


@cache
def _address(
    kernel: KernelWriter,
    options: tuple[object, ...],
    names: tuple[str, ...],
    reals: tuple[str, ...],
    target: isa.Isa,
) -> int:
    def body(descriptor: ir.Value) -> None:
        fields = {
            name: ir.load(descriptor, np.float64 if name in reals else np.int64, index=index)
            for index, name in enumerate(names)
        }
        kernel(*options, Fields(fields))

    description = f"{kernel.__module__}.{kernel.__name__}{options}{names}{reals}"
    return function_address(description, target, body)


Lower = Callable[[NativeLowering], None]


@np.errstate(all="ignore")
def lower_first(alternatives: list[Lower], node: Node, samples: int = 1) -> NativeStep | None:
    for lower in alternatives:
        lowering = NativeLowering(node, samples)
        try:
            lower(lowering)
        except Decline:
            continue
        return lowering.finish(lower)
    return None


_LowersT = TypeVar("_LowersT", bound=Callable[[NativeLowering, Any], None])
_LOWERINGS: dict[type[Primitive], list[Lower]] = {}


def lowers(kind: type[Primitive]) -> Callable[[_LowersT], _LowersT]:
    """Register `lower(lowering, primitive)`. If it declines, the next one is tried."""

    def register(lower: _LowersT) -> _LowersT:
        _LOWERINGS.setdefault(kind, []).append(lambda x: lower(x, x.node.primitive))
        return lower

    return register


def _lower_node(node: Node) -> NativeStep | None:
    """Lower a node. A folded one becomes a copy, so that it does not split a compiled stretch."""
    if node.folded:
        return lower_first([_write_folded], node)
    kinds = type(node.primitive).__mro__
    return lower_first([lower for kind in kinds for lower in _LOWERINGS.get(kind, ())], node)


def _write_folded(lowering: NativeLowering) -> None:
    node = lowering.node
    for position, tensor in enumerate(node.outputs):
        if tensor.type != "resource":  # A handle lies outside the arena, and never changes.
            values = present(node.graph.known(node.subgraph, tensor.index))
            lowering.copy(lowering.output(position), lowering.resident(values))


def _copy(f: Fields) -> None:
    move_bytes(f.target, f.source, f.count)


BACKENDS[NATIVE] = _lower_node
