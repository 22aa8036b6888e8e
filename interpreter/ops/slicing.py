"""Operators that cut tensors apart and join them: slices, splits, CONCATENATION and PACK."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.core import Cause, Node, advice, primitives
from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.primitives import Concatenation, Primitive, Slice, View
from microtwin.interpreter.core.traits import ALL_DATA, Roles
from microtwin.interpreter.ops.common import checks, movement
from microtwin.interpreter.ops.common.movement import integers, moves, resolve_axis, with_extent
from microtwin.schema import Activation, Array, Op, Shape, Tensor, affine, integer_range

_SLICED_TYPES = "float32 int8 int16 int32 bool"
MOST_CONCATENATED = 10
_SPLIT_TYPES = "float32 int8 int16 int32"


def _box(node: Node, begin: Array, size: Array) -> tuple[Slice, Shape]:
    source = node.input(0)
    rank = len(source.shape)
    starts, sizes = integers(node, 1, begin, rank), integers(node, 2, size, rank)
    ranges = []
    for extent, start, length in zip(source.shape, starts, sizes, strict=True):
        stop = extent if length == -1 else start + length
        if not 0 <= start <= stop <= extent:
            raise node.error(f"begin {starts} and size {sizes} reach outside {source.describe()}")
        ranges.append(range(start, stop))
    return movement.make_slice(node, ranges), tuple(map(len, ranges))


@moves(Op.SLICE, row="T, int32|int64, int32|int64 -> T", types=_SLICED_TYPES)
def configure_slice(node: Node) -> Primitive:
    checks.report_rank_limit(node, node.input(0), 5)
    if node.input(1).type != node.input(2).type:
        message = "TFLM needs begin and size of one type"
        node.tflm_refuses("slice-index-types", message, node.input(2), cause=Cause.TYPES)
    primitive, size, shape = movement.layout(node, [1, 2], _box), node.known(2), node.output.shape
    is_fixed = size is not None and size.tolist() == list(shape)
    fits = node.input(1).size == len(node.data.shape) == len(shape) > 0
    slides = isinstance(primitive, primitives.Deferred) and is_fixed and fits
    return primitives.DynamicSlice((1, 2)) if slides else primitive


class _Entry(NamedTuple):
    """One item of a subscript such as x[..., None, 2, 1:5:2]."""

    begin: int | None
    end: int | None
    stride: int
    shrinks: bool
    is_ellipsis: bool
    is_new_axis: bool
    end_is_length: bool


_WHOLE_AXIS = _Entry(None, None, 1, False, False, False, False)


def _entries(node: Node, begin: Array, end: Array, strides: Array) -> list[_Entry]:
    options = node.options
    steps = integers(node, 3, strides)
    starts, stops = integers(node, 1, begin, len(steps)), integers(node, 2, end, len(steps))
    return [
        _Entry(
            None if options.begin_mask >> i & 1 else starts[i],
            None if options.end_mask >> i & 1 else stops[i],
            steps[i],
            shrinks=bool(options.shrink_axis_mask >> i & 1),
            is_ellipsis=bool(options.ellipsis_mask >> i & 1),
            is_new_axis=bool(options.new_axis_mask >> i & 1),
            end_is_length=bool(options.offset),
        )
        for i in range(len(steps))
    ]


def _positions(entry: _Entry, extent: int) -> range:
    """Return the indices taken. Python's slices clamp and count exactly as TensorFlow's do."""
    start = slice(entry.begin, None, entry.stride).indices(extent)[0]
    if entry.shrinks:
        return range(extent)[start : start + 1]
    end = start + entry.end if entry.end_is_length and entry.end is not None else entry.end
    return range(extent)[entry.begin : end : entry.stride]


def _subscript(node: Node, entries: Sequence[_Entry]) -> tuple[list[range], Shape]:
    """Return the positions taken along each axis of the input, and the output's shape."""
    source = node.input(0)
    spare = len(source.shape) - sum(not (e.is_ellipsis or e.is_new_axis) for e in entries)
    node.require(spare >= 0, f"has more slices than {source.describe()} has axes")
    node.require(sum(entry.is_ellipsis for entry in entries) <= 1, "has two ellipses")
    at = next((i for i, entry in enumerate(entries) if entry.is_ellipsis), len(entries))
    taken: list[range] = []
    shape = []
    for entry in (*entries[:at], *[_WHOLE_AXIS] * spare, *entries[at + 1 :]):
        if entry.is_new_axis:
            shape.append(1)
            continue
        node.require(entry.stride, "has a stride of 0", node.input(3))
        extent = source.shape[len(taken)]
        taken.append(_positions(entry, extent))
        if entry.shrinks:
            node.require(taken[-1], f"takes the index {entry.begin} of an axis of {extent}")
        else:
            shape.append(len(taken[-1]))
    return taken, tuple(shape)


def _strided(node: Node, begin: Array, end: Array, strides: Array) -> tuple[Slice, Shape]:
    taken, shape = _subscript(node, _entries(node, begin, end, strides))
    return movement.make_slice(node, taken), shape


