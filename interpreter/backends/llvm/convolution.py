"""Convolutions and matrix products, all as calls of the product kernel."""

from dataclasses import replace
from math import prod

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, present, require, require_modest
from microtwin.interpreter.backends.llvm.codegen.ir import load, load_offset, loop, store, where
from microtwin.interpreter.backends.llvm.codegen.vectors import maximum
from microtwin.interpreter.backends.llvm.copying import gather_elements
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.llvm.product import (
    Filter,
    PackedFilter,
    centred_weights,
    make_filter,
    packed_order,
)
from microtwin.interpreter.backends.llvm.staging import SLACK, Image, matrix
from microtwin.interpreter.backends.llvm.tiling import depthwise_fold
from microtwin.interpreter.core import primitives
from microtwin.interpreter.core.primitives import Axis, DType, Window
from microtwin.schema import Array
from microtwin.static_alloc import align

_MOST_LENGTHENING = 1.35
_ROWS_OF_A_TILE = 4


@lowers(primitives.Convolution)
def convolve(lowering: NativeLowering, op: primitives.Convolution) -> None:
    data, window = lowering.node.input(0), op.window.simplified()
    filter = make_filter(op.sum, lowering.node.output.dtype, present(op.filters))
    batches, height, width, depth = data.shape
    image = Image(data.dtype, batches, depth, window)
    if window.rows.is_identity and window.columns.is_identity:
        image = matrix(data.dtype, batches * height * width, depth)
    elif filter.weights.shape[3] == 1 < depth == len(filter.weights):
        _convolve_depthwise(lowering, image, filter)
        return
    elif _is_line(window.rows):  # Bands go by rows.
        image, filter = _transposed(image, filter)
    PackedFilter(lowering, image, filter).apply(lowering.input(), lowering.output())


def _is_line(axis: Axis) -> bool:
    return axis.input == axis.kernel_size == axis.output == 1


def _transposed(image: Image, filter: Filter) -> tuple[Image, Filter]:
    """Swap rows and columns, which moves no data if there is only one of either."""
    window = Window(image.window.columns, image.window.rows)
    return replace(image, window=window), replace(filter, weights=filter.weights.swapaxes(1, 2))


def _convolve_depthwise(lowering: NativeLowering, image: Image, filter: Filter) -> None:
    """Lower a depthwise convolution, with longer rows if that makes whole folds of pixels."""
    if _is_line(image.window.columns):
        image, filter = _transposed(image, filter)
    rows, columns = image.window.rows, image.window.columns
    fold = depthwise_fold(lowering.isa, image)
    if fold == 1 and _is_line(rows):
        image, filter = _transposed(image, filter)
    longer = align(columns.output, fold)
    if not columns.output < longer <= _MOST_LENGTHENING * columns.output:
        PackedFilter(lowering, image, filter).apply(lowering.input(), lowering.output())
        return
    image = replace(image, window=Window(rows, replace(columns, output=longer)))
    count, pixel_bytes = image.batches * rows.output, image.depth * filter.output.itemsize
    results = lowering.working(count * longer * pixel_bytes + SLACK)
    PackedFilter(lowering, image, filter).apply(lowering.input(), results)
    origins = np.add.outer(np.arange(count) * longer, np.arange(columns.output))
    gather_elements(lowering, lowering.output(), results, origins, pixel_bytes)


