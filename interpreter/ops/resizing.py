"""RESIZE_NEAREST_NEIGHBOR and RESIZE_BILINEAR."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.fixed_point import round_half_away, rounding_shift_right
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.movement import (
    constant_integers,
    limit_working_memory,
    moving,
)
from microtwin.schema import Array, Op

FRACTION_BITS = 10
"""Of a position in integer interpolation."""

_ONE = 1 << FRACTION_BITS
_ROW = "T, int32 -> T"


def _extents(node: Node) -> list[tuple[int, int]]:
    """The height and the width, each before and after."""
    source, size = node.input(0, rank=4), constant_integers(node, 1, 2)
    batches, height, width, depth = source.shape
    node.require(min(height, width, *size) > 0, f"cannot resize {source.describe()} to {size}")
    node.set_output_shape((batches, *size, depth))
    between = batches * size[0] * width * depth  # Rows are resized first.
    limit_working_memory(node, 8 * max(node.output.size, between, 4 * sum(size)))
    return [(height, size[0]), (width, size[1])]


def _spans(node: Node, before: int, after: int) -> tuple[int, int]:
    """The two lengths that are laid over each other."""
    return (before - 1, after - 1) if node.options.align_corners and after > 1 else (before, after)


def _centres(node: Node, before: int, after: int) -> Array:
    """Where each output pixel lies in the input, in float32 as in TFLM."""
    source, target = map(np.float32, _spans(node, before, after))
    offset = np.float32(0.5 if node.options.half_pixel_centers else 0)
    return (np.arange(after, dtype=np.float32) + offset) * (source / target)


@configures(Op.RESIZE_NEAREST_NEIGHBOR, **moving(_ROW, "float32 int8 int16"))
def configure_resize_nearest_neighbor(node: Node) -> list[Array]:
    """Gives the source of each row, and of each column."""
    snap = round_half_away if node.options.align_corners else np.floor
    return [
        np.minimum(snap(_centres(node, before, after)).astype(np.intp), before - 1)
        for before, after in _extents(node)
    ]


@executes(Op.RESIZE_NEAREST_NEIGHBOR)
def resize_nearest_neighbor(sources: list[Array], io: Operands) -> None:
    io.output[...] = io.inputs[0].take(sources[0], axis=1).take(sources[1], axis=2)


@dataclass(frozen=True, slots=True, eq=False)
class Taps:
    """Along one axis, each output pixel's two neighbours in the input and their weights."""

    indices: tuple[Array, Array]
    weights: tuple[Array, Array]
    """float32, or integers with FRACTION_BITS."""


@dataclass(frozen=True, slots=True, eq=False)
class Bilinear:
    rows: Taps
    columns: Taps
    ties_upward: bool
    """In integer interpolation; otherwise they go away from zero."""


def _float_taps(node: Node, before: int, after: int) -> Taps:
    position = _centres(node, before, after) - np.float32(0.5 * node.options.half_pixel_centers)
    low, high = (np.clip(snap(position), 0, before - 1) for snap in (np.floor, np.ceil))
    return Taps((low.astype(np.intp), high.astype(np.intp)), (1 - (position - low), position - low))


def _integer_taps(node: Node, before: int, after: int) -> Taps:
    source, target = _spans(node, before, after)
    step = (_ONE * source + target // 2) // target
    position = np.arange(after) * step
    if node.options.half_pixel_centers:
        position += step // 2 - _ONE // 2
    if position[-1] // _ONE >= before:
        message = f"TFLM's rounded step reads past the input when it resizes {before} to {after}"
        node.tflm_misbehaves(
            "resize-overrun", message, fix="Enlarge by a power of two, or in smaller steps"
        )
    low, high = (np.clip((position + up) // _ONE, 0, before - 1) for up in (0, _ONE - 1))
    fraction = position - _ONE * low
    return Taps((low, high), (_ONE - fraction, fraction))


@configures(
    Op.RESIZE_BILINEAR,
    types=each(_ROW, "float32 int8"),
    extra_types=each(_ROW, "uint8 int16"),
    traits=Trait.KEEPS_SCALE,
)
def configure_resize_bilinear(node: Node) -> Bilinear:
    both = node.options.align_corners and node.options.half_pixel_centers
    node.require(not both, "has both align_corners and half_pixel_centers")
    # LiteRT interpolates uint8 in float32.
    taps = _integer_taps if node.output.dtype.kind == "i" else _float_taps
    rows, columns = (taps(node, before, after) for before, after in _extents(node))
    return Bilinear(rows, columns, ties_upward=node.arithmetic.rounding == "single")


@executes(Op.RESIZE_BILINEAR)
def resize_bilinear(params: Bilinear, io: Operands) -> None:
    rows, columns, kind = params.rows, params.columns, io.output.dtype.kind
    weighted_rows = [
        io.inputs[0].take(indices, axis=1) * weights[:, None, None]
        for indices, weights in zip(rows.indices, rows.weights, strict=True)
    ]
    if kind == "i":  # Integer sums are exact in any order; float ones keep TFLM's.
        weighted_rows = [weighted_rows[0] + weighted_rows[1]]
    total = sum(
        row.take(indices, axis=2) * weights[:, None]
        for indices, weights in zip(columns.indices, columns.weights, strict=True)
        for row in weighted_rows
    )
    if kind != "i":
        io.output[...] = total + np.float32(0.5 if kind == "u" else 0)
    elif params.ties_upward:
        io.output[...] = (total + _ONE * _ONE // 2) >> (2 * FRACTION_BITS)
    else:
        io.output[...] = rounding_shift_right(total, 2 * FRACTION_BITS)
