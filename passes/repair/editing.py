"""One round of repairs: an edit of a graph, which knows the findings that it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from microtwin.interpreter import Cause, Finding, Graph
from microtwin.passes.builder import GraphEdit


class RepairEdit(GraphEdit):
    def __init__(
        self, graph: Graph, findings: Sequence[Finding], store_shapes: bool = True
    ) -> None:
        super().__init__(graph)
        self.stale = [f for f in findings if store_shapes and self._is_stale(f)]
        """The findings that storing the inferred shapes removes."""
        if store_shapes:
            self.store_shapes({(f.location.subgraph, f.location.tensor) for f in self.stale})

    def _is_stale(self, finding: Finding) -> bool:
        subgraph, index = finding.location.subgraph, finding.location.tensor
        if finding.cause != Cause.SHAPE or subgraph is None or index is None:
            return False
        stored = self.graph.stored_model.subgraphs[subgraph].tensors[index]
        return stored.shape != self.graph.tensors[subgraph][index].shape


@dataclass(frozen=True, slots=True)
class ModelRule:
    """A repair that is not confined to one node. It returns the findings that it answered."""

    apply: Callable[[RepairEdit, Sequence[Finding]], Sequence[Finding]]
