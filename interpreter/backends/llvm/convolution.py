"""CONV_2D, DEPTHWISE_CONV_2D and TRANSPOSE_CONV."""

from dataclasses import replace
from math import prod

import numpy as np

from microtwin.interpreter.backends.llvm.copying import copy_elements
from microtwin.interpreter.backends.llvm.filters import Filter, stored_filter
from microtwin.interpreter.backends.llvm.lowering import Lowering, lowers, require_modest
from microtwin.interpreter.backends.llvm.product import PackedFilter
from microtwin.interpreter.backends.llvm.staging import SLACK, Image, matrix
from microtwin.interpreter.backends.llvm.tiling import depthwise_fold
from microtwin.interpreter.core.fixed_point import Multiplier
from microtwin.interpreter.core.primitives import Axis, Window
from microtwin.schema import Array, Op
from microtwin.static_alloc import align

_MOST_LENGTHENING = 1.35


@lowers(Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
def convolve(lowering: Lowering) -> None:
    node, data, window = (
        lowering.node,
        lowering.node.input(0),
        lowering.node.params.window.simplified(),
    )
    filter = stored_filter(node.params.sum, node.output.dtype)
    if node.operator.opcode == Op.DEPTHWISE_CONV_2D:
        filter = replace(filter, weights=filter.weights.transpose(3, 1, 2, 0))
    batches, height, width, depth = data.shape
    image = Image(data.dtype, batches, depth, window)
    if all(
        a.kernel_size == a.stride == 1 and a.input == a.output
        for a in (window.rows, window.columns)
    ):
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
    """A single row is a single column too."""
    window = Window(image.window.columns, image.window.rows)
    return replace(image, window=window), replace(filter, weights=filter.weights.swapaxes(1, 2))


def _convolve_depthwise(lowering: Lowering, image: Image, filter: Filter) -> None:
    """Pixels fold along rows, which are computed longer than they are if that makes whole folds."""
    if _is_line(image.window.columns):
        image, filter = _transposed(image, filter)
    rows, columns, fold = (
        image.window.rows,
        image.window.columns,
        depthwise_fold(lowering.isa, image),
    )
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
    origins = np.add.outer(np.arange(count) * longer, np.arange(columns.output)).ravel()
    copy_elements(
        lowering, lowering.output(), np.arange(origins.size), results, origins, pixel_bytes
    )


def _phase_axis(axis: Axis) -> Axis:
    """Output o takes every stride-th tap, from (o + before) % stride on: a plain convolution."""
    taps = -(-axis.kernel_size // axis.stride)
    return Axis(
        axis.output, (axis.input - 1 + axis.pad_before) // axis.stride + 1, taps, 1, 1, taps - 1
    )


def _phase_filter(filter: Filter, window: Window, strides: tuple[int, int]) -> Filter:
    """With a set of output channels for each phase."""
    channels, height, width, depth = filter.weights.shape
    split = (
        channels,
        window.rows.kernel_size,
        strides[0],
        window.columns.kernel_size,
        strides[1],
        depth,
    )
    require_modest(4 * prod(split))
    whole = np.zeros((channels, prod(split[1:3]), prod(split[3:5]), depth), filter.weights.dtype)
    whole[:, :height, :width] = filter.weights
    weights: Array = whole.reshape(split)[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    count, stage = channels * prod(strides), filter.stage
    if (multiplier := stage.multiplier) is not None:
        mantissa, shift = np.resize(multiplier.mantissa, count), np.resize(multiplier.shift, count)
        stage = replace(stage, multiplier=Multiplier(mantissa, shift, multiplier.rounding))
    weights = weights.reshape(count, *weights.shape[3:])
    return replace(filter, weights=weights, bias=np.resize(filter.bias, count), stage=stage)


@lowers(Op.TRANSPOSE_CONV)
def transpose_conv(lowering: Lowering) -> None:
    node, data, output = lowering.node, lowering.node.input(2), lowering.node.output
    rows, columns = node.params.window.rows, node.params.window.columns
    window, strides = Window(_phase_axis(rows), _phase_axis(columns)), (rows.stride, columns.stride)
    batches, height, width, channels = output.shape
    shape = batches, window.rows.output, window.columns.output, *strides, channels
    require_modest(8 * prod(shape))
    filter = _phase_filter(stored_filter(node.params.sum, output.dtype), window, strides)
    phases = lowering.working(prod(shape) * output.dtype.itemsize + SLACK)
    image = Image(data.dtype, batches, data.shape[3], window)
    PackedFilter(lowering, image, filter).apply(lowering.input(2), phases)
    spread = np.arange(prod(shape)).reshape(shape).swapaxes(2, 3)
    spread = spread.reshape(batches, shape[1] * strides[0], -1, channels)
    origins = spread[:, rows.pad_before :, columns.pad_before :][:, :height, :width].reshape(-1)
    places = np.arange(output.size)
    copy_elements(lowering, lowering.output(), places, phases, origins, output.dtype.itemsize)
