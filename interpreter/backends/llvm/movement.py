"""Primitives that only move data. Run on element numbers, NumPy's kernel shows what goes where."""

from collections.abc import Sequence

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, present, require, require_modest
from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, store
from microtwin.interpreter.backends.llvm.copying import copy_elements
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.numpy.dispatch import prepare
from microtwin.interpreter.core import Operands, primitives
from microtwin.interpreter.core.operands import ABSENT_OPERAND
from microtwin.interpreter.core.primitives import FRACTION_BITS, DType, Primitive


def _move(
    lowering: NativeLowering, op: Primitive, data: Sequence[int], fill: float | None = None
) -> None:
    """Lower a primitive that moves the elements of the inputs at the positions `data`."""
    node, dtype = lowering.node, lowering.node.output.dtype
    require_modest(4 * sum(tensor.size for tensor in node.inputs + node.outputs))
    inputs, firsts, count = [], [], 1  # The number 0 is left for the fill.
    for position, tensor in enumerate(node.operands):
        if tensor and position in data:
            inputs.append(np.arange(count, count + tensor.size, dtype="i4").reshape(tensor.shape))
            firsts.append(count)
            count += tensor.size
        else:
            inputs.append(ABSENT_OPERAND if (known := node.known(position)) is None else known)
    outputs = [np.zeros(tensor.shape, np.int32) for tensor in node.outputs]
    prepare(op, node)(Operands(node, inputs, outputs))
    for position, output in enumerate(outputs):
        found, target = output.reshape(-1), lowering.output(position)
        owners = np.searchsorted(firsts, found, side="right")
        counts = np.bincount(owners, minlength=len(firsts) + 1)
        padded, *taken = np.split(np.argsort(owners, kind="stable"), np.cumsum(counts)[:-1])
        if padded.size:
            padding = lowering.constant(np.full(padded.size, fill, dtype))
            copy_elements(lowering, target, padded, padding, np.arange(padded.size), dtype.itemsize)
        for source, first, to in zip(data, firsts, taken, strict=True):
            origins = found[to] - first
            copy_elements(lowering, target, to, lowering.input(source), origins, dtype.itemsize)


@lowers(primitives.Copy)
def strided_copy(lowering: NativeLowering, op: primitives.Copy) -> None:
    require(all(transfer.table is None for transfer in op.transfers))
    sources = sorted({transfer.source.position for transfer in op.transfers})
    _move(lowering, primitives.Copy(op.transfers), sources, op.fill)


@lowers(primitives.Take)
def take(lowering: NativeLowering, op: primitives.Take) -> None:
    _move(lowering, op, [0])


@lowers(primitives.Gather)
def gather(lowering: NativeLowering, op: primitives.Gather) -> None:
    require(op.scales is None and lowering.node.known(op.indices) is not None)
    _move(lowering, op, [op.data])


@lowers(primitives.Reshape)
def reshape(lowering: NativeLowering, op: primitives.Reshape) -> None:
    lowering.copy(lowering.output(), lowering.input())


def _variable(lowering: NativeLowering, handle: int | None) -> Region:
    return lowering.resident(lowering.node.graph.state.resources[present(handle)])


@lowers(primitives.ReadVariable)
def read_variable(lowering: NativeLowering, op: primitives.ReadVariable) -> None:
    lowering.copy(lowering.output(), _variable(lowering, op.handle))


@lowers(primitives.AssignVariable)
def assign_variable(lowering: NativeLowering, op: primitives.AssignVariable) -> None:
    lowering.copy(_variable(lowering, op.handle), lowering.input(1))


@lowers(primitives.Bilinear)
def resize_bilinear(lowering: NativeLowering, op: primitives.Bilinear) -> None:
    data, output = lowering.node.input(0), lowering.node.output
    require(data.type in ("int8", "float32"))
    batches, height, width, depth = data.shape
    for neighbours, extent in ((op.rows, height), (op.columns, width)):
        require(np.min(neighbours.indices) >= 0 and np.max(neighbours.indices) < extent)
    weight = np.float32 if data.type == "float32" else np.int32
    pixel_bytes = depth * data.dtype.itemsize
    rows = np.add.outer(np.arange(batches) * height, np.transpose(op.rows.indices))
    lowering.call(
        _interpolate,
        data.dtype,
        op.ties_upward,
        source=lowering.input(),
        target=lowering.output(),
        rows=batches * output.shape[1],
        row_offsets=lowering.constant(rows * width * pixel_bytes, np.int64),
        row_weights=lowering.constant(np.tile(op.rows.weights, batches).T, weight),
        columns=output.shape[2],
        column_offsets=lowering.constant(np.transpose(op.columns.indices) * pixel_bytes, "i8"),
        column_weights=lowering.constant(np.transpose(op.columns.weights), weight),
        depth=depth,
    )


def _interpolate(dtype: DType, ties_upward: bool, f: Fields) -> None:
    kind = dtype if dtype.kind == "f" else np.dtype(np.int32)

    def neighbours(offsets: Value, weights: Value, at: Value) -> list[tuple[Value, Value]]:
        sides = at * 2, at * 2 + 1
        return [(load(offsets, np.int64, 1, side), load(weights, kind, 1, side)) for side in sides]

    for row in loop(f.rows):
        above_and_below = neighbours(f.row_offsets, f.row_weights, row)
        for column in loop(f.columns):
            beside = neighbours(f.column_offsets, f.column_weights, column)
            for index, lanes in vectors.spans(f.depth):
                first, *others = (
                    load(f.source + down + across, dtype, lanes, index).to(kind)
                    * vertical
                    * horizontal
                    for across, horizontal in beside
                    for down, vertical in above_and_below
                )
                total = sum(others, first)
                if not total.is_float:
                    nudged = total if ties_upward else total + (total >> 31)
                    total = (nudged + (1 << 2 * FRACTION_BITS - 1)) >> 2 * FRACTION_BITS
                store(f.target, total.to(dtype), (row * f.columns + column) * f.depth + index)
