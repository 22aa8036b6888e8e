"""Repairs of convolutions, dense layers and pools. Most steer around a kernel library's defect."""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod

import numpy as np

from microtwin.devices.esp_nn import LONGEST_DENSE_ROW, TILED_PADDED_BYTES
from microtwin.interpreter import Axis, with_extent
from microtwin.passes.builder import GraphBuilder, Result, per_tensor
from microtwin.passes.calls import Pads, shaped, take
from microtwin.passes.repair.editing import at_each_node
from microtwin.schema import Op, Padding, Quantization, Tensor

_VECTOR = 8
"""The elements that ESP-NN's vector loops take at a time."""

SUM_OPERANDS: dict[int, tuple[int, int, int]] = {
    Op.CONV_2D: (0, 1, 2),
    Op.DEPTHWISE_CONV_2D: (0, 1, 2),
    Op.FULLY_CONNECTED: (0, 1, 2),
    Op.TRANSPOSE_CONV: (2, 1, 3),
    Op.SVDF: (4, 2, 3),
}
"""The positions of a layer's data, weights and bias."""


def bias_quantization(data: Tensor, weights: Tensor) -> Quantization | None:
    if data.quantization is None or weights.quantization is None:
        return None
    scales = data.quantization.scales[0] * weights.quantization.scales
    return Quantization(scales, np.zeros(len(scales), np.int64))


def _zero_bias(b: GraphBuilder) -> Tensor:
    node = b.node
    data, weights, _ = (node.optional_input(i) for i in SUM_OPERANDS[node.operator.opcode])
    assert data and weights
    kind = "float32" if data.type == "float32" else "int32"
    if node.output.type == "int16" and getattr(node.params, "sum", node.params).wide:
        kind = "int64"  # The bias's type decides how the sum is rounded.
    return b.constant(np.zeros(node.output.shape[-1], kind), bias_quantization(data, weights))


def _bias(b: GraphBuilder) -> Tensor:
    bias = b.node.optional_input(2)
    return _zero_bias(b) if bias is None else b.reshaped(bias, (bias.size,))


@at_each_node
def add_zero_bias(b: GraphBuilder) -> Result:
    position = SUM_OPERANDS[b.node.operator.opcode][2]
    return b.clone_op([*b.operands[:position], _zero_bias(b)])


def _margins(axis: Axis) -> tuple[int, int]:
    return axis.before, max(axis.span - axis.before - axis.input, 0)


def _padded_picture(b: GraphBuilder, data: Tensor, sides: Pads) -> Tensor:
    return b.padded(data, [(0, 0), *sides, (0, 0)])


@at_each_node
def pad_explicitly(b: GraphBuilder) -> Result:
    node, window = b.node, b.node.params.window
    sides = [_margins(window.rows), _margins(window.columns)]
    if not any(map(any, sides)):
        return None
    return b.clone_op([_padded_picture(b, node.input(0), sides)], padding=Padding.VALID)


@at_each_node
def use_whole_row(b: GraphBuilder) -> Result:
    """Padding becomes a PAD, and input that no window reaches gets taps of zero."""
    node, window = b.node, b.node.params.window
    data = _padded_picture(b, node.input(0), [_margins(window.rows), _margins(window.columns)])
    weights = b.extended(node.input(1), 2, data.shape[2] - window.columns.span)
    if data is node.input(0) and weights is node.input(1):
        return None
    return b.clone_op([data, weights], padding=Padding.VALID)


@at_each_node
def fill_input_channels(b: GraphBuilder) -> Result:
    data, weights = b.node.input(0), b.node.input(1)
    missing = -data.shape[3] % _VECTOR
    return b.clone_op([b.extended(tensor, 3, missing) for tensor in (data, weights)])


