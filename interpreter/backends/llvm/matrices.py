"""FULLY_CONNECTED and BATCH_MATMUL."""

from math import prod

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.ir import DType, Value, load, loop, store, where
from microtwin.interpreter.backends.llvm.codegen.vectors import maximum
from microtwin.interpreter.backends.llvm.copying import copy_elements
from microtwin.interpreter.backends.llvm.filters import centred_weights, make_filter, stored_filter
from microtwin.interpreter.backends.llvm.lowering import (
    Lowering,
    Region,
    lowers,
    require,
    require_modest,
)
from microtwin.interpreter.backends.llvm.packing import packed_order
from microtwin.interpreter.backends.llvm.product import PackedFilter
from microtwin.interpreter.backends.llvm.staging import matrix
from microtwin.interpreter.ops.fully_connected import BatchMatMul
from microtwin.schema import Op

_ROWS_OF_A_TILE = 4


@lowers(Op.FULLY_CONNECTED)
def fully_connected(lowering: Lowering) -> None:
    node, data = lowering.node, lowering.node.input(0)
    depth = node.input(1).shape[1]
    rows, stored = data.size // depth, [tensor.data is not None for tensor in node.inputs]
    lowering.gains_from_samples = rows < _ROWS_OF_A_TILE and not stored[0] and all(stored[1:])
    image = matrix(data.dtype, rows * lowering.samples, depth)
    product = PackedFilter(lowering, image, stored_filter(node.params, node.output.dtype))
    product.apply(lowering.input(), lowering.output())


def _left_rows(lowering: Lowering) -> tuple[Region, int]:
    """The left matrices with their depth last, and that depth."""
    left = lowering.node.input(0)
    if not lowering.node.params.adj_x:
        return lowering.input(), left.shape[-1]
    require_modest(8 * left.size)
    rows, places = lowering.working(left.nbytes), np.arange(left.size)
    origins = places.reshape(left.shape).swapaxes(-1, -2).reshape(-1)
    copy_elements(lowering, rows, places, lowering.input(), origins, left.dtype.itemsize)
    return rows, left.shape[-2]


@lowers(Op.BATCH_MATMUL)
def by_stored_matrix(lowering: Lowering) -> None:
    node, (left, right) = lowering.node, lowering.node.inputs
    params: BatchMatMul = node.params
    require(prod(right.shape[:-2]) == 1)
    weights = centred_weights(params.sum).reshape(right.shape[-2:])
    weights = weights if params.product.channels_first else weights.T
    rows, depth = _left_rows(lowering)
    filter = make_filter(params.sum, weights, node.output.dtype)
    product = PackedFilter(lowering, matrix(left.dtype, left.size // depth, depth), filter)
    product.apply(rows, lowering.output())


@lowers(Op.BATCH_MATMUL)
def by_any_matrices(lowering: Lowering) -> None:
    """Packs each right matrix on every run."""
    node, (left, right), output = lowering.node, lowering.node.inputs, lowering.node.output
    params: BatchMatMul = node.params
    require(right.type in ("float32", "int8") and params.sum.weight_zero_points.size == 1)
    lefts, depth = _left_rows(lowering)
    rows, columns = output.shape[-2:]
    require_modest(8 * (columns * depth + prod(output.shape[:-2])))
    packed_type = right.dtype if right.type == "float32" else np.dtype(np.int16)
    filter = make_filter(params.sum, np.zeros((columns, depth), packed_type), output.dtype, True)
    product = PackedFilter(lowering, matrix(left.dtype, rows, depth), filter)
    numbers = np.arange(columns * depth).reshape(right.shape[-2:])
    origins = packed_order(numbers if params.product.channels_first else numbers.T, product.form)
    packed, table = lowering.working(product.weights.size), lowering.constant(origins, np.int32)
    pairs = (np.arange(prod(t.shape[:-2])).reshape(t.shape[:-2]) for t in (left, right))
    left_bytes, right_bytes = (prod(t.shape[-2:]) * t.dtype.itemsize for t in (left, right))
    step = rows * columns * output.dtype.itemsize
    for batch, (first, second) in enumerate(np.broadcast(*pairs)):
        lowering.call(
            _pack,
            right.dtype,
            packed_type,
            source=lowering.input(1).cut(int(second) * right_bytes, right_bytes),
            target=packed.cut(0, origins.size * packed_type.itemsize),
            count=origins.size,
            origins=table,
            zero_point=int(params.sum.weight_zero_points.item()),
        )
        target = lowering.output().cut(batch * step, output.nbytes - batch * step)
        product.apply(lefts.cut(int(first) * left_bytes, left_bytes), target, packed)


def _pack(
    stored: DType,
    packed: DType,
    *,
    source: Value,
    target: Value,
    count: Value,
    origins: Value,
    zero_point: Value,
) -> None:
    for index in loop(count):
        origin = load(origins, np.int32, index=index).to(np.int64)
        weight = load(source, stored, index=maximum(origin, 0)).to(packed) - zero_point.to(packed)
        store(target, where(origin < 0, 0, weight), index)
