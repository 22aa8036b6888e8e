"""The pass interface. A pass is a function from a `Model` to a `Rewrite`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from microtwin.interpreter import Finding, Graph, Node
from microtwin.schema import NOWHERE, Editor, Location, Model, Origins


@dataclass(frozen=True, slots=True)
class Change:
    """One thing that a pass did."""

    name: str
    """A stable identifier, such as "strip-names"."""
    description: str
    location: Location = NOWHERE
    """The place in the old model."""


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A new model, where its parts came from, and what was done."""

    model: Model
    origins: Origins
    changes: tuple[Change, ...] = ()

    @classmethod
    def unchanged(cls, model: Model) -> "Rewrite":
        return cls(model, Origins.identity(model))

    @classmethod
    def of(cls, editor: Editor, changes: Iterable[Change] = ()) -> "Rewrite":
        return cls(*editor.finish(), tuple(changes))

    def then(self, rewrite: "Callable[[Model], Rewrite]") -> "Rewrite":
        """Apply another pass. Origins and changes still speak of the first model."""
        return self.followed_by(rewrite(self.model))

    def followed_by(self, later: "Rewrite") -> "Rewrite":
        """Chain this rewrite with one that was made of its model."""
        changes = (replace(c, location=self.trace(c.location)) for c in later.changes)
        return Rewrite(later.model, self.origins.then(later.origins), (*self.changes, *changes))

    def trace(self, where: Location) -> Location:
        """Return a place in the new model with the old one's indices, but the new one's opcode."""
        if where.subgraph is None:
            return where
        operators = self.origins.operators[where.subgraph]
        tensors = self.origins.tensors[where.subgraph]
        return replace(
            where,
            operator=None if where.operator is None else operators[where.operator],
            tensor=None if where.tensor is None else tensors[where.tensor],
        )


def nodes_with(graph: Graph, findings: Iterable[Finding]) -> set[Node]:
    """Return the nodes that these findings are about."""
    places = (finding.location for finding in findings)
    return {graph.nodes[p.subgraph or 0][p.operator] for p in places if p.operator is not None}
