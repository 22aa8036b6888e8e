"""A model's layers, and finding the same layer in another version of the model."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from microtwin.interpreter import Interpreter
from microtwin.passes.planning import recorded_origins
from microtwin.schema import ABSENT, Model, Op, Operator, Subgraph, Tensor, squeezed

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_FUSABLE = ("RELU", "RELU6", "RELU_N1_TO_1", "MAXIMUM", "MINIMUM", "ADD", "SUB", "MUL", "DIV")


@dataclass(frozen=True, slots=True, eq=False)
class LayerTensor:
    """A tensor and the operator that writes it. A model's input has no operator."""

    tensor: Tensor
    operator: int | None = None
    opcode: str | None = None
    position: int = 0
    """The tensor's position among the operator's outputs."""
    sources: tuple[int, ...] = ()
    """The operator's inputs that are neither constants nor variables."""
    constants: int = 0
    """The CRC-32 of the operator's constant inputs."""


@dataclass(frozen=True, slots=True)
class Outline:
    """What is needed of a subgraph to line it up with another."""

    inputs: tuple[LayerTensor, ...]
    layers: tuple[LayerTensor, ...]
    outputs: tuple[LayerTensor, ...]
    origins: Mapping[int, int] = field(default_factory=dict)
    """For a split model, {tensor: its index in the original} of the tensors that both have."""

    def origin(self, layer: LayerTensor) -> int | None:
        """Return the tensor's index before any splitting; None for a tile or a channel group."""
        return self.origins.get(layer.tensor.index) if self.origins else layer.tensor.index


def outline_of_model(model: Model, entry: int = 0) -> Outline:
    subgraph = model.subgraphs[entry]
    layers = {
        layer.tensor.index: layer
        for operator in subgraph.operators
        if operator.opcode != Op.VAR_HANDLE
        for layer in _layers_of(subgraph, operator)
    }
    tensors = subgraph.tensors
    return Outline(
        tuple(LayerTensor(tensors[index]) for index in subgraph.inputs),
        tuple(layers.values()),
        tuple(layers.get(index) or LayerTensor(tensors[index]) for index in subgraph.outputs),
        {} if entry else recorded_origins(model),
    )


def outline_of(interpreter: Interpreter) -> Outline:
    return outline_of_model(interpreter.graph.model, interpreter.graph.entry)


def _layers_of(subgraph: Subgraph, operator: Operator) -> list[LayerTensor]:
    sources, constants = [], 0
    for tensor in (subgraph.tensors[index] for index in operator.inputs if index != ABSENT):
        if tensor.data is not None:
            constants = zlib.crc32(tensor.data, constants)
        elif not tensor.is_variable:
            sources.append(tensor.index)
    outputs = (subgraph.tensors[index] for index in operator.outputs)
    return [
        LayerTensor(tensor, operator.index, operator.name, position, tuple(sources), constants)
        for position, tensor in enumerate(outputs)
        if tensor.type != "resource"
    ]


def match_layers(old: Outline, new: Outline) -> dict[int, LayerTensor]:
    """Return the new layer for each old one that has a counterpart, by position in `old.layers`.

    Converters drop, repeat and renumber names, so where both graphs have the same wiring, the
    wiring decides. Otherwise unique names are the anchors, and the wiring fills the gaps. A
    layer of another shape is then not a counterpart, but a tile or a step that a rewrite made.
    """
    wired = _follow_wiring(old, new)
    paired = sum(old.layers[number].opcode not in CONVERSIONS for number in wired)
    if all(paired == sum(x.opcode not in CONVERSIONS for x in side.layers) for side in (old, new)):
        return wired
    if survivors := _follow_origins(old, new):
        return survivors
    names = _uniquely_named(new.layers)
    namesakes = {name: names[name] for name in _uniquely_named(old.layers) if name in names}
    return {
        number: layer
        for number, layer in _follow_wiring(old, new, namesakes).items()
        if squeezed(old.layers[number].tensor.shape) == squeezed(layer.tensor.shape)
    }


