"""Pools, and reductions along axes: both fold a table of taps, for a vector of channels at once."""

from collections.abc import Callable
from math import prod
from typing import Literal

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    Variable,
    load,
    loop,
    store,
    where,
)
from microtwin.interpreter.backends.llvm.filters import Filter
from microtwin.interpreter.backends.llvm.lowering import (
    Lowering,
    lowers,
    present,
    require,
    require_modest,
)
from microtwin.interpreter.backends.llvm.product import PackedFilter
from microtwin.interpreter.backends.llvm.rescaling import (
    Method,
    narrow,
    plan_stage,
    stage_fields,
    uniform,
)
from microtwin.interpreter.backends.llvm.staging import Image, Staging, matrix
from microtwin.interpreter.ops.common.movement import affine
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.interpreter.ops.pooling import Pool
from microtwin.interpreter.ops.reduction import Reduction
from microtwin.schema import Array, Op

Fold = Literal["sum", "average", "maximum"]

_TYPES = ("float32", "int8", "uint8", "int16")
_MOST_POOL_STEPS = 1 << 29
"""Beyond this the fallback, which folds one axis at a time, is faster."""


@lowers(Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D)
def pool(lowering: Lowering) -> None:
    params: Pool = lowering.node.params
    data, stage = lowering.node.input(0), params.stage
    largest = lowering.node.operator.opcode == Op.MAX_POOL_2D
    neutral, depth = stage.low if largest else 0, data.shape[3]
    require(data.size)
    image = Image(data.dtype, data.shape[0], depth, params.window.simplified())
    staging = Staging(image, data.dtype, overread=False)
    buffer = lowering.working(staging.nbytes)
    taps, pixel_bytes = staging.tap_offsets(), staging.pixel_bytes
    require(data.type == "float32" or taps.size < 2**15)  # Sums stay within int32.
    require(taps.size * lowering.node.output.size <= _MOST_POOL_STEPS)
    pixel_offsets = lowering.constant(staging.pixel_offsets(), np.int32)
    tap_offsets = lowering.constant(taps, np.int32)
    counts = lowering.constant(params.counts, np.int32)
    for band in staging.bands():
        staged = staging.stage(lowering, lowering.input(), band, buffer, fill=neutral)
        lowering.call(
            _fold,
            "maximum" if largest else "average",
            data.dtype,
            "none",
            *_tile(lowering, band.pixels, depth),
            source=staged.cut(0, staging.last_start(band) + int(taps.max()) + pixel_bytes),
            target=lowering.output().cut(band.first_pixel * pixel_bytes, band.pixels * pixel_bytes),
            pixels=band.pixels,
            pixel_offsets=pixel_offsets,
            taps=taps.size,
            tap_offsets=tap_offsets,
            depth=depth,
            initial=float(neutral),
            counts=counts.cut(4 * (band.first_pixel % params.counts.size), 4 * band.pixels),
            rows=0,
            **stage_fields(stage, data.dtype),
        )


def _offsets(extents: list[int], strides: list[int]) -> Array:
    require_modest(8 * prod(extents))
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(extents, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * stride).reshape(-1)
    return offsets


