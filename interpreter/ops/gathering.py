"""GATHER, GATHER_ND and EMBEDDING_LOOKUP."""

from dataclasses import dataclass
from math import prod

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common.movement import moving, resolve_axis
from microtwin.interpreter.ops.common.scale_quirks import report_copied_scale
from microtwin.interpreter.ops.common.weight_quirks import report_first_scale
from microtwin.schema import Array, Op, Shape

_GATHERED = moving("T, int32 -> T", "float32 int8", "T, int32|int64 -> T")


def _index_fault(indices: Array, extents: Shape) -> str | None:
    """`indices` holds tuples, with one index for each of the extents."""
    if not indices.size:
        return None
    columns = indices.reshape(-1, len(extents))
    for low, high, extent in zip(columns.min(0), columns.max(0), extents, strict=True):
        if low < 0 or high >= extent:
            return f"the index {low if low < 0 else high} is outside an axis of length {extent}"
    return None


def _check_known(node: Node, position: int, extents: Shape) -> None:
    indices = node.known(position)
    if indices is not None and (fault := _index_fault(indices, extents)):
        raise node.error(fault, node.input(position))


def _checked(io: Operands, position: int, extents: Shape) -> Array:
    if fault := _index_fault(io.inputs[position], extents):
        raise io.node.failure(fault)
    return io.inputs[position]


@dataclass(frozen=True, slots=True)
class Gather:
    """The input's axes, merged into these four."""

    batches: int
    outer: int
    extent: int
    inner: int


@configures(Op.GATHER, **_GATHERED)
def configure_gather(node: Node) -> Gather:
    shape, indices = node.input(0).shape, node.input(1)
    axis = resolve_axis(node, node.options.axis, len(shape))
    shared = node.options.batch_dims
    shared += len(indices.shape) if shared < 0 else 0
    node.require(
        0 <= shared <= axis and shape[:shared] == indices.shape[:shared],
        f"is {indices.describe()}, which does not share {shared} batch axes with {list(shape)}",
        indices,
    )
    _check_known(node, 1, (shape[axis],))
    node.set_output_shape(shape[:axis] + indices.shape[shared:] + shape[axis + 1 :])
    inner = prod(shape[axis + 1 :])
    return Gather(prod(shape[:shared]), prod(shape[shared:axis]), shape[axis], inner)


@executes(Op.GATHER)
def gather(params: Gather, io: Operands) -> None:
    indices = _checked(io, 1, (params.extent,))
    if io.output.size:
        source = io.inputs[0].reshape(params.batches, params.outer, params.extent, params.inner)
        taken = np.take_along_axis(source, indices.reshape(params.batches, 1, -1, 1), axis=2)
        io.output[...] = taken.reshape(io.output.shape)


@configures(Op.GATHER_ND, **_GATHERED)
def configure_gather_nd(node: Node) -> Shape:
    shape, indices = node.input(0).shape, node.input(1)
    message = f"is {indices.describe()}, whose last axis must count axes of {list(shape)}"
    node.require(shape and indices.shape and indices.shape[-1] <= len(shape), message, indices)
    depth = indices.shape[-1]
    if depth > 5:
        node.tflm_refuses(
            "gather-nd-axes", "TFLM indexes at most 5 axes at once", indices, cause=Cause.SHAPE
        )
    _check_known(node, 1, shape[:depth])
    node.set_output_shape(indices.shape[:-1] + shape[depth:])
    return shape[:depth]


@executes(Op.GATHER_ND)
def gather_nd(extents: Shape, io: Operands) -> None:
    io.output[...] = io.inputs[0][tuple(np.moveaxis(_checked(io, 1, extents), -1, 0))]


@configures(
    Op.EMBEDDING_LOOKUP,
    types=["int32, float32 -> float32", "int32, int8 -> int8", "int32, int8 -> float32"],
    extra_types=["int32, uint8 -> uint8", "int32, int4 -> float32"],
    roles=Roles(data=(1,)),
)
def configure_embedding_lookup(node: Node) -> Array | None:
    """Gives each row's scale, if the rows are to be dequantised."""
    indices, table = node.input(0, rank=1), node.input(1)
    node.require(len(table.shape) >= 2, f"is {table.describe()}, but needs rank 2 or more", table)
    _check_known(node, 0, table.shape[:1])
    node.set_output_shape(indices.shape + table.shape[1:])
    if table.type == node.output.type:
        report_copied_scale(node)
        return None
    found = table.quantization
    if found is None or found.zero_points.any():
        raise node.error("needs a scale and a zero point of 0", table)
    if found.per_channel:
        by_row = found.axis == 0 and len(found.scales) == table.shape[0]
        node.require(by_row, "needs one scale, or one for each row", table)
        report_first_scale(node, table, "Quantise the table per tensor")
    return np.broadcast_to(found.scales, table.shape[:1])


@executes(Op.EMBEDDING_LOOKUP)
def embedding_lookup(scales: Array | None, io: Operands) -> None:
    table = io.inputs[1]
    indices = _checked(io, 0, table.shape[:1])
    rows = table[indices]
    io.output[...] = rows if scales is None else (rows.T * scales[indices]).T
