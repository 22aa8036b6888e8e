"""Operators that pick elements by index: the gathers and the resizes."""

from dataclasses import replace
from math import prod

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, configures, each
from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.primitives import FRACTION_BITS, Bilinear, Gather, Neighbours, Take
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common import checks, movement, quirks
from microtwin.interpreter.ops.common.movement import moves, resolve_axis
from microtwin.schema import Array, Op

_ONE = 1 << FRACTION_BITS
_ROW = "T, int32 -> T"


def _checked(node: Node, gather: Gather) -> Gather:
    indices = node.known(gather.indices)
    if indices is not None and (fault := gather.fault(indices)):
        raise node.error(fault, node.input(gather.indices))
    return gather


@moves(Op.GATHER, row="T, int32 -> T", types="float32 int8", wider_row="T, int32|int64 -> T")
def configure_gather(node: Node) -> Gather:
    shape, indices = node.input(0).shape, node.input(1)
    axis = resolve_axis(node, node.options.axis, len(shape))
    shared = node.options.batch_dims
    shared += len(indices.shape) if shared < 0 else 0
    fits = 0 <= shared <= axis and shape[:shared] == indices.shape[:shared]
    fault = f"which does not share {shared} batch axes with {list(shape)}"
    checks.expect(node, indices, fits, fault)
    node.set_output_shape(shape[:axis] + indices.shape[shared:] + shape[axis + 1 :])
    inner = prod(shape[axis + 1 :])
    batches, outer = prod(shape[:shared]), prod(shape[shared:axis])
    return _checked(node, Gather(0, 1, batches, outer, (shape[axis],), inner))


@moves(Op.GATHER_ND, row="T, int32 -> T", types="float32 int8", wider_row="T, int32|int64 -> T")
def configure_gather_nd(node: Node) -> Gather:
    shape, indices = node.input(0).shape, node.input(1)
    fault = f"whose last axis must count axes of {list(shape)}"
    checks.expect(node, indices, shape and indices.shape and indices.shape[-1] <= len(shape), fault)
    depth = indices.shape[-1]
    if depth > 5:
        message = "TFLM indexes at most 5 axes at once"
        node.tflm_refuses("gather-nd-axes", message, indices, cause=Cause.SHAPE)
    node.set_output_shape(indices.shape[:-1] + shape[depth:])
    return _checked(node, Gather(0, 1, 1, 1, shape[:depth], prod(shape[depth:])))


@configures(
    Op.EMBEDDING_LOOKUP,
    types=["int32, float32 -> float32", "int32, int8 -> int8", "int32, int8 -> float32"],
    extra_types=["int32, uint8 -> uint8", "int32, int4 -> float32"],
    roles=Roles(data=(1,)),
)
def configure_embedding_lookup(node: Node) -> Gather:
    indices, table = node.input(0, rank=1), node.input(1)
    checks.expect(node, table, len(table.shape) >= 2, "but needs rank 2 or more")
    node.set_output_shape(indices.shape + table.shape[1:])
    gather = _checked(node, Gather(1, 0, 1, 1, table.shape[:1], prod(table.shape[1:])))
    if table.type == node.output.type:
        quirks.report_copied_scale(node)
        return gather
    found = table.quantization
    if found is None or found.zero_points.any():
        raise node.error("needs a scale and a zero point of 0", table)
    if found.per_channel:
        by_row = found.axis == 0 and len(found.scales) == table.shape[0]
        node.require(by_row, "needs one scale, or one for each row", table)
        quirks.report_first_scale(node, table, "Quantise the table per tensor")
    return replace(gather, scales=np.broadcast_to(found.scales, table.shape[:1]))


def _extents(node: Node) -> list[tuple[int, int]]:
    """Return the height and the width, each before and after."""
    source, size = node.input(0, rank=4), movement.constant_integers(node, 1, 2)
    batches, height, width, depth = source.shape
    node.require(min(height, width, *size) > 0, f"cannot resize {source.describe()} to {size}")
    node.set_output_shape((batches, *size, depth))
    between = batches * size[0] * width * depth  # Rows are resized first.
    checks.limit_working_memory(node, 8 * max(node.output.size, between, 4 * sum(size)))
    return [(height, size[0]), (width, size[1])]


def _spans(node: Node, before: int, after: int) -> tuple[int, int]:
    """Return the two lengths that are laid over each other."""
    return (before - 1, after - 1) if node.options.align_corners and after > 1 else (before, after)


def _centres(node: Node, before: int, after: int) -> Array:
    """Return where each output pixel lies in the input, in float32 as in TFLM."""
    source, target = map(np.float32, _spans(node, before, after))
    offset = np.float32(0.5 if node.options.half_pixel_centers else 0)
    return (np.arange(after, dtype=np.float32) + offset) * (source / target)


@moves(Op.RESIZE_NEAREST_NEIGHBOR, row=_ROW, types="float32 int8 int16")
def configure_resize_nearest_neighbor(node: Node) -> Take:
    snap = round_half_away if node.options.align_corners else np.floor
    rows, columns = (
        np.minimum(snap(_centres(node, before, after)).astype(np.intp), before - 1)
        for before, after in _extents(node)
    )
    return Take((None, rows, columns, None))


def _float_neighbours(node: Node, before: int, after: int) -> Neighbours:
    position = _centres(node, before, after) - np.float32(0.5 * node.options.half_pixel_centers)
    low, high = (np.clip(snap(position), 0, before - 1) for snap in (np.floor, np.ceil))
    fraction = position - low
    return Neighbours((low.astype(np.intp), high.astype(np.intp)), (1 - fraction, fraction))


def _integer_neighbours(node: Node, before: int, after: int) -> Neighbours:
    source, target = _spans(node, before, after)
    step = (_ONE * source + target // 2) // target
    position = np.arange(after) * step
    if node.options.half_pixel_centers:
        position += step // 2 - _ONE // 2
    if position[-1] // _ONE >= before:
        message = f"TFLM's rounded step reads past the input when it resizes {before} to {after}"
        fix = "Enlarge by a power of two, or in smaller steps"
        node.tflm_misbehaves("resize-overrun", message, fix=fix)
    low, high = (np.clip((position + up) // _ONE, 0, before - 1) for up in (0, _ONE - 1))
    fraction = position - _ONE * low
    return Neighbours((low, high), (_ONE - fraction, fraction))


@configures(
    Op.RESIZE_BILINEAR,
    types=each(_ROW, "float32 int8"),
    extra_types=each(_ROW, "uint8 int16"),
    traits=Trait.KEEPS_SCALE,
)
@movement.copying_scales
def configure_resize_bilinear(node: Node) -> Bilinear:
    both = node.options.align_corners and node.options.half_pixel_centers
    node.require(not both, "has both align_corners and half_pixel_centers")
    # LiteRT interpolates uint8 in float32.
    neighbours = _integer_neighbours if node.output.dtype.kind == "i" else _float_neighbours
    rows, columns = (neighbours(node, before, after) for before, after in _extents(node))
    return Bilinear(rows, columns, ties_upward=node.arithmetic.rounding == "single")
