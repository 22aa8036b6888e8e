"""Running a convolution, and the layers after it that keep channels apart, on groups of channels.

This repeats no multiply-add and no per-channel array, so it is the cheapest rewrite. The next
convolution cannot join in: its partial sums would be rounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from microtwin.interpreter import Trait, traits_of
from microtwin.interpreter.core.primitives import Convolution
from microtwin.passes.calls import OpCall, can_take, join_call, take
from microtwin.passes.splitting.costs import CostCache, Impossible
from microtwin.passes.splitting.programs import CallProgram, CallStep, Part
from microtwin.passes.tiling.layers import RowLayer, TilePadding, pads_of, reduced_axes
from microtwin.schema import Op, Tensor

_VECTOR = 4
"""Kernels are fastest on a multiple of this many channels."""
_RESIZES = (Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR)
_BY_CHANNEL = Trait.ELEMENTWISE | Trait.WINDOWED


@dataclass(frozen=True, slots=True)
class Groups:
    """A way to run layers on groups of channels."""

    count: int
    """With one group, the layers only fold their PAD."""
    padding: TilePadding


def makes_channels(layer: RowLayer) -> bool:
    """Return whether it can make any of its channels from the whole input."""
    node, opcode = layer.node, layer.node.operator.opcode
    if opcode not in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED):
        return False
    ungrouped = opcode == Op.FULLY_CONNECTED or node.primitive_as(Convolution).groups == 1
    return ungrouped and all(t.data is not None and can_take(t) for t in node.inputs[1:])


def keeps_channels(layer: RowLayer, channels: int) -> bool:
    """Return whether each of its channels comes from the same channel of its sources."""
    node, opcode = layer.node, layer.node.operator.opcode
    if not node.outputs or any(t.shape[-1:] != (channels,) for t in (node.output, *layer.sources)):
        return False
    if opcode in (Op.PAD, Op.PADV2):
        return pads_of(node)[-1] == (0, 0)
    if Trait.REDUCES in node.traits:
        return len(node.input(0).shape) - 1 not in reduced_axes(node)
    apart = opcode in _RESIZES or (bool(node.traits & _BY_CHANNEL) and opcode != Op.CONV_2D)
    return apart and all(map(can_take, node.inputs))


def group_program(layers: Sequence[RowLayer], recipe: Groups, cache: CostCache) -> CallProgram:
    """Write the calls for layers of which the first makes channels and the others keep them."""
    source, result = Part.whole(layers[0].sources[0]), layers[-1].result
    steps, pieces = [], []
    for start, stop in pairwise(_borders(result.shape[-1], recipe.count)):
        parts = {source.tensor.index: source}
        for layer in layers:
            makes = layer is layers[0]
            ways = (
                calls if recipe.count == 1 else _narrowed(calls, start, stop, makes)
                for calls in layer.whole(recipe.padding)
            )
            for call, cost in cache.first_sound(ways):
                reads = [parts[tensor.index] for tensor in call.sources]
                parts[call.result.index] = Part(call.result, (0, 1), call.result.nbytes)
                steps.append(CallStep(call, cost, reads, parts[call.result.index]))
        pieces.append(parts[result.index])
    if recipe.count > 1:
        call = join_call([piece.tensor for piece in pieces], len(result.shape) - 1)
        ((_, cost),) = cache.first_sound([[call]])
        steps.append(CallStep(call, cost, pieces, Part.whole(result)))
    return CallProgram([source], steps, [steps[-1].result])


def _borders(channels: int, count: int) -> list[int]:
    unit = _VECTOR if channels >= _VECTOR * count else 1
    # With one channel, a kernel would take the weights for quantised per tensor.
    if count > 1 and channels < 2 * count:
        raise Impossible
    return [channels // unit * group // count * unit for group in range(count)] + [channels]


def _narrowed(calls: Sequence[OpCall], start: int, stop: int, makes: bool) -> list[OpCall]:
    def narrow(tensor: Tensor, axis: int = -1) -> Tensor:
        return take(tensor, axis % len(tensor.shape), range(start, stop))

    *pads, call = calls
    channels, options = call.result.shape[-1], {}
    operands = {i: tensor for i, tensor in enumerate(call.operands) if tensor}
    if makes:
        axis = -1 if call.opcode == Op.DEPTHWISE_CONV_2D else 0
        narrowed = {i: narrow(tensor, axis) for i, tensor in operands.items() if i}
        options = {"depth_multiplier": stop - start} if axis else {}
    else:
        pads = [pad.changed({0: narrow(pad.sources[0])}, narrow(pad.result)) for pad in pads]
        only_data = not traits_of(call.opcode) & _BY_CHANNEL
        narrowed = {
            i: narrow(tensor)
            for i, tensor in operands.items()
            if tensor.shape[-1:] == (channels,) and not (i and only_data)
        }
    return [*pads, call.changed(narrowed, narrow(call.result), **options)]
