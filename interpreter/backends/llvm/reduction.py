"""Pools, reductions and normalisations.

A pool and a reduction both fold a table of offsets, for a vector of channels at once.
"""

import operator
from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import require, require_modest
from microtwin.interpreter.backends.llvm.codegen import ir, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, load_offset, loop, store
from microtwin.interpreter.backends.llvm.expressions import Emitter, Formula, lower_expression
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.llvm.product import Filter, PackedFilter
from microtwin.interpreter.backends.llvm.staging import Image, Staging, matrix
from microtwin.interpreter.core.primitives import INT32, DType, Normalize, Pool, Reduce, operand
from microtwin.schema import Array, integer_range

_MOST_POOL_STEPS = 1 << 29
"""Beyond this the fallback, which folds one axis at a time, is faster."""
_FOLDS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": vectors.maximum,
    "min": vectors.minimum,
}


@lowers(Pool)
def pool(lowering: NativeLowering, op: Pool) -> None:
    data, largest = lowering.node.input(0), op.operation == "max"
    neutral, depth = op.requantization.low if largest else 0, data.shape[3]
    require(data.size and op.operation != "l2")
    image = Image(data.dtype, data.shape[0], depth, op.window.simplified())
    staging = Staging(image, data.dtype, overread=False)
    buffer = lowering.working(staging.nbytes)
    taps, pixel_bytes = staging.tap_offsets(), staging.pixel_bytes
    require(data.type == "float32" or taps.size < 2**15)  # Sums stay within int32.
    require(taps.size * lowering.node.output.size <= _MOST_POOL_STEPS)
    pixel_offsets = lowering.constant(staging.pixel_offsets(), np.int32)
    tap_offsets, counts = (lowering.constant(x, np.int32) for x in (taps, op.counts()))
    kind = data.dtype if largest or data.type == "float32" else INT32
    result = op.result(operand(0, kind), operand(1, INT32), data.dtype)
    formula, constants = lower_expression(lowering, result)
    for band in staging.bands():
        staged = staging.stage(lowering, lowering.input(), band, buffer, fill=neutral)
        lowering.call(
            _fold,
            *("max" if largest else "sum", data.dtype, kind, formula),
            *_tile(lowering, band.pixels, depth),
            source=staged.cut(0, staging.last_start(band) + int(taps.max()) + pixel_bytes),
            target=lowering.output().cut(band.first_pixel * pixel_bytes, band.pixels * pixel_bytes),
            pixels=band.pixels,
            pixel_offsets=pixel_offsets,
            taps=taps.size,
            tap_offsets=tap_offsets,
            depth=depth,
            initial=float(neutral),
            counts=counts.cut(4 * band.first_pixel % counts.size, 4 * band.pixels),
            constants=constants,
        )


def _offsets(extents: list[int], strides: list[int]) -> Array:
    require_modest(8 * prod(extents))
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(extents, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * stride).reshape(-1)
    return offsets


@lowers(Reduce)
def reduce(lowering: NativeLowering, op: Reduce) -> None:
    node, data, axes, kind = lowering.node, lowering.node.input(0), op.axes, op.term.dtype
    require(axes and op.operation in _FOLDS and 0 < data.nbytes < 2**31)
    is_cast = all(x.operation in ("input", "cast") for x in op.term.nodes())
    require(is_cast and kind.kind != "b" and kind.itemsize <= 4)
    shape, kept = data.shape, [axis for axis in range(axes[-1]) if axis not in axes]
    strides = [prod(shape[axis + 1 :]) * data.dtype.itemsize for axis in range(len(shape))]
    pixels, taps = (
        _offsets([shape[axis] for axis in group], [strides[axis] for axis in group])
        for group in (kept, axes)
    )
    depth = prod(shape[axes[-1] + 1 :])
    require(pixels.size * depth == node.output.size)
    is_quantized_sum = op.result.operation == "requantize" and op.operation == "sum"
    if is_quantized_sum and depth == 1 < pixels.size and axes[0] == len(kept):
        # Along the last axes there are no channels to fill the lanes, but this is a product.
        ones, bias = np.ones((1, 1, 1, taps.size), np.int8), np.array([int(op.initial)])
        filter = Filter(ones, bias, op.result.value, data.dtype, input_zero_point=0, wide=False)
        image = matrix(data.dtype, pixels.size, taps.size)
        PackedFilter(lowering, image, filter).apply(lowering.input(), lowering.output())
        return
    formula, constants = lower_expression(lowering, op.result)
    lowering.call(
        _fold,
        *(op.operation, data.dtype, kind, formula),
        *_tile(lowering, pixels.size, depth),
        source=lowering.input().cut(0, int(pixels[-1] + taps[-1]) + depth * data.dtype.itemsize),
        target=lowering.output(),
        pixels=pixels.size,
        pixel_offsets=lowering.constant(pixels, np.int32),
        taps=taps.size,
        tap_offsets=lowering.constant(taps, np.int32),
        depth=depth,
        initial=float(op.initial),
        counts=lowering.constant(np.full(pixels.size, taps.size), np.int32),
        constants=constants,
    )