def _follow_origins(old: Outline, new: Outline) -> dict[int, LayerTensor]:
    """Pair the layers that a split kept whole, if one model is the other's split."""
    if not (old.origins or new.origins):
        return {}
    if list(map(old.origin, old.outputs)) != list(map(new.origin, new.outputs)):
        return {}  # The tensors were renumbered before the split, as by a repair.
    before, after = (
        {
            origin: (number, layer)
            for number, layer in enumerate(side.layers)
            if (origin := side.origin(layer)) is not None
        }
        for side in (old, new)
    )
    pairs = [(*before[origin], after[origin][1]) for origin in before if origin in after]
    alike = all(a.tensor.describe() == b.tensor.describe() for _, a, b in pairs)
    return {number: layer for number, _, layer in pairs if alike}


def _uniquely_named(layers: Sequence[LayerTensor]) -> dict[str, LayerTensor]:
    counts = Counter(layer.tensor.name for layer in layers)
    return {x.tensor.name: x for x in layers if x.tensor.name and counts[x.tensor.name] == 1}


def _follow_wiring(
    old: Outline, new: Outline, namesakes: dict[str, LayerTensor] | None = None
) -> dict[int, LayerTensor]:
    """Pair layers that read paired tensors. `namesakes` is given if the graphs differ."""
    ours, theirs = ({} if namesakes is None else _followers(side) for side in (old, new))
    namesakes = namesakes or {}
    old_unconverted, new_unconverted = _before_conversions(old), _before_conversions(new)
    readers: dict[object, list[LayerTensor]] = defaultdict(list)
    for layer in new.layers:
        readers[layer.opcode, layer.position, _wiring(layer, new_unconverted)].append(layer)
    anchors = {
        number: namesake
        for number, layer in enumerate(old.layers)
        if (namesake := namesakes.get(layer.tensor.name)) and namesake.opcode == layer.opcode
    }
    taken = set(anchors.values())
    counterparts = {
        a.tensor.index: b.tensor.index for a, b in zip(old.inputs, new.inputs, strict=False)
    }
    matches = {}
    for number, layer in enumerate(old.layers):
        match = anchors.get(number)
        if match is None:
            wiring = tuple(counterparts.get(index) for index in _wiring(layer, old_unconverted))
            namesake = namesakes.get(layer.tensor.name)
            match = _closest(layer, readers.get((layer.opcode, layer.position, wiring), ()), taken)
            if match and ours.get(layer.tensor.index) != theirs.get(match.tensor.index):
                match = None  # One of them has an activation fused in, so they hold other values.
            match = match or (None if namesake in taken else namesake)
        if match is not None:
            matches[number] = match
            taken.add(match)
            if match.tensor.index in new_unconverted:
                counterparts[layer.tensor.index] = new_unconverted[match.tensor.index]
    return matches


def _followers(model: Outline) -> dict[int, set[str | None]]:
    """Return for each tensor the operators that a rewrite could fuse into its writer."""
    found: dict[int, set[str | None]] = defaultdict(set)
    for layer in model.layers:
        if len(layer.sources) == 1 and layer.opcode in _FUSABLE:
            found[layer.sources[0]].add(layer.opcode)
    return found


def _closest(
    layer: LayerTensor, candidates: Sequence[LayerTensor], taken: set[LayerTensor]
) -> LayerTensor | None:
    """Tell apart operators of one kind that read the same tensors."""
    return max(
        (candidate for candidate in candidates if candidate not in taken),
        key=lambda candidate: (
            candidate.tensor.name == layer.tensor.name,
            candidate.constants == layer.constants,
            candidate.tensor.shape == layer.tensor.shape,
            candidate.tensor.index == layer.tensor.index,
        ),
        default=None,
    )


def _wiring(layer: LayerTensor, unconverted: dict[int, int]) -> tuple[int, ...]:
    return tuple(unconverted[index] for index in layer.sources if index in unconverted)


def _before_conversions(model: Outline) -> dict[int, int]:
    """Return each computed tensor as it was before any conversion, leaving out constants."""
    unconverted = {layer.tensor.index: layer.tensor.index for layer in model.inputs}
    for layer in model.layers:
        if layer.opcode not in CONVERSIONS:
            unconverted[layer.tensor.index] = layer.tensor.index
        elif wiring := _wiring(layer, unconverted):
            unconverted[layer.tensor.index] = wiring[0]
    return unconverted
