"""RESIZE_BILINEAR."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import DType, Value, load, loop, store
from microtwin.interpreter.backends.llvm.lowering import Lowering, lowers, require
from microtwin.interpreter.ops.resizing import FRACTION_BITS, Bilinear
from microtwin.schema import Op


@lowers(Op.RESIZE_BILINEAR)
def resize_bilinear(lowering: Lowering) -> None:
    data, output = lowering.node.input(0), lowering.node.output
    params: Bilinear = lowering.node.params
    require(data.type in ("int8", "float32"))
    batches, height, width, depth = data.shape
    for taps, extent in ((params.rows, height), (params.columns, width)):
        require(np.min(taps.indices) >= 0 and np.max(taps.indices) < extent)
    weight = np.float32 if data.type == "float32" else np.int32
    pixel_bytes = depth * data.dtype.itemsize
    rows = np.add.outer(np.arange(batches) * height, np.transpose(params.rows.indices))
    lowering.call(
        _interpolate,
        data.dtype,
        params.ties_upward,
        source=lowering.input(),
        target=lowering.output(),
        rows=batches * output.shape[1],
        row_offsets=lowering.constant(rows * width * pixel_bytes, np.int64),
        row_weights=lowering.constant(np.tile(params.rows.weights, batches).T, weight),
        columns=output.shape[2],
        column_offsets=lowering.constant(np.transpose(params.columns.indices) * pixel_bytes, "i8"),
        column_weights=lowering.constant(np.transpose(params.columns.weights), weight),
        depth=depth,
    )


def _interpolate(
    dtype: DType,
    ties_upward: bool,
    *,
    source: Value,
    target: Value,
    rows: Value,
    row_offsets: Value,
    row_weights: Value,
    columns: Value,
    column_offsets: Value,
    column_weights: Value,
    depth: Value,
) -> None:
    kind = dtype if dtype.kind == "f" else np.dtype(np.int32)

    def neighbours(offsets: Value, weights: Value, at: Value) -> list[tuple[Value, Value]]:
        sides = at * 2, at * 2 + 1
        return [(load(offsets, np.int64, 1, side), load(weights, kind, 1, side)) for side in sides]

    for row in loop(rows):
        above_and_below = neighbours(row_offsets, row_weights, row)
        for column in loop(columns):
            beside = neighbours(column_offsets, column_weights, column)
            for index, lanes in vectors.spans(depth):
                first, *others = (
                    load(source + down + across, dtype, lanes, index).to(kind)
                    * vertical
                    * horizontal
                    for across, horizontal in beside
                    for down, vertical in above_and_below
                )
                total = sum(others, first)
                if not total.is_float:
                    nudged = total if ties_upward else total + (total >> 31)
                    total = (nudged + (1 << 2 * FRACTION_BITS - 1)) >> 2 * FRACTION_BITS
                store(target, total.to(dtype), (row * columns + column) * depth + index)
