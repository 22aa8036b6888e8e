"""One round of repairs: an edit of a configured model."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from microtwin.interpreter import Cause, Finding, Graph, Node, Verdict
from microtwin.schema import Editor, Op, Tensor, squeezed

RESHAPES = (Op.RESHAPE, Op.EXPAND_DIMS, Op.SQUEEZE)


class Round:
    """One edit of a configured model. It stores the shapes that configuring inferred."""

    def __init__(
        self, graph: Graph, findings: Sequence[Finding], store_shapes: bool = True
    ) -> None:
        self.graph, self.stores_shapes = graph, store_shapes
        self.editor = Editor(graph.stored_model)
        unsupported = map(self.node_of, graph.findings_of(Verdict.UNSUPPORTED))
        self.taken = set(filter(None, unsupported))
        """The nodes to leave alone: those replaced, and those that microtwin cannot run."""
        self.readers: dict[tuple[int, int], list[Node]] = defaultdict(list)
        self.reshaped_from: dict[tuple[int, int], Tensor] = {}
        """The input of the reshape that writes a tensor."""
        for node in graph.all_nodes:
            # A variable may change before a later operator reads it.
            if (
                node.operator.opcode in RESHAPES
                and node.outputs
                and (source := node.optional_input(0))
                and not source.is_variable
            ):
                self.reshaped_from[node.subgraph, node.output.index] = source
            for tensor in node.inputs:
                self.readers[node.subgraph, tensor.index].append(node)
        self.opcodes = {node.operator.opcode for node in graph.all_nodes}
        self.stale: list[Finding] = []
        """The findings that storing the shapes removes."""
        if store_shapes:
            self.stale = [f for f in findings if f.cause == Cause.SHAPE and self._is_stale(f)]
            self._store_shapes()

    def node_of(self, finding: Finding) -> Node | None:
        where = finding.location
        if where.subgraph is None or where.operator is None:
            return None
        return self.graph.nodes[where.subgraph][where.operator]

    def drop_unread(self) -> None:
        """Remove the folded operators and the reshapes whose results have no reader."""
        for subgraph, nodes in zip(self.editor.subgraphs, self.graph.nodes, strict=True):
            read, needed = set(subgraph.outputs), set()
            for op in reversed(subgraph.operators):
                folded = nodes[op.index].folded and nodes[op.index] not in self.taken
                if not (folded or op.opcode in RESHAPES) or not read.isdisjoint(op.outputs):
                    needed.add(op)
                    read.update(op.inputs)
            subgraph.retain(needed)

    def _is_stale(self, finding: Finding) -> bool:
        subgraph, index = finding.location.subgraph, finding.location.tensor
        if subgraph is None or index is None:
            return False
        stored = self.graph.stored_model.subgraphs[subgraph].tensors[index]
        return stored.shape != self.graph.tensors[subgraph][index].shape

    def _store_shapes(self) -> None:
        named = {(f.location.subgraph, f.location.tensor) for f in self.stale}
        for subgraph, tensors in zip(self.editor.subgraphs, self.graph.tensors, strict=True):
            for stored, inferred in zip(subgraph.old.tensors, tensors, strict=True):
                # An output keeps its axes of length 1 as the firmware knows them, if TFLM allows.
                stays = stored.shape == inferred.shape or (
                    stored.index in subgraph.outputs
                    and stored.shape
                    and squeezed(stored.shape) == squeezed(inferred.shape)
                    and (subgraph.old.index, stored.index) not in named
                )
                if not stays:
                    subgraph.update(stored, shape=inferred.shape, shape_signature=None)


Apply = Callable[[Round, Sequence[Finding]], Sequence[Finding]]
"""Edits the model for some of the findings, and returns those."""
