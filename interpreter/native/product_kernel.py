"""The one kernel behind every convolution and matrix product.

A tile of pixels by channels accumulates in registers. Each step reads 4 bytes of every pixel's
window, at an offset from a table, and one row of packed weights.
"""

from typing import NamedTuple

import numpy as np

from microtwin.interpreter.native.codegen import vectors
from microtwin.interpreter.native.codegen.ir import (
    DType,
    Value,
    Variable,
    constant,
    load,
    loop,
    store,
)
from microtwin.interpreter.native.rescaling import Method, narrow, rescale, row_count

_STEPS_WITHIN_INT32 = 128
"""Of 2 products of 16 by 9 bits."""


class Form(NamedTuple):
    """What is fixed at compile time."""

    pixels: int
    channels: int
    data: DType
    """As staged: float32, int16 in pairs or uint8 in fours."""
    weights: DType
    depthwise: bool
    """Whether each channel reads 4 bytes of its own."""
    wide: bool
    """Whether sums and biases have 64 bits."""
    method: Method
    output: DType

    @property
    def group(self) -> int:
        """The weights of a channel in one step."""
        return 4 // self.data.itemsize


def _accumulate(total: Value, word: Value, weights: Value) -> Value:
    if total.is_float:
        return vectors.multiply_add(word, weights, total)
    word = word.splat(total.lanes)
    if weights.dtype == np.int16:
        return vectors.add_pair_products(total, word.view(np.int16), weights)
    return vectors.add_quad_products(total, word.view(np.uint8), weights)


def multiply(
    form: Form,
    *,
    source: Value,
    target: Value,
    pixels: Value,
    pixel_offsets: Value,
    target_stride: Value,
    steps: Value,
    step_offsets: Value,
    blocks: Value,
    block_offsets: Value,
    weights: Value,
    constants: Value,
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    """A block of `form.channels` has `steps` rows of weights, a bias and the rescaling's rows.

    The last block may spill into the next pixel, so it goes first and the others repair that.
    """
    width, last = form.channels, pixels - 1
    lane = np.dtype(np.float32 if form.data.kind == "f" else np.int32)
    bias_type = np.dtype(np.int64 if form.wide else np.float32 if low.is_float else np.int32)
    bias_rows, step_weights = bias_type.itemsize // 4, width * form.group

    def sums(starts: list[Value], packed: Value, first: Value | int, stop: Value) -> list[Value]:
        totals = [Variable(constant(0, lane, width)) for _ in starts]
        for step in loop(stop, first):
            offset = load(step_offsets, np.int32, index=step).to(np.int64)
            row = load(packed, form.weights, step_weights, step * step_weights)
            row = row.to(np.int16) if form.data == np.int16 else row
            for total, start in zip(totals, starts, strict=True):
                word = load(start + offset, lane, width if form.depthwise else 1)
                total.value = _accumulate(total.value, word, row)
        return [total.value for total in totals]

    def wide_sums(starts: list[Value], packed: Value) -> list[Value]:
        totals = [Variable(constant(0, np.int64, width)) for _ in starts]
        for first in loop(steps, step=_STEPS_WITHIN_INT32):
            parts = sums(starts, packed, first, vectors.minimum(first + _STEPS_WITHIN_INT32, steps))
            for total, part in zip(totals, parts, strict=True):
                total.value += part.to(np.int64)
        return [total.value for total in totals]

    def tile(block: Value, first: Value) -> None:
        # Past the end, the last pixel is computed again.
        indices = [vectors.minimum(first + pixel, last) for pixel in range(form.pixels)]
        base = source + load(block_offsets, np.int32, index=block).to(np.int64)
        starts = [base + load(pixel_offsets, np.int32, index=i).to(np.int64) for i in indices]
        packed = weights + block * steps * (step_weights * form.weights.itemsize)
        totals = wide_sums(starts, packed) if form.wide else sums(starts, packed, 0, steps)
        table = constants + block * (4 * width * (bias_rows + row_count(form.method)))
        bias = load(table, bias_type, width)
        rows = [
            load(table, np.int32, width, (bias_rows + row) * width)
            for row in range(row_count(form.method))
        ]
        for index, total in zip(indices, totals, strict=True):
            scaled = rescale(form.method, total.to(bias_type) + bias, rows.__getitem__)
            result = narrow(scaled, form.output, zero_point, low, high)
            store(target + index * target_stride, result, block * width)

    if form.depthwise:  # Weights are few, and the image is best read once, in order.
        for first in loop(pixels, step=form.pixels):
            for block in loop(blocks):
                tile(blocks - 1 - block, first)
    else:
        for block in loop(blocks):
            for first in loop(pixels, step=form.pixels):
                tile(blocks - 1 - block, first)
