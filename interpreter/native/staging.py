"""Copying an image into working memory in the form that a windowed kernel reads best."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.kernels.common.window import Axis, Window
from microtwin.interpreter.native.codegen.ir import (
    DType,
    Value,
    current_isa,
    load,
    loop,
    store,
    strips,
)
from microtwin.interpreter.native.codegen.vectors import minimum
from microtwin.interpreter.native.lowering import Lowering, Region, require_modest
from microtwin.schema.tensor import Array

SLACK = 512
"""More than any kernel's widest access, in bytes: vectors may overrun into this much."""

_BAND_BYTES = 96 << 10
"""A band and its results stay in the second-level cache."""


@dataclass(frozen=True, slots=True)
class Image:
    """[batches, rows, columns, depth], with the rows and columns that the window gives."""

    dtype: DType
    batches: int
    depth: int
    window: Window


def matrix(dtype: DType, rows: int, depth: int) -> Image:
    """As an image that is one pixel wide."""
    return Image(dtype, 1, depth, Window(Axis(rows, rows, 1, 1, 1, 0), Axis(1, 1, 1, 1, 1, 0)))


@dataclass(frozen=True, slots=True)
class Band:
    staged: Region
    first_pixel: int
    """In the whole output."""
    pixels: int


class Staging:
    """The padded image as `dtype`, less `subtract`, in bands of whole output rows."""

    def __init__(
        self,
        lowering: Lowering,
        image: Image,
        dtype: DType,
        *,
        subtract: int = 0,
        fill: float = 0,
        overread: bool = True,
    ) -> None:
        """Without `overread`, the kernel stays inside its windows, and may need no copy."""
        self._lowering, self._image, self._dtype = lowering, image, dtype
        self._subtract, self._fill = subtract, float(fill)
        rows, columns = image.window.rows, image.window.columns
        unpadded = all(axis.used == axis.span and not axis.before for axis in (rows, columns))
        self._direct = unpadded and dtype == image.dtype and not subtract and not overread
        self.pixel_bytes = image.depth * dtype.itemsize
        self.row_bytes = self.pixel_bytes * (columns.input if self._direct else columns.span)
        self._reach = (rows.taps - 1) * rows.dilation + 1
        fitting = (_BAND_BYTES // self.row_bytes - self._reach) // rows.stride + 1
        bands = -(-rows.output // max(fitting, self._reach, 6 // columns.output))
        self._band_rows = -(-rows.output // bands)
        self.band_pixels = self._band_rows * columns.output
        nbytes = self._span(self._band_rows) * self.row_bytes
        require_modest(max(nbytes, 8 * self.band_pixels, 8 * rows.taps * columns.taps))
        self._buffer = lowering.working(0 if self._direct else nbytes + SLACK)

    def pixel_offsets(self) -> Array:
        """Where the window of each output pixel of a band starts, in bytes."""
        rows, columns = self._image.window.rows, self._image.window.columns
        down = np.arange(self._band_rows) * rows.stride * self.row_bytes
        return np.add.outer(down, np.arange(columns.output) * columns.stride * self.pixel_bytes)

    def tap_offsets(self) -> Array:
        """[tap rows, tap columns], in bytes from the window's start."""
        rows, columns = self._image.window.rows, self._image.window.columns
        down = np.arange(rows.taps) * rows.dilation * self.row_bytes
        return np.add.outer(down, np.arange(columns.taps) * columns.dilation * self.pixel_bytes)

    def bands(self, source: Region, window_bytes: int) -> Iterator[Band]:
        """Stage each band in turn. The kernel reads `window_bytes` from each window's start."""
        rows, columns = self._image.window.rows, self._image.window.columns
        starts = self.pixel_offsets()[:, -1]
        for batch in range(self._image.batches):
            for first in range(0, rows.output, self._band_rows):
                count = min(self._band_rows, rows.output - first)
                top = first * rows.stride - rows.before
                staged = self._stage(source, batch, top, self._span(count))
                yield Band(
                    staged.cut(0, int(starts[count - 1]) + window_bytes),
                    (batch * rows.output + first) * columns.output,
                    count * columns.output,
                )

    def _span(self, output_rows: int) -> int:
        return (output_rows - 1) * self._image.window.rows.stride + self._reach

    def _stage(self, source: Region, batch: int, top: int, height: int) -> Region:
        image, depth = self._image, self._image.depth
        rows, columns = image.window.rows, image.window.columns
        first = min(max(top, 0), rows.input)
        count = max(min(top + height, rows.input) - first, 0) if columns.used else 0
        stride = columns.input * depth * image.dtype.itemsize
        source = source.cut((batch * rows.input + first) * stride, count * stride)
        if self._direct:
            return source
        run, width = columns.used * depth, columns.span * depth
        lead = (first - top) * width + columns.before * depth if count else 0
        if columns.used == columns.span == columns.input:
            count, run, width = 1, run * count, width * count
        self._lowering.call(
            _stage_rows,
            image.dtype,
            self._dtype,
            source=source,
            target=self._buffer.cut(0, height * self.row_bytes + SLACK),
            rows=count,
            stride=stride,
            run=run,
            lead=lead,
            width=width,
            total=height * columns.span * depth,
            subtract=self._subtract,
            fill=self._fill,
        )
        return self._buffer


def _stage_rows(
    source_type: DType,
    dtype: DType,
    *,
    source: Value,
    target: Value,
    rows: Value,
    stride: Value,
    run: Value,
    lead: Value,
    width: Value,
    total: Value,
    subtract: Value,
    fill: Value,
) -> None:
    """Write `total` elements: from `lead` on a `run` every `width`, and `fill` between them."""
    lanes = 4 * current_isa().lanes // dtype.itemsize
    padding = fill.to(dtype if dtype.kind == "f" else np.int64).to(dtype).splat(lanes)

    def pad(start: Value | int, stop: Value) -> None:
        for index in loop(stop, start, lanes):
            store(target, padding, index)

    pad(0, lead)
    for row in loop(rows):
        start, line = lead + row * width, source + row * stride
        for index, count in strips(run, *sorted({4 * lanes, lanes, 8}, reverse=True)):
            values = load(line, source_type, count, index)
            if source_type.kind != "f":
                exact = np.dtype(np.int32) if dtype.kind == "f" else dtype
                values = (values.to(exact) - subtract.to(exact)).to(dtype)
            store(target, values, start + index)
        pad(start + run, minimum(start + width, total))
    pad(lead + rows * width, total)
