"""The list of simplifications, and sweeping a graph with them until none applies."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from microtwin.interpreter import Cause, Graph, Verdict
from microtwin.passes.builder import GraphEdit, Rule, graph_like
from microtwin.passes.inlining import inline_composite, unroll_loop
from microtwin.passes.rewrite import Change, Rewrite, nodes_with
from microtwin.passes.simplify import layouts, rules
from microtwin.schema import DEFAULT_LIMITS, Limits, Model

_MOST_ROUNDS = 32

Place = tuple[int, int]
"""The indices of a subgraph and of one of its operators."""


class Simplification(NamedTuple):
    name: str
    action: str
    """What it does, as a phrase that follows "can"."""
    rule: Rule


INLINE = Simplification("inline", "inline composite operators", inline_composite)
UNROLL = Simplification("unroll", "unroll loops", unroll_loop)
SIMPLIFICATIONS = (
    Simplification("dead-operators", "drop operators whose results are unused", rules.drop_dead),
    Simplification("constants", "compute constants once", rules.fold_constant),
    Simplification("fuse-activation", "fuse activations into layers", rules.fuse_activation),
    Simplification("layout", "cancel transposes and reshapes", layouts.merge_moves),
    Simplification("layout", "cancel transposes and reshapes", layouts.cancel_around),
    Simplification("layout", "cancel transposes and reshapes", layouts.reduce_untransposed),
    Simplification("pool-first", "pool before RELU", rules.pool_first),
    Simplification("same-padding", "fold PAD into SAME padding", rules.fold_pad),
)


@dataclass(frozen=True, slots=True, eq=False)
class Simplified:
    """A graph, and how it came from the original."""

    graph: Graph
    rewrite: Rewrite
    kept: frozenset[int] = frozenset()
    """The tensors of the main subgraph that must survive."""
    done: tuple[tuple[Simplification, Sequence[Place]], ...] = ()
    """Each sweep so far, with the places where it applied."""

    @classmethod
    def of(cls, graph: Graph, kept: frozenset[int] = frozenset()) -> "Simplified":
        return cls(graph, Rewrite.unchanged(graph.stored_model), kept)

    def swept(self, step: Simplification, only: Collection[Place] | None = None) -> "Simplified":
        """Apply one simplification wherever it can, or at these places. Return self if nowhere."""
        graph, edit = self.graph, GraphEdit(self.graph, self.kept)
        edit.store_shapes()
        # Where TFLM does not compute what an operator means, merging it would change the result.
        wrong = (f for f in graph.findings_of(Verdict.TFLM_MISBEHAVES) if f.cause != Cause.SHAPE)
        edit.taken |= nodes_with(graph, wrong)
        # A rule may move a node later, when a variable that it reads has changed.
        edit.taken |= {n for n in graph.all_nodes if any(t.is_variable for t in n.inputs)}
        nodes = {(node.subgraph, node.operator.index): node for node in graph.all_nodes}
        wanted = nodes if only is None else sorted(only)
        places = [place for place in wanted if edit.rewrite(nodes[place], step.rule)]
        if not places:
            return self
        later = edit.finish()
        new, surviving = graph_like(graph, later.model), later.origins.surviving()
        kept = frozenset(surviving[index] for index in self.kept if index in surviving)
        return Simplified(new, self.rewrite.followed_by(later), kept, (*self.done, (step, places)))

    def reported(self) -> Rewrite:
        """Return the rewrite, with one change for each kind of simplification."""
        counts: Counter[tuple[str, str]] = Counter()
        for step, places in self.done:
            counts[step.name, step.action] += len(places)
        changes = (
            Change(name, f"{action}: {count:,} {'place' if count == 1 else 'places'}")
            for (name, action), count in counts.items()
        )
        return replace(self.rewrite, changes=tuple(changes))


def until_stable(
    start: Simplified,
    steps: Sequence[Simplification],
    sweep: Callable[[Simplified, Simplification], Simplified] = Simplified.swept,
) -> Simplified:
    """Sweep with each step in turn until none changes the graph."""
    for _ in range(_MOST_ROUNDS):
        before = start
        for step in steps:
            start = sweep(start, step)
        if start is before:
            break
    return start


def simplify_model(
    model: Model, *, unroll: bool = False, arithmetic: str = "tflm", limits: Limits = DEFAULT_LIMITS
) -> Rewrite:
    """Make the exact simplifications that need no device, and with `unroll` unroll loops too.

    The rewrite's origins say which of the original's tensors each surviving one is.
    """
    start = Simplified.of(Graph(model, arithmetic=arithmetic, limits=limits))
    return until_stable(start, [INLINE, *[UNROLL] * unroll, *SIMPLIFICATIONS]).reported()
