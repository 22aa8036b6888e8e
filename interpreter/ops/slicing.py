"""SLICE, STRIDED_SLICE and DYNAMIC_UPDATE_SLICE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import Primitive, Slice, UpdateSlice
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common.movement import (
    integers,
    layout,
    make_slice,
    moves,
    note_rank_limit,
    set_checked_shape,
)
from microtwin.schema import Array, Op, Shape

_SLICED_TYPES = "float32 int8 int16 int32 bool"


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
    return make_slice(node, ranges), tuple(map(len, ranges))


@moves(Op.SLICE, row="T, int32|int64, int32|int64 -> T", types=_SLICED_TYPES)
def configure_slice(node: Node) -> Primitive:
    note_rank_limit(node, node.input(0), 5)
    if node.input(1).type != node.input(2).type:
        node.tflm_refuses(
            "slice-index-types",
            "TFLM needs begin and size of one type",
            node.input(2),
            cause=Cause.TYPES,
        )
    return layout(node, [1, 2], _box)


@dataclass(frozen=True, slots=True)
class _Entry:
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
    return make_slice(node, taken), shape


def _compare_with_tflm(node: Node, entries: Sequence[_Entry]) -> None:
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
    plain = [replace(entry, end_is_length=False) for entry in entries[: len(extents)]]
    if not all(entry.stride for entry in plain):
        node.tflm_refuses("slice-masks", message, fix=fix)
        return
    theirs = list(map(_positions, plain, extents))
    # Its shape check drops a shrunk axis, whatever it takes from it.
    shape = tuple(len(r) for r, entry in zip(theirs, plain, strict=True) if not entry.shrinks)
    if shape != node.output.shape:
        node.tflm_refuses("slice-masks", message, fix=fix)
    elif theirs != _subscript(node, entries)[0]:
        node.tflm_misbehaves("slice-masks", message, fix=fix)


def _has_fixed_extent(node: Node, entry: _Entry) -> bool:
    whole = entry.begin is None and entry.end is None
    sized = entry.end_is_length and node.known(2) is not None
    return whole or sized or entry.shrinks or entry.is_ellipsis or entry.is_new_axis


@moves(Op.STRIDED_SLICE, row="T, int32, int32, int32 -> T", types=_SLICED_TYPES)
def configure_strided_slice(node: Node) -> Primitive:
    note_rank_limit(node, node.input(0), 4)
    strides = node.constant(3)
    pattern = _entries(node, strides, strides, strides)
    moves = node.known(1) is None or node.known(2) is None
    if moves and all(_has_fixed_extent(node, entry) for entry in pattern):
        message = "TFLM needs stored constants for begin and end"
        node.tflm_refuses(
            "computed-operand", message, fix="Use tf.slice or tf.gather", cause=Cause.SHAPE
        )
    else:
        entries = _entries(node, node.constant(1), node.constant(2), strides)
        set_checked_shape(node, _subscript(node, entries)[1])
        _compare_with_tflm(node, entries)
    return layout(node, [1, 2, 3], _strided)


@moves(
    Op.DYNAMIC_UPDATE_SLICE,
    row="T, T, int32|int64 -> T",
    types="float32 int8 int16 int32",
    inplace=[0],
    roles=Roles(data=(0, 1)),
)
def configure_dynamic_update_slice(node: Node) -> UpdateSlice:
    source = node.input(0)
    rank = len(source.shape)
    update, starts = node.input(1, rank), node.input(2, 1)
    note_rank_limit(node, source, 6)
    node.require(starts.size == rank, f"has {starts.size} values, but needs {rank}", starts)
    room = np.subtract(source.shape, update.shape)
    message = f"is {update.describe()}, which does not fit into {source.describe()}"
    node.require((room >= 0).all(), message, update)
    node.set_output_shape(source.shape)
    return UpdateSlice()
