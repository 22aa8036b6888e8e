"""The one kernel behind every convolution and matrix product.

A tile of pixels by channels accumulates in registers. Each step multiplies one row of packed
weights by a word or a few of every pixel's window, at an offset from a table. In a depthwise step
each channel has a word of its own, made of its values under several taps.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from microtwin.interpreter.backends.llvm.codegen import amx, ir, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, load_offset, loop, store
from microtwin.interpreter.backends.llvm.lowering import Fields
from microtwin.interpreter.backends.llvm.rescaling import Finish
from microtwin.interpreter.core.fixed_point import INT32_MIN
from microtwin.interpreter.core.primitives import DType

_STEPS_WITHIN_INT32 = 128
"""This many steps, each of 2 products of 16 by 9 bits, cannot overflow an int32."""
_AMX_PIXELS_FINISHED_AT_ONCE = 4
_Part = tuple[Value, list[Value]]
"""A part of a tile: its first pixel, and its sums."""


class Form(NamedTuple):
    """What is fixed at compile time."""

    pixels: int
    channels: int
    words: int
    """Each channel sums in this many lanes, so that few channels fill more registers."""
    depthwise_taps: int
    """If each channel has inputs of its own, how many a step reads. Otherwise 0."""
    pieces: int
    """If depthwise, from how many pixels, `pixel_stride` apart, the channels come."""
    is_only_block: bool
    """Whether the tile has just the output's channels, so that its results are contiguous."""
    data: DType
    """As staged: float32, int16 in pairs or bytes in fours."""
    weights: DType
    has_gaps: bool
    """Whether a float weight of -0 stands for none, and so must not meet an infinity."""
    skips_zeros: bool
    """Whether the steps are those that `list_nonzero` has left in `step_offsets`."""
    wide: bool
    """Whether sums and biases have 64 bits."""
    finish: Finish

    @property
    def group(self) -> int:
        """The weights of a channel in one step."""
        return 4 * self.words // self.data.itemsize

    @property
    def step_bytes(self) -> int:
        """The size of a block's weights for one step."""
        return self.channels * self.group * self.weights.itemsize

    @property
    def uses_amx(self) -> bool:
        return self.pixels == amx.SIDE

    @property
    def lane(self) -> DType:
        return np.dtype(np.float32 if self.data.kind == "f" else np.int32)

    @property
    def registers(self) -> int:
        """The number of registers that hold one pixel's sums."""
        return self.channels * self.words // ir.current_isa().lanes


def _registers(form: Form, address: Value, dtype: DTypeLike, count: int) -> list[Value]:
    return [load(address, dtype, count, register * count) for register in range(form.registers)]


