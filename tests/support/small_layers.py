"""Layers with random weights and fitting scales, from which small models are built."""

import numpy as np

SAME, VALID = 0, 1


def ints(b, *values):
    return b.constant(np.array(values).squeeze(0) if len(values) == 1 else values, "int32")


def quantized(b, type):
    return () if type in ("float32", "int32", "bool") else b.quantization(type, 0.01, 0.1)


def like(b, source, shape, output=True, **fields):
    quantization = (source.scale, source.zero_point) if source.scale else ()
    return (b.output if output else b.tensor)(shape, source.type, *quantization, **fields)


def weights_and_bias(b, data, shape, axis=0, *, per_channel=True, bias=True, type="int8"):
    """And the quantisation of an output that neither saturates nor vanishes."""
    channels = shape[axis]
    if data.type == "float32":
        return b.random_constant(shape), b.random_constant((channels,)), ()
    scales = np.float32(b.rng.uniform(0.005, 0.01, channels if per_channel else 1))
    zero = b.integer(60, 190) if type == "uint8" else 0
    weights = b.random_constant(shape, type, scales, zero, axis if per_channel else 0)
    kind = bias if isinstance(bias, str) else "int64" if data.type == "int16" else "int32"
    offsets = b.random_constant((channels,), kind, scales * np.float32(data.scale))
    spread = 0.01 * (8 if type == "int4" else 128) * np.sqrt(np.prod(shape) / channels)
    return weights, offsets if bias else None, (data.scale * spread, data.zero_point)


def convolution(
    b,
    data,
    taps,
    channels,
    *,
    stride=1,
    padding=SAME,
    depthwise=False,
    groups=1,
    output=True,
    **kind,
):
    batch, *extents, depth = data.shape
    shape = (1, *taps, channels) if depthwise else (channels, *taps, depth // groups)
    weights, bias, scale = weights_and_bias(b, data, shape, 3 * depthwise, **kind)
    sizes = [-(-(n - padding * (k - 1)) // stride) for n, k in zip(extents, taps, strict=True)]
    result = (b.output if output else b.tensor)((batch, *sizes, channels), data.type, *scale)
    b.op(
        "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
        [data, weights, *[bias] * bool(bias)],
        [result],
        padding=padding,
        stride_h=stride,
        stride_w=stride,
        **({"depth_multiplier": channels // depth} if depthwise else {}),
    )
    return result


def dense(b, data, units, **kind):
    weights, bias, scale = weights_and_bias(b, data, (units, data.shape[-1]), **kind)
    result = b.output((*data.shape[:-1], units), data.type, *scale)
    b.op("FULLY_CONNECTED", [data, weights, bias], [result], keep_num_dims=True)
    return result


def data(b, shape, type="int8"):
    return b.input(shape, type, *quantized(b, type))


def make_stale(b, *tensors):
    """As the converter leaves a tensor whose batch size it could not work out."""
    for tensor in tensors:
        stored = b.graph.tensors[tensor.index]
        stored.shape, stored.shapeSignature = [1, *tensor.shape[1:]], [-1, *tensor.shape[1:]]
