"""Copying an image into working memory in the form that a windowed kernel reads best."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, require_modest
from microtwin.interpreter.backends.llvm.codegen.ir import Value, current_isa, load, loop, store
from microtwin.interpreter.backends.llvm.codegen.vectors import minimum
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering
from microtwin.interpreter.core.primitives import Axis, DType, Window
from microtwin.schema import Array

SLACK = 512
"""More than any kernel's widest access, in bytes: vectors may overrun into this much."""

_BAND_BYTES = 16 << 10
"""A band and its results stay in the first-level cache."""
_FEWEST_BAND_PIXELS = 48
"""A band needs this many pixels to repay a pass over the weights."""


@dataclass(frozen=True, slots=True)
class Image:
    """[batches, rows, columns, depth], with the rows and columns that the window gives."""

    dtype: DType
    batches: int
    depth: int
    window: Window


@lru_cache(maxsize=256)
def matrix(dtype: DType, rows: int, depth: int) -> Image:
    """Return a matrix as an image that is as wide as a tile may want to fold."""
    width = gcd(rows, 16)
    axes = (Axis(size, size, 1, 1, 1, 0) for size in (rows // width, width))
    return Image(dtype, 1, depth, Window(*axes))


class Band(NamedTuple):
    """Whole rows of the output."""

    batch: int
    first_row: int
    rows: int
    first_pixel: int
    """Its first pixel's index in the whole output."""
    pixels: int


class Staging:
    """The padded image as `dtype`, a band at a time."""

    def __init__(self, image: Image, dtype: DType, *, overread: bool) -> None:
        """Plan the bands. A kernel that does not `overread` its windows may need no copy."""
        self._image, self._dtype = image, dtype
        rows, columns = image.window.rows, image.window.columns
        unpadded = all(axis.used == axis.span and not axis.pad_before for axis in (rows, columns))
        self._direct = unpadded and dtype == image.dtype and not overread
        self._line = image.depth * (columns.input if self._direct else columns.span)
        self.pixel_bytes = image.depth * dtype.itemsize
        self._row_bytes = self._line * dtype.itemsize
        self._down, self._across = rows.stride * self._row_bytes, columns.stride * self.pixel_bytes
        fitting = max(_BAND_BYTES // self._down, 1)
        fewest = max(self._height(1), -(-_FEWEST_BAND_PIXELS // columns.output))
        self._band_count = max(min(-(-rows.output // fitting), rows.output // fewest), 1)
        self._band_rows = -(-rows.output // self._band_count)
        self.most_pixels = self._band_rows * columns.output
        self.fewest_pixels = rows.output // self._band_count * columns.output
        nbytes = self._height(self._band_rows) * self._row_bytes + SLACK
        taps = rows.kernel_size * columns.kernel_size
        require_modest(max(nbytes, 8 * self.most_pixels, 8 * taps))
        self.nbytes = 0 if self._direct else nbytes
        """The size of the buffer that `stage` needs."""

    def pixel_offsets(self) -> Array:
        """Return where the window of each output pixel of a band starts, in bytes."""
        across = np.arange(self._image.window.columns.output) * self._across
        return np.add.outer(np.arange(self._band_rows) * self._down, across)

    def last_start(self, band: Band, fold: int = 1) -> int:
        """Return the offset of a band's last window, of those at every `fold`-th column."""
        column = self._image.window.columns.output - fold
        return (band.rows - 1) * self._down + column * self._across

    def tap_offsets(self) -> Array:
        """Return the offset of each kernel position from the window's start, in bytes."""
        rows, columns = self._image.window.rows, self._image.window.columns
        down = np.arange(rows.kernel_size) * rows.dilation
        across = np.arange(columns.kernel_size) * columns.dilation * self.pixel_bytes
        return np.add.outer(down * self._row_bytes, across)

    def bands(self) -> Iterator[Band]:
        height, width = self._image.window.rows.output, self._image.window.columns.output
        for batch in range(self._image.batches):
            for band in range(self._band_count):
                first, end = (height * edge // self._band_count for edge in (band, band + 1))
                pixels = (batch * height + first) * width, (end - first) * width
                yield Band(batch, first, end - first, *pixels)

    def stage(
        self,
        lowering: NativeLowering,
        source: Region,
        band: Band,
        buffer: Region,
        subtract: int = 0,
        fill: float = 0,
    ) -> Region:
        """Return the band's inputs less `subtract`, and padded with `fill`."""
        image, depth = self._image, self._image.depth
        rows, columns = image.window.rows, image.window.columns
        top, height = band.first_row * rows.stride - rows.pad_before, self._height(band.rows)
        first = min(max(top, 0), rows.input)
        count = max(min(top + height, rows.input) - first, 0) if columns.used else 0
        stride = columns.input * depth * image.dtype.itemsize
        source = source.cut((band.batch * rows.input + first) * stride, count * stride)
        if self._direct:
            return source
        run, width = columns.used * depth, self._line
        lead = (first - top) * width + columns.pad_before * depth if count else 0
        if count and columns.used == columns.span == columns.input:
            count, run, width = 1, run * count, width * count
        register = 4 * lowering.isa.lanes // self._dtype.itemsize
        lowering.call(
            _stage_rows,
            image.dtype,
            self._dtype,
            next(lanes for lanes in (register, register // 4, 1) if lanes <= max(run, 1)),
            source=source,
            target=buffer.cut(0, height * self._row_bytes + SLACK),
            rows=count,
            stride=stride,
            run=run,
            lead=lead,
            width=width,
            total=height * self._line,
            subtract=subtract,
            fill=float(fill),
        )
        return buffer

    def _height(self, output_rows: int) -> int:
        rows = self._image.window.rows
        return (output_rows - 1) * rows.stride + rows.effective_kernel_size


def _stage_rows(source_type: DType, dtype: DType, lanes: int, f: Fields) -> None:
    """Write `total` elements: from `lead` on a `run` every `width`, and `fill` between them."""
    register = 4 * current_isa().lanes // dtype.itemsize
    padding = f.fill.to(dtype if dtype.kind == "f" else np.int64).to(dtype).splat(register)

    def pad(start: Value | int, stop: Value) -> None:
        for index in loop(stop, start, register):
            store(f.target, padding, index)

    def convert(line: Value, start: Value, index: Value) -> None:
        values = load(line, source_type, lanes, index).to(dtype)
        store(f.target, values if values.is_float else values - f.subtract.to(dtype), start + index)

    pad(0, f.lead)
    for row in loop(f.rows):
        start, line = f.lead + row * f.width, f.source + row * f.stride
        for index in loop(f.run - lanes, step=lanes):
            convert(line, start, index)
        convert(line, start, f.run - lanes)  # The last vector overlaps the one before.
        pad(start + f.run, minimum(start + f.width, f.total))
    pad(f.lead + f.rows * f.width, f.total)
