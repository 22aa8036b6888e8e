"""One small model for each way in which a repair applies. Each draws its sizes from the builder."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from support.builder import table
from support.small_layers import (
    SAME,
    VALID,
    convolution,
    data,
    dense,
    ints,
    like,
    make_stale,
    weights_and_bias,
)

OLD_S3, NEW_S3, HELIUM = "esp32-s3@1.3.3+1.1.2", "esp32-s3@1.4.0+1.2.3", "cortex-m55-cmsis-nn"


@dataclass
class Case:
    repair: str
    build: object
    device: str | None


CASES = {}


def case(repair, device=None, **variants):
    """Each variant is a tuple of the function's further arguments."""

    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            key = f"{function.__name__}-{name}".rstrip("-")
            CASES[key] = Case(repair, partial(_call, function, arguments), device)
        return function

    return register


def _call(function, arguments, b):
    function(b, *arguments)


# Shapes and constants.


@case("shape-arithmetic")
def computed_fill(b):
    source = data(b, b.shape(2), "float32")
    shape, filled = b.tensor((2,), "int32"), b.tensor(source.shape)
    b.op("SHAPE", [source], [shape], out_type=2)
    b.op("FILL", [shape, b.constant(1.5, "float32")], [filled])
    b.op("ADD", [source, filled], [b.output(source.shape)])


@case("shape-arithmetic")
def shape_as_output(b):
    shape = b.tensor((3,), "int32")
    b.op("SHAPE", [data(b, b.shape(3))], [shape], out_type=2)
    b.op("REDUCE_PROD", [shape, ints(b, [0])], [b.output((1,), "int32")], keep_dims=True)


@case("shapes")
def stale_batch(b):
    source = data(b, (1, 4, 6), "float32")
    middle = b.tensor((4, 6))
    b.op("RESHAPE", [source, ints(b, [-1, 6])], [middle])
    dense(b, middle, 3)
    make_stale(b, middle)


@case("dilation", int8=("int8", 2), int16=("int16", 2), row=("int8", 1), column=("float32", 0))
def dilated(b, type, layout):
    axes = 2 if layout == 2 else 1
    block, taps = ([b.integer(2, 3) for _ in range(axes)] for _ in range(2))
    counts = [k + b.integer(1, 3) for k in taps]
    margins, crops = ([(b.integer(0, 2), b.integer(0, 1)) for _ in block] for _ in range(2))
    sizes = [n * k - sum(pair) for n, k, pair in zip(counts, block, margins, strict=True)]
    source, batch = data(b, (1, *sizes, 3), type), int(np.prod(block))
    spread = picture = like(b, source, (batch, *counts, 3), False)
    b.op("SPACE_TO_BATCH_ND", [source, ints(b, block), ints(b, margins)], [spread])
    window = tuple(taps) if axes == 2 else (1, *taps) if layout else (*taps, 1)
    if axes == 1:
        shape = (batch, 1, *counts, 3) if layout else (batch, *counts, 1, 3)
        picture = like(b, source, shape, False)
        b.op("RESHAPE", [spread, ints(b, (-1, *shape[1:]))], [picture])
    separable = b.choice(False, True)
    result = convolution(b, picture, window, 6, padding=VALID, depthwise=separable, output=False)
    if separable:
        result = convolution(b, result, (1, 1), 6, output=False)
    counts = [n - k + 1 for n, k in zip(counts, taps, strict=True)]
    if axes == 1:
        picture, result = result, like(b, result, (batch, *counts, 6), False)
        b.op("RESHAPE", [picture, ints(b, (-1, *counts, 6))], [result])
    sizes = [n * k - sum(pair) for n, k, pair in zip(counts, block, crops, strict=True)]
    output = like(b, result, (1, *sizes, 6))
    b.op("BATCH_TO_SPACE_ND", [result, ints(b, block), ints(b, crops)], [output])
    make_stale(b, spread)


@case("batch-padding")
def lone_space_to_batch(b):
    source = data(b, (1, 3, 4, 2))
    operands = [source, ints(b, [2, 2]), ints(b, [[1, 0], [2, 2]])]
    b.op("SPACE_TO_BATCH_ND", operands, [like(b, source, (4, 2, 4, 2))])


