"""Running on a heap, like onert-micro: allocate before an operator, free after the last reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.operands import copy_all
from microtwin.interpreter.extensions.targets import Step
from microtwin.interpreter.runtime.base import Observer, Runtime, view
from microtwin.schema import Array, Location, Subgraph, Tensor
from microtwin.static_alloc import Heap, InplaceAliases, TensorKey, live_bytes


@dataclass(slots=True)
class _Moves:
    """What happens to the heap around one step."""

    allocate: list[Tensor] = field(default_factory=list)
    take_over: int | None = None
    free: list[Tensor] = field(default_factory=list)


class DynamicRuntime(Runtime):
    def __init__(self, graph: Graph, steps: list[list[Step]], aliases: InplaceAliases) -> None:
        super().__init__(graph, steps)
        peak = max(live_bytes(graph.buffers(offline=False), 1))
        graph.limits.enforce("arena_bytes", peak, "the peak in bytes", Location(graph.model.source))
        self.heap = Heap()
        self._moves = [self._plan(subgraph, aliases) for subgraph in graph.model.subgraphs]

    @property
    def arena_bytes(self) -> int:
        return self.heap.peak

    def call(
        self,
        subgraph: int,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        observer: Observer | None = None,
    ) -> None:
        graph = self.graph.model.subgraphs[subgraph]
        on_entry, *moves = self._moves[subgraph]
        values = dict(self.resident[subgraph])
        used_by_callers = self.heap.used
        try:
            self._allocate(values, on_entry)
            copy_all([values[i] for i in graph.inputs], inputs)
            self._free(values, on_entry)
            with np.errstate(all="ignore"):
                for step, move in zip(self.steps[subgraph], moves, strict=True):
                    self._step(step, move, values, observer)
            copy_all(outputs, [values[i] for i in graph.outputs])
        finally:
            self.heap.free(self.heap.used - used_by_callers)

    def _step(
        self, step: Step, moves: _Moves, values: dict[int, Array], observer: Observer | None
    ) -> None:
        node = step.node
        self._allocate(values, moves)
        if moves.take_over is not None:
            values[node.output.index] = view(values[moves.take_over], node.output)
        scratch = [self.heap.allocate(size) for size in node.scratch]
        io = self.operands(node, values, scratch, inplace=moves.take_over is not None)
        if observer is None:
            step.execute(io)
        else:
            observer(step, io, partial(step.execute, io))
        self.heap.free(sum(node.scratch))
        self._free(values, moves)

    def _allocate(self, values: dict[int, Array], moves: _Moves) -> None:
        for tensor in moves.allocate:
            values[tensor.index] = view(self.heap.allocate(tensor.nbytes), tensor)

    def _free(self, values: dict[int, Array], moves: _Moves) -> None:
        if moves.take_over is not None:
            del values[moves.take_over]
        for tensor in moves.free:
            self.heap.free(tensor.nbytes)
            del values[tensor.index]

    def _plan(self, subgraph: Subgraph, aliases: InplaceAliases) -> list[_Moves]:
        """Return the moves on entry, then those of each operator."""
        moves = [_Moves() for _ in range(len(subgraph.operators) + 1)]
        born = dict.fromkeys(subgraph.inputs, 0)
        born |= {index: op.index + 1 for op in subgraph.operators for index in op.outputs}
        last_read = {index: op.index + 1 for op in subgraph.operators for index in op.inputs}
        kept = set(subgraph.outputs)
        for index in self.resident[subgraph.index]:
            born.pop(index, None)
        for index, step in born.items():
            source = aliases.get(TensorKey(subgraph.index, index))
            if isinstance(source, TensorKey):
                moves[step].take_over = source.tensor
                kept.add(source.tensor)
            else:
                moves[step].allocate.append(subgraph.tensors[index])
        for index, step in born.items():
            if index not in kept:
                moves[last_read.get(index, step)].free.append(subgraph.tensors[index])
        return moves
