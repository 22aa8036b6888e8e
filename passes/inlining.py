"""Writing calls of subgraphs out in place: composites, and loops of constant length."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from microtwin.interpreter import Decline, Graph, Node, Verdict
from microtwin.passes.builder import GraphBuilder, Result, graph_of
from microtwin.passes.calls import OpCall
from microtwin.passes.folding import folded_outputs
from microtwin.passes.rewrite import nodes_with
from microtwin.schema import Op, Tensor, affine

_MOST_OPERATORS = 50_000
"""A loop that would unroll to more stays a loop."""


def inline_composite(b: GraphBuilder) -> Result:
    """Replace a STABLEHLO_COMPOSITE by the decomposition that the file gives for it."""
    if b.node.operator.opcode != Op.STABLEHLO_COMPOSITE:
        return None
    inliner = _Inliner(b)
    return inliner.call(b.node.operator.callees[0], inliner.arguments())


def unroll_loop(b: GraphBuilder) -> Result:
    """Replace a WHILE whose condition does not depend on the data by copies of its body."""
    if b.node.operator.opcode != Op.WHILE:
        return None
    inliner, (condition, body) = _Inliner(b), b.node.operator.callees
    values = inliner.arguments()
    while True:
        (going,) = inliner.call(condition, values)
        if going.data is None or inliner.operators > _MOST_OPERATORS:
            return None
        if not any(going.data):
            return list(map(inliner.assembled, values))
        values = inliner.call(body, values)


class _Inliner:
    """Emits a subgraph's operators into its caller, with all that is constant in a call folded."""

    def __init__(self, b: GraphBuilder) -> None:
        self._b, self._graph = b, b.edit.graph
        self._weights: dict[Tensor, Tensor] = {}
        self._rows: dict[Tensor, list[tuple[Tensor, int]]] = {}
        """For a tensor that is put together from others: the source and index of each row."""
        self.operators = 0

    def arguments(self) -> list[Tensor]:
        node, known = self._b.node, self._b.node.known
        return [
            tensor
            if (values := known(at)) is None or tensor.is_constant or tensor.type == "resource"
            else self._b.constant(values, tensor.quantization)
            for at, tensor in enumerate(node.inputs)
        ]

    def call(self, callee: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Emit one call, and return its results."""
        subgraph = self._graph.stored_model.subgraphs[callee]
        tensors = list(subgraph.tensors)
        if any(t.is_variable or t.encoding for t in (*tensors, *arguments)):
            raise Decline
        bound = {}
        for index, argument in zip(subgraph.inputs, arguments, strict=True):
            bound[index] = given = self._passed(argument, tensors[index])
            tensors[index] = replace(tensors[index], shape=given.shape, data=given.data)
        graph = graph_of(self._graph, replace(subgraph, tensors=tuple(tensors), outputs=()))
        self._require_copyable(graph)
        for node in graph.nodes[0]:
            if (results := folded_outputs(self._b, node)) is None:
                operands = [t and (bound.get(t.index) or self._weight(t)) for t in node.operands]
                results = self._emit(node, operands)
            bound.update(zip(node.operator.outputs, results, strict=True))
        self.operators += len(graph.nodes[0]) or 1
        return [bound.get(index) or self._weight(tensors[index]) for index in subgraph.outputs]

    def assembled(self, tensor: Tensor) -> Tensor:
        """Concatenate a loop's result from its rows, which spares a copy in every iteration."""
        parts = []
        runs = groupby(enumerate(self._rows.get(tensor, ())), lambda r: (r[1][0], r[1][1] - r[0]))
        for (source, shift), run in runs:
            places = [place for place, _ in run]
            parts.append(self._b.sliced(source, 0, places[0] + shift, len(places)))
        return self._b.concatenated(parts, 0) if parts else tensor

    def _passed(self, argument: Tensor, parameter: Tensor) -> Tensor:
        """Return the argument as the callee sees it: a call copies bytes, whatever they mean."""
        if argument.type != parameter.type:
            raise Decline
        if argument.size == parameter.size:
            argument = self._b.reshaped(argument, parameter.shape)
        if parameter.quantization and affine(argument) != affine(parameter):
            return self._b.relabelled(argument, parameter.quantization)
        return argument

    def _require_copyable(self, graph: Graph) -> None:
        """Decline a subgraph whose shapes are unknown, or whose operators may keep state."""
        failed = nodes_with(graph, graph.findings_of(Verdict.UNSUPPORTED))
        for node in graph.nodes[0]:
            keeps_state = node.operator.opcode in (Op.CUSTOM, Op.CALL_ONCE)
            if node in failed or keeps_state or node.operator.intermediates:
                raise Decline

    def _weight(self, tensor: Tensor) -> Tensor:
        if tensor not in self._weights:
            self._weights[tensor] = self._b.editor.tensor(tensor, data=tensor.data)
        return self._weights[tensor]

    def _emit(self, node: Node, operands: list[Tensor | None]) -> list[Tensor]:
        if node.operator.opcode == Op.CONCATENATION and node.output.size:
            operands = [part for part in operands if part and part.size]
        copy = replace(node.operator, index=self._b.node.operator.index)
        results = self._b.add(OpCall(copy.opcode, tuple(operands), tuple(node.outputs), {}, copy))
        if results and (rows := self._rows_made(node, list(filter(None, operands)))):
            self._rows[results[0]] = rows
        return results

    def _rows_made(self, node: Node, operands: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
        """Return the rows of the output, if the node only selects whole rows of its operands.

        That is how a converted RNN collects its outputs: it rebuilds the whole sequence each step.
        """

        def rows(tensor: Tensor) -> list[tuple[Tensor, int]]:
            return self._rows.get(tensor) or [(tensor, row) for row in range(tensor.shape[0])]

        def has_same_rows(tensor: Tensor) -> bool:
            alike = tensor.shape[1:] == shape[1:] and affine(tensor) == affine(node.output)
            return alike and bool(tensor.shape)

        opcode, shape = node.operator.opcode, node.output.shape
        if not (shape and node.data_positions and has_same_rows(operands[0])):
            return []
        if opcode == Op.CONCATENATION and all(map(has_same_rows, operands)):
            return [row for part in operands for row in rows(part)]
        if opcode == Op.SLICE and (begin := node.known(1)) is not None:
            return rows(operands[0])[begin[0] : begin[0] + shape[0]]
        if opcode == Op.DYNAMIC_UPDATE_SLICE and (begin := node.known(2)) is not None:
            old, new = rows(operands[0]), rows(operands[1]) if has_same_rows(operands[1]) else []
            start = min(max(int(begin[0]), 0), len(old) - len(new))
            return new and old[:start] + new + old[start + len(new) :]
        return []
