"""Moving and interpolating elements."""

from math import prod

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import executes
from microtwin.interpreter.core import Operands, primitives
from microtwin.interpreter.core.primitives import FRACTION_BITS
from microtwin.schema import Array, Shape


@executes(primitives.Reshape)
def reshape(op: primitives.Reshape, io: Operands) -> None:
    if not io.inplace:
        io.output[...] = io.inputs[0].reshape(io.output.shape)


def _strided(arrays: list[Array], view: primitives.View, extents: Shape) -> Array:
    whole = arrays[view.position]
    strides = [stride * whole.itemsize for stride in view.strides]
    return np.ndarray(extents, whole.dtype, whole, view.offset * whole.itemsize, strides)


@executes(primitives.Copy)
def copy(op: primitives.Copy, io: Operands) -> None:
    if op.fill is not None:
        io.output[...] = op.fill
    for move in op.transfers:
        values = _strided(io.inputs, move.source, move.extents)
        values = values if move.table is None else move.table[values.view(np.uint8)]
        _strided(io.outputs, move.target, move.extents)[...] = values


@executes(primitives.Take)
def take(op: primitives.Take, io: Operands) -> None:
    values = io.inputs[0]
    for axis, indices in enumerate(op.indices):
        values = values if indices is None else values.take(indices, axis)
    io.output[...] = values


@executes(primitives.Gather)
def gather(op: primitives.Gather, io: Operands) -> None:
    indices, output = io.inputs[op.indices], io.output
    if fault := op.fault(indices):
        raise io.node.failure(fault)
    if not output.size:
        return
    output = output.reshape(op.batches, op.outer, -1, op.inner)
    strides = [prod(op.extents[axis + 1 :]) for axis in range(len(op.extents))]
    rows = indices.reshape(op.batches, output.shape[2], len(strides)) @ np.array(strides, np.intp)
    source = io.inputs[op.data].reshape(op.batches, op.outer, -1, op.inner)
    taken = source[np.arange(op.batches)[:, None], :, rows].swapaxes(1, 2)
    output[...] = taken if op.scales is None else taken * op.scales[rows[0], None]


@executes(primitives.UpdateSlice)
def update_slice(op: primitives.UpdateSlice, io: Operands) -> None:
    source, update, starts = io.inputs[:3]
    if not io.inplace:
        io.output[...] = source
    starts = np.minimum(np.maximum(starts, 0), np.subtract(source.shape, update.shape))
    ends = zip(starts.tolist(), update.shape, strict=True)
    io.output[tuple(slice(at, at + length) for at, length in ends)] = update


@executes(primitives.Bilinear)
def resize_bilinear(op: primitives.Bilinear, io: Operands) -> None:
    rows, columns, kind = op.rows, op.columns, io.output.dtype.kind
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
    else:
        nudged = total if op.ties_upward else total - np.less(total, 0)
        io.output[...] = (nudged + (1 << 2 * FRACTION_BITS - 1)) >> 2 * FRACTION_BITS
