"""PAD, PADV2 and MIRROR_PAD."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common.movement import (
    Derived,
    affine,
    layout,
    margins,
    moving,
    note_rank_limit,
    set_checked_shape,
)
from microtwin.schema import Array, Op, Shape

Margins = list[tuple[int, int]]

_REFLECT, _SYMMETRIC = 0, 1


@dataclass(frozen=True, slots=True)
class Pad:
    interior: tuple[slice, ...]
    """Where the input lands in the output."""
    fill: int | None
    """None if the third input holds the value."""


def padding_value(node: Node) -> int:
    """What stands for zero in the output. Only 8-bit types pad with their zero point."""
    output = node.output
    if output.type not in ("int8", "uint8") or output.quantization is None:
        return 0
    zero_point, bounds = output.quantization.zero_point, np.iinfo(output.dtype)
    message = f"has the zero point {zero_point}, outside {output.type}"
    node.require(bounds.min <= zero_point <= bounds.max, message, output)
    return zero_point


def _padded(node: Node, values: Array) -> tuple[Margins, Shape]:
    shape = node.input(0).shape
    pairs = margins(node, 1, values, len(shape))
    return pairs, tuple(extent + sum(pair) for extent, pair in zip(shape, pairs, strict=True))


@configures(
    Op.PAD,
    Op.PADV2,
    **moving("T, int32, T? -> T", "float32 int8 int16 int32", "T, int32|int64, T? -> T"),
    roles=Roles(data=(0, 2)),
)
def configure_pad(node: Node) -> Pad:
    source, value = node.input(0), node.optional_input(2)
    note_rank_limit(node, source, 5)
    pairs, shape = _padded(node, node.constant(1))
    set_checked_shape(node, shape)
    interior = tuple(slice(at, at + n) for (at, _), n in zip(pairs, source.shape, strict=True))
    if value is None:
        return Pad(interior, padding_value(node))
    node.require(value.size == 1, "must have one element", value)
    if value.type == "int8" and affine(value) != affine(node.output):
        node.tflm_refuses(
            "unequal-scales", "TFLM needs the output's scale and zero point here", value
        )
    return Pad(interior, None)


@executes(Op.PAD, Op.PADV2)
def pad(params: Pad, io: Operands) -> None:
    io.output[...] = io.inputs[2].flat[0] if params.fill is None else params.fill
    io.output[params.interior] = io.inputs[0]


def _mirrored(node: Node, values: Array) -> tuple[Margins, Shape]:
    pairs, shape = _padded(node, values)
    skipped = node.options.mode == _REFLECT
    for extent, pair in zip(node.input(0).shape, pairs, strict=True):
        message = f"pads by {max(pair)}, more than an axis of {extent} can mirror"
        node.require(max(pair) <= max(extent - skipped, 0), message, node.input(1))
    return pairs, shape


@configures(Op.MIRROR_PAD, **moving("T, int32|int64 -> T", "float32 int8"))
def configure_mirror_pad(node: Node) -> Derived[Margins]:
    mode, rank = node.options.mode, len(node.input(0).shape)
    node.require(mode in (_REFLECT, _SYMMETRIC), f"has the unknown mode {mode}")
    node.require(rank, "is a scalar, which has no sides", node.input(0))
    return layout(node, [1], _mirrored)


@executes(Op.MIRROR_PAD)
def mirror_pad(pairs: Derived[Margins], io: Operands) -> None:
    mode: Literal["reflect", "symmetric"]
    mode = "reflect" if io.node.options.mode == _REFLECT else "symmetric"
    io.output[...] = np.pad(io.inputs[0], pairs(io), mode)