@lowers(Op.MEAN, Op.SUM, Op.REDUCE_MAX)
def reduce(lowering: Lowering) -> None:
    node, data = lowering.node, lowering.node.input(0)
    params: Reduction = node.params
    axes, shape, real = present(params.axes.known), data.shape, data.type == "float32"
    require(axes and data.type in _TYPES and 0 < data.nbytes < 2**31)
    kept = [axis for axis in range(axes[-1]) if axis not in axes]
    strides = [prod(shape[axis + 1 :]) * data.dtype.itemsize for axis in range(len(shape))]
    pixels, taps = (
        _offsets([shape[axis] for axis in group], [strides[axis] for axis in group])
        for group in (kept, axes)
    )
    depth = prod(shape[axes[-1] + 1 :])
    require(pixels.size * depth == node.output.size)
    fold: Fold = "average" if real and node.operator.opcode == Op.MEAN else "sum"
    stage, initial = params.stage or OutputStage(-np.inf, np.inf), 0.0
    if node.operator.opcode == Op.REDUCE_MAX:
        require(affine(data) == affine(node.output))
        bounds = np.finfo(data.dtype) if real else np.iinfo(data.dtype)
        fold, initial = "maximum", float(bounds.min)
        stage = stage if real else OutputStage(bounds.min, bounds.max)
    elif not real:
        require(params.stage and taps.size << 8 * data.dtype.itemsize < 2**31)
        initial = -float(node.quantization(data)[1] * taps.size)
        if depth == 1 < pixels.size and axes[0] == len(kept):
            # Along the last axes there are no channels to fill the lanes, but this is a product.
            ones, bias = np.ones((1, 1, 1, taps.size), np.int8), np.array([int(initial)])
            filter = Filter(ones, bias, stage, data.dtype, input_zero_point=0, wide=False)
            image = matrix(data.dtype, pixels.size, taps.size)
            PackedFilter(lowering, image, filter).apply(lowering.input(), lowering.output())
            return
    rescaling = plan_stage(stage)
    lowering.call(
        _fold,
        fold,
        data.dtype,
        rescaling.method,
        *_tile(lowering, pixels.size, depth),
        source=lowering.input().cut(0, int(pixels[-1] + taps[-1]) + depth * data.dtype.itemsize),
        target=lowering.output(),
        pixels=pixels.size,
        pixel_offsets=lowering.constant(pixels, np.int32),
        taps=taps.size,
        tap_offsets=lowering.constant(taps, np.int32),
        depth=depth,
        initial=initial,
        counts=lowering.constant(np.full(pixels.size, taps.size), np.int32),
        rows=lowering.constant(rescaling.rows),
        **stage_fields(stage, data.dtype),
    )


def _tile(lowering: Lowering, pixels: int, depth: int) -> tuple[int, int]:
    """The pixels and the channels to fold at once."""
    lanes = min(1 << depth.bit_length() - 1, 4 * lowering.isa.lanes)
    return 4 if pixels >= 4 and lanes <= 2 * lowering.isa.lanes else 1, lanes


def _average(total: Value, count: Value) -> Value:
    """Integer ties go away from zero. float64 divides int32 exactly enough to truncate."""
    if total.is_float:
        return total / count.to(np.float32)
    nudged = total + where(total < 0, -(count >> 1), count >> 1)
    return (nudged.to(np.float64) / count.to(np.float64)).to(np.int32)


def _fold(
    fold: Fold,
    dtype: DType,
    method: Method,
    at_once: int,
    lanes: int,
    *,
    source: Value,
    target: Value,
    pixels: Value,
    pixel_offsets: Value,
    taps: Value,
    tap_offsets: Value,
    depth: Value,
    initial: Value,
    counts: Value,
    rows: Value,
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    kind = dtype if fold == "maximum" or dtype.kind == "f" else np.dtype(np.int32)
    combine: Callable[[Value, Value], Value] = (
        vectors.maximum if fold == "maximum" else Value.__add__
    )
    start = initial.to(kind if kind.kind == "f" else np.int64).to(kind)
    rescale = uniform(method, rows)

    def finished(total: Value, pixel: Value) -> Value:
        if fold == "maximum":
            return vectors.minimum(total, high.to(dtype))
        if fold == "average":
            total = _average(total, load(counts, np.int32, index=pixel))
        return narrow(rescale(total), dtype, zero_point, low, high)

    # The last tile of either axis may overlap the one before.
    for first in loop(pixels, step=at_once):
        group = [vectors.minimum(first, pixels - at_once) + pixel for pixel in range(at_once)]
        windows = [source + load(pixel_offsets, np.int32, index=i).to(np.int64) for i in group]
        for channel in loop(depth, step=lanes):
            index = vectors.minimum(channel, depth - lanes)
            totals = [Variable(start.splat(lanes)) for _ in group]
            for tap in loop(taps):
                offset = load(tap_offsets, np.int32, index=tap).to(np.int64)
                for total, window in zip(totals, windows, strict=True):
                    values = load(window + offset, dtype, lanes, index)
                    total.value = combine(total.value, values.to(kind))
            for total, pixel in zip(totals, group, strict=True):
                store(target, finished(total.value, pixel), pixel * depth + index)
