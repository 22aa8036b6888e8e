"""Calls of kernels as data, and the compiled loops that walk them.

A descriptor is a row of int64: the kernel's address, the row's length in bytes, then the fields.

A batch may run several samples at once, so that a matrix of weights is read once for them all.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.compiler import function_address
from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.workspace import Workspace, address_of
from microtwin.interpreter.core import Node, Operands
from microtwin.interpreter.core.operands import Port
from microtwin.schema import Array
from microtwin.static_alloc import align, aligned_bytes

HEADER_WORDS = 2

_MOST_SAMPLES = 64
_FEWEST_SAMPLES = 4
_MOST_ARENA_BYTES = 512 << 10
"""The limit for the arenas of all samples, so that they stay in the second-level cache."""
_LEAST_SHARE = 0.02
"""The share of multiply-adds that stacking must speed up. Unstacked, they are ten times slower."""
_SAMPLES_THAT_REPAY_PACKING = 256
_SHORTEST_STACKED_BATCH = 8


@dataclass(slots=True, eq=False)
class NativeStep:
    """One node's descriptors. Some fields still lack the address of an operand."""

    isa: Isa
    words: list[int]
    pending: dict[int, int]
    """Maps each word that lacks an address to an index into inputs, outputs and workspace."""
    sizes: list[int]
    """The bytes of each input and output, on which the proofs of all accesses rest."""
    workspace: Workspace
    resident: list[Array]
    """The constants and state that the descriptors point into, which must stay alive."""
    multiply_adds: int
    for_samples: Callable[[int], NativeStep | None] | None
    """Lowers the node again for stacks of that many samples, if that shares work among them."""
    after: Callable[[Node], NativeStep | None] | None
    """Lowers the node again, if it can do better when that one runs natively just before."""

    def __call__(self, io: Operands) -> None:
        self.link([(self, io)])()

    @staticmethod
    def link(steps: Sequence[tuple[NativeStep, Operands]]) -> LinkedSteps:
        bound: list[Bound] = []
        for position, (step, io) in enumerate(steps):
            if position and step.after:
                step = step.after(steps[position - 1][1].node) or step
            bound.append((step, io.inputs + io.outputs))
        return LinkedSteps(bound)


Bound = tuple[NativeStep, list[Array]]
"""A step with its inputs and outputs."""


def _link_table(steps: Sequence[Bound], working: Array) -> Array:
    """Return the descriptors in order, and a zero after them."""
    table, working_address = [], address_of(working)
    for step, operands in steps:
        assert [x.nbytes if x.flags.c_contiguous else -1 for x in operands] == step.sizes
        words, addresses = step.words.copy(), {len(operands): working_address}
        for position, slot in step.pending.items():
            if slot not in addresses:
                addresses[slot] = address_of(operands[slot])
            words[position] += addresses[slot]
        table += words
    return np.array([*table, 0], np.int64)