def _tile(lowering: NativeLowering, pixels: int, depth: int) -> tuple[int, int]:
    """Return the pixels and the channels to fold at once."""
    lanes = min(1 << depth.bit_length() - 1, 4 * lowering.isa.lanes)
    return 4 if pixels >= 4 and lanes <= 2 * lowering.isa.lanes else 1, lanes


def _fold(
    fold: str, dtype: DType, kind: DType, formula: Formula, at_once: int, lanes: int, f: Fields
) -> None:
    start = f.initial.to(kind if kind.kind == "f" else np.int64).to(kind)
    finish = Emitter(formula, f.constants)
    # The last tile of either axis may overlap the one before.
    for first in loop(f.pixels, step=at_once):
        group = [vectors.minimum(first, f.pixels - at_once) + pixel for pixel in range(at_once)]
        windows = [f.source + load_offset(f.pixel_offsets, i) for i in group]
        for channel in loop(f.depth, step=lanes):
            index = vectors.minimum(channel, f.depth - lanes)
            totals = [ir.Variable(start.splat(lanes)) for _ in group]
            for tap in loop(f.taps):
                offset = load_offset(f.tap_offsets, tap)
                for total, window in zip(totals, windows, strict=True):
                    values = load(window + offset, dtype, lanes, index)
                    total.value = _FOLDS[fold](total.value, values.to(kind))
            for total, pixel in zip(totals, group, strict=True):
                count = load(f.counts, np.int32, index=pixel)
                store(f.target, finish(total.value, count), pixel * f.depth + index)


@lowers(Normalize)
def normalize(lowering: NativeLowering, op: Normalize) -> None:
    data = lowering.node.input(0)
    require(data.size and op.shapes == (data.shape,) and op.axis == -1)
    formula, constants = lower_expression(lowering, op.expression)
    require(sum(x.operation == "sum" for x in formula) <= 1)
    lowering.call(
        _normalize,
        data.dtype,
        formula,
        source=lowering.input(),
        target=lowering.output(),
        saved=lowering.working(8 * data.shape[-1]),
        rows=data.size // data.shape[-1],
        length=data.shape[-1],
        constants=constants,
    )


def _normalize(dtype: DType, formula: Formula, f: Fields) -> None:
    """Write a pass over the row for each reduction. The last one reuses the sum's exponentials."""
    emit, kept, varying = Emitter(formula, f.constants), list[int](), set[int]()

    def elements(row: Value, width: int) -> Iterator[tuple[Value, list[Value], dict[int, Value]]]:
        for index, lanes in ir.strips(f.length, width):
            given = {slot: load(f.saved, formula[slot].dtype, lanes, index) for slot in kept}
            yield index, [load(f.source, dtype, lanes, row * f.length + index)], given

    for row in loop(f.rows):
        for slot, (operation, kind, operands, *_) in enumerate(formula):
            if operation == "largest":
                lowest = -np.inf if kind.kind == "f" else integer_range(kind)[0]
                total = ir.Variable(ir.constant(lowest, kind))
                for _, inputs, given in elements(row, 16):
                    values = vectors.maximum(lowest, emit.value(operands[0], inputs, given))
                    found = vectors.fold_lanes(values, vectors.maximum)
                    total.value = vectors.maximum(total.value, found)
                emit.known[slot] = total.value
            elif operation == "sum":
                costly = [x for x in sorted(varying) if formula[x].operation in ("exp", "lookup")]
                total = ir.Variable(ir.constant(0, kind))
                for index, inputs, given in elements(row, 8):
                    for last in costly[-1:]:
                        given[last] = emit.value(last, inputs)
                        store(f.saved, given[last], index)
                    terms = emit.value(operands[0], inputs, given)
                    terms = terms if terms.is_float else vectors.fold_lanes(terms, operator.add)
                    total.value = sum(ir.split(terms, 1), total.value)
                emit.known[slot] = total.value
                kept += costly[-1:]
            elif operation == "input" or not varying.isdisjoint(operands):
                varying.add(slot)
            else:
                emit.known[slot] = emit.value(slot, [])
        for index, inputs, given in elements(row, 8):
            store(f.target, emit.value(len(formula) - 1, inputs, given), row * f.length + index)
