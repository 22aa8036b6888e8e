"""Operators that move data. Each generator gives NumPy's answer for the types that TFLM lacks."""

from math import prod

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError, ModelError
from support.builder import Builder, random_values
from support.cases import Family, typed

family = Family(__file__)

COMMON = "float32 int8 int16 int32 int64 uint8 bool"
FIXED_SIZE = f"{COMMON} float16 float64 uint16 uint32 uint64"


def mover(operators, types=COMMON):
    """More seeds for the types that real models have, since the others move alike."""

    def add(generator):
        usual = " ".join(type for type in types.split() if type in ("float32", "int8"))
        rare = " ".join(type for type in types.split() if type not in usual.split())
        family.generator(*typed(operators, rare), seeds=1)(generator)
        return family.generator(*typed(operators, usual), seeds=6)(generator)

    return add


def draw_shape(b, rank):
    return (*b.shape(rank - 1, 5), b.choice(b.integer(1, 6), b.integer(7, 70)))


def source(b, shape, type):
    return b.input(shape, type, *b.quantization(type))


def finish(b, operator, inputs, data, function, **options):
    """`function` maps the graph's inputs to the outputs, whose shapes are taken from it."""

    def formula(*values):
        results = function(*values)
        return results if isinstance(results, list) else [np.asarray(results)]

    outputs = [
        b.output(result.shape, data.type, data.scale, data.zero_point)
        for result in formula(*b.sample())
    ]
    b.op(operator, inputs, outputs, **options)
    return formula


def index_type(kind):
    """TFLM refuses the rare types anyway, so they try the wider indices."""
    return "int64" if kind[1] in ("uint8", "int64") else "int32"


@mover("RESHAPE SQUEEZE", FIXED_SIZE)
@mover("EXPAND_DIMS")
def reshape(b, kind):
    (operator, type), shape = kind, (1, *b.shape(2), 1)
    data, axis = source(b, shape, type), b.integer(-5, 4)
    if operator == "SQUEEZE":
        return finish(b, operator, [data], data, lambda x: x[..., 0], squeeze_dims=[-1])
    if operator == "RESHAPE":
        inputs = b.choice([data], [data, b.constant([1, -1], "int32")])
        return finish(b, operator, inputs, data, lambda x: x.reshape(1, -1))
    inputs = [data, b.constant(axis, "int32")]
    return finish(b, operator, inputs, data, lambda x: np.expand_dims(x, axis))


@mover("TRANSPOSE")
def transpose(b, kind):
    data = source(b, draw_shape(b, b.integer(1, 5)), kind[1])
    order = b.rng.permutation(len(data.shape))
    return finish(
        b, kind[0], [data, b.constant(order, "int32")], data, lambda x: x.transpose(order)
    )


@mover("REVERSE_V2")
def reverse(b, kind):
    data, first = source(b, draw_shape(b, 4), kind[1]), b.integer(0, 3)
    axes = tuple(range(first, b.integer(first, 3) + 1))
    return finish(b, kind[0], [data, b.constant(axes, "int32")], data, lambda x: np.flip(x, axes))


@mover("CONCATENATION PACK")
def join(b, kind):
    (operator, type), rank = kind, b.integer(1, 4)
    shape, axis, quantization = (
        draw_shape(b, rank),
        b.integer(-rank, rank - 1),
        b.quantization(type),
    )
    shapes = np.tile(shape, (b.integer(1, 4), 1))
    if operator == "CONCATENATION":
        shapes[:, axis] += b.rng.integers(0, 4, len(shapes))
    parts = [b.input(shape, type, *quantization) for shape in shapes]
    function, options = (
        (np.stack, {"values_count": len(parts)}) if operator == "PACK" else (np.concatenate, {})
    )
    return finish(b, operator, parts, parts[0], lambda *x: function(x, axis), axis=axis, **options)


@family.generator("uint8", seeds=3)
def concatenation_that_rescales(b, type):
    parts = [source(b, (2, 128), type) for _ in range(3)]
    b.op("CONCATENATION", parts, [b.output((6, 128), type, *b.quantization(type, 0.1))], axis=0)


