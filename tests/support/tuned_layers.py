"""Seeded layers whose shapes and numbers reach every variant of the tuned kernels."""

import numpy as np

from microtwin.interpreter import Interpreter
from support.builder import Builder, random_values
from support.compiled import compiled
from support.small_layers import SAME, VALID, ints, like

NONE, RELU, RELU6 = 0, 1, 3


def _weights(b, data, shape, axis):
    """Return the weights, the bias and the scale of an output that seldom saturates."""
    channels, products = shape[axis], np.prod(shape) / shape[axis]
    if data.type == "float32":
        return b.random_constant(shape), b.random_constant((channels,)), None
    values = random_values(b.rng, shape, "int8").clip(b.choice(-127, -127, -128))
    scales = b.rng.uniform(0.002, 0.01, b.choice(1, channels, channels))
    scale = data.scale * 0.4 * np.sqrt(products)
    if len(scales) > 1:  # A dead channel, a multiplier above 1, or one with exact ties.
        odd = b.choice(scales[0], scales[0], 1e-12, 1.3 * scale / data.scale, None)
        scale = scale if odd else data.scale * 2.0 ** round(np.log2(scale / data.scale))
        scales[b.integer(0, channels - 1)] = odd or 2.0**-8
    weights = b.constant(values, "int8", scales, 0, axis if len(scales) > 1 else 0)
    kind = "int64" if data.type == "int16" else "int32"
    return weights, b.random_constant((channels,), kind, scales * data.scale), scale


def _output(b, data, shape, scale):
    """Return an output and its activation. Most ReLUs have the zero point at the lowest value."""
    activation = b.choice(NONE, NONE, RELU, RELU, RELU6)
    if data.type == "float32":
        return b.output(shape), activation
    is_usual = data.type == "int8" and activation and b.integer(0, 3)
    return b.output(
        shape, data.type, scale, -128 if is_usual else b.zero_point(data.type)
    ), activation


def _input(b, shape, type):
    return b.input(shape, type, *b.quantization(type, 0.01, 0.1))


