"""Repairs of convolutions, dense layers and pools. Most steer around a kernel library's defect."""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod

import numpy as np

from microtwin.devices import LONGEST_DENSE_ROW, MOST_PADDED_BYTES
from microtwin.interpreter import with_extent
from microtwin.interpreter.core.primitives import Convolution, Svdf
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.calls import per_tensor, shaped, symmetric, take
from microtwin.passes.tiling.windows import inputs_of
from microtwin.schema import Op, Padding, Quantization, Tensor, make_options

_VECTOR = 8
"""The elements that a library's vector loops take at a time."""


def bias_quantization(data: Tensor, weights: Tensor) -> Quantization | None:
    if data.quantization is None or weights.quantization is None:
        return None
    return symmetric(data.quantization.scales[0] * weights.quantization.scales)


def _zero_bias(b: GraphBuilder) -> Tensor:
    node, data, weights = b.node, b.node.data, b.node.input(1)
    if node.operator.opcode == Op.SVDF:  # It adds its bias to the product of these two.
        data, weights = node.input(Svdf.STATE), node.input(Svdf.TIME)
    kind = "float32" if data.type == "float32" else "int32"
    if node.output.type == "int16" and node.weighted_sum.wide:
        kind = "int64"  # The bias's type decides how the sum is rounded.
    return b.constant(np.zeros(node.output.shape[-1], kind), bias_quantization(data, weights))


def _bias(b: GraphBuilder) -> Tensor:
    return b.reshaped(bias, (bias.size,)) if (bias := b.node.bias) else _zero_bias(b)


def add_zero_bias(b: GraphBuilder) -> Result:
    position = Svdf.BIAS if b.node.operator.opcode == Op.SVDF else b.node.roles.bias
    return b.clone_op([*b.node.operands[:position], _zero_bias(b)])


def _padded_input(b: GraphBuilder) -> Tensor:
    axes = b.node.window.rows, b.node.window.columns
    return b.padded(b.node.data, [(0, 0), *((a.pad_before, a.pad_after) for a in axes), (0, 0)])


def pad_explicitly(b: GraphBuilder) -> Result:
    data = _padded_input(b)
    return None if data is b.node.data else b.clone_op([data], padding=Padding.VALID)


def use_whole_row(b: GraphBuilder) -> Result:
    """Make the padding a PAD, and grow the kernel by zeros over the input that it never reaches."""
    node, data = b.node, _padded_input(b)
    weights = b.extended(node.input(1), 2, data.shape[2] - node.window.columns.span)
    if data is node.input(0) and weights is node.input(1):
        return None
    return b.clone_op([data, weights], padding=Padding.VALID)


def fill_input_channels(b: GraphBuilder) -> Result:
    data, weights = b.node.input(0), b.node.input(1)
    missing = -data.shape[3] % _VECTOR
    return b.clone_op([b.extended(tensor, 3, missing) for tensor in (data, weights)])