@case("float16")
def half_weights(b):
    weights = b.tensor((3, 5))
    b.op("DEQUANTIZE", [b.random_constant((3, 5), "float16")], [weights])
    b.op(
        "FULLY_CONNECTED",
        [data(b, (1, 5), "float32"), weights, None],
        [b.output((1, 3))],
        keep_num_dims=True,
    )


@case("constants")
def tiled_constant(b):
    tiled = b.tensor((4, 6))
    b.op("TILE", [b.random_constant((2, 3)), ints(b, [2, 2])], [tiled])
    b.op("SUB", [data(b, (4, 6), "float32"), tiled], [b.output((4, 6))])


@case("unshuffle")
def circle_shuffled_weights(b):
    dense(b, data(b, (1, 5), "float32"), 32)
    b.graph.operators[0].builtinOptions.weightsFormat = 127


@case("float-inputs")
def uint8_detector(b):
    shapes = (1, 6, 4), (1, 6, 3), (6, 4)
    operands = [b.input(shape, "uint8", 1 / 256, 0) for shape in shapes[:2]]
    operands.append(b.constant(b.rng.integers(30, 200, shapes[2]), "uint8", 1 / 256, 0))
    b.custom(
        "TFLite_Detection_PostProcess",
        operands,
        [b.output(shape) for shape in ((1, 1, 4), (1, 1), (1, 1), (1,))],
        **dict.fromkeys(("x_scale", "y_scale", "h_scale", "w_scale"), 5.0),
        **{"max_detections": 1, "max_classes_per_detection": 1, "num_classes": 2},
        **{"nms_score_threshold": 0.01, "nms_iou_threshold": 0.5},
    )


@case("int32-indices")
def wide_axes(b):
    source = data(b, (2, 3, 4), "float32")
    b.op("MEAN", [source, b.constant([1], "int64")], [b.output((2, 4))], keep_dims=False)


# Operators that move values.


@case(
    "tile", int8=("int8", 3), many=("float32", 14), rank_5=("int16", 2, 5), int32=("int32", 13, 2)
)
def tile(b, type, most, rank=3):
    source = data(b, b.shape(rank, 3), type)
    copies = [most, *(b.integer(1, 3) for _ in range(rank - 1))]
    b.rng.shuffle(copies)
    b.op("TILE", [source, ints(b, copies)], [like(b, source, np.multiply(source.shape, copies))])


@case("tile")
def tile_before_a_product(b):
    gate, picture = data(b, (1, 1, 1, 4)), data(b, (1, 3, 5, 4))
    tiled = like(b, gate, picture.shape, False)
    b.op("TILE", [gate, ints(b, [1, 3, 5, 1])], [tiled])
    b.op(
        "MUL",
        [tiled, picture],
        [b.output(picture.shape, "int8", 0.2, 0)],
        fused_activation_function=1,
    )


@case("tile")
def upsampling(b):
    (height, width, depth), rows, columns = b.shape(3), b.integer(2, 7), b.integer(2, 7)
    latest = data(b, (1, height, width, depth))
    for shape, copies in (
        ((1, height, 1, width, depth), (1, 1, rows, 1, 1)),
        ((1, height * rows, width, 1, depth), (1, 1, 1, columns, 1)),
    ):
        spaced, tiled = (like(b, latest, s, False) for s in (shape, np.multiply(shape, copies)))
        b.op("RESHAPE", [latest, ints(b, shape)], [spaced])
        b.op("TILE", [spaced, ints(b, copies)], [latest := tiled])
    shape = 1, height * rows, width * columns, depth
    b.op("RESHAPE", [latest, ints(b, shape)], [like(b, latest, shape)])


@case("concatenation", eleven=(11, False), many=(120, False), rescaled=(3, True))
def concatenation(b, count, rescaled):
    first = data(b, (2, 3))
    parts = [first, *(data(b, (2, 3)) if rescaled else first for _ in range(count - 1))]
    b.op("CONCATENATION", parts, [like(b, first, (2, 3 * count))], axis=-1)


