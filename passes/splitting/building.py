"""Putting the chosen programs into the model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from microtwin.interpreter import Node
from microtwin.passes.builder import GraphBuilder, GraphEdit
from microtwin.passes.planning.planner import REORDERED
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.passes.splitting.channels import Groups
from microtwin.passes.splitting.network import Network
from microtwin.passes.splitting.options import Option
from microtwin.passes.splitting.steps import Program
from microtwin.passes.splitting.stripes import Stripes

REWRITES = _STRIPES, _GROUPS, _FOLD = "stripes", "channel-groups", "fold-pad"
"""The names of its changes."""


def build(base: Rewrite, network: Network, options: Sequence[Option]) -> Rewrite:
    """`base` leads from the user's model to the network's."""
    edit = GraphEdit(network.graph, network.lasting)
    edit.editor.main.reorder(network.order)
    changes = [REORDERED] if network.is_reordered else []
    for option in options:
        assert not isinstance(option.recipe, int)
        nodes = list(
            dict.fromkeys(n for layer in option.explorer.region.layers for n in layer.nodes)
        )
        _write(option.explorer.program(option.recipe)[0], GraphBuilder(edit, nodes[-1]), nodes[:-1])
        name, description = _describe(
            option.recipe, {base.trace(node.location()).operator or 0 for node in nodes}
        )
        changes.append(Change(name, description, nodes[0].location()))
    return base.followed_by(edit.finish(changes))


def _write(program: Program, b: GraphBuilder, others: list[Node]) -> None:
    tensors = {part: part.tensor for part in program.inputs}
    for call, _, reads, result, _ in program.steps:
        sources = (tensors[part] for part in reads)
        operands = tuple(t and (next(sources) if t.data is None else t) for t in call.operands)
        tensors[result] = b.add(replace(call, operands=operands))
    b.absorbed = others
    b.commit([tensors[part] for part in program.outputs], [part.tensor for part in program.outputs])


def _describe(recipe: Stripes | Groups, operators: Iterable[int]) -> tuple[str, str]:
    first, *others = sorted(operators)
    layers = f"operators {first} to {others[-1]}" if others else f"operator {first}"
    if isinstance(recipe, Stripes):
        return _STRIPES, f"{layers} in {len(recipe.cuts) + 1} stripes of rows"
    if recipe.count > 1:
        return _GROUPS, f"{layers} in {recipe.count} groups of channels"
    return _FOLD, f"{layers} as one, without the PAD"
