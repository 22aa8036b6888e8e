"""Writes the small models whose instructions `fit` learns from, each with its inputs.

    PYTHONPATH=tests:bench python -m fitting.layers FOLDER

They are the tests' generated cases, made larger, and layers shaped like those of real networks.
"""

import sys
import zlib
from collections import Counter
from math import prod
from pathlib import Path

import numpy as np

from microtwin.interpreter.core.graph import Graph
from microtwin.schema import Padding, load_model
from support.builder import Builder
from support.generated import all_cases
from support.weights import draw_layer

MOST_MULTIPLY_ADDS = 400_000
MOST_ELEMENTS = 200_000
MODELS_OF_A_KIND, MODELS_OF_A_SEED = 40, 15
"""The tests draw more seeds of the kinds that matter more."""
UNREAL = {
    *("extreme_arguments", "quantize_beyond_int32", "values_that_are_not_finite", "rsqrt"),
    *("window_far_larger_than_the_image", "sigmoid", "softmax", "log_softmax"),
}
"""Their values are unlike a real model's, and take the kernels' short cuts."""
UNSTRETCHED = {"box", "strided_slice", "dynamic_update_slice"}
"""They draw positions as others draw extents."""
MAPS_WITH_TABLES = {"square_root", "pcan", "logarithm"}
KINDS = {
    "int8 int8 int32": 8,
    "float32 float32 float32": 2,
    "int8 int4 int32": 3,
    "int16 int8 int64": 2,
    "int16 int8 int32": 2,
}
"""With each one's share of the models."""


class Roomy(Builder):
    """Stretches the extents that a generator draws. Ranks and axes have ranges below 9."""

    def __init__(self, seed, stretches):
        super().__init__(seed)
        self.stretches = stretches
        self.stretch = self.choice(1, 2, 4, 6)

    def integer(self, low, high):
        is_extent = self.stretches and 0 < low < 9 <= high < 100
        return super().integer(low, high * self.stretch if is_extent else high)

    def shape(self, rank, largest=6):
        stretched = largest * min(self.stretch, 4 if rank < 4 else 2)
        return tuple(Builder.integer(self, 1, stretched) for _ in range(rank))


