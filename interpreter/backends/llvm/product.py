"""Calling the product kernel over an image."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.lowering import NativeLowering, Region, copy, require
from microtwin.interpreter.backends.llvm.packing import Filter, pack_constants, pack_weights
from microtwin.interpreter.backends.llvm.product_kernel import Form, list_nonzero, multiply
from microtwin.interpreter.backends.llvm.rescaling import plan_finish, stage_fields
from microtwin.interpreter.backends.llvm.staging import SLACK, Image, matrix
from microtwin.interpreter.backends.llvm.tiling import plan_tiling
from microtwin.interpreter.core.primitives import FLOAT32, INT16, DType

INT8, UINT8 = map(np.dtype, ("int8", "uint8"))

_CHANNELS_THAT_REPAY_LISTING = 128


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
        self.weights = pack_weights(lowering, filter, tiling, self.form)
        self._pixel_bytes = len(weights) * filter.output.itemsize
        self._fields: dict[str, Region | float] = {
            "pixel_stride": columns.stride * tiling.staging.pixel_bytes,
            "target_stride": fold * self._pixel_bytes,
            "steps": tiling.steps,
            "blocks": tiling.blocks,
            "constants": pack_constants(lowering, filter, self._fill, finish_rows, tiling),
            **{name: lowering.constant(table) for name, table in tiling.tables.items()},
            **stage_fields(filter.stage, filter.output),
        }
        if self.form.skips_zeros:
            self._fields["step_offsets"] = lowering.working(4 * (tiling.steps + 1))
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
                row, offsets = staged.cut(0, 4 * tiling.steps), self._fields["step_offsets"]
                lowering.call(list_nonzero, source=row, count=tiling.steps, offsets=offsets)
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
                copy(lowering, target.cut(start, nbytes), self._spare.cut(0, nbytes))


def _may_skip_zeros(image: Image, filter: Filter) -> bool:
    """Return whether skipping zero inputs pays: reading weights bounds a single row's speed."""
    channels, *_, depth = filter.weights.shape
    repays = channels >= _CHANNELS_THAT_REPAY_LISTING and image == matrix(FLOAT32, 1, depth)
    return repays and not filter.late and bool(np.isfinite(filter.weights).all())


def _fits_bytes(filter: Filter) -> bool:
    weights = filter.weights
    return not filter.late and (
        weights.dtype == INT8 or -128 <= weights.min() <= weights.max() < 128
    )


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
