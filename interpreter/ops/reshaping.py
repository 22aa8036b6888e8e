"""Operators that reshape, transpose, reverse or repeat a tensor, or that compute a shape."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from math import ceil, isfinite, prod

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each, primitives
from microtwin.interpreter.core.primitives import Constant, Copy, Primitive, Reshape
from microtwin.interpreter.core.traits import NO_DATA, Roles
from microtwin.interpreter.ops.common import checks, movement, quirks
from microtwin.interpreter.ops.common.formulas import elementwise
from microtwin.interpreter.ops.common.movement import moves, resolve_axis, strided_copy, strides_of
from microtwin.schema import Array, Op, Shape

_WITH_SHAPE = "T, int32|int64 -> T"


def _holding(shape: Sequence[int], size: int) -> Shape | None:
    """Return the shape with its one -1 filled in, if it can hold exactly `size` elements."""
    rest = prod(extent for extent in shape if extent != -1)
    filled = tuple(size // max(rest, 1) if extent == -1 else extent for extent in shape)
    return filled if prod(filled) == size and shape.count(-1) <= 1 else None


@moves(Op.RESHAPE, row="T, any? -> T", types=movement.FIXED_SIZE_TYPES, traits=Trait.RESHAPES)
def configure_reshape(node: Node) -> Reshape:
    source, stored = node.input(0), node.output
    # As in TFLM, the stored shape rules. The requested one counts only where that cannot be right.
    shape = _holding(stored.shape, source.size)
    if shape is None:
        if node.optional_input(1):
            requested = movement.integers(node, 1, node.constant(1, tflm_needs_stored=False))
        else:
            requested = list(node.options.new_shape[:64])
        shape = _holding(requested, source.size)
        message = f"is {stored.describe()}, which cannot hold the input {source.describe()}"
        if shape is None:
            raise node.error(message, stored, cause=Cause.SHAPE)
        node.tflm_refuses("stale-shape", message, stored, advice.FIXED_SHAPES, cause=Cause.SHAPE)
    node.set_output_shape(shape)
    return Reshape()


@moves(Op.SQUEEZE, row="T -> T", types=movement.FIXED_SIZE_TYPES, traits=Trait.RESHAPES)
def configure_squeeze(node: Node) -> Reshape:
    source = node.input(0)
    checks.report_rank_limit(node, source, 8)
    ones = {axis for axis, extent in enumerate(source.shape) if extent == 1}
    axes = {resolve_axis(node, axis, len(source.shape)) for axis in node.options.squeeze_dims}
    checks.expect(node, source, axes <= ones, f"so it cannot lose the axes {sorted(axes)}")
    node.set_output_shape(n for axis, n in enumerate(source.shape) if axis not in (axes or ones))
    return Reshape()


@moves(
    Op.EXPAND_DIMS,
    row="T, int32 -> T",
    types="float32 int8 int16",
    wider_row=_WITH_SHAPE,
    traits=Trait.RESHAPES,
)
def configure_expand_dims(node: Node) -> Reshape:
    shape = node.input(0).shape
    axis = resolve_axis(node, movement.constant_integers(node, 1, 1)[0], len(shape) + 1)
    checks.set_checked_shape(node, (*shape[:axis], 1, *shape[axis:]))
    return Reshape()


@moves(Op.TRANSPOSE, row="T, int32 -> T", types="float32 int8 int16")
def configure_transpose(node: Node) -> Copy:
    source = node.input(0)
    checks.report_rank_limit(node, source, 5)
    rank = len(source.shape)
    stored = movement.constant_integers(node, 1, rank)
    order = tuple(resolve_axis(node, axis, rank) for axis in stored)
    node.require(len(set(order)) == rank, f"is {stored}, which repeats an axis", node.input(1))
    if min(stored, default=0) < 0:
        message = "TFLM allows no negative axis here"
        node.tflm_refuses("transpose-negative-axis", message, node.input(1), "Count axes from 0")
    node.set_output_shape(source.shape[axis] for axis in order)
    strides = strides_of(source.shape)
    return strided_copy(node.output.shape, (strides[axis] for axis in order))


def _reversed_axes(node: Node, values: Array) -> list[int]:
    rank = len(node.input(0).shape)
    axes = sorted(resolve_axis(node, axis, rank) for axis in movement.integers(node, 1, values))
    node.require(len(set(axes)) == len(axes), f"repeats an axis: {axes}", node.input(1))
    return axes


def _reversal(node: Node, values: Array) -> tuple[primitives.Slice, Shape]:
    axes, shape = _reversed_axes(node, values), node.input(0).shape
    ranges = [range(extent)[:: -1 if axis in axes else 1] for axis, extent in enumerate(shape)]
    return movement.make_slice(node, ranges), shape


@moves(Op.REVERSE_V2, row="T, int32 -> T", types=movement.COMMON_TYPES)
def configure_reverse(node: Node) -> Primitive:
    checks.report_rank_limit(node, node.input(0), 6)
    node.set_output_shape(node.input(0).shape)
    if (values := node.known(1)) is not None:
        axes = _reversed_axes(node, values)
        if not axes:
            message = "is empty, which TFLM reads past"
            node.tflm_misbehaves("reverse-empty", message, node.input(1), "Leave the layer out")
        elif axes[-1] - axes[0] >= len(axes):
            message = "TFLM reverses only neighbouring axes"
            node.tflm_refuses("reverse-axes", message, node.input(1), "Reverse one axis at a time")
    return movement.layout(node, [1], _reversal)


@moves(
    Op.FILL,
    row="int8|int16|int32|int64, T -> T",
    types="float32 int8 int32",
    roles=Roles(data=(1,)),
)
def configure_fill(node: Node) -> Copy:
    checks.expect_scalar(node, node.input(1))
    checks.set_checked_shape(node, movement.constant_integers(node, 0))
    return strided_copy([node.output.size], [0], position=1)


@elementwise(Op.ZEROS_LIKE, types="float32 int8 int32 int64", extra="int16 uint8 bool")
def configure_zeros_like(node: Node) -> Constant:
    node.set_output_shape(node.input(0).shape)
    if (found := node.output.quantization) is not None:
        doubt = "LiteRT writes the same zeros"
        quirks.report_assumed_scale(node, (found.scale, 0), written=(0, 0), doubt=doubt)
    return node.fold(0)  # Not the zero point, in TFLM and LiteRT alike.


@moves(Op.BROADCAST_TO, row=_WITH_SHAPE, types=movement.FIXED_SIZE_TYPES)
@moves("BroadcastTo", row=_WITH_SHAPE, types="")  # ONE's, from before it was a builtin.
def configure_broadcast_to(node: Node) -> Copy:
    source, shape = node.input(0), movement.constant_integers(node, 1)
    pairs = zip(reversed(source.shape), reversed(shape), strict=False)
    fits = len(source.shape) <= len(shape) and all(extent in (1, goal) for extent, goal in pairs)
    checks.expect(node, source, fits, f"which does not broadcast to {shape}")
    checks.set_checked_shape(node, shape)
    checks.report_rank_limit(node, node.output, 5)
    extents = (1,) * (len(shape) - len(source.shape)) + source.shape
    strides = zip(strides_of(extents), extents, strict=True)
    return strided_copy(shape, (stride if extent > 1 else 0 for stride, extent in strides))


@moves(Op.TILE, row=_WITH_SHAPE, types="")
def configure_tile(node: Node) -> Copy:
    shape = node.input(0).shape
    copies = movement.constant_integers(node, 1, len(shape))
    node.require(min(copies, default=0) >= 0, f"has negative values: {copies}", node.input(1))
    node.set_output_shape(count * extent for count, extent in zip(copies, shape, strict=True))
    extents = chain.from_iterable(zip(copies, shape, strict=True))
    return strided_copy([*extents], chain.from_iterable((0, s) for s in strides_of(shape)))


def _fold(node: Node, values: Array) -> Constant:
    node.set_output_shape(values.shape)
    return node.fold(values)


@configures(Op.SHAPE, types=["any -> int32"], extra_types=["any -> int64"], roles=NO_DATA)
def configure_shape(node: Node) -> Constant:
    return _fold(node, np.array(node.input(0).shape, node.output.dtype))


@configures(Op.RANK, extra_types=["any -> int32"], roles=NO_DATA)
def configure_rank(node: Node) -> Constant:
    return _fold(node, np.array(len(node.input(0).shape), node.output.dtype))


@configures(Op.RANGE, extra_types=each("T, T, T -> T", "float32 int32 int64"), roles=NO_DATA)
def configure_range(node: Node) -> Constant:
    for tensor in node.inputs:
        checks.expect_one_element(node, tensor)
    start, limit, delta = (node.constant(i, tflm_needs_stored=False).item() for i in range(3))
    number = node.output.dtype.type
    if node.output.dtype.kind == "f":
        steps = float((number(limit) - number(start)) / number(delta))
    else:
        steps = -((start - limit) // delta) if delta else -1
    leads_there = isfinite(steps) and steps >= 0 and (limit - start) * delta >= 0
    node.require(leads_there, f"cannot count from {start} to {limit} by {delta}")
    checks.limit_working_memory(node, ceil(steps) * node.output.dtype.itemsize)
    increments = np.full(ceil(steps), delta, number)
    increments[:1] = start
    return _fold(node, np.cumsum(increments, dtype=number))  # LiteRT adds step by step.


@configures(Op.BROADCAST_ARGS, types=each("T, T -> T", "int32 int64"), roles=NO_DATA)
def configure_broadcast_args(node: Node) -> Primitive:
    node.set_output_shape([max(node.input(position, rank=1).size for position in (0, 1))])
    return movement.layout(node, [0, 1], _common_shape)


def _common_shape(node: Node, first: Array, second: Array) -> tuple[primitives.Map, Shape]:
    left, right = movement.integers(node, 0, first), movement.integers(node, 1, second)
    pairs = list(zip_longest(reversed(left), reversed(right), fillvalue=1))
    message = f"the shapes {left} and {right} do not broadcast"
    node.require(all(a == b or 1 in (a, b) for a, b in pairs), message)
    common = np.array([b if a == 1 else a for a, b in reversed(pairs)])
    return primitives.Map(primitives.constant(common, node.output.dtype), ()), common.shape