@case("plain-slice", ellipsis=(4, 1, 0), new_axis=(3, 0, 1), short=(4, 0, 0), rank_6=(6, 1, 0))
def exotic_slice(b, rank, ellipsis, new_axis):
    source, step = data(b, [b.integer(3, 4) for _ in range(rank)]), b.choice(2, -1, -2)
    first = ... if ellipsis else None if new_axis else slice(0, 2)
    shape = np.empty(source.shape)[first, 1::step, 2].shape
    bounds = [ints(b, values) for values in ([0, 1, 2], [2, 0, 3], [1, step, 1])]
    masks = {"ellipsis_mask": ellipsis, "new_axis_mask": new_axis, "shrink_axis_mask": 4}
    b.op("STRIDED_SLICE", [source, *bounds], [like(b, source, shape)], end_mask=2, **masks)


@case("transpose", HELIUM, rank_5=(5,), rank_6=(6,), identity=(2,))
def transpose(b, rank):
    source = data(b, [b.integer(2, 3) for _ in range(rank)])
    order = [0, 1] if rank == 2 else b.rng.permutation(rank)
    b.op("TRANSPOSE", [source, ints(b, order)], [like(b, source, np.take(source.shape, order))])


@case("pad-rank", HELIUM)
def pad_rank_5(b):
    source, margins = data(b, b.shape(5, 3)), b.rng.integers(0, 3, (5, 2))
    b.op("PAD", [source, ints(b, margins)], [like(b, source, source.shape + margins.sum(1))])


@case("reverse")
def reverse_apart(b):
    source = data(b, (2, 3, 4))
    b.op("REVERSE_V2", [source, ints(b, [0, 2])], [like(b, source, source.shape)])


@case("scalar-fill")
def fill_from_vector(b):
    b.op("FILL", [ints(b, [2, 3]), data(b, (1,), "float32")], [b.output((2, 3))])


@case("broadcast")
def circle_broadcast(b):
    b.custom("BroadcastTo", [data(b, (1, 3), "float32"), ints(b, [4, 3])], [b.output((4, 3))])


@case("reshape")
def expand_int32(b):
    b.op("EXPAND_DIMS", [data(b, (2, 3), "int32"), ints(b, 1)], [b.output((2, 1, 3), "int32")])


@case("unpack", OLD_S3)
def unpack_int16(b):
    source = data(b, (2, 3, 4), "int16")
    b.op("UNPACK", [source], [like(b, source, (2, 4)) for _ in range(3)], num=3, axis=-2)


@case("pack", OLD_S3)
def pack_int16(b):
    first = data(b, (2, 4), "int16")
    parts = [first, b.input((2, 4), "int16", first.scale)]
    b.op("PACK", parts, [like(b, first, (2, 2, 4))], values_count=2, axis=1)


@case("other-type", uint8=("uint8",), int16=("int16",), bool=("bool",))
def gather(b, type):
    source = data(b, (5, 3), type)
    b.op("GATHER", [source, ints(b, [4, 0])], [like(b, source, (2, 3))], axis=0)


@case("other-type")
def transpose_camera_bytes(b):
    source = b.input((1, 3, 4, 2), "uint8")
    b.op("TRANSPOSE", [source, ints(b, [0, 2, 3, 1])], [b.output((1, 4, 2, 3), "uint8")])


# Operators that work value by value.


@case("table", **{name.lower(): (name, "int8") for name in ("GELU", "EXP", "LOG", "SIN", "SQRT")})
@case("table", uint8=("TANH", "uint8"), odd_logistic=("LOGISTIC", "int8"))
def unary(b, name, type):
    source = data(b, b.shape(3), type)
    b.op(name, [source], [b.output(source.shape, type, 0.03, 5)])


@case("uint8-cast", float32=("float32",), int32=("int32",))
def cast_camera_bytes(b, type):
    b.op("CAST", [b.input((4, 9), "uint8")], [b.output((4, 9), type)])