@mover("SPLIT SPLIT_V UNPACK")
def split(b, kind):
    (operator, type), rank, count = kind, b.integer(2, 4), b.integer(1, 4)
    shape, axis = np.array(draw_shape(b, rank)), b.integer(-rank, rank - 1)
    sizes = {"SPLIT": [b.integer(1, 9)] * count, "UNPACK": [1] * count}.get(
        operator, b.shape(count)
    )
    shape[axis] = sum(sizes)
    data, along = source(b, shape, type), b.constant(axis, "int32")
    if operator == "UNPACK":
        return finish(
            b, operator, [data], data, lambda x: list(np.moveaxis(x, axis, 0)), num=count, axis=axis
        )
    inputs = [along, data] if operator == "SPLIT" else [data, b.constant(sizes, "int32"), along]
    edges = np.cumsum(sizes)[:-1]
    return finish(b, operator, inputs, data, lambda x: np.split(x, edges, axis), num_splits=count)


@mover("PAD PADV2")
def pad(b, kind):
    (operator, type), rank = kind, b.integer(1, 5)
    data, margins = source(b, draw_shape(b, rank), type), b.rng.integers(0, 3, (rank, 2))
    inputs, value = [data, b.constant(margins, index_type(kind))], data.zero_point
    if operator == "PADV2":
        value = random_values(b.rng, (), type)
        inputs.append(b.constant([value], type, data.scale, data.zero_point))
    return finish(b, operator, inputs, data, lambda x: np.pad(x, margins, constant_values=value))


@mover("MIRROR_PAD")
def mirror_pad(b, kind):
    data, mode = source(b, np.add(b.shape(b.integer(1, 4)), 2), kind[1]), b.integer(0, 1)
    margins, name = b.rng.integers(0, 3, (len(data.shape), 2)), ("reflect", "symmetric")[mode]
    inputs = [data, b.constant(margins, b.choice("int32", "int64"))]
    return finish(b, kind[0], inputs, data, lambda x: np.pad(x, margins, name), mode=mode)


@mover("SLICE")
def box(b, kind):
    data, type = source(b, draw_shape(b, b.integer(1, 5)), kind[1]), b.choice("int32", "int64")
    begin = [b.integer(0, extent - 1) for extent in data.shape]
    size = [b.choice(-1, b.integer(1, n - at)) for at, n in zip(begin, data.shape, strict=True)]
    window = tuple(slice(at, None if n < 0 else at + n) for at, n in zip(begin, size, strict=True))
    start = b.choice(b.constant, lambda values, type: b.input((len(values),), type, values=values))
    inputs = [data, start(begin, type), b.constant(size, type)]
    return finish(b, kind[0], inputs, data, lambda x, *_: x[window])


@family.generator(("STRIDED_SLICE", "int16"), seeds=20)
@mover("STRIDED_SLICE")
def strided_slice(b, kind):
    data, masks = source(b, draw_shape(b, b.integer(1, 4)), kind[1]), [0, 0, 0]
    subscript, columns = [], []
    for axis, extent in enumerate(data.shape):
        step = b.choice(1, 1, 2, -1, -3)
        low = b.integer(0, extent - 1)
        high = b.integer(low, extent - 1)
        begin, end = (low, high + 1) if step > 0 else (high - extent, low - 1 - extent)
        flags = [b.rng.random() < 0.25, b.rng.random() < 0.25, False]
        flags[2] = step == 1 and not any(flags) and b.rng.random() < 0.4
        masks = [mask | flag << axis for mask, flag in zip(masks, flags, strict=True)]
        part = slice(None if flags[0] else begin, None if flags[1] else end, step)
        subscript.append(begin if flags[2] else part)
        columns.append((begin, end, step))
    inputs = [data, *(b.constant(column, "int32") for column in zip(*columns, strict=True))]
    options = dict(zip(("begin_mask", "end_mask", "shrink_axis_mask"), masks, strict=True))
    return finish(b, kind[0], inputs, data, lambda x: x[tuple(subscript)], **options)


@family.generator("float32", seeds=1)
def ellipsis_and_new_axis(b, type):
    data = source(b, (2, 3, 4), type)
    inputs = [data, *(b.constant(row, "int32") for row in ([0, 0, 1], [0, 0, 3], [1, 1, 1]))]
    options = {"ellipsis_mask": 1, "new_axis_mask": 2}
    return finish(b, "STRIDED_SLICE", inputs, data, lambda x: x[..., None, 1:3], **options)


