"""The table of descriptors, and the compiled loop that walks it.

A descriptor is a row of int64: the kernel's address, the row's length in bytes, then the fields.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from microtwin.interpreter.native.codegen import ir
from microtwin.interpreter.native.codegen.compiler import function_address
from microtwin.interpreter.native.codegen.isa import Isa
from microtwin.interpreter.operands import Linkable, Operands, Port
from microtwin.schema.tensor import Array

HEADER_WORDS = 2
CACHE_LINE = 64


def aligned_bytes(count: int) -> Array:
    storage = np.zeros(count + CACHE_LINE, np.uint8)
    start = -address_of(storage) % CACHE_LINE
    return storage[start : start + count]


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


@dataclass(slots=True, eq=False)
class Workspace:
    """Working memory that one graph's steps share. It holds nothing from a step to the next."""

    needed: int = 0
    constant_bytes: int = 0
    """What the steps keep besides."""
    _memory: Array = field(default_factory=lambda: np.empty(0, np.uint8))

    def memory(self) -> Array:
        if len(self._memory) < self.needed:
            self._memory = aligned_bytes(self.needed)
        return self._memory


@dataclass(slots=True, eq=False)
class NativeStep:
    """One node's descriptors. Some fields still lack the address of an operand."""

    isa: Isa
    words: Array
    positions: Array
    """Of those fields in `words`."""
    slots: Array
    """For each, what it points into: an index into the inputs, the outputs, the workspace."""
    sizes: list[int]
    """The bytes of each input and output, on which the proofs of all accesses rest."""
    workspace: Workspace
    constants: list[Array]

    def __call__(self, io: Operands) -> None:
        self.link([(self, io)])()

    @staticmethod
    def link(steps: Sequence[tuple[Linkable, Operands]]) -> Callable[[], None]:
        tables, alive = [], []
        for step, io in steps:
            assert isinstance(step, NativeStep)
            operands = [*io.inputs, *io.outputs]
            assert [x.nbytes if x.flags.c_contiguous else -1 for x in operands] == step.sizes
            operands.append(step.workspace.memory())
            words = step.words.copy()
            words[step.positions] += np.array([address_of(x) for x in operands])[step.slots]
            tables.append(words)
            alive.append((step, operands))
        return Program(alive[0][0].isa, np.concatenate([*tables, _END]), alive)


_END = np.zeros(1, np.int64)


class Program:
    """Linked steps. `alive` holds every array that the table points into."""

    def __init__(self, isa: Isa, table: Array, alive: object) -> None:
        self._isa, self._table, self._alive = isa, table, alive
        self._dispatch = _entry(isa, _dispatch)
        self._address = ctypes.c_void_p(address_of(table))

    def __call__(self) -> None:
        self._dispatch(self._address)

    def repeat(self, inputs: Sequence[Port], outputs: Sequence[Port], count: int) -> None:
        words = [address_of(self._table), count, len(inputs), len(inputs) + len(outputs)]
        for stack, tensor in (*inputs, *outputs):
            assert stack.flags.c_contiguous and stack.nbytes == count * tensor.nbytes
            words += address_of(stack), address_of(tensor), tensor.nbytes
        job = np.array(words, np.int64)
        _entry(self._isa, _repeat)(ctypes.c_void_p(address_of(job)))


def _dispatch(table: ir.Value) -> None:
    descriptor = ir.Variable(table)
    with ir.repeat_while(lambda: ir.load(descriptor.value, np.uint64) > 0):
        ir.call(ir.load(descriptor.value, np.int64), descriptor.value + 8 * HEADER_WORDS)
        descriptor.value += ir.load(descriptor.value, np.int64, index=1)


def _repeat(job: ir.Value) -> None:
    table, count, inputs, ports = (ir.load(job, np.int64, index=i) for i in range(4))

    def places(port: ir.Value, sample: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        stack, tensor, size = (ir.load(job, np.int64, index=port * 3 + 4 + i) for i in range(3))
        return stack + sample * size, tensor, size

    for sample in ir.loop(count):
        for port in ir.loop(inputs):
            row, tensor, size = places(port, sample)
            ir.move_bytes(tensor, row, size)
        _dispatch(table)
        for port in ir.loop(ports, inputs):
            ir.move_bytes(*places(port, sample))


@cache
def _entry(isa: Isa, body: Callable[[ir.Value], None]) -> Callable[[ctypes.c_void_p], None]:
    """ctypes releases the GIL for the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function_address(body.__name__, isa, body))