@case("select")
def select_rows(b):
    choices = [data(b, (4, 3), "float32") for _ in range(2)]
    b.op("SELECT", [data(b, (4,), "bool"), *choices], [b.output((4, 3))])


@case("select", whole=("SELECT", (4, 3)), broadcast=("SELECT_V2", (3,)))
def select_int32(b, name, shape):
    extremes = b.constant(b.rng.choice([-(2**31), 2**31 - 1], (4, 3)), "int32")
    operands = [data(b, shape, "bool"), data(b, (4, 3), "int32"), extremes]
    b.op(name, operands, [b.output((4, 3), "int32")])


@case("any")
def reduce_any(b):
    b.op(
        "REDUCE_ANY",
        [data(b, (9, 2), "bool"), ints(b, [1])],
        [b.output((9,), "bool")],
        keep_dims=False,
    )


@case("definition", gelu=("GELU",), low=("RELU_N1_TO_1",), high=("RELU_0_TO_1",))
def float_activation(b, name):
    options = {"approximate": True} if name == "GELU" else {}
    b.op(name, [data(b, (3, 20), "float32")], [b.output((3, 20))], **options)


@case("definition", cube=(3,), inverse=(-2,), root=(0.5,))
def power(b, exponent):
    source = b.input((2, 5), values=lambda rng: rng.uniform(0.5, 3, 10))
    b.op("POW", [source, b.constant(exponent, "float32")], [b.output((2, 5))])


@case(
    "definition",
    rms=("RMS_NORM", 3, 1),
    picture=("INSTANCE_NORM", 4, 2),
    row=("INSTANCE_NORM", 3, 2),
)
def circle_norm(b, name, rank, count):
    source = data(b, (2, *[4] * (rank - 1)), "float32")
    factors = [b.random_constant((4,)) for _ in range(count)]
    b.op(name, [source, *factors], [b.output(source.shape)], epsilon=1e-3)


# Layers, and the libraries' defects.


@case("zero-bias", depthwise=("int8", True))
@case("zero-bias", OLD_S3, convolution=("int8", False), int16=("int16", False))
def no_bias(b, type, depthwise):
    convolution(b, data(b, (1, 5, 5, 8), type), (3, 3), 8, depthwise=depthwise, bias=False)


@case("zero-bias")
def svdf_without_bias(b):
    feature, time = (b.constant(b.rng.normal(size=shape), "float32") for shape in ((4, 5), (4, 3)))
    inputs = [b.input((1, 5)), feature, time, None, b.tensor((1, 12), is_variable=True)]
    b.op("SVDF", inputs, [b.output((1, 2))], rank=2)


@case("multiplier")
def wrong_multiplier(b):
    convolution(b, data(b, (1, 5, 5, 2)), (3, 3), 6, depthwise=True)
    b.graph.operators[0].builtinOptions.depthMultiplier = 1


@case("int8-weights", HELIUM)
def int4_convolution(b):
    convolution(b, data(b, (2, 5, 5, 3)), (3, 3), 5, type="int4")


@case("dense-as-convolution", OLD_S3, rows=("int8", (2, 3, 12)), deep=("int8", (1, 66000), False))
@case("dense-as-convolution", HELIUM, int16=("int16", (2, 12)))
@case("less-scratch", OLD_S3, wide=("int8", (1, 4096)))
def dense_layer(b, type, shape, per_channel=True):
    dense(b, data(b, shape, type), 5, per_channel=per_channel)


@case("dense-depth", NEW_S3)
def dense_rows(b):
    dense(b, data(b, (3, b.integer(9, 15))), 5, per_channel=False)


@case("groups", NEW_S3)
def grouped(b):
    convolution(b, data(b, (1, 5, 5, 24)), (3, 3), 24, groups=b.choice(2, 12))


@case("samples", NEW_S3)
def depthwise_batch(b):
    convolution(b, data(b, (3, 5, 5, 3)), (3, 3), 3, depthwise=True)


