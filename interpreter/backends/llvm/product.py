"""Packing a filter as the product kernel reads it, and calling that kernel over an image."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, present, require, require_modest
from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.lowering import NativeLowering
from microtwin.interpreter.backends.llvm.product_kernel import Form, list_nonzero, multiply
from microtwin.interpreter.backends.llvm.rescaling import plan_finish, stage_fields
from microtwin.interpreter.backends.llvm.staging import SLACK, Image, matrix
from microtwin.interpreter.backends.llvm.tiling import Tiling, plan_tiling
from microtwin.interpreter.core.primitives import FLOAT32, INT16, DType, Requantization, WeightedSum
from microtwin.schema import Array, Shape

INT8, UINT8 = map(np.dtype, ("int8", "uint8"))

_CHANNELS_THAT_REPAY_LISTING = 128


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


class PackedFilter:
    """A filter, packed for images like this one."""

    def __init__(self, lowering: NativeLowering, image: Image, filter: Filter) -> None:
        rows, columns, weights = image.window.rows, image.window.columns, filter.weights
        require(rows.output and columns.output and image.batches and weights.size)
        data = _data_type(lowering.isa, image.dtype, filter)
        plain = filter.late or lowering.samples > 1  # A stack must give what its samples would.
        tiling = plan_tiling(lowering.isa, image, weights.shape, data, filter.wide, plain)
        self._lowering, self._tiling = lowering, tiling
        # Bytes cannot be centred. They move into the staged type, and the bias makes up for it.
        self._subtract = filter.input_zero_point
        if data.itemsize == 1:
            self._subtract = 128 * ((image.dtype == UINT8) - (data == UINT8))
        self._fill = filter.input_zero_point - self._subtract
        pixels, width, fold, words = tiling.tile
        # With one pixel each weight is read once, and memory sets the pace.
        narrow = data.itemsize == 1 or (data == INT16 and pixels == 1 and _fits_bytes(filter))
        finish, finish_rows = plan_finish(filter.stage, filter.output, filter.wide)
        self.form = Form(
            pixels,
            width,
            words,
            depthwise_taps=tiling.taps_in_a_run * tiling.depthwise,
            pieces=tiling.pieces,
            is_only_block=width == tiling.channels,
            data=data,
            weights=INT8 if narrow else data,
            has_gaps=data == FLOAT32
            and (filter.has_gaps or tiling.steps * words > weights[0].size),
            skips_zeros=_may_skip_zeros(image, filter),
            wide=filter.wide,
            finish=finish,
        )
        self.weights = _pack_weights(lowering, filter, tiling, self.form)
        self._pixel_bytes = len(weights) * filter.output.itemsize
        self._fields: dict[str, Region | float] = {
            "pixel_stride": columns.stride * tiling.staging.pixel_bytes,
            "target_stride": fold * self._pixel_bytes,
            "steps": tiling.steps,
            "blocks": tiling.blocks,
            "constants": _pack_constants(lowering, filter, self._fill, finish_rows, tiling),
            **{name: lowering.constant(table) for name, table in tiling.tables.items()},
            **stage_fields(filter.stage, filter.output),
        }
        if self.form.skips_zeros:
            self._fields["step_offsets"] = lowering.working(8 * (tiling.steps + 1))
            self._bits = lowering.working(4 * tiling.steps)
        self._buffer = lowering.working(tiling.staging.nbytes)
        self._spill = (-tiling.channels % width) * filter.output.itemsize
        band_bytes = tiling.staging.most_pixels * self._pixel_bytes
        self._spare = lowering.working(band_bytes + SLACK if self._spill else 0)

    def apply(self, source: Region, target: Region, weights: Region | None = None) -> None:
        """Write [pixels, channels] to the start of `target`, and perhaps rubbish to its rest."""
        lowering, tiling = self._lowering, self._tiling
        staging, fold = tiling.staging, tiling.tile.fold
        for band in staging.bands():
            staged = staging.stage(lowering, source, band, self._buffer, self._subtract, self._fill)
            start, nbytes = band.first_pixel * self._pixel_bytes, band.pixels * self._pixel_bytes
            fits = start + nbytes + self._spill <= target.size
            if self.form.skips_zeros:
                lowering.call(
                    list_nonzero,
                    source=staged.cut(0, 4 * band.pixels * tiling.steps),
                    rows=band.pixels,
                    count=tiling.steps,
                    step_bytes=self.form.step_bytes,
                    bits=self._bits,
                    offsets=self._fields["step_offsets"],
                )
            lowering.call(
                multiply,
                self.form,
                source=staged.cut(0, staging.last_start(band, fold) + tiling.window_bytes),
                target=(target if fits else self._spare).cut(start * fits, nbytes + self._spill),
                pixels=band.pixels // fold,
                weights=(weights or self.weights).cut(0, self.weights.size),
                **self._fields,
            )
            if not fits:
                lowering.copy(target.cut(start, nbytes), self._spare.cut(0, nbytes))


def _may_skip_zeros(image: Image, filter: Filter) -> bool:
    """Return whether it pays to skip the input channels that are zero throughout a band."""
    channels, *_, depth = filter.weights.shape
    rows = image.window.rows.output * image.window.columns.output
    repays = channels >= _CHANNELS_THAT_REPAY_LISTING and image == matrix(FLOAT32, rows, depth)
    return repays and not filter.late and bool(np.isfinite(filter.weights).all())


def _fits_bytes(filter: Filter) -> bool:
    weights = filter.weights
    fits = weights.dtype == INT8 or -128 <= weights.min() <= weights.max() < 128
    return fits and not filter.late


def _data_type(isa: Isa, source: DType, filter: Filter) -> DType:
    """Return the fastest type in which every sum is exact."""
    weights = filter.weights
    if source == FLOAT32:
        require(weights.dtype == filter.output == FLOAT32)
        return FLOAT32
    require(source in (INT8, UINT8) or (source == INT16 and not filter.input_zero_point))
    require(weights.dtype in (INT8, INT16) and filter.output.kind in "iu")
    require(not filter.wide or -256 < int(weights.min()) <= int(weights.max()) < 256)
    if source.itemsize == 1 and isa.dot_bytes and not filter.wide and _fits_bytes(filter):
        return np.dtype(isa.dot_bytes)
    return INT16


def _pack_weights(lowering: NativeLowering, filter: Filter, tiling: Tiling, form: Form) -> Region:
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


def _pack_constants(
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