@at_each_node
def fill_dense_depth(b: GraphBuilder) -> Result:
    data, weights = b.node.input(0), b.node.input(1)
    depth = weights.shape[1]
    rows = data if data.shape[-1] == depth else b.reshaped(data, (data.size // depth, depth))
    return b.clone_op([b.extended(tensor, -1, -depth % _VECTOR) for tensor in (rows, weights)])


@at_each_node
def raise_multiplier(b: GraphBuilder) -> Result:
    """Each input channel gets one more output, which is then left out."""
    node = b.node
    data, weights, bias = node.input(0), node.input(1), _bias(b)
    depth, channels = data.shape[3], weights.shape[3]
    multiplier = channels // depth
    if weights.data is None or bias.data is None:
        return None
    picks = np.arange(channels).reshape(depth, multiplier)[:, [*range(multiplier), -1]].ravel()
    shape = with_extent(node.output.shape, 3, len(picks))
    operands = [data, *(take(t, len(t.shape) - 1, picks.tolist()) for t in (weights, bias))]
    wide = b.clone_op(operands, shape, depth_multiplier=multiplier + 1)
    if depth > 1:
        wide = b.reshaped(wide, (wide.size // (multiplier + 1), multiplier + 1))
    return b.sliced(wide, -1, 0, multiplier)


@at_each_node
def correct_multiplier(b: GraphBuilder) -> Result:
    multiplier = b.node.input(1).shape[3] // b.node.input(0).shape[3]
    wrong = b.node.options.depth_multiplier != multiplier
    return b.clone_op([], depth_multiplier=multiplier) if wrong else None


@at_each_node
def convolve_in_stripes(b: GraphBuilder) -> Result:
    node, options = b.node, b.node.options
    data, rows, columns = node.input(0), node.params.window.rows, node.params.window.columns
    # The kernel copies a stride's worth of input for each output, and the filter's overhang.
    row_bytes = (columns.output * options.stride_w + columns.taps - 1) * data.shape[3]
    most = (TILED_PADDED_BYTES // row_bytes - rows.taps + 1) // options.stride_h
    if not 0 < most < rows.output:
        return None
    stripes = []
    for outputs in np.array_split(range(rows.output), -(-rows.output // most)):
        start = int(outputs[0]) * rows.stride - rows.before
        end = int(outputs[-1]) * rows.stride - rows.before + rows.taps
        part = b.sliced(data, 1, max(start, 0), min(end, rows.input) - max(start, 0))
        sides = [(max(-start, 0), max(end - rows.input, 0)), _margins(columns)]
        shape = with_extent(node.output.shape, 1, len(outputs))
        stripes.append(b.clone_op([_padded_picture(b, part, sides)], shape, padding=Padding.VALID))
    return b.concatenated(stripes, 1)


@at_each_node
def convolve_each_sample(b: GraphBuilder) -> Result:
    data, shape = b.node.input(0), with_extent(b.node.output.shape, 0, 1)
    samples = [b.clone_op([b.sliced(data, 0, at, 1)], shape) for at in range(data.shape[0])]
    return b.concatenated(samples, 0)


@at_each_node
def convolve_each_group(b: GraphBuilder) -> Result:
    return in_channel_groups(b, b.node.params.groups, share_input=False)


def in_channel_groups(b: GraphBuilder, count: int, *, share_input: bool) -> Tensor | None:
    """A convolution for each group of output channels."""
    node = b.node
    data, weights, bias = node.input(0), node.input(1), _bias(b)
    if weights.data is None or bias.data is None:
        return None
    parts, depth = [], weights.shape[3]
    for group, channels in enumerate(np.array_split(range(weights.shape[0]), count)):
        own = (b.sliced(t, 0, int(channels[0]), len(channels)) for t in (weights, bias))
        seen = data if share_input else b.sliced(data, 3, group * depth, depth)
        parts.append(b.clone_op([seen, *own], with_extent(node.output.shape, 3, len(channels))))
    return b.concatenated(parts, 3)


def _convolution(b: GraphBuilder, operands: Sequence[Tensor], like: Tensor) -> Tensor:
    """A CONV_2D with those of the node's options that it has too."""
    options = {"padding": Padding.VALID, "stride_h": 1, "stride_w": 1, **b.node.options}
    for name in ("depth_multiplier", "weights_format", "keep_num_dims"):
        options.pop(name, None)
    options.pop("asymmetric_quantize_inputs", None)
    return b.emit(Op.CONV_2D, operands, like, **options)


@at_each_node
def depthwise_as_convolution(b: GraphBuilder) -> Result:
    """On one input channel they are the same."""
    data, weights = b.node.input(0), b.node.input(1)
    if (values := weights.values()) is None or weights.quantization is None:
        return None
    filters = b.constant(values.transpose(3, 1, 2, 0), replace(weights.quantization, axis=0))
    return _convolution(b, [data, filters, _bias(b)], b.node.output)


@at_each_node
def dense_as_convolution(b: GraphBuilder) -> Result:
    node = b.node
    data, weights, found = node.input(0), node.input(1), node.input(1).quantization
    values = weights.values()
    if values is None or found is None or found.zero_points.any() or node.options.weights_format:
        return None
    units, depth = weights.shape
    rows = data.size // depth
    # A long row becomes a picture under one filter. Zeros fill up what the picture lacks.
    height = -(-depth // (isqrt(depth) // 16 * 16)) if depth > LONGEST_DENSE_ROW else 1
    width = depth if height == 1 else isqrt(depth) // 16 * 16
    if missing := height * width - depth:
        data = b.extended(b.reshaped(data, (rows, depth)), 1, missing)
        values = np.pad(values, [(0, 0), (0, missing)])
    picture = b.reshaped(data, (1, rows, 1, depth) if height == 1 else (rows, height, 1, width))
    if not found.per_channel and node.arithmetic.precision is np.float32:
        # This TFLM multiplies a dense layer's scales in float32, and a convolution's in float64.
        scale, zero_point = node.quantization(data)
        picture = b.relabelled(picture, per_tensor(1, zero_point))
        found = replace(found, scales=np.float32(scale) * found.scales)
    filters = b.constant(values.reshape(units, height, 1, width), found)
    output = shaped(node.output, (1, rows, 1, units) if height == 1 else (rows, 1, 1, units))
    return _convolution(b, [picture, filters, _bias(b)], output)


@at_each_node
def widen_int4_weights(b: GraphBuilder) -> Result:
    weights = b.node.input(1)
    if weights.type != "int4" or (values := weights.values()) is None:
        return None
    return b.clone_op([b.node.input(0), b.constant(values, weights.quantization)])


@at_each_node
def unshuffle_weights(b: GraphBuilder) -> Result:
    node = b.node
    if not node.options.weights_format:
        return None
    plain = b.constant(node.params.weights, node.input(1).quantization)
    return b.clone_op([node.input(0), plain], weights_format=0)


@at_each_node
def pool_one_more_channel(b: GraphBuilder) -> Result:
    shape = b.node.output.shape
    data = b.extended(b.node.input(0), 3, 1)
    return b.sliced(b.clone_op([data], with_extent(shape, 3, shape[3] + 1)), 3, 0, shape[3])


@at_each_node
def transpose_left_matrix(b: GraphBuilder) -> Result:
    left = b.node.input(0)
    *batches, rows, columns = range(len(left.shape))
    return b.clone_op([b.transposed(left, [*batches, columns, rows])], adj_x=False)


@at_each_node
def merge_matrix_batches(b: GraphBuilder) -> Result:
    node = b.node
    batches = node.output.shape[:-2]
    whole_or_none = all(prod(t.shape[:-2]) in (1, prod(batches)) for t in node.inputs)
    if max(len(t.shape) for t in (*node.inputs, node.output)) <= 4 or not whole_or_none:
        return None
    merged = [b.reshaped(t, (prod(t.shape[:-2]), *t.shape[-2:])) for t in node.inputs]
    return b.clone_op(merged, (prod(batches), *node.output.shape[-2:]))
