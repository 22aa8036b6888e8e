"""A model's layers, and finding the same layer in another version of the model."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from microtwin.schema import Op, Operator, Subgraph, Tensor
from microtwin.schema.model import ABSENT

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """A tensor and the operator that writes it. A model's input has no operator."""

    tensor: Tensor
    operator: int | None = None
    opcode: str | None = None
    position: int = 0
    """Among the operator's outputs."""
    sources: tuple[int, ...] = ()
    """The operator's inputs that are neither constants nor variables."""
    constants: int = 0
    """The CRC-32 of the operator's constant inputs."""


@dataclass(frozen=True, slots=True)
class Outline:
    """What is needed of a subgraph to line it up with another."""

    inputs: tuple[Layer, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Layer, ...]


def outline(subgraph: Subgraph) -> Outline:
    layers = {
        layer.tensor.index: layer
        for operator in subgraph.operators
        if operator.opcode != Op.VAR_HANDLE
        for layer in _layers_of(subgraph, operator)
    }
    tensors = subgraph.tensors
    return Outline(
        tuple(Layer(tensors[index]) for index in subgraph.inputs),
        tuple(layers.values()),
        tuple(layers.get(index) or Layer(tensors[index]) for index in subgraph.outputs),
    )


def _layers_of(subgraph: Subgraph, operator: Operator) -> list[Layer]:
    sources, constants = [], 0
    for tensor in (subgraph.tensors[index] for index in operator.inputs if index != ABSENT):
        if tensor.data is not None:
            constants = zlib.crc32(tensor.data, constants)
        elif not tensor.is_variable:
            sources.append(tensor.index)
    outputs = (subgraph.tensors[index] for index in operator.outputs)
    return [
        Layer(tensor, operator.index, operator.name, position, tuple(sources), constants)
        for position, tensor in enumerate(outputs)
        if tensor.type != "resource"
    ]


def match_layers(old: Outline, new: Outline) -> dict[int, Layer]:
    """The new layer for each old one that has a counterpart, by position in `old.layers`.

    Converters drop, repeat and renumber names, so where both graphs have the same wiring, the
    wiring decides. Otherwise unique names are the anchors, and the wiring fills the gaps.
    """
    wired = _follow_wiring(old, new, namesakes={})
    paired = sum(old.layers[number].opcode not in CONVERSIONS for number in wired)
    if all(paired == sum(x.opcode not in CONVERSIONS for x in side.layers) for side in (old, new)):
        return wired
    names = _uniquely_named(new.layers)
    namesakes = {name: names[name] for name in _uniquely_named(old.layers) if name in names}
    return _follow_wiring(old, new, namesakes)


def _uniquely_named(layers: Sequence[Layer]) -> dict[str, Layer]:
    counts = Counter(layer.tensor.name for layer in layers)
    return {x.tensor.name: x for x in layers if x.tensor.name and counts[x.tensor.name] == 1}


def _follow_wiring(old: Outline, new: Outline, namesakes: dict[str, Layer]) -> dict[int, Layer]:
    old_origins, new_origins = _origins(old), _origins(new)
    readers: dict[object, list[Layer]] = defaultdict(list)
    for layer in new.layers:
        readers[layer.opcode, layer.position, _wiring(layer, new_origins)].append(layer)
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
            wiring = tuple(counterparts.get(index) for index in _wiring(layer, old_origins))
            namesake = namesakes.get(layer.tensor.name)
            match = _closest(layer, readers.get((layer.opcode, layer.position, wiring), ()), taken)
            match = match or (None if namesake in taken else namesake)
        if match is not None:
            matches[number] = match
            taken.add(match)
            if match.tensor.index in new_origins:
                counterparts[layer.tensor.index] = new_origins[match.tensor.index]
    return matches


def _closest(layer: Layer, candidates: Sequence[Layer], taken: set[Layer]) -> Layer | None:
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


def _wiring(layer: Layer, origins: dict[int, int]) -> tuple[int, ...]:
    return tuple(origins[index] for index in layer.sources if index in origins)


def _origins(model: Outline) -> dict[int, int]:
    """Each computed tensor as it was before any conversion. Converted constants are left out."""
    origins = {layer.tensor.index: layer.tensor.index for layer in model.inputs}
    for layer in model.layers:
        if layer.opcode not in CONVERSIONS:
            origins[layer.tensor.index] = layer.tensor.index
        elif wiring := _wiring(layer, origins):
            origins[layer.tensor.index] = wiring[0]
    return origins
