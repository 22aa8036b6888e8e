"""Putting the chosen programs into the model."""

from collections.abc import Hashable, Iterable, Sequence

from microtwin.passes.planning.planner import REORDERED
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.passes.splitting.calls import NEW
from microtwin.passes.splitting.channels import Groups
from microtwin.passes.splitting.network import Network
from microtwin.passes.splitting.options import Option
from microtwin.passes.splitting.steps import Program
from microtwin.passes.splitting.stripes import Stripes
from microtwin.schema import Editor, SubgraphEditor, Tensor

REWRITES = _STRIPES, _GROUPS, _FOLD = "stripes", "channel-groups", "fold-pad"
"""The names of its changes."""


def build(base: Rewrite, network: Network, options: Sequence[Option]) -> Rewrite:
    """`base` leads from the user's model to the network's."""
    model = network.graph.stored_model
    editor = Editor(model)
    editor.main.reorder(network.order)
    constants: dict[Hashable, Tensor] = {}
    changes = [REORDERED] if network.is_reordered else []
    for option in options:
        assert not isinstance(option.recipe, int)
        nodes = [node for layer in option.explorer.region.layers for node in layer.nodes]
        with editor.main.replacing(*(node.operator for node in nodes)):
            _write(option.explorer.program(option.recipe)[0], editor.main, constants)
        name, description = _describe(
            option.recipe, {base.trace(node.location()).operator or 0 for node in nodes}
        )
        changes.append(Change(name, description, nodes[0].location()))
    return base.then(lambda _: Rewrite.of(editor, changes))


def _write(program: Program, editor: SubgraphEditor, constants: dict[Hashable, Tensor]) -> None:
    def stored(constant: Tensor) -> Tensor:
        if constant.index != NEW:
            return constant
        scales = constant.quantization and constant.quantization.scales.tobytes()
        key = constant.type, constant.shape, bytes(constant.data or b""), scales
        if key not in constants:
            constants[key] = editor.tensor(constant, data=constant.data)
        return constants[key]

    tensors = {part: part.tensor for part in (*program.inputs, *program.outputs)}
    for call, _, reads, result, _ in program.steps:
        sources = (tensors[part] for part in reads)
        inputs = [t and (next(sources) if t.data is None else stored(t)) for t in call.operands]
        if result not in tensors:
            tensors[result] = editor.tensor(call.result)
        if call.original:
            editor.copy(call.original, inputs, [tensors[result]], **call.options)
        else:
            editor.add(call.opcode, inputs, [tensors[result]], **call.options)


def _describe(recipe: Stripes | Groups, operators: Iterable[int]) -> tuple[str, str]:
    first, *others = sorted(operators)
    layers = f"operators {first} to {others[-1]}" if others else f"operator {first}"
    if isinstance(recipe, Stripes):
        return _STRIPES, f"{layers} in {len(recipe.cuts) + 1} stripes of rows"
    if recipe.count > 1:
        return _GROUPS, f"{layers} in {recipe.count} groups of channels"
    return _FOLD, f"{layers} as one, without the PAD"