def _phase_axis(axis: Axis) -> Axis:
    """Return the plain convolution in which output o takes every stride-th weight."""
    taps = -(-axis.kernel_size // axis.stride)
    outputs = (axis.input - 1 + axis.pad_before) // axis.stride + 1
    return Axis(axis.output, outputs, taps, stride=1, dilation=1, pad_before=taps - 1)


def _phase_filter(filter: Filter, window: Window, strides: tuple[int, int]) -> Filter:
    """Return the filter with a set of output channels for each phase."""
    channels, height, width, depth = filter.weights.shape
    rows, columns = (window.rows.kernel_size, strides[0]), (window.columns.kernel_size, strides[1])
    split = channels, *rows, *columns, depth
    require_modest(4 * prod(split))
    # A float gap is -0, so that NaN or an infinity does not spread through it.
    whole = np.full((channels, prod(rows), prod(columns), depth), -0.0, filter.weights.dtype)
    whole[:, :height, :width] = filter.weights + 0
    filter = replace(filter, has_gaps=whole.size > filter.weights.size)
    weights: Array = whole.reshape(split)[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    count, stage = channels * prod(strides), filter.stage
    if (multiplier := stage.multiplier) is not None:
        mantissa, shift = np.resize(multiplier.mantissa, count), np.resize(multiplier.shift, count)
        stage = replace(stage, multiplier=replace(multiplier, mantissa=mantissa, shift=shift))
    weights = weights.reshape(count, *weights.shape[3:])
    return replace(filter, weights=weights, bias=np.resize(filter.bias, count), stage=stage)


@lowers(primitives.TransposedConvolution)
def transpose_conv(lowering: NativeLowering, op: primitives.TransposedConvolution) -> None:
    data, output = lowering.node.input(2), lowering.node.output
    rows, columns = op.window.rows, op.window.columns
    window = Window(_phase_axis(rows), _phase_axis(columns))
    strides = (rows.stride, columns.stride)
    batches, height, width, channels = output.shape
    shape = batches, window.rows.output, window.columns.output, *strides, channels
    require_modest(8 * prod(shape))
    filter = _phase_filter(make_filter(op.sum, output.dtype), window, strides)
    phases = lowering.working(prod(shape) * output.dtype.itemsize + SLACK)
    image = Image(data.dtype, batches, data.shape[3], window)
    PackedFilter(lowering, image, filter).apply(lowering.input(2), phases)
    spread: Array = np.arange(prod(shape)).reshape(shape).swapaxes(2, 3)
    spread = spread.reshape(batches, shape[1] * strides[0], -1, channels)
    origins = spread[:, rows.pad_before :, columns.pad_before :][:, :height, :width]
    gather_elements(lowering, lowering.output(), phases, origins, output.dtype.itemsize)


@lowers(primitives.MatrixProduct)
def by_constant_matrix(lowering: NativeLowering, op: primitives.MatrixProduct) -> None:
    node, (data, right, *_) = lowering.node, lowering.node.inputs
    require(prod(right.shape[:-2]) == 1)
    weights = centred_weights(op.sum).reshape(right.shape[-2:])
    filter = make_filter(op.sum, node.output.dtype, weights if op.transpose_weights else weights.T)
    source, depth = _left_rows(lowering, op)
    rows, stored = data.size // depth, [tensor.is_constant for tensor in node.inputs]
    stacks = not (op.transpose_data or stored[0]) and all(stored[1:])
    lowering.gains_from_samples = stacks and rows < _ROWS_OF_A_TILE
    image = matrix(data.dtype, rows * lowering.samples, depth)
    PackedFilter(lowering, image, filter).apply(source, lowering.output())


def _left_rows(lowering: NativeLowering, op: primitives.MatrixProduct) -> tuple[Region, int]:
    """Return the left matrices with their depth last, and that depth."""
    left = lowering.node.input(0)
    if not op.transpose_data:
        return lowering.input(), op.data_shape[-1]
    require_modest(8 * left.size)
    rows = lowering.working(left.nbytes)
    origins = np.arange(left.size).reshape(left.shape).swapaxes(-1, -2)
    gather_elements(lowering, rows, lowering.input(), origins, left.dtype.itemsize)
    return rows, left.shape[-2]


@lowers(primitives.MatrixProduct)
def by_any_matrices(lowering: NativeLowering, op: primitives.MatrixProduct) -> None:
    """Lower a product that packs each right matrix on every run."""
    (left, right, *_), output = lowering.node.inputs, lowering.node.output
    require(left.shape == op.data_shape)
    require(right.type in ("float32", "int8") and op.sum.weight_zero_points.size == 1)
    lefts, depth = _left_rows(lowering, op)
    rows, columns = prod(left.shape[-2:]) // depth, prod(right.shape[-2:]) // depth
    require_modest(8 * (columns * depth + prod(output.shape[:-2])))
    packed_type = right.dtype if right.type == "float32" else np.dtype(np.int16)
    filter = make_filter(op.sum, output.dtype, np.zeros((columns, depth), packed_type), True)
    product = PackedFilter(lowering, matrix(left.dtype, rows, depth), filter)
    numbers = np.arange(columns * depth).reshape(right.shape[-2:])
    origins = packed_order(numbers if op.transpose_weights else numbers.T, product.form)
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
            zero_point=int(op.sum.weight_zero_points.item()),
        )
        target = lowering.output().cut(batch * step, output.nbytes - batch * step)
        product.apply(lefts.cut(int(first) * left_bytes, left_bytes), target, packed)


def _pack(stored: DType, packed: DType, f: Fields) -> None:
    for index in loop(f.count):
        origin = load_offset(f.origins, index)
        weight = load(f.source, stored, index=maximum(origin, 0)).to(packed)
        weight -= f.zero_point.to(packed)
        store(f.target, where(origin < 0, 0, weight), index)