def _compare_with_tflm(node: Node, entries: Sequence[_Entry], taken: list[range]) -> None:
    """Report where TFLM differs: it knows no ellipsis, new axis or offset."""
    extents = node.input(0).shape
    fix = "Write the slice with an item for every axis, as x[:, :, :, :2] for x[..., :2]"
    if len(entries) < len(extents):
        message = (
            f"has fewer than {len(extents)} values, as after an ellipsis; TFLM reads past them, "
            "and fails to allocate or takes other elements"
        )
        node.tflm_misbehaves("slice-short-indices", message, node.input(1), fix)
        return
    message = "TFLM ignores an ellipsis, a new axis and an offset"
    plain = [entry._replace(end_is_length=False) for entry in entries[: len(extents)]]
    if not all(entry.stride for entry in plain):
        node.tflm_refuses("slice-masks", message, fix=fix)
        return
    theirs = list(map(_positions, plain, extents))
    # Its shape check drops a shrunk axis, whatever it takes from it.
    shape = tuple(len(r) for r, entry in zip(theirs, plain, strict=True) if not entry.shrinks)
    if shape != node.output.shape:
        node.tflm_refuses("slice-masks", message, fix=fix)
    elif theirs != taken:
        node.tflm_misbehaves("slice-masks", message, fix=fix)


def _has_fixed_shape(node: Node, strides: Array) -> bool:
    """Return whether the output has one shape, whatever begin and end turn out to be."""
    sized = node.options.offset and node.known(2) is not None
    return all(
        sized or e.begin is e.end is None or e.shrinks or e.is_ellipsis or e.is_new_axis
        for e in _entries(node, strides, strides, strides)
    )


@moves(Op.STRIDED_SLICE, row="T, int32, int32, int32 -> T", types=_SLICED_TYPES)
def configure_strided_slice(node: Node) -> Primitive:
    checks.report_rank_limit(node, node.input(0), 4)
    strides = node.constant(3)
    is_computed = node.known(1) is None or node.known(2) is None
    if is_computed and _has_fixed_shape(node, strides):
        message = "TFLM needs stored constants for begin and end"
        fix = "Use tf.slice or tf.gather"
        node.tflm_refuses("computed-operand", message, fix=fix, cause=Cause.SHAPE)
        return movement.layout(node, [1, 2, 3], _strided)
    entries = _entries(node, node.constant(1), node.constant(2), strides)
    taken, shape = _subscript(node, entries)
    checks.set_checked_shape(node, shape)
    _compare_with_tflm(node, entries, taken)
    return movement.make_slice(node, taken)


@moves(
    Op.DYNAMIC_UPDATE_SLICE,
    row="T, T, int32|int64 -> T",
    types="float32 int8 int16 int32",
    inplace=[0],
    roles=Roles(data=(0, 1)),
)
def configure_dynamic_update_slice(node: Node) -> primitives.UpdateSlice:
    source = node.input(0)
    rank = len(source.shape)
    update, starts = node.input(1, rank), node.input(2, 1)
    checks.report_rank_limit(node, source, 6)
    node.require(starts.size == rank, f"has {starts.size} values, but needs {rank}", starts)
    room = np.subtract(source.shape, update.shape)
    checks.expect(node, update, (room >= 0).all(), f"which does not fit into {source.describe()}")
    node.set_output_shape(source.shape)
    return primitives.UpdateSlice()


def _join(shapes: list[Shape], axis: int, tables: Sequence[Array | None] = ()) -> Concatenation:
    outer, lengths = prod(shapes[0][:axis]), [prod(shape[axis:]) for shape in shapes]
    transfers, row, start = list[primitives.Transfer](), sum(lengths), 0
    for position, length in enumerate(lengths):
        source, target = View(position, 0, (length, 1)), View(0, start, (row, 1))
        table = tables[position] if tables else None
        transfers += movement.transfer((outer, length), source, target, table)
        start += length
    return Concatenation(tuple(transfers), axis=axis, tables=tuple(tables))


def _rescaling_table(node: Node, source: Tensor) -> Array | None:
    """Return an input's table by LiteRT's rule for uint8, or None if it needs none."""
    if affine(source) == affine(node.output):
        return None
    scale, zero_point = node.quantization(source)
    output_scale, output_zero_point = node.quantization(node.output)
    ratio = np.float32(scale) * (np.float32(1) / np.float32(output_scale))
    values = primitives.every_value(source.dtype)
    steps = round_half_away(values * ratio + np.float32(-zero_point) * ratio)
    return np.asarray((steps + output_zero_point).clip(*integer_range(source.dtype)), source.dtype)


