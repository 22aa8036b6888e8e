"""Which tensor of one model stands for which of the other."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from microtwin.interpreter import Interpreter
from microtwin.passes.quantizing import equalized_tensors
from microtwin.schema import Model, Tensor, UsageError, squeezed
from microtwin.tools.common import layers
from microtwin.tools.common.layers import CONVERSIONS, LayerTensor, Outline


@dataclass(frozen=True, slots=True, eq=False)
class Pair:
    layer: LayerTensor
    """The second model's layer."""
    tensors: tuple[Tensor, Tensor]
    """Where each side's values are read: after a QUANTIZE that only that side has, if any."""
    follows_unmatched: bool


def pair_up(first: Interpreter, second: Interpreter) -> tuple[list[Pair], tuple[int, int]]:
    """Return the pairs in the second model's order, and how many layers of each have none.

    Inputs and outputs are paired by position, and the other layers as a golden's are.
    """
    old, new = layers.outline_of(first), layers.outline_of(second)
    matched = [
        (old.layers[number], layer)
        for number, layer in layers.match_layers(old, new).items()
        if squeezed(old.layers[number].tensor.shape) == squeezed(layer.tensor.shape)
    ]
    couples = [*matched, *_ports(old, new)]
    old_side = _Side(old, {ours.tensor.index for ours, _ in couples}, first.graph.model)
    new_side = _Side(new, {theirs.tensor.index for _, theirs in couples}, second.graph.model)
    counterparts: dict[int, tuple[LayerTensor, LayerTensor]] = {}
    for ours, theirs in couples:
        known = counterparts.get(theirs.tensor.index)
        # Before a last DEQUANTIZE, the values still show their range.
        if not (known and ours.opcode == "DEQUANTIZE" and known[0].tensor.index in ours.sources):
            counterparts[theirs.tensor.index] = ours, theirs
    pairs = []
    for ours, theirs in counterparts.values():
        follows = old_side.follows_unmatched(ours) or new_side.follows_unmatched(theirs)
        pairs.append(Pair(theirs, (old_side.as_read(ours), new_side.as_read(theirs)), follows))
    pairs.sort(key=lambda pair: -1 if pair.layer.operator is None else pair.layer.operator)
    return pairs, (old_side.unmatched, new_side.unmatched)


def _ports(old: Outline, new: Outline) -> Iterator[tuple[LayerTensor, LayerTensor]]:
    ports = ("take", old.inputs, new.inputs), ("give", old.outputs, new.outputs)
    for what, ours, theirs in ports:
        if [x.tensor.size for x in ours] != [x.tensor.size for x in theirs]:
            shapes = (", ".join(x.tensor.describe() for x in side) for side in (ours, theirs))
            raise UsageError(f"the models {what} different tensors: {' against '.join(shapes)}")
        yield from zip(ours, theirs, strict=True)


class _Side:
    def __init__(self, outline: Outline, paired: set[int], model: Model) -> None:
        self._paired, self._equalized = paired, equalized_tensors(model)
        self._outputs = {layer.tensor.index for layer in outline.outputs}
        self.unmatched = sum(layer.tensor.index not in paired for layer in outline.layers)
        self._readers: dict[int, list[LayerTensor]] = defaultdict(list)
        self._unknown: set[int] = set()
        """Tensors with the errors of unmatched layers. Conversions and constants add none."""
        varying = {layer.tensor.index for layer in outline.inputs}
        for layer in outline.layers:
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
        """Return the tensor to compare. Channels that `quantize` scaled up read as unscaled."""
        tensor, readers = layer.tensor, self._readers[layer.tensor.index]
        is_converted = len(readers) == 1 and readers[0].opcode == "QUANTIZE"
        is_inner = tensor.index not in self._outputs
        if is_converted and is_inner and readers[0].tensor.index not in self._paired:
            tensor = readers[0].tensor
        return self._equalized.get(tensor.index, tensor)