@case("explicit-padding", NEW_S3, uneven=((1, 8, 8, 8), (5, 5), 2, False))
@case("explicit-padding", NEW_S3, one_axis=((1, 8, 7, 16), (3, 3), 2, True))
@case("explicit-padding", "esp32-p4", small=((1, 6, 6, 1), (3, 3), 1, False))
@case("stripes", NEW_S3, large=((1, 70, 48, 32), (3, 3), 2, True))
@case("input-channels", OLD_S3, pointwise=((1, 3, 4, 3), (1, 1), 1, False))
@case("whole-row", HELIUM, padded=((1, 1, 16, 4), (1, 4), 3, False))
@case("whole-row", HELIUM, leftover=((1, 1, 17, 4), (1, 3), 3, False, VALID))
def layer(b, shape, taps, stride, depthwise, padding=SAME):
    options = {"stride": stride, "depthwise": depthwise, "padding": padding}
    convolution(b, data(b, shape), taps, shape[3], **options)


@case(
    "odd-multiplier",
    OLD_S3,
    one_channel=((1, 49, 40, 1), (10, 8), 8),
    two=((1, 7, 7, 2), (2, 2), 8),
)
@case("depthwise-as-convolution", HELIUM, row=((1, 1, 20, 1), (1, 5), 8))
def multiplied(b, shape, taps, channels):
    convolution(b, data(b, shape), taps, channels, stride=2, depthwise=True)


@case("pool-channels", NEW_S3)
def oblong_pool(b):
    source = data(b, (1, 8, 4, 4))
    options = dict.fromkeys(("filter_height", "filter_width", "stride_h", "stride_w"), 2)
    b.op("AVERAGE_POOL_2D", [source], [like(b, source, (1, 4, 2, 4))], **options)


@case("softmax-rows", NEW_S3, attention=((1, 2, 10),), vector=((10,),))
def softmax(b, shape):
    b.op("SOFTMAX", [data(b, shape)], [b.output(shape, "int8", 1 / 256, -128)], beta=1.0)


@case(
    "whole-vectors", NEW_S3, remainder=((3, 5), False), constant=((2, 8), True), scalar=((), True)
)
def product(b, shape, constant):
    other = b.random_constant(shape, "int8", 0.02, 3) if constant else data(b, shape)
    b.op(
        "MUL",
        [data(b, shape), other],
        [b.output(shape, "int8", 0.1, 0)],
        fused_activation_function=0,
    )


@case("own-activation", OLD_S3)
def transposed_relu6(b):
    source = data(b, (1, 3, 3, 2))
    weights, bias, (scale, _) = weights_and_bias(b, source, (4, 2, 2, 2))
    operands = [ints(b, [1, 6, 6, 4]), weights, source, bias]
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": 3}
    b.op(
        "TRANSPOSE_CONV", operands, [b.output((1, 6, 6, 4), "int8", max(scale, 0.1), 0)], **options
    )


@case("transposed-valid", "nrf52840", large=(4, 2, SAME), gaps=(2, 3, VALID))
def transposed_convolution(b, size, stride, padding):
    source = data(b, (2, 4, 3, 8))
    weights, bias, scale = weights_and_bias(b, source, (4, size, size, 8))
    extents = [n * stride if padding == SAME else (n - 1) * stride + size for n in (4, 3)]
    operands, shape = [ints(b, [2, *extents, 4]), weights, source, bias], (2, *extents, 4)
    options = {"stride_h": stride, "stride_w": stride, "padding": padding}
    b.op("TRANSPOSE_CONV", operands, [b.output(shape, "int8", *scale)], **options)


@case("own-transpose", OLD_S3, adjoint=((2, 4, 3), (1, 4, 5), (2, 3, 5), True))
@case("matrix-batches", HELIUM, rank_5=((2, 1, 2, 3, 4), (2, 1, 2, 4, 5), (2, 1, 2, 3, 5), False))
def matrices(b, left, right, result, adjoint):
    operands = [data(b, shape, "float32") for shape in (left, right)]
    b.op("BATCH_MATMUL", operands, [b.output(result)], adj_x=adjoint)


# Files that are stored in a way that TFLM cannot read.


