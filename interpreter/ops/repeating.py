"""Operators that repeat values: FILL, ZEROS_LIKE, BROADCAST_TO and TILE."""

from itertools import chain

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.extensions.custom import Kernel, register_custom_op
from microtwin.interpreter.ops.common.movement import (
    COMMON_TYPES,
    FIXED_SIZE_TYPES,
    constant_integers,
    moving,
    note_rank_limit,
    set_checked_shape,
)
from microtwin.interpreter.ops.common.scale_quirks import report_assumed_scale
from microtwin.schema import Op, Shape

_WITH_SHAPE = "T, int32|int64 -> T"


@configures(
    Op.FILL,
    **moving("int8|int16|int32|int64, T -> T", "float32 int8 int32"),
    roles=Roles(data=(1,)),
)
def configure_fill(node: Node) -> None:
    value = node.input(1)
    node.require(value.size == 1, "must have one element", value)
    if value.shape:
        node.tflm_refuses(
            "scalar-rank", "TFLM needs a scalar of rank 0 here", value, cause=Cause.SHAPE
        )
    set_checked_shape(node, constant_integers(node, 0))


@executes(Op.FILL)
def fill(_: None, io: Operands) -> None:
    io.output[...] = io.inputs[1].flat[0]


@configures(
    Op.ZEROS_LIKE,
    **moving("T -> T", "float32 int8 int32 int64", traits=Trait.ELEMENTWISE),
    inplace=[0],
)
def configure_zeros_like(node: Node) -> None:
    node.set_output_shape(node.input(0).shape)
    if (found := node.output.quantization) is not None:
        report_assumed_scale(node, (found.scale, 0), (0, 0), doubt="LiteRT writes the same zeros")
    node.fold(0)


@executes(Op.ZEROS_LIKE)
def zeros_like(_: None, io: Operands) -> None:
    io.output[...] = 0  # Not the zero point, in TFLM and LiteRT alike.


@configures(Op.BROADCAST_TO, **moving(_WITH_SHAPE, FIXED_SIZE_TYPES))
def configure_broadcast_to(node: Node) -> None:
    source, shape = node.input(0), constant_integers(node, 1)
    pairs = zip(reversed(source.shape), reversed(shape), strict=False)
    node.require(
        len(source.shape) <= len(shape) and all(extent in (1, wanted) for extent, wanted in pairs),
        f"is {source.describe()}, which does not broadcast to {shape}",
        source,
    )
    set_checked_shape(node, shape)
    note_rank_limit(node, node.output, 5)


@executes(Op.BROADCAST_TO)
def broadcast_to(_: None, io: Operands) -> None:
    io.output[...] = io.inputs[0]


class CircleBroadcastTo(Kernel):
    """ONE's spelling of BROADCAST_TO, from before it was a builtin."""

    extra_types = each(_WITH_SHAPE, COMMON_TYPES)
    pure = True

    def configure(self, node: Node) -> None:
        configure_broadcast_to(node)

    def execute(self, io: Operands) -> None:
        broadcast_to(None, io)


register_custom_op("BroadcastTo", CircleBroadcastTo)


@configures(Op.TILE, **moving(_WITH_SHAPE, ""))
def configure_tile(node: Node) -> tuple[Shape, Shape]:
    """Gives both shapes with an axis for the copies before each of the input's."""
    shape = node.input(0).shape
    copies = constant_integers(node, 1, len(shape))
    node.require(min(copies, default=0) >= 0, f"has negative values: {copies}", node.input(1))
    node.set_output_shape(count * extent for count, extent in zip(copies, shape, strict=True))
    spaced = tuple(chain.from_iterable((1, extent) for extent in shape))
    return spaced, tuple(chain.from_iterable(zip(copies, shape, strict=True)))


@executes(Op.TILE)
def tile(shapes: tuple[Shape, Shape], io: Operands) -> None:
    if io.output.size:
        io.output.reshape(shapes[1])[...] = io.inputs[0].reshape(shapes[0])
