"""Drops the channels of int8 convolutions that are provably constant, or that nothing reads.

Training often leaves most channels of a small MobileNet dead. A group is a tensor that a
convolution writes, with what depthwise convolutions, pools and reshapes make of it, up to the
convolutions and dense layers that read those. All of a group's tensors lose the same channels.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from microtwin.codegen.layer import COperand, Layer
from microtwin.codegen.memory import Storage
from microtwin.interpreter.core.primitives import (
    Convolution,
    MatrixProduct,
    Pool,
    Reshape,
    Weighted,
    WeightedSum,
)
from microtwin.schema import Array

_KEPT_MULTIPLE = 4
"""Kernels take channels four at a time, so a few dead ones cost less than an odd count."""


@dataclass(eq=False)
class _Group:
    """`ranges` holds the least and the greatest value of each channel of each tensor."""

    writer: Layer
    ranges: dict[COperand, Array]
    inner: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)


def drop_channels(layers: list[Layer], outputs: list[COperand]) -> None:
    """Change the layers in place. Tensors that lose channels are no longer the model's."""
    while any([_shrink(group) for group in reversed(_groups(layers, outputs))]):  # noqa: C419
        pass


def _sum_of(layer: Layer) -> WeightedSum | None:
    """Return the sum of an int8 layer whose weights and bias are constant and symmetric."""
    primitive = layer.primitive
    if (
        not isinstance(primitive, Convolution | MatrixProduct)
        or type(primitive.sum) is not WeightedSum
    ):
        return None
    total, types = primitive.sum, {layer.input(0).tensor.type, layer.output.tensor.type}
    if total.weights is None or total.bias is None or total.weight_zero_points.any():
        return None
    if isinstance(primitive, MatrixProduct):
        depth = layer.input(0).tensor.shape[-1:]
        is_plain = total.channel_axis == 0 and not primitive.transpose_data
        if not is_plain or total.weights.shape[1:] != depth or total.weights.ndim != 2:
            return None
    return total if types == {"int8"} and total.weights.size else None


def _mixes(layer: Layer) -> bool:
    """Tell whether each output channel is a weighted sum of all input channels."""
    total = _sum_of(layer)
    return bool(total and total.channel_axis == 0 and getattr(layer.primitive, "groups", 1) == 1)


def _keeps_channels(layer: Layer) -> bool:
    if not layer.outputs or layer.output.tensor.shape[-1:] != layer.input(0).tensor.shape[-1:]:
        return False
    if isinstance(layer.primitive, Reshape | Pool):
        return getattr(layer.primitive, "operation", "") != "l2"
    total = _sum_of(layer)
    return bool(total and total.channel_axis == 3)


def _filters(total: WeightedSum) -> Array:
    """Return the weights as [output channels, kernel positions, input channels of one group]."""
    assert total.weights is not None
    weights = total.weights.swapaxes(0, total.channel_axis).astype(np.int64)
    return weights.reshape(len(weights), -1, weights.shape[-1])


def _is_padded(layer: Layer) -> bool:
    if not isinstance(layer.primitive, Convolution):
        return False
    window = layer.primitive.window
    return any(axis.pad_before or axis.pad_after for axis in (window.rows, window.columns))


def _output_range(layer: Layer, inputs: Array) -> Array:
    """Return bounds for each output channel, from those of the input channels."""
    if isinstance(layer.primitive, Pool):
        stage = layer.primitive.requantization
        return inputs.clip(int(stage.low), int(stage.high))
    if not (total := _sum_of(layer)):
        return inputs
    low, high = inputs - total.input_zero_point
    if _is_padded(layer):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    filters = _filters(total)
    if total.channel_axis:
        low, high = low[:, None, None], high[:, None, None]
    ends = filters * low, filters * high
    sums = np.stack([np.minimum(*ends), np.maximum(*ends)]).sum((2, 3)) + total.bias
    multiplier = total.requantization.multiplier
    assert multiplier
    # Requantisation is monotone unless a sum wraps around.
    wraps = np.abs(sums).max(0) * 2.0 ** np.maximum(multiplier.shift, 0) >= 2**31
    return np.where(wraps, [[-128], [127]], total.requantization.apply(sums))


