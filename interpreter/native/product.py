"""Packing weights for the product kernel, and calling it over an image."""

import numpy as np

from microtwin.interpreter.native.codegen.ir import DType
from microtwin.interpreter.native.codegen.isa import Isa
from microtwin.interpreter.native.copying import copy
from microtwin.interpreter.native.filters import Filter
from microtwin.interpreter.native.lowering import (
    Lowering,
    Region,
    require,
    require_modest,
    round_up,
)
from microtwin.interpreter.native.product_kernel import Form, multiply
from microtwin.interpreter.native.rescaling import plan_stage, stage_fields
from microtwin.interpreter.native.staging import SLACK, Image, Staging
from microtwin.schema.tensor import Array

FLOAT32, INT8, UINT8, INT16, INT32 = map(np.dtype, ("float32", "int8", "uint8", "int16", "int32"))

_EXACT_IN_FLOAT32 = 2**24


class Product:
    """A filter, packed for images like this one."""

    def __init__(self, lowering: Lowering, image: Image, filter: Filter) -> None:
        self._lowering, self._filter = lowering, filter
        self._channels = len(filter.weights)
        rescaling = plan_stage(filter.stage)
        self._pixels = image.window.rows.output * image.window.columns.output
        require(self._pixels and image.batches and filter.weights.size)
        depthwise = filter.weights.shape[3] == 1 < image.depth == self._channels
        data = _data_type(lowering.isa, image.dtype, filter, depthwise)
        pixels, width = _tile(lowering.isa, self._pixels, self._channels, depthwise, filter.wide)
        # With one pixel each weight is read once, and memory sets the pace.
        narrow = data == INT16 and pixels == 1 and _fits_bytes(filter)
        weight_type = INT8 if narrow or data == UINT8 else data
        self._form = Form(
            pixels,
            width,
            data,
            weight_type,
            depthwise,
            filter.wide,
            rescaling.method,
            filter.output,
        )
        self._blocks = -(-self._channels // width)
        # Bytes are made unsigned instead of centred, and the bias makes up for it.
        surplus = filter.input_zero_point - np.iinfo(image.dtype).min if data == UINT8 else 0
        self._staging = Staging(
            lowering,
            image,
            INT32 if depthwise and data == INT16 else data,
            subtract=filter.input_zero_point - surplus,
            fill=surplus,
            overread=data != FLOAT32 or (depthwise and self._channels % width > 0),
        )
        bias = filter.bias
        if surplus:
            bias = bias - surplus * filter.weights.sum(axis=(1, 2, 3), dtype=np.int64)
        packed, steps, starts = self._pack_depthwise() if depthwise else self._pack(image.depth)
        self._window_bytes = int(steps.max() + starts.max()) + 4 * (width if depthwise else 1)
        self.weights = lowering.constant(packed, weight_type)
        """[blocks, steps, channels of a block, group]."""
        self._fields: dict[str, Region | float] = {
            "pixel_offsets": lowering.constant(self._staging.pixel_offsets(), np.int32),
            "target_stride": self._channels * filter.output.itemsize,
            "steps": steps.size,
            "step_offsets": lowering.constant(steps, np.int32),
            "blocks": self._blocks,
            "block_offsets": lowering.constant(starts, np.int32),
            "constants": lowering.constant(self._constants(bias, rescaling.rows)),
            **stage_fields(filter.stage, filter.output),
        }
        self._spill = (-self._channels % width) * filter.output.itemsize
        band_bytes = self._staging.band_pixels * self._channels * filter.output.itemsize
        self._spare = lowering.working(band_bytes + SLACK if self._spill else 0)

    def apply(self, source: Region, target: Region, weights: Region | None = None) -> None:
        """Write [pixels, channels] to the start of `target`, and perhaps rubbish to its rest."""
        pixel_bytes = self._channels * self._filter.output.itemsize
        for band in self._staging.bands(source, self._window_bytes):
            start, nbytes = band.first_pixel * pixel_bytes, band.pixels * pixel_bytes
            fits = start + nbytes + self._spill <= target.size
            self._lowering.call(
                multiply,
                self._form,
                source=band.staged,
                target=(target if fits else self._spare).cut(start * fits, nbytes + self._spill),
                pixels=band.pixels,
                weights=(weights or self.weights).cut(0, self.weights.size),
                **self._fields,
            )
            if not fits:
                copy(self._lowering, target.cut(start, nbytes), self._spare.cut(0, nbytes))

    def packed_order(self, numbers: Array) -> Array:
        """A [channels, depth] matrix of element numbers, packed as weights are, with -1 in gaps."""
        group = self._form.group
        whole_steps = np.pad(numbers + 1, ((0, 0), (0, -numbers.shape[1] % group)))
        blocks = self._in_blocks(whole_steps.reshape(self._channels, -1, group))
        return np.asarray(blocks.swapaxes(1, 2) - 1)

    def _in_blocks(self, values: Array) -> Array:
        """[channels, ...] to [blocks, channels of a block, ...]."""
        width = self._form.channels
        require_modest(values[0].nbytes * self._blocks * width)
        padded = np.zeros((self._blocks * width, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded.reshape(self._blocks, width, *values.shape[1:])

    def _constants(self, bias: Array, rows: Array) -> Array:
        form = self._form
        bias = bias.astype(np.int64 if form.wide else FLOAT32 if form.output == FLOAT32 else INT32)
        table = self._in_blocks(np.broadcast_to(rows, (len(rows), self._channels)).T)
        table = table.swapaxes(1, 2).reshape(self._blocks, len(rows) * form.channels)
        return np.hstack([self._in_blocks(bias).view(np.int32), table])

    def _pack_depthwise(self) -> tuple[Array, Array, Array]:
        """An integer input fills the low half of its lane, so the pair's second weight is zero."""
        weights = self._in_blocks(self._filter.weights.reshape(self._channels, -1)).swapaxes(1, 2)
        packed = np.zeros((*weights.shape, self._form.group), self._form.weights)
        packed[..., 0] = weights
        starts = np.arange(self._blocks) * 4 * self._form.channels
        return packed, self._staging.tap_offsets(), starts

    def _pack(self, depth: int) -> tuple[Array, Array, Array]:
        """The weights, the offset of each step, and that of each block's first input channel."""
        form, staging = self._form, self._staging
        weights, starts = self._ungroup(depth)
        taps = staging.tap_offsets().ravel()
        # Taps that follow each other in memory make one run, so that few steps are part empty.
        adjacent = np.diff(taps) == weights.shape[3] * form.data.itemsize
        joined = len(taps) if adjacent.all() else weights.shape[2] if adjacent[0] else 1
        joined = joined if adjacent[np.arange(len(adjacent)) % joined < joined - 1].all() else 1
        runs = self._in_blocks(weights.reshape(self._channels, len(taps) // joined, -1))
        length = round_up(runs.shape[3], form.group)
        require_modest(runs[..., 0].size * length * form.weights.itemsize)
        packed = np.zeros((*runs.shape[:3], length), form.weights)
        packed[..., : runs.shape[3]] = runs
        packed = packed.reshape(self._blocks, form.channels, -1, form.group).swapaxes(1, 2)
        steps = np.add.outer(taps[::joined], 4 * np.arange(length // form.group))
        return packed, steps, starts * form.data.itemsize

    def _ungroup(self, depth: int) -> tuple[Array, Array]:
        """A block reads the inputs of all its channels' groups, with zeros for the foreign ones."""
        weights, width = self._filter.weights, self._form.channels
        group_depth = weights.shape[3]
        if group_depth == depth:
            return weights, np.zeros(self._blocks, np.int64)
        channels = np.arange(self._channels)
        firsts = channels // (self._channels * group_depth // depth) * group_depth
        span = int((firsts - firsts[::width][channels // width]).max()) + group_depth
        starts = np.minimum(firsts[::width], depth - span)
        require_modest(weights.nbytes // group_depth * span)
        spread = np.zeros((*weights.shape[:3], span), weights.dtype)
        places = (firsts - starts[channels // width])[:, None] + np.arange(group_depth)
        np.put_along_axis(spread, places[:, None, None], weights, axis=3)
        return spread, starts


def _fits(values: Array, dtype: DType) -> bool:
    return bool(np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max)


def _fits_bytes(filter: Filter) -> bool:
    return not filter.late and _fits(filter.weights, INT8)


def _data_type(isa: Isa, source: DType, filter: Filter, depthwise: bool) -> DType:
    """The fastest type in which every sum is exact."""
    if source == FLOAT32:
        require(filter.weights.dtype == filter.output == FLOAT32)
        return FLOAT32
    require(source in (INT8, UINT8) or (source == INT16 and not filter.input_zero_point))
    require(filter.weights.dtype.kind == "i" and filter.output.kind in "iu")
    require(_fits(filter.weights, INT16))
    require(not filter.wide or np.abs(filter.weights, dtype=INT32).max() < 256)
    if source.itemsize == 1 and not filter.wide:
        if depthwise:
            largest = 255 * np.abs(filter.weights, dtype=INT32).sum(axis=(1, 2, 3)).max()
            return FLOAT32 if largest < _EXACT_IN_FLOAT32 else INT16
        if isa.byte_products and _fits_bytes(filter):
            return UINT8
    return INT16


def _tile(isa: Isa, pixels: int, channels: int, depthwise: bool, wide: bool) -> tuple[int, int]:
    """The pixels and channels of the tile that needs the fewest cycles, by a rough count."""
    shapes = [(8, 1), (4, 2), (1, 1), (1, 4)]
    if wide:
        shapes = [(4, 1), (1, 2)]
    elif not depthwise:
        shapes += [(6, isa.registers // 8)]

    def cycles(shape: tuple[int, int]) -> float:
        rows, registers = shape
        tiles = -(-pixels // rows) * -(-channels // (registers * isa.lanes))
        products = rows * registers
        loads = 1 + registers + (products if depthwise else rows)
        return tiles * (max(products, loads) + 0.2 * loads + 1)

    rows, registers = min(shapes, key=cycles)
    return rows, registers * isa.lanes