def _image(b, type, depth, spans):
    """Return an input that covers the spans, now and then through a PAD of any size."""
    extra = b.choice((0, 0), (1, 1), (4, 0), (2, 4), (0, 9), (3, 17))
    shape = np.array([b.choice(1, 1, 1, 2), *np.add(spans, extra), depth])
    padding = np.zeros((4, 2), int)
    if not b.integer(0, 3):
        padding[1:3] = b.rng.integers(0, shape[1:3, None] // 2 + 1, (2, 2)).clip(0, 4)
        padding[1:3, 0] -= padding[1:3].sum(1) == shape[1:3]
    data = _input(b, shape - padding.sum(1), type)
    if padding.any():
        source, data = data, like(b, data, shape, output=False)
        b.op("PAD", [source, ints(b, padding)], [data])
    return data


def _slid(data, spans, strides, padding):
    batch, *extents, _ = data.shape
    sizes = (
        -(-(n - padding * (k - 1)) // s) for n, k, s in zip(extents, spans, strides, strict=True)
    )
    return batch, *sizes


def convolution(b, type, depthwise=False, depths=(1, 3, 4, 6, 8, 17, 20)):
    taps = b.choice((1, 1), (3, 3), (3, 3), (5, 1), (1, 7), (2, 4), (5, 5), (4, 11), (35, 1))
    strides, dilation = (b.choice(1, 1, 2), b.choice(1, 1, 2, 3)), b.choice(1, 1, 1, 2)
    spans, padding = [(k - 1) * dilation + 1 for k in taps], b.choice(SAME, VALID)
    depth, channels = b.choice(*depths), b.choice(1, 2, 3, 4, 7, 8, 13)
    if depthwise:
        multiplier = b.choice(1, 1, 1, 1, 2)
        shape, options = (1, *taps, depth * multiplier), {"depth_multiplier": multiplier}
    else:
        groups = b.choice(1, 1, 1, 1, 2)
        shape, options, depth = (channels * groups, *taps, depth), {}, depth * groups
    data, axis = _image(b, type, depth, spans), 3 * depthwise
    weights, bias, scale = _weights(b, data, shape, axis)
    output, activation = _output(
        b, data, (*_slid(data, spans, strides, padding), shape[axis]), scale
    )
    b.op(
        "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
        [data, weights, bias],
        [output],
        padding=padding,
        stride_h=strides[0],
        stride_w=strides[1],
        dilation_h_factor=dilation,
        dilation_w_factor=dilation,
        fused_activation_function=activation,
        **options,
    )


def depthwise(b, type, **options):
    convolution(b, type, depthwise=True, **options)


def dense(b, type):
    """Now and then two layers share their weights."""
    depth, units = b.choice(1, 2, 5, 16, 39, 100, 1400), b.choice(1, 2, 5, 8, 19)
    data = _input(b, (b.choice(1, 1, 2, 5), depth), type)
    weights, bias, scale = _weights(b, data, (units, depth), 0)
    for _ in range(b.choice(1, 1, 1, 2)):
        output, activation = _output(b, data, (data.shape[0], units), scale)
        b.op(
            "FULLY_CONNECTED", [data, weights, bias], [output], fused_activation_function=activation
        )


def heavy(b, type):
    """Its weights are so large and alike that a sum reaches its bound, near 2^23 or beyond."""
    depth = b.choice(250, 258, 262, 520, 600)
    extremes = np.iinfo(type).max, np.iinfo(type).min
    rows = np.repeat([*extremes, extremes[0]], depth).reshape(3, depth)
    data = b.input(rows.shape, type, 0.1, b.zero_point(type), values=rows)
    weights = b.constant(np.repeat([[127], [-127], [-127], [127]], depth, 1), "int8", 0.01)
    output, activation = _output(b, data, (3, 4), 0.3 * depth)
    b.op("FULLY_CONNECTED", [data, weights, None], [output], fused_activation_function=activation)


def pool(b, type):
    taps, stride = b.choice((2, 2), (3, 3), (1, 4), (5, 2)), b.choice(1, 2)
    data, padding = _image(b, type, b.choice(3, 4, 8, 20), taps), b.choice(SAME, VALID)
    b.op(
        b.choice("MAX_POOL_2D", "AVERAGE_POOL_2D"),
        [data],
        [like(b, data, (*_slid(data, taps, (stride, stride), padding), data.shape[3]))],
        padding=padding,
        stride_h=stride,
        stride_w=stride,
        filter_height=taps[0],
        filter_width=taps[1],
        fused_activation_function=b.choice(NONE, NONE, NONE, RELU6),
    )


def binary(b, type):
    shape, name = (2, b.integer(1, 5), b.choice(3, 7, 8, 20)), b.choice("ADD", "SUB", "MUL")
    other = b.choice(shape, shape, shape[2:], (*shape[:2], 1), (1,))
    first, second = (_input(b, x, type) for x in b.choice((shape, other), (other, shape)))
    scale = first.scale and b.rng.uniform(1, 2) * first.scale * (
        second.scale * 90 if name == "MUL" else 1
    )
    output, activation = _output(b, first, shape, scale)
    b.op(name, [first, second], [output], fused_activation_function=activation)


def mean(b, type):
    shape = b.choice((2, 5, 3, 8), (1, 4, 4, 13), (3, 6, 37))
    axes = b.choice([1, 2], [1, 2], [1], [len(shape) - 1])
    data, kept = _input(b, shape, type), [1 if i in axes else n for i, n in enumerate(shape)]
    if axes == [1, 2] and len(shape) == 4 and b.integer(0, 1):
        window = {"filter_height": shape[1], "filter_width": shape[2], "stride_h": 1, "stride_w": 1}
        b.op("AVERAGE_POOL_2D", [data], [like(b, data, kept)], padding=VALID, **window)
    else:
        output = b.output(kept, type, data.scale / 2, b.zero_point(type))
        b.op("MEAN", [data, ints(b, axes)], [output], keep_dims=True)


def table(b, type):
    data = _input(b, (3, b.choice(1, 16, 37)), type)
    output = b.output(data.shape, type, *b.quantization(type, 0.01, 0.1))
    b.op("LEAKY_RELU", [data], [output], alpha=0.1)


def matrices(b, type):
    depth, channels, is_transposed = b.choice(1, 5, 16), b.choice(3, 4, 9), b.choice(False, True)
    first = _input(b, (2, 3, depth), type)
    second = _input(b, (2, channels, depth) if is_transposed else (2, depth, channels), type)
    scale = first.scale * second.scale * np.iinfo(type).max * depth
    output = b.output((2, 3, channels), type, scale, b.zero_point(type))
    b.op("BATCH_MATMUL", [first, second], [output], adj_y=is_transposed)


def quantize(b, type):
    """Its input has each tie and the floats beside it, and what no integer can hold."""
    scale, zero_point = b.quantization(type, 0.01, 0.1)
    ties = np.float32(np.append(np.arange(-260, 260) + 0.5, [0, 2**17, 2**31, -(2**31)]) * scale)
    beside = (np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf))
    values = np.concatenate([ties, *beside, [-0.0, np.nan, np.inf, -np.inf, -1e6]])
    data = b.input(values.shape, values=values)
    b.op("QUANTIZE", [data], [b.output(data.shape, type, scale, zero_point)])


def job(seed, layers, type, target, **options):
    """Return (program, reference, runs) for one model with a layer of each of these functions.

    The second run's inputs are the extremes of their type.
    """
    b = Builder(seed)
    for layer in layers:
        layer(b, type)
    model, runs = b.build(), [b.sample(), b.sample()]
    if type != "float32":
        bounds = np.iinfo(type)
        for x in (x for x in runs[1] if x.dtype == type):
            x[:] = np.where(x < 0, bounds.min, bounds.max)
    reference = Interpreter(model, target="fallback", arithmetic=options.get("arithmetic", "tflm"))
    return compiled(model, target, **options), reference, runs
