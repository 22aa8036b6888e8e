"""Choosing how the product kernel covers an image. It depends on shapes and types alone."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import amx
from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.codegen.vectors import interleaved_order
from microtwin.interpreter.backends.llvm.staging import Image, Staging
from microtwin.interpreter.core.primitives import DType
from microtwin.schema import Array, Shape

# Tiles as (pixels, registers of channels), by the number of registers that the processor has.
_DENSE_TILES = {
    32: [(4, 4), (5, 4), (3, 4), (7, 3), (4, 3), (8, 2), (7, 2), (4, 2), (8, 1), (1, 8), (1, 4)],
    16: [(6, 2), (5, 2), (4, 2), (4, 3), (3, 3), (8, 1), (1, 8), (1, 4)],
}
_DEPTHWISE_TILES = {
    32: [(4, 4), (3, 4), (8, 2), (8, 1), (1, 4)],
    16: [(2, 4), (6, 2), (4, 2), (8, 1), (1, 4)],
}
_SPLIT_TILES = {  # With the words of a step.
    32: [(8, 1, 2), (8, 2, 2), (6, 3, 2), (4, 5, 2), (1, 4, 4), (1, 8, 4)],
    16: [(6, 2, 2), (1, 4, 4)],
}
_WIDE_TILES = [(4, 1), (2, 2), (1, 2)]
_FOLDS = 1, 2, 4, 8, 16
_MOST_PIECES = 8


class TileShape(NamedTuple):
    pixels: int
    channels: int
    fold: int
    """How many neighbouring pixels count as one, with all their channels, to fill the lanes."""
    words: int
    """The number of lanes in which each channel sums."""


_AMX_TILE = TileShape(amx.SIDE, amx.SIDE, 1, 1)


class Tiling:
    """`weights` is the shape of a Filter's, and `data` the type of the staged image.

    The channels are cut into blocks as wide as the tile. A block sums over steps, each of which
    reads one row of weights. If `plain`, no pixels fold and sums keep their order.
    """

    def __init__(
        self, isa: Isa, image: Image, weights: Shape, data: DType, wide: bool, plain: bool
    ) -> None:
        self.image, self._isa, self._data = image, isa, data
        self._weights, self._group = weights, 4 // data.itemsize
        channels, group_depth = weights[0], weights[3]
        self.depthwise = group_depth == 1 < image.depth == channels
        if self.depthwise:
            overread = self._group > 1 or channels % (4 * isa.lanes) > 0
        else:
            overread = group_depth % self._group > 0
        self.staging = Staging(image, data, overread=overread)
        tiles = self._depthwise_tiles(wide) if self.depthwise else self._dense_tiles(wide, plain)
        fitting = filter(self._fits, tiles)
        self.tile = _AMX_TILE if self._suits_amx() else min(fitting, key=self._cycles)
        self.channels = channels * self.tile.fold
        self.blocks = -(-self.channels // self.tile.channels)
        self.taps_in_a_run = 1
        """The kernel positions that a depthwise step reads, or else that lie side by side."""
        self.inputs: Array | None = None
        """For a grouped filter, [channels, depth of a group]: places among a block's inputs."""
        self.order = np.arange(self.blocks * self.tile.channels) % channels
        """The filter's channel in each lane. Zeros in spare ones would put estimates in doubt."""
        steps, starts = self._depthwise_steps() if self.depthwise else self._dense_steps()
        self.steps = len(steps) if self.depthwise else steps.size
        read = 4 * self.tile.words
        if self.depthwise:
            skipped = (self.pieces - 1) * (image.window.columns.stride - 1) * channels
            read = (self.tile.channels + skipped) * data.itemsize
        self.window_bytes = int(steps.max() + starts[-1]) + read
        self.tables = {
            "pixel_offsets": self.staging.pixel_offsets()[:, :: self.tile.fold].astype(np.int32),
            "step_offsets": steps.astype(np.int32),
            "block_offsets": starts.astype(np.int32),
        }

    @property
    def pieces(self) -> int:
        """The `Form.pieces`. Only with a stride of 1 do the pixels of a fold lie side by side."""
        return self.tile.fold if self.depthwise and self.image.window.columns.stride > 1 else 1

    def tap_columns(self, fold: int) -> int:
        """Return the width of a folded window, from its first pixel's columns to its last one's."""
        columns = self.image.window.columns
        if fold == 1 or self.depthwise:
            return columns.kernel_size
        return columns.effective_kernel_size + (fold - 1) * columns.stride

    def _depthwise_tiles(self, wide: bool) -> Iterator[TileShape]:
        """Yield the candidate tiles. Interleaving inputs fills several registers at once."""
        unit = self._group * self._isa.lanes
        shapes = _WIDE_TILES if wide else _DEPTHWISE_TILES[self._isa.registers]
        for fold, (pixels, registers) in product(_FOLDS, [*shapes, (1, self._group)]):
            width = registers * self._isa.lanes
            gathers = self._weights[0] * fold == width == unit and fold <= _MOST_PIECES
            may_fold = self.staging.nbytes and (self.image.window.columns.stride == 1 or gathers)
            if width % unit == 0 and (fold == 1 or may_fold):
                yield TileShape(pixels, width, fold, 1)

    def _dense_tiles(self, wide: bool, plain: bool) -> Iterator[TileShape]:
        (channels, *_, depth), isa = self._weights, self._isa
        may_vary = depth == self.image.depth and not plain
        folds = _FOLDS if may_vary and channels < isa.lanes else [1]
        shapes = _WIDE_TILES if wide else _DENSE_TILES[isa.registers]
        for fold, (pixels, registers) in product(folds, [*shapes, (1, 1)]):
            yield TileShape(pixels, registers * isa.lanes, fold, 1)
        if wide or not may_vary:
            return
        for pixels, registers, words in _SPLIT_TILES[isa.registers]:
            width = registers * isa.lanes // words
            stays_inside = self.staging.nbytes or depth % (words * self._group) == 0
            # One row of floats is summed in order, since a stack of such rows will be.
            if stays_inside and (width == channels if pixels > 1 else self._data.kind != "f"):
                yield TileShape(pixels, width, 1, words)

    def _suits_amx(self) -> bool:
        """Return whether AMX applies: a register's rows must be whole, and evenly spaced."""
        (channels, rows, columns, depth), window = self._weights, self.image.window
        is_matrix = rows == columns == window.rows.stride == window.columns.stride == 1
        is_matrix &= window.columns.input == window.columns.output
        is_whole = depth == self.image.depth and depth % amx.ROW_BYTES == 0
        is_large = channels > amx.ROWS and self._fits(_AMX_TILE)
        are_bytes = self._data == np.uint8
        return is_matrix and is_whole and is_large and are_bytes and amx.is_usable(self._isa)

    def _fits(self, tile: TileShape) -> bool:
        whole_rows = self.image.window.columns.output % tile.fold == 0
        return whole_rows and tile.pixels * tile.fold <= self.staging.fewest_pixels

    def _cycles(self, tile: TileShape) -> float:
        """Estimate the cycles: each starts two products and two loads, and a product takes four."""
        channels, rows, _, depth = self._weights
        registers, group = tile.channels * tile.words // self._isa.lanes, self._group * tile.words
        sums, columns = tile.pixels * registers, self.tap_columns(tile.fold)
        if self.depthwise:
            steps, loads = -(-rows * columns // group), sums + registers
        else:
            groups = self.image.depth // depth  # A block reads those of all its channels.
            depth *= min(-(-tile.channels * groups // channels), groups)
            steps, loads = rows * -(-columns * depth // group), tile.pixels + registers
        step = max(sums / 2, (loads + 1) / 2, 4) + loads / 16
        tiles = -(-self.staging.most_pixels // (tile.fold * tile.pixels))
        blocks = -(-channels * tile.fold // tile.channels)
        finish = sums * (1 + 1.5 / tile.words)
        return blocks * tiles * (steps * step + finish + tile.pixels + 4)

    def _depthwise_steps(self) -> tuple[Array, Array]:
        """Return the offsets of each step's inputs, and those of each block's first channel."""
        taps, width = self.staging.tap_offsets(), self.tile.channels
        steps = -(-taps.size // self._group)
        self.taps_in_a_run = -(-taps.size // steps)
        order = interleaved_order(self.blocks * width, self._group, self._isa.lanes)
        self.order = order % self._weights[0]
        starts = np.arange(self.blocks) * width * self._data.itemsize
        return np.resize(taps, (steps, self.taps_in_a_run)), starts

    def _dense_steps(self) -> tuple[Array, Array]:
        """Return the offsets of steps and blocks. Neighbours in memory make one run of steps."""
        taps, (depth, starts) = self.staging.tap_offsets(), self._block_inputs()
        if self.tile.fold > 1:
            across = np.arange(self.tap_columns(self.tile.fold)) * self.staging.pixel_bytes
            taps = np.add.outer(taps[:, 0], across)
        for run in (taps.size, taps.shape[1], 1):
            if (np.diff(taps.reshape(-1, run)) == depth * self._data.itemsize).all():
                break
        self.taps_in_a_run = run
        words = np.arange(0, run * depth * self._data.itemsize, 4 * self.tile.words)
        return np.add.outer(taps.ravel()[::run], words), starts * self._data.itemsize

    def _block_inputs(self) -> tuple[int, Array]:
        """Return how many inputs a block reads from its channels' groups, and the first."""
        count, group_depth = self._weights[0], self._weights[3]
        depth, width = self.image.depth, self.tile.channels
        if group_depth == depth:
            return depth, np.zeros(self.blocks, np.int64)
        channels = np.arange(count)
        firsts = channels // (count * group_depth // depth) * group_depth
        span = int((firsts - firsts[::width][channels // width]).max()) + group_depth
        starts = np.minimum(firsts[::width], depth - span)
        self.inputs = (firsts - starts[channels // width])[:, None] + np.arange(group_depth)
        return span, starts


def depthwise_fold(isa: Isa, image: Image) -> int:
    """Return how many pixels of a depthwise layer would fill whole registers."""
    unit = isa.lanes if image.dtype.kind == "f" else isa.lanes * (4 if isa.dot_bytes else 2)
    fold = min(unit // gcd(unit, image.depth), _FOLDS[-1]) if image.depth < unit else 1
    gathers = fold * image.depth == unit and fold <= _MOST_PIECES
    return fold if image.window.columns.stride == 1 or gathers else 1


plan_tiling = lru_cache(maxsize=256)(Tiling)
