"""Running in one arena. Every operand is bound once, and neighbouring native steps are linked."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import cast

import numpy as np

from microtwin.interpreter.core import Execute, Node, Operands
from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.operands import Linkable, Repeatable, copy_all
from microtwin.interpreter.core.primitives import CallOnce
from microtwin.interpreter.extensions.targets import Step
from microtwin.interpreter.runtime.base import Arrays, Observer, Runtime, view
from microtwin.schema import Array, Location
from microtwin.static_alloc import Arena, Plan, ScratchKey, TensorKey, find_conflicts

Call = Callable[[], None]
Bound = tuple[Execute, Operands]


class StaticRuntime(Runtime):
    def __init__(self, graph: Graph, steps: list[list[Step]], plan: Plan) -> None:
        super().__init__(graph, steps)
        where = Location(graph.model.source)
        graph.limits.enforce("arena_bytes", plan.size, "the arena's size in bytes", where)
        self.plan = plan
        self.arena = Arena(plan)
        self._values = [dict(resident) for resident in self.resident]
        for buffer in plan.buffers:
            if isinstance(buffer.key, TensorKey):
                subgraph, index = buffer.key
                values = view(self.arena.blocks[buffer.key], graph.tensors[subgraph][index])
                self._values[subgraph].setdefault(index, values)
        self._bound = [[self._bind(step) for step in subgraph] for subgraph in steps]
        self._calls = [_link(bound) for bound in self._bound]
        self._ports = [
            ([values[i] for i in subgraph.inputs], [values[i] for i in subgraph.outputs])
            for subgraph, values in zip(graph.model.subgraphs, self._values, strict=True)
        ]
        self._shortcut: tuple[Array | bool, Array, Call, Array] | None = None
        """After a run that was one compiled call from one input to one output: whether the model
        is still set up, and those three."""

    @property
    def arena_bytes(self) -> int:
        return self.plan.size

    def run(self, inputs: Arrays, observer: Observer | None = None) -> list[Array]:
        """Run in the fewest Python steps, which are most of a small model's time."""
        if self._shortcut and not observer:
            is_set_up, argument, call, result = self._shortcut
            if is_set_up:
                argument[...] = inputs[0]
                call()
                return [result.copy()]
        if observer or self.graph.may_end_early:
            return super().run(inputs, observer)
        self._iterations = 0
        arguments, results = self._ports[self.graph.entry]
        for position, argument in enumerate(arguments):
            argument[...] = inputs[position]
        for call in self._calls[self.graph.entry]:
            call()
        if len(arguments) == len(results) == 1 >= len(self._set_up) and self.whole_program:
            is_set_up = self._set_up[0].called if self._set_up else True
            self._shortcut = is_set_up, arguments[0], self.whole_program.once, results[0]
        return [result.copy() for result in results]

    def run_many(self, stacks: Arrays, results: Arrays, count: int) -> None:
        if self.whole_program is None:
            super().run_many(stacks, results, count)
            return
        if count and not all(call.called for call in self._set_up):
            super().run_many(stacks, results, 1)
            stacks, results, count = [x[1:] for x in stacks], [x[1:] for x in results], count - 1
        arguments, outputs = self._ports[self.graph.entry]
        pairs = zip(stacks, arguments, strict=True)
        inputs = [(np.ascontiguousarray(stack, port.dtype), port) for stack, port in pairs]
        arena = self.arena.memory if count > 1 and self._may_stack_samples else None
        self.whole_program.repeat(inputs, list(zip(results, outputs, strict=True)), count, arena)

    @cached_property
    def _may_stack_samples(self) -> bool:
        """False if the plan's tensors collide: each sample must then go wrong as in one run."""
        return not self.graph.state and not any(find_conflicts(self.plan))

    @cached_property
    def whole_program(self) -> Repeatable | None:
        """The one call that is a whole run once every CALL_ONCE has run, if there is one."""
        calls = self._calls[self.graph.entry]
        if self._set_up:
            pairs = zip(self.steps[self.graph.entry], self._bound[self.graph.entry], strict=True)
            calls = _link([bound for s, bound in pairs if s.node.primitive not in self._set_up])
        return calls[0] if len(calls) == 1 and isinstance(calls[0], Repeatable) else None

    @cached_property
    def _set_up(self) -> list[CallOnce]:
        primitives = (step.node.primitive for step in self.steps[self.graph.entry])
        return [primitive for primitive in primitives if isinstance(primitive, CallOnce)]

    def call(
        self, subgraph: int, inputs: Arrays, outputs: Arrays, observer: Observer | None = None
    ) -> None:
        arguments, results = self._ports[subgraph]
        copy_all(arguments, inputs)
        if observer is None:
            for call in self._calls[subgraph]:
                call()
        else:
            for step, io, call in self._single_steps:
                observer(step, io, call)
        copy_all(outputs, results)

    @cached_property
    def _single_steps(self) -> list[tuple[Step, Operands, Call]]:
        pairs = zip(self.steps[self.graph.entry], self._bound[self.graph.entry], strict=True)
        return [(step, bound[1], _link([bound])[0]) for step, bound in pairs]

    def _bind(self, step: Step) -> Bound:
        node = step.node
        keys = (ScratchKey(node.subgraph, node.operator.index, n) for n in range(len(node.scratch)))
        scratch = [self.arena.blocks[key] for key in keys]
        io = self.operands(node, self._values[node.subgraph], scratch)
        overlapping = [
            position
            for position, array in enumerate(io.inputs)
            if any(np.may_share_memory(array, output) for output in io.outputs)
        ]
        if all(_is_inplace(node, io, position) for position in overlapping):
            io.inplace = bool(overlapping)
            return step.execute, io
        return _Staged(step.execute, io, overlapping), io


def _is_inplace(node: Node, io: Operands, position: int) -> bool:
    source = io.inputs[position]
    return (
        position in node.inplace_inputs
        and (source.size, source.nbytes) == (io.output.size, io.output.nbytes)
        and source.ctypes.data == io.output.ctypes.data
    )


class _Staged:
    """Runs a kernel on copies of the inputs that an offline plan lets its outputs overlap.

    Such a plan relies on TFLM's loop order, which our kernels do not share.
    """

    def __init__(self, execute: Execute, io: Operands, positions: Sequence[int]) -> None:
        self._sources = [io.inputs[position] for position in positions]
        self._copies = [np.empty_like(source) for source in self._sources]
        copies = dict(zip(positions, self._copies, strict=True))
        inputs = [copies.get(position, array) for position, array in enumerate(io.inputs)]
        (self._call,) = _link([(execute, replace(io, inputs=inputs))])

    def __call__(self, io: Operands) -> None:
        copy_all(self._copies, self._sources)
        self._call()


def _link(bound: Sequence[Bound]) -> list[Call]:
    calls: list[Call] = []
    for kind, run in groupby(bound, key=lambda pair: type(pair[0])):
        if issubclass(kind, Linkable):
            calls.append(kind.link(cast("list[tuple[Linkable, Operands]]", list(run))))
        else:
            calls.append(partial(_quietly, list(run)))
    return calls


def _quietly(steps: Sequence[Bound]) -> None:
    with np.errstate(all="ignore"):
        for execute, io in steps:
            execute(io)
