"""Running on a heap, like onert-micro: allocate before an operator, free after the last reader."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.operands import copy_all
from microtwin.interpreter.extensions.targets import Step
from microtwin.interpreter.runtime.base import Arrays, Observer, Runtime, view
from microtwin.schema import Array, Location, Subgraph, Tensor
from microtwin.static_alloc import InplaceAliases, TensorKey, live_bytes


@dataclass(slots=True)
class _Moves:
    """What happens to the heap around one step."""

    allocate: list[Tensor] = field(default_factory=list)
    overwrite: int | None = None
    """The input whose bytes become the first output's, if it works in place."""
    free: list[Tensor] = field(default_factory=list)


class DynamicRuntime(Runtime):
    def __init__(self, graph: Graph, steps: list[list[Step]], aliases: InplaceAliases) -> None:
        super().__init__(graph, steps)
        peak = max(live_bytes(graph.buffers(offline=False), 1))
        graph.limits.enforce("arena_bytes", peak, "the peak in bytes", Location(graph.model.source))
        self._used = self._peak = 0
        """Exact bytes, with no alignment or bookkeeping, as in onert-micro's estimate."""
        self._moves = [self._plan(subgraph, aliases) for subgraph in graph.model.subgraphs]

    @property
    def arena_bytes(self) -> int:
        return self._peak

    def call(
        self, subgraph: int, inputs: Arrays, outputs: Arrays, observer: Observer | None = None
    ) -> None:
        graph = self.graph.model.subgraphs[subgraph]
        on_entry, *moves = self._moves[subgraph]
        values = dict(self.resident[subgraph])
        used_by_callers = self._used
        try:
            self._allocate_tensors(values, on_entry)
            copy_all([values[i] for i in graph.inputs], inputs)
            self._free_tensors(values, on_entry)
            with np.errstate(all="ignore"):
                for step, move in zip(self.steps[subgraph], moves, strict=True):
                    self._step(step, move, values, observer)
            copy_all(outputs, [values[i] for i in graph.outputs])
        finally:
            self._used = used_by_callers

    def _step(
        self, step: Step, moves: _Moves, values: dict[int, Array], observer: Observer | None
    ) -> None:
        node = step.node
        self._allocate_tensors(values, moves)
        if moves.overwrite is not None:
            values[node.output.index] = view(values[moves.overwrite], node.output)
        io = self.operands(node, values, [self._allocate(size) for size in node.scratch])
        io.inplace = moves.overwrite is not None
        if observer is None:
            step.execute(io)
        else:
            observer(step, io, partial(step.execute, io))
        self._used -= sum(node.scratch)
        self._free_tensors(values, moves)

    def _allocate(self, size: int) -> Array:
        self._used += size
        self._peak = max(self._peak, self._used)
        return np.zeros(size, np.uint8)

    def _allocate_tensors(self, values: dict[int, Array], moves: _Moves) -> None:
        for tensor in moves.allocate:
            values[tensor.index] = view(self._allocate(tensor.nbytes), tensor)

    def _free_tensors(self, values: dict[int, Array], moves: _Moves) -> None:
        if moves.overwrite is not None:
            del values[moves.overwrite]
        for tensor in moves.free:
            self._used -= tensor.nbytes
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
                moves[step].overwrite = source.tensor
                kept.add(source.tensor)
            else:
                moves[step].allocate.append(subgraph.tensors[index])
        for index, step in born.items():
            if index not in kept:
                moves[last_read.get(index, step)].free.append(subgraph.tensors[index])
        return moves