@case("placeholders")
def placeholder_bytes(b):
    middle = b.tensor((1, 4), buffer=b.buffer(bytes(16)))
    b.op("NEG", [data(b, (1, 4), "float32")], [middle])
    b.op("ABS", [middle], [b.output((1, 4))])


@case("spare-input")
def spare_input(b):
    b.op("ABS", [data(b, (1, 4), "float32"), None, None], [b.output((1, 4))])


@case("spare-input")
def spare_input_of_an_assignment(b):
    handle, value = b.tensor((), "resource"), data(b, (2,), "float32")
    b.op("VAR_HANDLE", [], [handle], shared_name="last")
    b.op("READ_VARIABLE", [handle], [b.output((2,))])
    b.op("ASSIGN_VARIABLE", [handle, value, None], [])


@case("lstm-inputs")
def short_lstm(b):
    weights = [b.constant(b.rng.normal(0, 0.5, (4, 4)), "float32") for _ in range(8)]
    biases = [b.random_constant((4,)) for _ in range(4)]
    states = [b.tensor((1, 4), is_variable=True) for _ in range(2)]
    inputs = [b.input((1, 2, 4)), *weights, *[None] * 3, *biases, None, None, *states]
    b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [b.output((1, 2, 4))], fused_activation_function=4)


@case("zero-points")
def scales_alone(b):
    dense(b, b.input((1, 6), "int8", 0.05, 0), 3, per_channel=False)
    b.graph.tensors[1].quantization.zeroPoint = None


def sparse_weights(b, values, blocks):
    """A matrix as compressed rows of blocks one high."""
    rows, columns = values.shape
    cells = values.reshape(rows, columns // blocks, blocks)
    used = cells.any(axis=2)
    compressed = table(
        "DimensionMetadata",
        format=1,
        array_segments_type=1,
        array_segments=table("Int32Vector", values=[0, *np.cumsum(used.sum(1)).tolist()]),
        array_indices_type=3,
        array_indices=table("Uint8Vector", values=np.nonzero(used)[1].tolist()),
    )
    levels = [table("DimensionMetadata", dense_size=n) for n in (rows, blocks)]
    layout = {"traversal_order": [0, 1, 2], "block_map": [1]}
    sparsity = table(
        "SparsityParameters", dim_metadata=[levels[0], compressed, levels[1]], **layout
    )
    return b.tensor(values.shape, buffer=b.buffer(cells[used].tobytes()), sparsity=sparsity)


# The limits of older libraries.


@case("merge-axes", "nrf52840", maximum=("MAXIMUM", 5))
@case("merge-axes", "nrf52840@2025-06-01", minimum=("MINIMUM", 1))
@case("merge-axes", "nrf52840@chirale", product=("MUL", 5), sum=("ADD", 6))
def broadcast_at_rank(b, name, rank):
    shape = tuple(b.integer(2, 4) for _ in range(rank))
    inputs = [b.input(operand, "int8", 0.1, 3) for operand in (shape, shape[-2:])]
    options = {"fused_activation_function": 0} if name in ("ADD", "MUL") else {}
    b.op(name, inputs, [b.output(shape, "int8", 0.1, 3)], **options)


@case("pad-at-rank-4", "nrf52840@2026-01-01")
def causal_padding(b):
    source = data(b, (1, 9, 4))
    b.op("PAD", [source, ints(b, [[0, 0], [2, 0], [0, 0]])], [like(b, source, (1, 11, 4))])


@case("samples", "raspberry-pi-pico")
def pooled_batch(b):
    source, options = data(b, (3, 4, 4, 2)), {"filter_height": 2, "filter_width": 2}
    b.op(
        "MAX_POOL_2D", [source], [like(b, source, (3, 2, 2, 2))], stride_h=2, stride_w=2, **options
    )


@case("gather-pixels", "raspberry-pi-pico")
def half_pixel_resize(b):
    source = data(b, (1, 4, 5, 2))
    inputs, output = [source, ints(b, [6, 7])], like(b, source, (1, 6, 7, 2))
    b.op("RESIZE_NEAREST_NEIGHBOR", inputs, [output], half_pixel_centers=True)