@moves(
    Op.CONCATENATION, row="T... -> T", types="float32 int8 int16 int32 int64 bool", roles=ALL_DATA
)
def configure_concatenation(node: Node) -> Concatenation:
    sources, first = node.inputs, node.input(0)
    if node.options.fused_activation_function != Activation.NONE:
        raise node.error("has a fused activation, which no runtime applies", None, advice.OWN_LAYER)
    axis = resolve_axis(node, node.options.axis, len(first.shape))
    fault = f"which cannot join {first.describe()} on axis {axis}"
    for source in sources:
        alike = with_extent(source.shape, axis, 0) == with_extent(first.shape, axis, 0)
        checks.expect(node, source, alike and len(source.shape) == len(first.shape), fault)
    node.set_output_shape(with_extent(first.shape, axis, sum(t.shape[axis] for t in sources)))
    checks.report_rank_limit(node, first, 6)
    if len(sources) > MOST_CONCATENATED:
        message = f"has {len(sources)} inputs, but TFLM allows at most {MOST_CONCATENATED}"
        node.tflm_refuses("concatenation-inputs", message, fix="Concatenate in several steps")
    if first.type == "int16" and any(affine(t)[1] for t in (*sources, node.output)):
        node.tflm_refuses("int16-zero-point", "TFLM needs zero points of 0 for int16")
    rescales = any(affine(source) != affine(node.output) for source in sources)
    if first.type not in ("int8", "uint8") or not rescales:
        return _join([t.shape for t in sources], axis)
    if first.type == "int8":
        message = "TFLM needs the output's scale and zero point on every input"
        fix = "Put a QUANTIZE before each input that differs"
        node.tflm_refuses("unequal-scales", message, fix=fix)
    distinct = {source.index: source for source in sources}
    tables = {index: _rescaling_table(node, source) for index, source in distinct.items()}
    return _join([t.shape for t in sources], axis, [tables[t.index] for t in sources])


def _check_count(node: Node, option: str, found: int) -> None:
    stated = node.options[option]
    node.require(stated == found, f"has {found} parts, but its option {option} is {stated}")


@moves(Op.PACK, row="T... -> T", types="float32 int8 int16 int32 int64", roles=ALL_DATA)
def configure_pack(node: Node) -> primitives.Copy:
    sources, first = node.inputs, node.input(0)
    _check_count(node, "values_count", len(sources))
    fault = f"but the first is {first.describe()}"
    for source in sources:
        checks.expect(node, source, source.shape == first.shape, fault)
    axis = resolve_axis(node, node.options.axis, len(first.shape) + 1)
    node.set_output_shape((*first.shape[:axis], len(sources), *first.shape[axis:]))
    return primitives.Copy(_join([first.shape] * len(sources), axis).transfers)


def _split(node: Node, axis: int, sizes: Sequence[int]) -> Slice:
    source = node.data
    fault = f"whose axis {axis} cannot be split into {list(sizes[:16])}"
    checks.expect(node, source, min(sizes) >= 0 and sum(sizes) == source.shape[axis], fault)
    for output, size in enumerate(sizes):
        node.set_output_shape(with_extent(source.shape, axis, size), output)
    return _parts(node, axis, sizes)


def _parts(node: Node, axis: int, sizes: Sequence[int]) -> Slice:
    whole, edges = [*map(range, node.data.shape)], pairwise(accumulate(sizes, initial=0))
    boxes = ([*whole[:axis], range(*edge), *whole[axis + 1 :]] for edge in edges)
    return movement.make_slice(node, *boxes)


@moves(Op.SPLIT, row="int32, T -> T...", types=_SPLIT_TYPES, roles=Roles(data=(1,)))
def configure_split(node: Node) -> Slice:
    shape, count = node.input(1).shape, len(node.outputs)
    axis = resolve_axis(node, movement.constant_integers(node, 0, 1)[0], len(shape))
    return _split(node, axis, [shape[axis] // count] * count)


@moves(Op.SPLIT_V, row="T, int32|int64, int32 -> T...", types=_SPLIT_TYPES)
def configure_split_v(node: Node) -> Slice:
    shape, outputs = node.input(0).shape, node.outputs
    axis = resolve_axis(node, movement.constant_integers(node, 2, 1)[0], len(shape))
    # TFLM never reads the sizes: the outputs' stored shapes rule.
    sizes = [t.shape[axis] if len(t.shape) == len(shape) else -1 for t in outputs]
    if min(sizes) < 0 or sum(sizes) != shape[axis]:
        sizes = integers(node, 1, node.constant(1, tflm_needs_stored=False), len(outputs))
        if -1 in sizes:
            sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
    return _split(node, axis, sizes)


@moves(Op.UNPACK, row="T -> T...", types=_SPLIT_TYPES)
def configure_unpack(node: Node) -> Slice:
    source, count = node.input(0), len(node.outputs)
    _check_count(node, "num", count)
    axis = resolve_axis(node, node.options.axis, len(source.shape))
    fault = f"whose axis {axis} does not give {count} outputs"
    checks.expect(node, source, source.shape[axis] == count, fault)
    for output in range(count):
        node.set_output_shape(source.shape[:axis] + source.shape[axis + 1 :], output)
    return _parts(node, axis, [1] * count)
