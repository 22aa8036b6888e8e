"""What both allocators' runtimes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from microtwin.interpreter.core import Node, Operands
from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.operands import ABSENT_OPERAND, Caller, EndRun
from microtwin.interpreter.extensions.targets import Step
from microtwin.schema import ABSENT, Array, Subgraph, Tensor
from microtwin.static_alloc import TensorKey

Arrays = Sequence[Array]
Observer = Callable[[Step, Operands, Callable[[], None]], None]
"""Called for each operator of the entry subgraph, with a function that executes it."""


def view(block: Array, tensor: Tensor) -> Array:
    return np.ndarray(tensor.shape, tensor.dtype, block)


def read_only(array: Array) -> Array:
    guarded = array.view()
    guarded.setflags(write=False)
    return guarded


class Runtime(Caller, ABC):
    def __init__(self, graph: Graph, steps: list[list[Step]]) -> None:
        self.graph = graph
        self.steps = steps
        self.entry = graph.model.subgraphs[graph.entry]
        self.resident = [self._resident(subgraph) for subgraph in graph.model.subgraphs]
        """By subgraph, the tensors that no allocator places."""
        self._iterations = 0
        self._latest: dict[int, Array] = {}
        if graph.may_end_early:
            for index in self.entry.outputs:
                tensor = self.entry.tensors[index]
                where = graph.model.locate(graph.entry, tensor=tensor)
                self._latest[index] = graph.state.allocate(tensor.shape, tensor.dtype, 0, where)

    @property
    @abstractmethod
    def arena_bytes(self) -> int: ...

    @abstractmethod
    def call(
        self, subgraph: int, inputs: Arrays, outputs: Arrays, observer: Observer | None = None
    ) -> None: ...

    def run(self, inputs: Arrays, observer: Observer | None = None) -> list[Array]:
        self._iterations = 0
        tensors = self.entry.tensors
        outputs = [np.empty(tensors[i].shape, tensors[i].dtype) for i in self.entry.outputs]
        if self.graph.may_end_early:
            return self._run_until_ended(inputs, outputs, observer)
        self.call(self.graph.entry, inputs, outputs, observer)
        return outputs

    def run_many(self, stacks: Arrays, results: Arrays, count: int) -> None:
        for sample in range(count):
            outputs = self.run([stack[sample, ...] for stack in stacks])
            for result, output in zip(results, outputs, strict=True):
                result[sample] = output

    def count_iteration(self, node: Node) -> None:
        self._iterations += 1
        if self._iterations > self.graph.limits.iterations:
            raise node.failure(
                f"the run has looped over {self.graph.limits.iterations:,} times",
                "If the loop does end, pass Limits(iterations=N) or --limit iterations=N",
            )

    def operands(self, node: Node, values: dict[int, Array], scratch: list[Array]) -> Operands:
        """Return a node's arrays. Only variables are writable inputs, in case of faulty code."""
        tensors = self.graph.tensors[node.subgraph]
        inputs = [
            values[i] if i == ABSENT or tensors[i].is_variable else read_only(values[i])
            for i in node.operator.inputs
        ]
        outputs = [values[i] for i in node.operator.outputs]
        return Operands(node, inputs, outputs, scratch, runtime=self)

    def _run_until_ended(
        self, inputs: Arrays, outputs: list[Array], observer: Observer | None
    ) -> list[Array]:
        """Run until a kernel ends it. Outputs that it does not reach keep their last values."""

        def keep_outputs(step: Step, io: Operands, execute: Callable[[], None]) -> None:
            try:
                observer(step, io, execute) if observer else execute()
            finally:
                for index, values in zip(step.node.operator.outputs, io.outputs, strict=True):
                    if index in self._latest:
                        self._latest[index][...] = values

        try:
            self.call(self.graph.entry, inputs, outputs, keep_outputs)
        except EndRun:
            return [self._latest[index].copy() for index in self.entry.outputs]
        return outputs

    def _resident(self, subgraph: Subgraph) -> dict[int, Array]:
        resident = {ABSENT: ABSENT_OPERAND}
        for tensor in subgraph.tensors:
            variable = self.graph.variables.get(TensorKey(subgraph.index, tensor.index))
            if variable is not None:
                resident[tensor.index] = variable.reshape(tensor.shape)
            elif tensor.data is not None or tensor.type == "resource":
                # A handle is folded, and like TFLM's lies outside the arena.
                if (known := self.graph.known(subgraph.index, tensor.index)) is not None:
                    resident[tensor.index] = known
            elif not tensor.nbytes:
                resident[tensor.index] = np.empty(tensor.shape, tensor.dtype)
        return resident