def _samples_at_once(steps: Sequence[Bound], arena: Array, count: int) -> int:
    """Return how many samples to run at once in batches of `count`, or 1 if more do not pay."""
    work = [(step.for_samples is not None, step.multiply_adds) for step, _ in steps]
    shared = sum(count for is_shared, count in work if is_shared)
    most = min(_MOST_ARENA_BYTES // max(arena.nbytes, 1), _MOST_SAMPLES, count) & -_FEWEST_SAMPLES
    turns = -(-count // max(most, 1))
    samples = min(align(-(-count // turns), _FEWEST_SAMPLES), most)
    return samples if samples and shared > _LEAST_SHARE * sum(count for _, count in work) else 1


class StackedArena:
    """An arena in which every tensor is a stack of samples, at that many times its offset.

    Tensors that lay apart stay apart, and those that shared an address still do.
    """

    def __init__(self, arena: Array, samples: int) -> None:
        self.samples, self._start, self._size = samples, address_of(arena), arena.nbytes
        self._memory = aligned_bytes(samples * arena.nbytes)

    def stack_of(self, tensor: Array) -> Array | None:
        """Return the tensor's stack as [samples, bytes], or None for a constant."""
        offset = address_of(tensor) - self._start
        if not 0 <= offset < self._size:
            return None
        stack = self._memory[offset * self.samples :][: tensor.nbytes * self.samples]
        return stack.reshape(self.samples, -1)

    def bind(self, steps: Sequence[Bound]) -> list[Bound]:
        """Return the steps on the stacks. One that cannot take all samples is repeated for each."""
        bound: list[Bound] = []
        for step, operands in steps:
            pairs = [(operand, self.stack_of(operand)) for operand in operands]
            if step.for_samples and (whole := step.for_samples(self.samples)):
                bound.append((whole, [x if stack is None else stack for x, stack in pairs]))
                continue
            for sample in range(self.samples):
                bound.append((step, [x if stack is None else stack[sample] for x, stack in pairs]))
        return bound


class LinkedSteps:
    """Steps of one graph. It keeps alive every array that its table points into."""

    def __init__(self, steps: Sequence[Bound]) -> None:
        first = steps[0][0]
        self.isa, self._steps, self._working = first.isa, steps, first.workspace.memory()
        self.table = _link_table(steps, self._working)
        self.once = partial(_entry(self.isa, _dispatch), ctypes.c_void_p(address_of(self.table)))
        self._samples_seen, self._is_decided = 0, False
        self._stacked: _Loop | None = None

    def __call__(self) -> None:
        self.once()

    def repeat(
        self, inputs: Sequence[Port], outputs: Sequence[Port], count: int, arena: Array | None
    ) -> None:
        ports = [*inputs, *outputs]
        for stack, tensor in ports:
            assert stack.flags.c_contiguous and stack.nbytes == count * tensor.nbytes
        stacks, tensors = [address_of(stack) for stack, _ in ports], [tensor for _, tensor in ports]
        if arena is not None and not self._is_decided:
            self._samples_seen += count
            repays_packing = self._samples_seen >= _SAMPLES_THAT_REPAY_PACKING
            if repays_packing and count >= _SHORTEST_STACKED_BATCH:
                self._is_decided = True
                self._stacked = self._stack(arena, count, tensors, len(inputs))
        done, stacked = 0, self._stacked
        if stacked and count >= stacked.samples:
            done = stacked.run(stacks, 0, count)
            if 3 * (count - done) > stacked.samples:  # Running some again is then the cheaper way.
                done = stacked.run(stacks, count - stacked.samples, count)
        if done < count:
            _Loop(self, tensors, len(inputs), 1).run(stacks, done, count)

    def _stack(self, arena: Array, count: int, tensors: list[Array], inputs: int) -> _Loop | None:
        if (samples := _samples_at_once(self._steps, arena, count)) == 1:
            return None
        stacked = StackedArena(arena, samples)
        ports = [port for tensor in tensors if (port := stacked.stack_of(tensor)) is not None]
        if len(ports) < len(tensors):
            return None
        return _Loop(LinkedSteps(stacked.bind(self._steps)), ports, inputs, samples)


class _Loop:
    """Passes `samples` at a time from stacks through a program's tensors, inputs first."""

    def __init__(
        self, program: LinkedSteps, tensors: list[Array], inputs: int, samples: int
    ) -> None:
        self._program, self._tensors, self.samples = program, tensors, samples
        self._repeat = _entry(program.isa, _repeat)
        rows = [(0, address_of(tensor), tensor.nbytes) for tensor in tensors]
        head = address_of(program.table), 0, inputs, len(tensors)
        self._job = (ctypes.c_int64 * (4 + 3 * len(rows)))(*head, *chain(*rows))

    def run(self, stacks: list[int], start: int, stop: int) -> int:
        """Run whole groups of samples from the stacks' addresses, and return the first one left."""
        self._job[1] = turns = (stop - start) // self.samples
        for port, (stack, tensor) in enumerate(zip(stacks, self._tensors, strict=True)):
            self._job[4 + 3 * port] = stack + start * tensor.nbytes // self.samples
        self._repeat(self._job)
        return start + turns * self.samples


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
def _entry(isa: Isa, body: Callable[[ir.Value], None]) -> Callable[[object], None]:
    """Return a compiled function to call from Python. ctypes releases the GIL for the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function_address(body.__name__, isa, body))