def _groups(layers: list[Layer], outputs: list[COperand]) -> list[_Group]:
    readers: dict[COperand | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        for operand in layer.inputs:
            readers[operand].append(layer)
    groups, known = [], dict[COperand, Array]()
    for writer in filter(_mixes, layers):
        data = writer.input(0)
        anything = np.repeat([[-128], [127]], data.tensor.shape[-1], axis=1)
        group = _Group(writer, {writer.output: _output_range(writer, known.get(data, anything))})
        pending, is_closed = [writer.output], True
        for operand in pending:
            is_closed &= operand not in outputs and not (
                operand.storage and operand.storage.initial
            )
            for reader in readers[operand]:
                if reader.inputs[0] is operand and _mixes(reader):
                    group.readers.append(reader)
                elif reader.inputs[0] is operand and _keeps_channels(reader):
                    group.inner.append(reader)
                    group.ranges[reader.output] = _output_range(reader, group.ranges[operand])
                    pending.append(reader.output)
                else:
                    is_closed = False
        known |= group.ranges
        groups += [group] * is_closed
    return groups


def _shrink(group: _Group) -> bool:
    needed = np.zeros(group.writer.output.tensor.shape[-1], bool)
    for reader in group.readers:
        total, (low, high) = _weighted(reader).sum, group.ranges[reader.input(0)]
        # Beside padding, only the zero point adds the same to every sum.
        is_constant = (low == high) & (
            ~np.array(_is_padded(reader)) | (low == total.input_zero_point)
        )
        needed |= _filters(total).any((0, 1)) & ~is_constant
    spare = np.flatnonzero(~needed)
    needed[spare[: -int(needed.sum()) % _KEPT_MULTIPLE if needed.any() else 1]] = True
    if needed.all():
        return False
    for reader in group.readers:
        primitive = _weighted(reader)
        total, values = primitive.sum, group.ranges[reader.input(0)][0, ~needed]
        assert total.weights is not None and total.bias is not None
        added = (_filters(total)[..., ~needed] * (values - total.input_zero_point)).sum((1, 2))
        bias = (total.bias + added).astype(np.int32)
        primitive = replace(
            primitive, sum=replace(total, weights=total.weights[..., needed], bias=bias)
        )
        if isinstance(primitive, MatrixProduct):
            shape = (*primitive.data_shape[:-1], int(needed.sum()))
            primitive = replace(primitive, data_shape=shape)
        reader.primitive = primitive
        _resize_weights(reader)
    for layer in (group.writer, *group.inner):
        if isinstance(layer.primitive, Weighted):
            _keep_outputs(layer, needed)
        output, count = layer.output, int(needed.sum())
        output.tensor = replace(output.tensor, index=-1, shape=(*output.tensor.shape[:-1], count))
        output.storage = Storage(output.name, output.tensor.nbytes)
        output.row = output.row // len(needed) * count
    return True


def _weighted(layer: Layer) -> Weighted:
    assert isinstance(layer.primitive, Weighted)
    return layer.primitive


def _keep_outputs(layer: Layer, kept: Array) -> None:
    primitive = _weighted(layer)
    total, stage = primitive.sum, primitive.sum.requantization
    assert total.weights is not None and total.bias is not None and stage.multiplier
    numbers = (
        np.broadcast_to(x, kept.shape)[kept] if x.size > 1 else x
        for x in (stage.multiplier.mantissa, stage.multiplier.shift)
    )
    mantissa, shift = numbers
    total = replace(
        total,
        weights=total.weights.compress(kept, total.channel_axis),
        weight_zero_points=np.zeros((), np.int64),
        bias=total.bias[kept],
        requantization=replace(
            stage, multiplier=replace(stage.multiplier, mantissa=mantissa, shift=shift)
        ),
    )
    if isinstance(primitive, Convolution) and total.channel_axis:
        primitive = replace(primitive, groups=int(kept.sum()))
    layer.primitive = replace(primitive, sum=total)
    _resize_weights(layer)


def _resize_weights(layer: Layer) -> None:
    """Make the weights' operand agree with the primitive."""
    old, values = layer.input(1), _weighted(layer).sum.weights
    assert values is not None
    tensor = replace(old.tensor, shape=values.shape, data=None)
    layer.inputs = [layer.inputs[0], COperand(old.name, tensor, None, values), *layer.inputs[2:]]
