"""How often each subgraph runs in one inference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin import interpreter
from microtwin.interpreter import FALLBACK, Graph, Node, Operands, Step, Verdict
from microtwin.schema import Array, ExecutionError, Op

_Place = tuple[int, int]


@dataclass(frozen=True, slots=True)
class LoopCount:
    iterations: float
    """How often the body runs each time that the WHILE is reached."""
    doubt: str | None = None


def count_loops(graph: Graph, inputs: Sequence[Array] | None = None) -> dict[Node, LoopCount]:
    """Count each WHILE's iterations by running the model on `inputs`, or else on zeros."""
    loops = [node for node in graph.all_nodes if node.operator.opcode == Op.WHILE]
    if not loops:
        return {}
    try:
        run = _run(graph, inputs)
    except ExecutionError as error:
        failed = LoopCount(1, f"one iteration is assumed, as the run fails: {error}")
        return dict.fromkeys(loops, failed)
    unreached = LoopCount(1, "one iteration is assumed, as the run did not reach this loop")
    found = dict.fromkeys(loops, unreached)
    for node in loops:
        if not run.entries[place := (node.subgraph, node.operator.index)]:
            continue
        count = run.iterations[place] / run.entries[place]
        doubt = f"its iterations depend on the input, and are {count:g} for zeros. Pass an input"
        varies = inputs is None and _depends_on_data(graph, node)
        found[node] = LoopCount(count, doubt if varies else None)
    return found


class _CountingRuntime(interpreter.DynamicRuntime):
    def __init__(self, graph: Graph) -> None:
        self.entries, self.iterations = Counter[_Place](), Counter[_Place]()
        selector = interpreter.TargetSelector(FALLBACK)
        steps = [[self._counted(selector.step(n, FALLBACK)) for n in ns] for ns in graph.nodes]
        super().__init__(graph, steps, {})

    def _counted(self, step: Step) -> Step:
        def execute(io: Operands) -> None:
            self.entries[step.node.subgraph, step.node.operator.index] += 1
            step.execute(io)

        return Step(step.node, step.target, execute)

    def count_iteration(self, node: Node) -> None:
        self.iterations[node.subgraph, node.operator.index] += 1
        super().count_iteration(node)


def _run(graph: Graph, inputs: Sequence[Array] | None) -> _CountingRuntime:
    # A graph of its own, since a run changes the state.
    own = Graph(graph.stored_model, limits=graph.limits, entry=graph.entry)
    if unsupported := own.findings_of(Verdict.UNSUPPORTED):
        raise ExecutionError(f"microtwin cannot run {unsupported[0].location.opcode or 'it'}")
    runtime = _CountingRuntime(own)
    tensors = (runtime.entry.tensors[index] for index in runtime.entry.inputs)
    runtime.run([np.zeros(t.shape, t.dtype) for t in tensors] if inputs is None else inputs)
    return runtime


def _reached(graph: Graph, subgraph: int, sources: set[int]) -> list[bool]:
    """Return for each output whether it follows from these inputs or from state."""
    called = graph.model.subgraphs[subgraph]
    reached = {called.inputs[position] for position in sources}
    for node in graph.nodes[subgraph]:
        varying = (t.index in reached or t.is_variable or t.type == "resource" for t in node.inputs)
        if not node.folded and any(varying):
            reached.update(node.operator.outputs)
    return [index in reached for index in called.outputs]


def _depends_on_data(graph: Graph, loop: Node) -> bool:
    condition, body = loop.operator.callees
    varying = {position for position in range(len(loop.inputs)) if loop.known(position) is None}
    while more := {i for i, found in enumerate(_reached(graph, body, varying)) if found} - varying:
        varying |= more
    return any(_reached(graph, condition, varying))