def extent(b, largest):
    """Log-uniform, and as often as not a multiple of 4 or 8, as in real networks."""
    drawn, step = round(largest ** b.rng.random()), b.choice(1, 1, 4, 8)
    return -(-drawn // step) * step


def resize_map(b, runs, generator):
    """Give an operator whose operands all have one shape another length, with the same values."""
    tensors = b.graph.tensors
    if generator.__name__ in MAPS_WITH_TABLES:
        tensors = [tensor for tensor in tensors if tensor.shape == tensors[0].shape]
    elif b.graph.operators[0].customOptions or not tensors[0].shape:
        return runs
    old = tensors[0].shape
    if any(tensor.buffer or tensor.shape != old for tensor in tensors):
        return runs
    new = [*old[:-1], extent(b, 2000 // prod(old[:-1]) + 2)]
    for tensor in tensors:
        tensor.shape = new
    return [[b.rng.choice(x.reshape(-1), new) if x.ndim else x for x in inputs] for inputs in runs]


def window(b, dilated=True, pointwise=0.0):
    """The input's and the output's height and width, the taps and the options."""
    one_row, side = b.integer(0, 3) == 0, b.choice(1, 1, 1, 2, 3, 3, 3, 3, 5, 7)
    taps = b.choice((side, side), (side, side), (b.integer(1, 10), b.integer(1, 5)))
    taps = (1, b.choice(side, b.integer(2, 12))) if one_row else taps
    taps = (1, 1) if b.rng.random() < pointwise else taps
    stride, padding = b.choice(1, 1, 1, 1, 2, 2, 3), b.choice(*Padding)
    dilation = b.choice(*[1] * 11, 2) if dilated else 1
    reach = [1 if padding == Padding.SAME else (count - 1) * dilation + 1 for count in taps]
    spare = (0, extent(b, 64) - 1) if one_row else (extent(b, 20) - 1, extent(b, 20) - 1)
    spare = b.choice(*[spare] * 7, (0, 0))
    options = {"padding": padding, "stride_h": stride, "stride_w": stride}
    options["fused_activation_function"] = b.choice(0, 1)
    if dilated:
        options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
    return np.add(reach, spare), np.floor_divide(spare, stride) + 1, taps, options


def maybe_rectified(b, data):
    """Zeros make software floating point faster."""
    if data.type != "float32" or b.choice(True, False):
        return data
    rectified = b.tensor(data.shape)
    b.op("RELU", [data], [rectified])
    return rectified


def add_layer(b, operator, kind, shapes, axis=0, per_channel=True, **options):
    made = draw_layer(b, kind, shapes, axis, per_channel=per_channel, computed=False)
    inputs = [maybe_rectified(b, made.data), made.weights, made.bias]
    if operator == "TRANSPOSE_CONV":
        inputs[:2] = b.constant(shapes[2], "int32"), made.weights, inputs[0]
    b.op(operator, inputs, [made.output], **options)


def convolution(b, kind):
    before, after, taps, options = window(b, pointwise=0.25)
    batches, groups = b.choice(*[1] * 9, 2), b.choice(*[1] * 11, 2)
    depth, channels = extent(b, 160), groups * extent(b, 128)
    shapes = (batches, *before, groups * depth), (channels, *taps, depth)
    add_layer(b, "CONV_2D", kind, (*shapes, (batches, *after, channels)), **options)


def depthwise(b, kind):
    before, after, taps, options = window(b)
    batches, multiplier = b.choice(*[1] * 9, 2), b.choice(*[1] * 6, 2, 3, 4, 8)
    depth = extent(b, 300) if multiplier == 1 else b.choice(1, extent(b, 16))
    channels = depth * multiplier
    shapes = (batches, *before, depth), (1, *taps, channels), (batches, *after, channels)
    add_layer(b, "DEPTHWISE_CONV_2D", kind, shapes, 3, depth_multiplier=multiplier, **options)


def transposed(b, kind):
    after, before, taps, options = window(b, dilated=False)
    depth, channels = extent(b, 80), extent(b, 48)
    shapes = (1, *before, depth), (channels, *taps, depth), (1, *after, channels)
    add_layer(b, "TRANSPOSE_CONV", kind, shapes, **options)


def dense(b, kind):
    rows = b.choice((1,), (1,), (extent(b, 16),), (1, 1), (1, extent(b, 48)))
    depth, units = extent(b, 1024), extent(b, 256)
    shapes = (*rows, depth), (units, depth), (*rows, units)
    per_channel = b.choice(True, False)
    add_layer(b, "FULLY_CONNECTED", kind, shapes, 0, per_channel, keep_num_dims=len(rows) > 1)


def product(b, kind):
    type, batches = kind.split()[0], b.choice((), (1,), (b.integer(2, 4),), (1, b.integer(2, 4)))
    rows, depth, columns = (extent(b, 64) for _ in range(3))
    adj_x, adj_y = b.choice(False, False, False, True), b.choice(False, True)

    def scaled(scale):
        return () if type == "float32" else (scale, b.choice(0, *[b.zero_point(type)] * 3))

    left = b.input((*batches, *(rows, depth)[:: 1 - 2 * adj_x]), type, *scaled(0.01))
    operand = b.choice(b.input, b.random_constant)
    right = operand((*batches, *(depth, columns)[:: 1 - 2 * adj_y]), type, *scaled(0.01))
    output = b.output((*batches, rows, columns), type, *scaled(0.1 if type == "int8" else 20))
    b.op("BATCH_MATMUL", [left, right], [output], adj_x=adj_x, adj_y=adj_y)


def pool(b, kind):
    before, after, taps, options = window(b, dilated=False)
    type, depth = kind.split()[0], extent(b, 256)
    quantization = b.quantization(type)
    b.op(
        b.choice("AVERAGE_POOL_2D", "MAX_POOL_2D"),
        [maybe_rectified(b, b.input((1, *before, depth), type, *quantization))],
        [b.output((1, *after, depth), type, *quantization)],
        filter_height=taps[0],
        filter_width=taps[1],
        **options,
    )


def image(b, type):
    shape = 1, b.choice(1, extent(b, 24)), extent(b, 32), extent(b, 128)
    return b.input(shape, type, *b.quantization(type))


def like(b, data, shape):
    return b.output(shape, data.type, data.scale, data.zero_point)


def image_mean(b, kind):
    data, keep = image(b, kind.split()[0]), b.choice(True, False)
    axes = b.choice([1, 2], [1, 2], [3])
    result = like(b, data, np.zeros(data.shape).sum(tuple(axes), keepdims=keep).shape)
    b.op("MEAN", [data, b.constant(axes, "int32")], [result], keep_dims=keep)


def image_move(b, kind):
    """A cut, a join, a frame or a transposition."""
    data, axis = image(b, kind.split()[0]), b.choice(1, 2, 3)
    shape, begin, margins = np.array(data.shape), np.zeros(4, int), np.zeros((4, 2), int)
    match b.choice("STRIDED_SLICE", "CONCATENATION", "PAD", "TRANSPOSE"):
        case "STRIDED_SLICE":
            begin[axis] = shape[axis] // b.choice(2, 4)
            bounds = [b.constant(row, "int32") for row in (begin, shape, [1] * 4)]
            b.op("STRIDED_SLICE", [data, *bounds], [like(b, data, shape - begin)], begin_mask=0)
        case "CONCATENATION":
            count = b.integer(2, 4)
            shape[axis] *= count
            b.op("CONCATENATION", [data] * count, [like(b, data, shape)], axis=axis)
        case "PAD":
            margins[b.choice(slice(1, 3), axis)] = b.integer(0, 2), b.integer(1, 3)
            value = b.choice(None, b.constant([0], data.type, data.scale, data.zero_point))
            inputs = [data, b.constant(margins, "int32"), *filter(None, [value])]
            b.op("PADV2" if value else "PAD", inputs, [like(b, data, shape + margins.sum(1))])
        case "TRANSPOSE":
            order = [0, *b.rng.permutation([1, 2, 3])]
            b.op("TRANSPOSE", [data, b.constant(order, "int32")], [like(b, data, shape[order])])


def bell(b, shape, type, reach, positive=False):
    """An input whose real values are normal, and stay within `reach` of zero."""
    if type == "float32":
        return b.input(shape, values=b.rng.normal(0, reach / 3, shape))
    largest = np.iinfo(type).max
    values = b.rng.normal(0, largest / 3, shape)
    values = np.clip(np.abs(values) + 1 if positive else values, -largest, largest)
    return b.input(shape, type, reach / largest, values=values)


CURVES = {
    "LOGISTIC": {"int8": (2**-8, -128), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "int16": (2**-15, 0)},
    "SOFTMAX": {"int8": (2**-8, -128), "int16": (2**-15, 0), "float32": ()},
    "LOG_SOFTMAX": {"int8": (2**-4, 127), "float32": ()},
    "ELU": {"float32": ()},
    "RSQRT": {"int8": (2**-5, -128), "int16": (2**-10, 0)},
}
"""With the quantisation of each type's output."""


def curve(b, kind):
    operator, type = b.choice(*CURVES), kind.split()[0]
    if type not in CURVES[operator]:
        return curve(b, kind)
    shape = (*b.choice((), (1,), (1,), (1, extent(b, 32))), 1 + extent(b, 256))
    data = bell(b, shape, type, b.scale(2, 7), positive=operator == "RSQRT")
    quantization, options = CURVES[operator][type], {"beta": 1.0} if operator == "SOFTMAX" else {}
    if options and type == "int8" and b.integer(0, 3) == 0:
        type, quantization = "int16", (2**-16, -32768)
    return b.op(operator, [data], [b.output(shape, type, *quantization)], **options)


def same_scale(b, kind):
    """The kernels that have a short cut for it."""
    shape, signed, unsigned = (1, extent(b, 2000)), ("int8", 0.1, -28), ("uint8", 0.1, 100)
    operator, source, target = b.choice(
        ("QUANTIZE", signed, unsigned),
        ("QUANTIZE", unsigned, signed),
        ("ABS", signed, signed),
        ("ABS", ("int16", 0.1), ("int16", 0.1)),
    )
    b.op(operator, [b.input(shape, *source)], [b.output(shape, *target)])


NETWORK_LAYERS = {
    convolution: 320,
    depthwise: 200,
    transposed: 80,
    dense: 100,
    product: 60,
    pool: 50,
    image_mean: 20,
    image_move: 100,
    curve: 60,
    same_scale: 8,
}
"""With the models of each for one share of `KINDS`."""


def plans():
    """(name, generator, kind, runs) of each model."""
    for generator, count in NETWORK_LAYERS.items():
        for kind, share in KINDS.items():
            for number in range(count * share):
                name = f"{generator.__name__}-{kind.replace(' ', '_')}-{number}"
                yield name, generator, kind, 2 if generator is product else 1
    for case in all_cases():
        if case.generator.__name__ not in UNREAL:
            for number in range(MODELS_OF_A_SEED if case.seed else MODELS_OF_A_KIND):
                yield f"{case.id}-{number}", case.generator, case.kind, max(case.runs, 2)


def write_layers(folder):
    folder.mkdir(parents=True, exist_ok=True)
    refusals = Counter()
    for name, generator, kind, count in plans():
        lacked_by_tflm = refusals[generator, kind] > 8
        if lacked_by_tflm or (folder / f"{name}.npz").exists():
            continue
        seed = zlib.crc32(name.encode())
        stretches = generator.__name__ not in UNSTRETCHED
        b = Builder(seed) if generator in NETWORK_LAYERS else Roomy(seed, stretches)
        generator(b, kind)
        if sum(prod(tensor.shape) for tensor in b.graph.tensors) > MOST_ELEMENTS:
            continue
        runs = resize_map(b, [b.sample() for _ in range(count)], generator)
        model = b.build()
        graph = Graph(load_model(model))
        refusals[generator, kind] = refusals[generator, kind] + 1 if graph.findings else 0
        work = sum(node.multiply_adds for node in graph.all_nodes)
        if not graph.findings and work <= MOST_MULTIPLY_ADDS:
            (folder / f"{name}.tflite").write_bytes(model)
            np.savez(folder / f"{name}.npz", *map(np.stack, zip(*runs, strict=True)))


if __name__ == "__main__":
    write_layers(Path(sys.argv[1]))