def fill_dense_depth(b: GraphBuilder) -> Result:
    data, weights = b.node.input(0), b.node.input(1)
    depth = weights.shape[1]
    rows = data if data.shape[-1] == depth else b.reshaped(data, (data.size // depth, depth))
    return b.clone_op([b.extended(tensor, -1, -depth % _VECTOR) for tensor in (rows, weights)])


def raise_multiplier(b: GraphBuilder) -> Result:
    """Give each input channel one more output, and slice that off again."""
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


def correct_multiplier(b: GraphBuilder) -> Result:
    multiplier = b.node.input(1).shape[3] // b.node.input(0).shape[3]
    wrong = b.node.options.depth_multiplier != multiplier
    return b.clone_op([], depth_multiplier=multiplier) if wrong else None


def convolve_in_tiles(b: GraphBuilder) -> Result:
    node, rows, columns = b.node, b.node.window.rows, b.node.window.columns
    # The kernel copies a stride's worth of input for each output, and the filter's overhang.
    row_bytes = (columns.output * columns.stride + columns.kernel_size - 1) * node.data.shape[3]
    most = (MOST_PADDED_BYTES // row_bytes - rows.kernel_size + 1) // rows.stride
    if not 0 < most < rows.output:
        return None
    tiles = []
    for outputs in np.array_split(range(rows.output), -(-rows.output // most)):
        (start, stop), pads = inputs_of(rows, (int(outputs[0]), int(outputs[-1]) + 1))
        sides = [(0, 0), pads, (columns.pad_before, columns.pad_after), (0, 0)]
        part = b.padded(b.sliced(node.data, 1, start, stop - start), sides)
        shape = with_extent(node.output.shape, 1, len(outputs))
        tiles.append(b.clone_op([part], shape, padding=Padding.VALID))
    return b.concatenated(tiles, 1)


def convolve_each_sample(b: GraphBuilder) -> Result:
    data, shape = b.node.input(0), with_extent(b.node.output.shape, 0, 1)
    samples = [b.clone_op([b.sliced(data, 0, at, 1)], shape) for at in range(data.shape[0])]
    return b.concatenated(samples, 0)


def convolve_each_group(b: GraphBuilder) -> Result:
    return in_channel_groups(b, b.node.primitive_as(Convolution).groups, share=False)


def in_channel_groups(b: GraphBuilder, count: int, *, share: bool) -> Result:
    """Emit a convolution for each group of outputs. With `share`, each reads all of the input."""
    node = b.node
    data, weights, bias = node.input(0), node.input(1), _bias(b)
    if weights.data is None or bias.data is None:
        return None
    parts, depth = [], weights.shape[3]
    for group, channels in enumerate(np.array_split(range(weights.shape[0]), count)):
        own = (b.sliced(t, 0, int(channels[0]), len(channels)) for t in (weights, bias))
        seen = data if share else b.sliced(data, 3, group * depth, depth)
        parts.append(b.clone_op([seen, *own], with_extent(node.output.shape, 3, len(channels))))
    return b.concatenated(parts, 3)


def _convolution(b: GraphBuilder, operands: Sequence[Tensor], like: Tensor) -> Tensor:
    """Emit a CONV_2D, with those of the node's options that CONV_2D has too."""
    plain = make_options(Op.CONV_2D, {"padding": Padding.VALID, "stride_h": 1, "stride_w": 1})
    options = {name: b.node.options.get(name, value) for name, value in plain.items()}
    return b.emit(Op.CONV_2D, operands, like, **options)


def depthwise_as_convolution(b: GraphBuilder) -> Result:
    """Use CONV_2D, which on one input channel computes the same."""
    data, weights = b.node.input(0), b.node.input(1)
    if (values := weights.values()) is None or weights.quantization is None:
        return None
    filters = b.constant(values.transpose(3, 1, 2, 0), replace(weights.quantization, axis=0))
    return _convolution(b, [data, filters, _bias(b)], b.node.output)


def dense_as_convolution(b: GraphBuilder) -> Result:
    node = b.node
    data, weights, found = node.input(0), node.input(1), node.input(1).quantization
    values = weights.values()
    if values is None or found is None or found.zero_points.any() or node.options.weights_format:
        return None
    units, depth = weights.shape
    rows = data.size // depth
    # A long row becomes an image under one filter. Zeros fill up what the image lacks.
    height = -(-depth // (isqrt(depth) // 16 * 16)) if depth > LONGEST_DENSE_ROW else 1
    width = depth if height == 1 else isqrt(depth) // 16 * 16
    if missing := height * width - depth:
        data = b.extended(b.reshaped(data, (rows, depth)), 1, missing)
        values = np.pad(values, [(0, 0), (0, missing)])
    image = b.reshaped(data, (1, rows, 1, depth) if height == 1 else (rows, height, 1, width))
    if not found.per_channel and node.arithmetic.precision is np.float32:
        # This TFLM multiplies a dense layer's scales in float32, and a convolution's in float64.
        scale, zero_point = node.quantization(data)
        image = b.relabelled(image, per_tensor(1, zero_point))
        found = replace(found, scales=np.float32(scale) * found.scales)
    filters = b.constant(values.reshape(units, height, 1, width), found)
    output = shaped(node.output, (1, rows, 1, units) if height == 1 else (rows, 1, 1, units))
    return _convolution(b, [image, filters, _bias(b)], output)


def transpose_convolve_valid(b: GraphBuilder) -> Result:
    """Compute a TRANSPOSE_CONV's whole result with VALID padding, and crop it.

    The kernel grows by zeros until it is as large as its stride and reaches every output.
    """
    node, window = b.node, b.node.window
    weights, shape = node.input(1), list(node.output.shape)
    if not weights.is_constant:
        return None
    for at, axis in enumerate((window.rows, window.columns), 1):
        last_start = (node.data.shape[at] - 1) * axis.stride
        size = max(axis.kernel_size, axis.stride, axis.pad_before + shape[at] - last_start)
        weights, shape[at] = b.extended(weights, at, size - axis.kernel_size), last_start + size
    is_unchanged = weights is node.input(1) and tuple(shape) == node.output.shape
    if is_unchanged and node.options.padding == Padding.VALID:
        return None
    whole = b.clone_op([b.constant(shape), weights], tuple(shape), padding=Padding.VALID)
    starts = 0, window.rows.pad_before, window.columns.pad_before, 0
    return b.cropped(whole, starts, node.output.shape)


def widen_int4_weights(b: GraphBuilder) -> Result:
    weights = b.node.input(1)
    if weights.type != "int4" or (values := weights.values()) is None:
        return None
    return b.clone_op([b.node.input(0), b.constant(values, weights.quantization)])


def unshuffle_weights(b: GraphBuilder) -> Result:
    node = b.node
    if not node.options.weights_format:
        return None
    plain = b.constant(node.weighted_sum.weights, node.input(1).quantization)
    return b.clone_op([node.input(0), plain], weights_format=0)


def pool_one_more_channel(b: GraphBuilder) -> Result:
    shape = b.node.output.shape
    data = b.extended(b.node.input(0), 3, 1)
    return b.sliced(b.clone_op([data], with_extent(shape, 3, shape[3] + 1)), 3, 0, shape[3])


def transpose_left_matrix(b: GraphBuilder) -> Result:
    left = b.node.input(0)
    *batches, rows, columns = range(len(left.shape))
    return b.clone_op([b.transposed(left, [*batches, columns, rows])], adj_x=False)


def merge_matrix_batches(b: GraphBuilder) -> Result:
    node = b.node
    batches = node.output.shape[:-2]
    whole_or_none = all(prod(t.shape[:-2]) in (1, prod(batches)) for t in node.inputs)
    if max(len(t.shape) for t in (*node.inputs, node.output)) <= 4 or not whole_or_none:
        return None
    merged = [b.reshaped(t, (prod(t.shape[:-2]), *t.shape[-2:])) for t in node.inputs]
    return b.clone_op(merged, (prod(batches), *node.output.shape[-2:]))
