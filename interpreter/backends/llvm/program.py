"""Linked descriptors, and the compiled loops that walk them."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import cast

import numpy as np

from microtwin.interpreter.backends.llvm.batching import StackedArena, samples_at_once
from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.compiler import function_address
from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.descriptors import (
    HEADER_WORDS,
    Bound,
    Descriptors,
    link_table,
)
from microtwin.interpreter.backends.llvm.workspace import address_of
from microtwin.interpreter.core.operands import Linkable, Operands, Port
from microtwin.schema import Array

_SAMPLES_THAT_REPAY_PACKING = 256
_SHORTEST_STACKED_BATCH = 8


class NativeStep(Descriptors):
    __slots__ = ()

    def __call__(self, io: Operands) -> None:
        self.link([(self, io)])()

    @staticmethod
    def link(steps: Sequence[tuple[Linkable, Operands]]) -> Callable[[], None]:
        bound: list[Bound] = []
        for position, (linkable, io) in enumerate(steps):
            step = cast(Descriptors, linkable)
            if position and step.after:
                step = step.after(steps[position - 1][1].node) or step
            bound.append((step, io.inputs + io.outputs))
        return Program(bound)


class Program:
    """Steps of one graph. It keeps alive every array that its table points into."""

    def __init__(self, steps: Sequence[Bound]) -> None:
        first = steps[0][0]
        self.isa, self._steps, self._working = first.isa, steps, first.workspace.memory()
        self.table = link_table(steps, self._working)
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
            if (
                self._samples_seen >= _SAMPLES_THAT_REPAY_PACKING
                and count >= _SHORTEST_STACKED_BATCH
            ):
                samples, self._is_decided = samples_at_once(self._steps, arena, count), True
                self._stacked = self._stack(arena, samples, tensors, len(inputs))
        done, stacked = 0, self._stacked
        if stacked and count >= stacked.samples:
            done = stacked.run(stacks, 0, count)
            if 3 * (count - done) > stacked.samples:  # Running some again is then the cheaper way.
                done = stacked.run(stacks, count - stacked.samples, count)
        if done < count:
            _Loop(self, tensors, len(inputs), 1).run(stacks, done, count)

    def _stack(
        self, arena: Array, samples: int, tensors: list[Array], inputs: int
    ) -> "_Loop | None":
        if samples == 1:
            return None
        stacked = StackedArena(arena, samples)
        ports = [port for tensor in tensors if (port := stacked.stack_of(tensor)) is not None]
        if len(ports) < len(tensors):
            return None
        return _Loop(Program(stacked.bind(self._steps)), ports, inputs, samples)


class _Loop:
    """Passes `samples` at a time from stacks through a program's tensors, inputs first."""

    def __init__(self, program: Program, tensors: list[Array], inputs: int, samples: int) -> None:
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