@mover("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b, kind):
    data = source(b, b.shape(b.integer(1, 4)), kind[1])
    extents, rank = [b.integer(1, extent) for extent in data.shape], len(data.shape)
    update = b.input(extents, data.type, data.scale, data.zero_point)
    starts = b.input((rank,), b.choice("int32", "int64"), values=lambda r: r.integers(-2, 8, rank))

    def updated(x, patch, at):
        x, at = x.copy(), np.clip(at, 0, np.subtract(x.shape, patch.shape))
        x[tuple(map(slice, at, at + patch.shape))] = patch
        return x

    return finish(b, kind[0], [data, update, starts], data, updated)


@mover("SPACE_TO_DEPTH DEPTH_TO_SPACE")
def depth_blocks(b, kind):
    block, (n, h, w, c) = b.integer(1, 3), b.shape(4, 4)
    spatial, deep = (n, h * block, w * block, c), (n, h, w, block * block * c)
    if kind[0] == "SPACE_TO_DEPTH":
        before, split, after = spatial, (n, h, block, w, block, c), deep
    else:
        before, split, after = deep, (n, h, w, block, block, c), spatial
    data = source(b, before, kind[1])
    return finish(
        b,
        kind[0],
        [data],
        data,
        lambda x: x.reshape(split).swapaxes(2, 3).reshape(after),
        block_size=block,
    )


@mover("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND")
def batch_blocks(b, kind):
    block, (n, h, w, c) = b.shape(2, 3), np.add(b.shape(4, 3), (0, 2, 2, 0))
    sides = b.rng.integers(0, 2, (2, 2)) * b.integer(0, 1)
    framed, small = (n, h * block[0], w * block[1], c), (n * prod(block), h, w, c)
    interior = (slice(None), *map(slice, sides[:, 0], framed[1:3] - sides[:, 1]))
    offsets = [
        (..., slice(i, None, block[0]), slice(j, None, block[1]), slice(None))
        for i, j in np.ndindex(block)
    ]
    forward = kind[0] == "SPACE_TO_BATCH_ND"
    data = source(b, np.zeros(framed)[interior].shape if forward else small, kind[1])

    def rearranged(x):
        frame = np.full(framed, data.zero_point, x.dtype)
        if forward:
            frame[interior] = x
            return np.concatenate([frame[offset] for offset in offsets])
        for offset, part in zip(offsets, np.split(x, len(offsets)), strict=True):
            frame[offset] = part
        return frame[interior]

    inputs = [data, b.constant(block, "int32"), b.constant(sides, "int32")]
    return finish(b, kind[0], inputs, data, rearranged)


@mover("GATHER")
def gather(b, kind):
    rank = b.integer(1, 4)
    data, axis = source(b, draw_shape(b, rank), kind[1]), b.integer(-rank, rank - 1)
    picks, type = b.rng.integers(0, data.shape[axis], b.shape(b.integer(0, 2), 3)), index_type(kind)
    indices = (
        b.constant(picks, type) if b.integer(0, 1) else b.input(picks.shape, type, values=picks)
    )
    return finish(b, kind[0], [data, indices], data, lambda x, *_: x.take(picks, axis), axis=axis)


@family.generator("int8", seeds=2)
def gather_by_batch(b, type):
    data, picks = source(b, (3, 2, 5, 4), type), b.rng.integers(0, 5, (3, 6))
    output = b.output((3, 2, 6, 4), type, data.scale, data.zero_point)
    b.op("GATHER", [data, b.constant(picks, "int32")], [output], axis=2, batch_dims=1)


@mover("GATHER_ND")
def gather_nd(b, kind):
    data = source(b, b.shape(b.integer(1, 4)), kind[1])
    extents = data.shape[: b.integer(1, len(data.shape))]
    picks = b.rng.integers(0, extents, (*b.shape(2, 3), len(extents)))
    inputs = [data, b.constant(picks, index_type(kind))]
    return finish(b, kind[0], inputs, data, lambda x: x[tuple(np.moveaxis(picks, -1, 0))])


@family.generator("float32", "int8", "uint8", "int8 float32", "int4 float32", seeds=2)
def embedding_lookup(b, kind):
    type, result = kind.split()[0], kind.split()[-1]
    rows, scale = random_values(b.rng, (7, 3, 2), type), None if type == "float32" else 0.25
    indices = b.input((4,), "int32", values=lambda rng: rng.integers(0, 7, 4))
    output = b.output((4, 3, 2), result, scale if type == result else None)
    b.op("EMBEDDING_LOOKUP", [indices, b.constant(rows, type, scale)], [output])
    return lambda picks: [rows[picks] if type == result else rows[picks] * np.float32(scale)]


@mover("FILL ZEROS_LIKE TILE")
@mover("BROADCAST_TO", FIXED_SIZE)
@family.generator(*typed("BroadcastTo", COMMON), seeds=1)
def repeat(b, kind):
    (operator, type), shape = kind, b.shape(b.integer(1, 4))
    extents = b.constant(shape, b.choice("int32", "int64"))
    if operator == "FILL":
        value = source(b, (), type)
        return finish(b, operator, [extents, value], value, lambda x: np.full(shape, x))
    data = source(b, [b.choice(1, extent) for extent in shape], type)
    if operator == "ZEROS_LIKE":
        return finish(b, operator, [data], data, np.zeros_like)
    if operator == "BroadcastTo":
        b.custom(operator, [data, extents], [b.output(shape, type, data.scale, data.zero_point)])
        return lambda x: [np.broadcast_to(x, shape)]
    function = np.tile if operator == "TILE" else np.broadcast_to
    return finish(b, operator, [data, extents], data, lambda x: function(x, shape))


def add_resize(b, operator, type, size, **options):
    data = source(b, (b.integer(1, 2), *b.shape(2, 7), b.integer(1, 40)), type)
    output = b.output((data.shape[0], *size, data.shape[3]), type, data.scale, data.zero_point)
    b.op(operator, [data, b.constant(size, "int32")], [output], **options)
    return data


@family.generator(*typed("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "float32 int8"), seeds=12)
@family.generator(*typed("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "int16 uint8"), seeds=3)
def resize(b, kind):
    options = b.choice(
        {"align_corners": False}, {"align_corners": True}, {"half_pixel_centers": True}
    )
    add_resize(b, *kind, b.shape(2, 14), **options)


@family.generator("int32", "int64", "bool", seeds=1)
def resize_whole_numbers(b, type):
    data = add_resize(b, "RESIZE_NEAREST_NEIGHBOR", type, (8, 8), align_corners=False)
    rows, columns = (np.arange(8) * extent // 8 for extent in data.shape[1:3])
    return lambda x: [x[:, rows][:, :, columns]]


@family.generator(*typed("SHAPE", "int32 int64"), ("RANK", "int32"), seeds=2)
def shape_of(b, kind):
    (operator, type), shape = kind, b.shape(b.integer(1, 4))
    options = {"out_type": 2 if type == "int32" else 4} if operator == "SHAPE" else {}
    output = b.output((len(shape),) if options else (), type)
    b.op(operator, [source(b, shape, "int8")], [output], **options)


@family.generator("float32", "int32", "int64", seeds=2)
def counting(b, type):
    limits = b.integer(-5, 5), b.integer(6, 20), 0.7 if type == "float32" else b.integer(1, 3)
    b.op("RANGE", [b.constant(x, type) for x in limits], [b.output(np.arange(*limits).shape, type)])
    return lambda: [np.arange(*limits).astype(type)]


@family.generator("int32", "int64", seeds=2)
def broadcast_args(b, type):
    inputs = [
        b.input((3,), type, values=[4, 1, 6]),
        b.input((2,), type, values=[b.integer(1, 9), 1]),
    ]
    b.op("BROADCAST_ARGS", inputs, [b.output((3,), type)])


@family.generator("float32", seeds=2)
def shape_arithmetic_is_folded(b, type):
    """A Keras Flatten and initial state with an open batch axis."""
    data, extent = b.input((2, 3, 4), shape_signature=[-1, 3, 4]), b.integer(1, 5)
    shape, batch, wanted = (b.tensor(s, "int32") for s in ((3,), (), (2,)))
    b.op("SHAPE", [data], [shape], out_type=2)
    limits = [b.constant([value], "int32") for value in (0, 1, 1)]
    b.op("STRIDED_SLICE", [shape, *limits], [batch], shrink_axis_mask=1)
    b.op("PACK", [batch, b.constant(extent, "int32")], [wanted], values_count=2)
    output = b.output((1, extent), shape_signature=[-1, extent])
    b.op("FILL", [wanted, b.constant(1.5, type)], [output])


test_generated = family.test()


@pytest.mark.parametrize("index", [-1, 5, 2**31 - 1])
@pytest.mark.parametrize("target", ["fallback", "native"])
def test_gather_out_of_range(index, target):
    b = Builder()
    b.op("GATHER", [b.random_constant((5, 2)), b.input((1,), "int32")], [b.output((1, 2))], axis=0)
    with pytest.raises(ExecutionError, match=f"index {index} is outside an axis of length 5"):
        Interpreter(b.build(), target=target).run(np.int32([index]))


def test_a_shape_that_depends_on_data_is_refused_with_the_way_out():
    b = Builder()
    b.op("TILE", [b.input((2,)), b.input((1,), "int32")], [b.output((2,), shape_signature=[-1])])
    with pytest.raises(ModelError, match=r"(?s)TILE.*depends on the data.*input size fixed"):
        Interpreter(b.build()).prepare()
