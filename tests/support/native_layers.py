"""Layers that reach what the small generated cases do not: many bands, folds and doubtful sums."""

import numpy as np

from microtwin.schema import Activation, Padding
from support.cases import Case, typed
from support.small_layers import dense
from support.weights import draw_layer


def image_layer(b, kind):
    types, depthwise, height, width, depth, channels, taps, stride = kind
    padding = b.choice(*Padding)
    size = [extent + (taps - 1) * (padding == Padding.VALID) for extent in (height, width)]
    shapes = (
        (b.integer(1, 2), *size, depth),
        (1, taps, taps, channels) if depthwise else (channels, taps, taps, depth),
    )
    output = shapes[0][0], -(-height // stride), -(-width // stride), channels
    layer = draw_layer(b, types, (*shapes, output), axis=3 * depthwise, computed=False)
    options = {"padding": padding, "stride_h": stride, "stride_w": stride}
    options |= {"dilation_h_factor": 1, "dilation_w_factor": 1}
    options |= {"depth_multiplier": channels // depth} if depthwise else {}
    b.op("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", layer.inputs, [layer.output], **options)


def row_with_zeros(b, kind):
    channels, share = kind
    data = b.input((1, 64), values=b.rng.normal(size=64) * (b.rng.random(64) >= share))
    dense(b, data, channels)


def sums_at_boundaries(b, kind):
    """Each channel has a multiplier of its own, and 16 sums around one step of its output."""
    type, activation = kind
    channels, zero_point, bounds = 2048, b.zero_point(type), np.iinfo(type)
    factors = np.float32(2 ** b.rng.uniform(-23, -1 if b.choice(True, False) else 1, channels))
    steps = b.rng.integers(bounds.min, bounds.max, channels) - zero_point + 0.5
    data = b.input((1, 1, 16, 1), type, 1, 8, values=np.arange(16))
    weights = b.constant(np.ones((channels, 1, 1, 1)), type, factors)
    bias = b.constant(np.clip(steps / factors, -(2**30), 2**30), "int32", factors)
    output = b.output((1, 1, 16, channels), type, 1, zero_point)
    options = dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1)
    b.op(
        "CONV_2D", [data, weights, bias], [output], fused_activation_function=activation, **options
    )


def every_pair(b, kind):
    operator, type = kind
    values = np.indices((256, 256)) + np.iinfo(type).min
    sides = [b.input((256, 256), type, *b.quantization(type, 0.01, 0.1), values=v) for v in values]
    output = b.output((256, 256), type, *b.quantization(type, 0.01, 0.2))
    b.op(operator, sides, [output], fused_activation_function=b.choice(0, 0, Activation.RELU6))


def of_one_tensor(b, kind):
    operator, partner = kind
    data = b.input((3, 301), "int8", *b.quantization("int8", 0.01, 0.1))
    other = data
    if partner == "constant":
        other = b.random_constant((1, 1), "int8", *b.quantization("int8", 0.01, 0.1))
    elif partner != "itself":
        other = b.tensor(data.shape, "int8", 1 / 256, -128)
        source = b.input(data.shape, "int8", 0.1, 0) if partner == "foreign_gate" else data
        b.op("LOGISTIC", [source], [other])
    output = b.output(data.shape, "int8", *b.quantization("int8", 0.02, 0.1))
    b.op(operator, [data, other][:: 1 if b.choice(True, False) else -1], [output])


def by_channel(b, kind):
    operator, type = kind
    shapes = [(1, 14, 15, 24), (1, 1, 1, 24)][:: b.choice(1, -1)]
    sides = [b.input(shape, type, *b.quantization(type, 0.01, 0.1)) for shape in shapes]
    b.op(operator, sides, [b.output(max(shapes), type, *b.quantization(type, 0.05, 0.2))])


def along_rows(b, kind):
    operator, type = kind
    data = b.input((3, 32, 5, 9), type, *b.quantization(type, 0.01, 0.1))
    output = b.output((3, 32), type, *b.quantization(type, 0.01, 0.5))
    b.op(operator, [data, b.constant([2, 3], "int32")], [output], keep_dims=False)


def shuffle(b, kind):
    type, shape, order = kind
    data = b.input(shape, type, *b.quantization(type))
    output = b.output([shape[axis] for axis in order], type, data.scale, data.zero_point)
    b.op("TRANSPOSE", [data, b.constant(order, "int32")], [output])


_SHUFFLES = [
    ("int8", (3, 50, 7), (1, 2, 0)),
    ("int8", (9, 2, 29), (0, 2, 1)),
    ("int16", (2, 45), (1, 0)),
    ("int8", (2, 5, 7, 19), (0, 3, 1, 2)),
    ("float32", (2, 6, 3, 3), (0, 2, 3, 1)),
    ("int8", (17, 18, 19), (2, 1, 0)),
]
_INT8, _FLOAT, _WIDE = "int8 int8 int32", "float32 float32 float32", "int16 int8 int64"
_IMAGES = [
    # Types, depthwise, height, width, depth, channels, taps, stride.
    (_INT8, False, 66, 64, 3, 8, 3, 2),
    (_INT8, False, 50, 48, 24, 4, 1, 1),
    (_INT8, False, 41, 23, 72, 40, 3, 1),
    (_INT8, False, 19, 21, 36, 24, 1, 1),
    (_INT8, False, 20, 18, 16, 16, 3, 1),
    (_INT8, False, 1, 1, 1003, 3, 1, 1),
    (_INT8, False, 1, 1, 400, 29, 1, 1),
    (_INT8, False, 7, 7, 160, 200, 1, 1),
    (_INT8, False, 9, 5, 64, 32, 1, 1),
    (_INT8, False, 6, 6, 192, 19, 1, 1),
    (_INT8, False, 31, 13, 128, 100, 1, 1),
    (_INT8, False, 14, 14, 64, 40, 1, 2),
    (_INT8, True, 45, 48, 24, 24, 3, 1),
    (_INT8, True, 31, 29, 136, 136, 5, 2),
    (_INT8, True, 40, 48, 16, 16, 3, 2),
    (_INT8, True, 20, 25, 8, 8, 3, 1),
    (_INT8, True, 20, 45, 8, 8, 3, 2),
    (_INT8, True, 70, 24, 8, 24, 3, 1),
    (_FLOAT, False, 37, 20, 20, 24, 3, 1),
    (_FLOAT, False, 33, 24, 3, 8, 3, 2),
    (_FLOAT, False, 12, 16, 5, 2, 3, 1),
    (_FLOAT, True, 24, 24, 8, 8, 3, 2),
    (_FLOAT, True, 48, 32, 8, 8, 3, 1),
    (_FLOAT, True, 19, 13, 64, 64, 3, 2),
    (_WIDE, True, 50, 32, 12, 12, 3, 1),
]
_KINDS = [
    (image_layer, _IMAGES, 2),
    (row_with_zeros, [(128, 0), (141, 0.5), (300, 1)], 1),
    (of_one_tensor, typed("SUB MUL", "constant itself gate foreign_gate"), 3),
    (by_channel, typed("SUB MUL", "int8 float32"), 2),
    (along_rows, typed("MEAN SUM", "int8 int16"), 2),
    (shuffle, _SHUFFLES, 1),
    (sums_at_boundaries, [("int8", Activation.NONE), ("int8", Activation.RELU)], 6),
    (every_pair, [("ADD", "int8"), ("SUB", "int8"), ("MUL", "int8"), ("ADD", "uint8")], 8),
]
LAYER_CASES = [
    Case(generator, kind, seed, runs=1)
    for generator, kinds, seeds in _KINDS
    for kind in kinds
    for seed in range(seeds)
]