def _inputs(form: Form, taps: list[Value], pixel_stride: Value) -> list[Value]:
    """Return what each register of a pixel multiplies in one step."""
    lanes = ir.current_isa().lanes
    if not form.depthwise_taps:
        words = load(taps[0], form.lane, form.words)
        return [ir.join([words] * (lanes // form.words))] * form.registers
    registers, count = [], lanes * form.group

    def stream(start: Value) -> Value:
        places = (start + pixel_stride * piece for piece in range(form.pieces))
        return ir.join([load(place, form.data, count // form.pieces) for place in places])

    for register in range(form.registers // form.group):
        streams = [stream(tap + 4 * lanes * register) for tap in taps]
        registers += vectors.interleave(streams + streams[-1:] * (form.group - len(taps)))
    return registers


def _accumulate(form: Form, total: Value, inputs: Value, weights: Value) -> Value:
    if form.data == np.int16:
        return vectors.add_pair_products(total, inputs.view(np.int16), weights.to(np.int16))
    if not total.is_float:
        return vectors.add_quad_products(total, inputs.view(np.int8), weights)
    if form.has_gaps:
        inputs = ir.where(weights.view(np.int32) > INT32_MIN, inputs, 0)
    return vectors.multiply_add(inputs, weights, total)


def _write(
    form: Form, totals: list[Value], rows: Value, bounds: list[Value], corner: Value, stride: Value
) -> None:
    """Finish the tile's sums, which lie pixel by pixel. Four registers make one of bytes."""
    width, lanes = form.channels, ir.current_isa().lanes
    run, count = gcd(width, lanes), len(totals) * lanes

    def read(row: int) -> list[Value]:
        return [load(rows, np.int32, run, row * width + start) for start in range(0, width, run)]

    usual = {row: read(row) for row in form.finish.usual_rows}

    def row_from(first: int, row: int) -> Value:
        runs = usual.get(row) or read(row)
        places = (min(place, count - run) for place in range(first, first + 4 * lanes, run))
        return ir.join([runs[place % width // run] for place in places])

    for first in range(0, count, 4 * lanes):
        four = ir.join((totals[first // lanes :] + totals[-1:] * 3)[:4])
        result = form.finish.apply(four, partial(row_from, first), *bounds)
        if form.depthwise_taps:
            order = vectors.interleaved_order(result.lanes, form.group, lanes)
            result = ir.shuffle(result, result, order.argsort())
        piece = gcd(count - first if form.is_only_block else width, 4 * lanes)
        for place, part in zip(range(first, count, piece), ir.split(result, piece), strict=False):
            pixel, channel = (0, place) if form.is_only_block else divmod(place, width)
            store(corner + stride * pixel, part, channel)


def list_nonzero(f: Fields) -> None:
    """List the columns that are not all zero: the offsets of each one's inputs and weights.

    `offsets` has room for `count` pairs, and after them the number that were listed. Both offsets
    are stored, because LLVM spills the kernel's sums if it derives one from the other.
    """
    for index, lanes in vectors.spans(f.count):
        bits = ir.Variable(ir.constant(0, np.uint32, lanes))
        for row in loop(f.rows, at_least_once=True):
            bits.value |= load(f.source, np.uint32, lanes, row * f.count + index)
        store(f.bits, bits.value << 1, index)  # This drops the sign of -0.
    found, pair = ir.Variable(ir.constant(0)), (f.step_bytes << 32) + 4
    for index in loop(f.count):
        store(f.offsets, index * pair, found.value)
        found.value += (load(f.bits, np.uint32, index=index) > 0).to(np.int64)
    store(f.offsets, found.value, f.count)


def multiply(form: Form, f: Fields) -> None:
    """Write the kernel. A block of channels has `steps` rows of weights, a bias and scale rows.

    There must be pixels for a whole tile. The last block may spill into the next pixel, so it goes
    first and the others repair that.
    """
    width, lanes, bias_rows = form.channels, ir.current_isa().lanes, 1 + form.wide
    step_bytes, entries = form.step_bytes, 2 if form.skips_zeros else form.depthwise_taps or 1

    def sums(
        initial: list[Value], starts: list[Value], packed: Value, first: ir.Like, stop: Value
    ) -> list[Value]:
        totals = [[ir.Variable(value) for value in initial] for _ in starts]
        if form.skips_zeros:
            stop = load(f.step_offsets, np.int64, index=f.steps)
        for step in loop(stop, first, at_least_once=not form.skips_zeros):
            taps = [load(f.step_offsets, np.int32, 1, step * entries + i) for i in range(entries)]
            count = lanes * form.group // form.words
            place = taps.pop().to(np.int64) if form.skips_zeros else step * step_bytes
            row = _registers(form, packed + place, form.weights, count)
            for pixel, start in zip(totals, starts, strict=True):
                inputs = _inputs(form, [start + tap.to(np.int64) for tap in taps], f.pixel_stride)
                for total, *operands in zip(pixel, inputs, row, strict=True):
                    total.value = _accumulate(form, total.value, *operands)
        return [total.value for pixel in totals for total in pixel]

    def narrow_sums(table: Value, starts: list[Value], packed: Value) -> list[Value]:
        count = lanes // form.words
        picks = [count if lane % form.words else lane // form.words for lane in range(lanes)]
        biases, zeros = _registers(form, table, form.lane, count), ir.constant(0, form.lane, count)
        initial = [ir.shuffle(bias, zeros, picks) for bias in biases]
        totals = sums(initial, starts, packed, 0, f.steps)
        for _ in range(form.words.bit_length() - 1):
            pairs = (ir.join(totals[first : first + 2]) for first in range(0, len(totals), 2))
            totals = [pair[0::2] + pair[1::2] for pair in pairs]
        if form.lane.kind == "f" and not form.depthwise_taps:
            return [total + 0 for total in totals]  # No -0, whether zeros were skipped or not.
        return totals

    def wide_sums(table: Value, starts: list[Value], packed: Value) -> list[Value]:
        words = (_registers(form, table + 4 * width * row, np.uint32, lanes) for row in (0, 1))
        biases = [
            low.to(np.int64) | high.to(np.int64) << 32 for low, high in zip(*words, strict=True)
        ]
        totals = [ir.Variable(value) for value in biases * len(starts)]
        for first in loop(f.steps, step=_STEPS_WITHIN_INT32):
            stop = vectors.minimum(first + _STEPS_WITHIN_INT32, f.steps)
            zeros = [ir.constant(0, np.int32, lanes)] * form.registers
            for total, part in zip(totals, sums(zeros, starts, packed, first, stop), strict=True):
                total.value += part.to(np.int64)
        return [total.value for total in totals]

    def tile_sums(table: Value, base: Value, first: Value, packed: Value) -> Iterator[_Part]:
        def start(pixel: int) -> Value:
            return base + load_offset(f.pixel_offsets, first + pixel)

        if not form.uses_amx:
            starts = list(map(start, range(form.pixels)))
            yield first, (wide_sums if form.wide else narrow_sums)(table, starts, packed)
            return
        square, count = ir.stack_bytes(amx.SIDE * amx.SUM_ROW_BYTES), _AMX_PIXELS_FINISHED_AT_ONCE
        amx.sum_square(square, table, start(0), f.pixel_stride, packed, f.steps * 4)
        for pixel in loop(amx.SIDE, step=count, at_least_once=True):
            place, rows = first + pixel, load(square, np.int32, count * width, pixel * width)
            yield place, ir.split(rows, lanes)

    with amx.registers() if form.uses_amx else nullcontext():
        for countdown in loop(f.blocks):
            block = f.blocks - 1 - countdown
            base = f.source + load_offset(f.block_offsets, block)
            packed = f.weights + block * f.steps * step_bytes
            table = f.constants + block * (4 * width * (bias_rows + form.finish.row_count))
            rows = table + 4 * width * bias_rows
            for tile in loop(f.pixels, step=form.pixels, at_least_once=True):
                first = vectors.minimum(tile, f.pixels - form.pixels)  # It may overlap the last.
                for pixel, totals in tile_sums(table, base, first, packed):
                    offset = pixel * f.target_stride + block * (width * form.finish.dtype.itemsize)
                    bounds = [f.zero_point, f.low, f.high]
                    _write(form, totals, rows, bounds, f.target + offset, f.target_stride)
