"""The table of descriptors, and the compiled loop that walks it.

A descriptor is a row of int64: the kernel's address, the row's length in bytes, then the fields.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from microtwin.interpreter.native.codegen import ir
from microtwin.interpreter.native.codegen.compiler import function_address
from microtwin.interpreter.native.codegen.isa import Isa
from microtwin.interpreter.operands import Linkable, Operands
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
        table = np.concatenate([*tables, _END])
        run = partial(_dispatcher(alive[0][0].isa), ctypes.c_void_p(address_of(table)))
        run.__dict__["alive"] = table, alive
        return run


_END = np.zeros(1, np.int64)


def _dispatch(table: ir.Value) -> None:
    descriptor = ir.Variable(table)
    with ir.repeat_while(lambda: ir.load(descriptor.value, np.uint64) > 0):
        ir.call(ir.load(descriptor.value, np.int64), descriptor.value + 8 * HEADER_WORDS)
        descriptor.value += ir.load(descriptor.value, np.int64, index=1)


@cache
def _dispatcher(isa: Isa) -> Callable[[ctypes.c_void_p], None]:
    """ctypes releases the GIL for the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function_address("dispatch", isa, _dispatch))
