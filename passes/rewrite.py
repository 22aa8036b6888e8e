"""The pass interface. A pass is a function from a `Model` to a `Rewrite`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from microtwin.schema import NOWHERE, Editor, Location, Model, Origins


@dataclass(frozen=True, slots=True)
class Change:
    """One thing that a pass did."""

    name: str
    """A stable identifier, such as "strip-names"."""
    description: str
    location: Location = NOWHERE
    """In the old model."""


@dataclass(frozen=True, slots=True)
class Rewrite:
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
        """This, and a rewrite that was made of its model."""
        changes = (replace(c, location=self.trace(c.location)) for c in later.changes)
        return Rewrite(later.model, self.origins.then(later.origins), (*self.changes, *changes))

    def trace(self, where: Location) -> Location:
        """A place in the new model, with the old one's indices. `opcode` stays the new one's."""
        if where.subgraph is None:
            return where
        operators = self.origins.operators[where.subgraph]
        tensors = self.origins.tensors[where.subgraph]
        return replace(
            where,
            operator=None if where.operator is None else operators[where.operator],
            tensor=None if where.tensor is None else tensors[where.tensor],
        )
