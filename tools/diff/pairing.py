"""Which tensor of one model stands for which of the other."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from microtwin.schema import Tensor, UsageError, squeezed
from microtwin.tools.common.layers import CONVERSIONS, LayerTensor, Outline, match_layers


@dataclass(frozen=True, slots=True, eq=False)
class Pair:
    old: LayerTensor
    new: LayerTensor
    tensors: tuple[Tensor, Tensor]
    """Where each side's values are read: after a QUANTIZE that only that side has, if any."""
    follows_unmatched: bool


@dataclass(frozen=True, slots=True)
class Pairing:
    pairs: tuple[Pair, ...]
    """The pairs, in the second model's order."""
    unmatched: tuple[int, int]


def pair_up(old: Outline, new: Outline) -> Pairing:
    """Pair the inputs and outputs by position, and the other layers as a golden's are paired."""
    matched = [
        (old.layers[number], layer)
        for number, layer in match_layers(old, new).items()
        if squeezed(old.layers[number].tensor.shape) == squeezed(layer.tensor.shape)
    ]
    couples = [*matched, *_ports(old, new)]
    first, second = (
        _Side(model, {couple[side].tensor.index for couple in couples})
        for side, model in enumerate((old, new))
    )
    counterparts: dict[int, tuple[LayerTensor, LayerTensor]] = {}
    for ours, theirs in couples:
        known = counterparts.get(theirs.tensor.index)
        # Before a last DEQUANTIZE, the values still show their range.
        if not (known and ours.opcode == "DEQUANTIZE" and known[0].tensor.index in ours.sources):
            counterparts[theirs.tensor.index] = ours, theirs
    pairs = (
        Pair(
            ours,
            theirs,
            (first.as_read(ours), second.as_read(theirs)),
            first.follows_unmatched(ours) or second.follows_unmatched(theirs),
        )
        for ours, theirs in counterparts.values()
    )
    ordered = sorted(pairs, key=lambda p: -1 if p.new.operator is None else p.new.operator)
    return Pairing(tuple(ordered), (first.unmatched, second.unmatched))


def _ports(old: Outline, new: Outline) -> Iterator[tuple[LayerTensor, LayerTensor]]:
    for what, ours, theirs in (
        ("take", old.inputs, new.inputs),
        ("give", old.outputs, new.outputs),
    ):
        if [x.tensor.size for x in ours] != [x.tensor.size for x in theirs]:
            shapes = (", ".join(x.tensor.describe() for x in side) for side in (ours, theirs))
            raise UsageError(f"the models {what} different tensors: {' against '.join(shapes)}")
        yield from zip(ours, theirs, strict=True)


class _Side:
    def __init__(self, model: Outline, paired: set[int]) -> None:
        self._paired = paired
        self._outputs = {layer.tensor.index for layer in model.outputs}
        self.unmatched = sum(layer.tensor.index not in paired for layer in model.layers)
        self._readers: dict[int, list[LayerTensor]] = defaultdict(list)
        self._unknown: set[int] = set()
        """Tensors with the errors of unmatched layers. Conversions and constants add none."""
        varying = {layer.tensor.index for layer in model.inputs}
        for layer in model.layers:
            for source in layer.sources:
                self._readers[source].append(layer)
            if layer.opcode != "SHAPE" and varying.intersection(layer.sources):
                varying.add(index := layer.tensor.index)
                computes = layer.opcode not in CONVERSIONS or self.follows_unmatched(layer)
                if index not in paired and computes:
                    self._unknown.add(index)

    def follows_unmatched(self, layer: LayerTensor) -> bool:
        return not self._unknown.isdisjoint(layer.sources)

    def as_read(self, layer: LayerTensor) -> Tensor:
        readers = self._readers[layer.tensor.index]
        if len(readers) != 1 or layer.tensor.index in self._outputs:
            return layer.tensor
        converts = readers[0].opcode == "QUANTIZE" and readers[0].tensor.index not in self._paired
        return readers[0].tensor if converts else layer.tensor
