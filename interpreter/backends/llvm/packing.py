"""Laying out a filter's constants as the product kernel reads them."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.backends.llvm.lowering import (
    NativeLowering,
    Region,
    present,
    require,
    require_modest,
)
from microtwin.interpreter.backends.llvm.product_kernel import Form
from microtwin.interpreter.backends.llvm.tiling import Tiling
from microtwin.interpreter.core.primitives import DType, Requantization, WeightedSum
from microtwin.schema import Array, Shape


@dataclass(slots=True, eq=False)
class Filter:
    """A weighted sum's constants, in the one form that the product kernel is planned from."""

    weights: Array
    """[channels, kernel rows, kernel columns, depth of a group], less their zero points."""
    bias: Array
    stage: Requantization
    output: DType
    input_zero_point: int
    wide: bool
    late: bool = False
    """Whether the weights come only at run time, so that just their shape and type count."""
    has_gaps: bool = False
    """Whether its float weights of -0 stand for none, as in `Form`."""


def centred_weights(total: WeightedSum) -> Array:
    require(type(total) is WeightedSum)
    return total.centred(present(total.weights))


def make_filter(
    total: WeightedSum, output: DType, weights: Array | None = None, late: bool = False
) -> Filter:
    """Return the filter of a sum, or of other weights. A matrix becomes a 1 by 1 filter."""
    require(type(total) is WeightedSum)
    weights = centred_weights(total) if weights is None else weights
    weights = weights[:, None, None] if weights.ndim == 2 else weights
    bias, stage = present(total.bias), total.requantization
    return Filter(weights, bias, stage, output, total.input_zero_point, total.wide, late)


def pack_weights(lowering: NativeLowering, filter: Filter, tiling: Tiling, form: Form) -> Region:
    """Pack the weights as [blocks, steps, channels of a block, group]."""
    weights = filter.weights
    if form.has_gaps and not filter.has_gaps:
        weights = weights + 0  # This turns a weight of -0 into 0.
    if tiling.depthwise:
        weights = _filled(weights.reshape(len(weights), -1), tiling.taps_in_a_run)[tiling.order]
        runs = weights.reshape(len(weights), -1, tiling.taps_in_a_run)
    else:
        weights = _ungrouped(_folded(weights, tiling), tiling)
        runs = weights.reshape(len(weights), -1, tiling.taps_in_a_run * weights.shape[3])
    rows = np.ascontiguousarray(_filled(runs, form.group), form.weights).reshape(len(runs), -1)
    return _in_blocks(lowering, rows.view(f"V{form.group * form.weights.itemsize}"), form.channels)


def pack_constants(
    lowering: NativeLowering, filter: Filter, surplus: int, rows: Array, tiling: Tiling
) -> Region:
    """Pack each block's biases and then `rows`, for inputs that are too large by `surplus`."""
    bias, words = filter.bias, 1 + filter.wide
    if surplus:
        bias = bias - surplus * np.add.reduce(filter.weights, (1, 2, 3), np.int64)
    kind = np.float32 if filter.output.kind == "f" else np.int64 if filter.wide else np.int32
    table = np.empty((len(bias), words + len(rows)), np.int32)
    table[:, :words] = bias.astype(kind)[:, None].view(np.int32)
    table[:, words:] = rows.T
    return _in_blocks(lowering, table.take(tiling.order, axis=0), tiling.tile.channels)


def packed_order(numbers: Array, form: Form) -> Array:
    """Pack a [channels, depth] matrix of element numbers as weights are, with -1 in gaps."""
    whole = _filled(_filled(numbers.T + 1, form.channels).T, form.group) - 1
    return whole.reshape(len(whole) // form.channels, form.channels, -1, form.group).swapaxes(1, 2)


def _gaps(shape: Shape, like: Array) -> Array:
    return np.full(shape, -0.0, like.dtype)


def _filled(values: Array, multiple: int) -> Array:
    """Pad the last axis with gaps to a multiple of this length."""
    if missing := -values.shape[-1] % multiple:
        return np.concatenate([values, _gaps((*values.shape[:-1], missing), values)], axis=-1)
    return values


def _in_blocks(lowering: NativeLowering, words: Array, width: int) -> Region:
    """Keep [channels, steps] as [blocks, steps, channels of a block]."""
    (whole, rest), steps = divmod(len(words), width), words.shape[1]
    blocks, region = lowering.blank_constant((whole + (rest > 0), steps, width), words.dtype)
    if whole:
        blocks[:whole] = words[: whole * width].reshape(whole, width, steps).swapaxes(1, 2)
    if rest:
        blocks[whole, :, :rest] = words[whole * width :].T
    return region


def _folded(weights: Array, tiling: Tiling) -> Array:
    """Return one filter for a fold of pixels, with gaps for what each does not read."""
    fold, columns = tiling.tile.fold, tiling.image.window.columns
    if fold == 1:
        return weights
    channels, rows, _, depth = weights.shape
    width = tiling.tap_columns(fold)
    require_modest(fold * channels * rows * width * depth * weights.itemsize)
    folded = _gaps((fold, channels, rows, width, depth), weights)
    for pixel in range(fold):
        taps = pixel * columns.stride + np.arange(columns.kernel_size) * columns.dilation
        folded[pixel][:, :, taps] = weights
    return folded.reshape(-1, rows, width, depth)


def _ungrouped(weights: Array, tiling: Tiling) -> Array:
    """Return the weights with gaps for the inputs of the other groups in a channel's block."""
    if tiling.inputs is None:
        return weights
    span = int(tiling.inputs.max()) + 1
    require_modest(weights.nbytes // weights.shape[3] * span)
    spread = _gaps((*weights.shape[:3], span), weights)
    np.put_along_axis(spread, tiling.inputs[:, None, None], weights, axis=3)
    return spread
