"""Operators that keep every element and change its place: reshapes, TRANSPOSE and REVERSE_V2."""

from collections.abc import Sequence
from math import prod

import numpy as np

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.ops.common.movement import (
    COMMON_TYPES,
    FIXED_SIZE_TYPES,
    MOVES,
    Derived,
    constant_integers,
    integers,
    layout,
    moving,
    note_rank_limit,
    resolve_axis,
    set_checked_shape,
)
from microtwin.schema import Array, Op, Shape

_RESHAPES = MOVES | Trait.RESHAPES


def _holding(shape: Sequence[int], size: int) -> Shape | None:
    """The shape with its one -1 filled in, if it can hold exactly `size` elements."""
    rest = prod(extent for extent in shape if extent != -1)
    filled = tuple(size // max(rest, 1) if extent == -1 else extent for extent in shape)
    return filled if prod(filled) == size and shape.count(-1) <= 1 else None


@configures(Op.RESHAPE, **moving("T, any? -> T", FIXED_SIZE_TYPES, traits=_RESHAPES), inplace=[0])
def configure_reshape(node: Node) -> None:
    source, stored = node.input(0), node.output
    # As in TFLM, the stored shape rules. The requested one counts only where that cannot be right.
    shape = _holding(stored.shape, source.size)
    if shape is None:
        if node.optional_input(1):
            requested = integers(node, 1, node.constant(1, tflm_needs_stored=False))
        else:
            requested = list(node.options.new_shape[:64])
        shape = _holding(requested, source.size)
        message = f"is {stored.describe()}, which cannot hold the input {source.describe()}"
        if shape is None:
            raise node.error(message, stored, cause=Cause.SHAPE)
        node.tflm_refuses("stale-shape", message, stored, FIXED_SHAPES, cause=Cause.SHAPE)
    node.set_output_shape(shape)


@configures(Op.SQUEEZE, **moving("T -> T", FIXED_SIZE_TYPES, traits=_RESHAPES), inplace=[0])
def configure_squeeze(node: Node) -> None:
    source = node.input(0)
    note_rank_limit(node, source, 8)
    ones = {axis for axis, extent in enumerate(source.shape) if extent == 1}
    axes = {resolve_axis(node, axis, len(source.shape)) for axis in node.options.squeeze_dims}
    message = f"is {source.describe()}, so it cannot lose the axes {sorted(axes)}"
    node.require(axes <= ones, message, source)
    node.set_output_shape(n for axis, n in enumerate(source.shape) if axis not in (axes or ones))


@configures(
    Op.EXPAND_DIMS,
    **moving("T, int32 -> T", "float32 int8 int16", "T, int32|int64 -> T", _RESHAPES),
    inplace=[0],
)
def configure_expand_dims(node: Node) -> None:
    shape = node.input(0).shape
    axis = resolve_axis(node, constant_integers(node, 1, 1)[0], len(shape) + 1)
    set_checked_shape(node, (*shape[:axis], 1, *shape[axis:]))


@executes(Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS)
def reshape(_: None, io: Operands) -> None:
    if not io.inplace:
        io.output[...] = io.inputs[0].reshape(io.output.shape)


@configures(Op.TRANSPOSE, **moving("T, int32 -> T", "float32 int8 int16"))
def configure_transpose(node: Node) -> tuple[int, ...]:
    source = node.input(0)
    note_rank_limit(node, source, 5)
    rank = len(source.shape)
    stored = constant_integers(node, 1, rank)
    order = tuple(resolve_axis(node, axis, rank) for axis in stored)
    node.require(len(set(order)) == rank, f"is {stored}, which repeats an axis", node.input(1))
    if min(stored, default=0) < 0:
        node.tflm_refuses(
            "transpose-negative-axis",
            "TFLM allows no negative axis here",
            node.input(1),
            "Count axes from 0",
        )
    node.set_output_shape(source.shape[axis] for axis in order)
    return order


@executes(Op.TRANSPOSE)
def transpose(order: tuple[int, ...], io: Operands) -> None:
    io.output[...] = io.inputs[0].transpose(order)


def _reversed_axes(node: Node, values: Array) -> tuple[list[int], Shape]:
    shape = node.input(0).shape
    axes = sorted(resolve_axis(node, axis, len(shape)) for axis in integers(node, 1, values))
    node.require(len(set(axes)) == len(axes), f"repeats an axis: {axes}", node.input(1))
    return axes, shape


@configures(Op.REVERSE_V2, **moving("T, int32 -> T", COMMON_TYPES))
def configure_reverse(node: Node) -> Derived[list[int]]:
    note_rank_limit(node, node.input(0), 6)
    node.set_output_shape(node.input(0).shape)
    if (values := node.known(1)) is not None:
        axes, _ = _reversed_axes(node, values)
        if not axes:
            node.tflm_misbehaves(
                "reverse-empty",
                "is empty, which TFLM reads past",
                node.input(1),
                "Leave the layer out",
            )
        elif axes[-1] - axes[0] >= len(axes):
            fix = "Reverse one axis at a time"
            node.tflm_refuses(
                "reverse-axes", "TFLM reverses only neighbouring axes", node.input(1), fix
            )
    return layout(node, [1], _reversed_axes)


@executes(Op.REVERSE_V2)
def reverse(axes: Derived[list[int]], io: Operands) -> None:
    io.output[...] = np.flip(io.inputs[0], tuple(axes(io)))
