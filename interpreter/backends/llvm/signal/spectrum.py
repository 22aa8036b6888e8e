"""SignalWindow, SignalFftAutoScale and SignalEnergy."""

import operator

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    Value,
    Variable,
    constant,
    load,
    loop,
    store,
    strips,
    when,
    where,
)
from microtwin.interpreter.backends.llvm.lowering import Lowering
from microtwin.interpreter.backends.llvm.signal.operands import leading_zeros, lowers_custom
from microtwin.interpreter.ops.signal.spectrum import Energy, FftAutoScale, Window

_SAMPLES_AT_ONCE = 32


@lowers_custom(Window)
def window(lowering: Lowering, kernel: Window) -> None:
    lowering.call(
        _window,
        source=lowering.input(),
        weights=lowering.input(1),
        target=lowering.output(),
        count=lowering.node.output.size,
        length=lowering.node.input(1).size,
        shift=kernel.shift,
    )


def _window(
    *, source: Value, weights: Value, target: Value, count: Value, length: Value, shift: Value
) -> None:
    for first in loop(count, step=length):
        for index, lanes in vectors.spans(length):
            samples = load(source, np.int16, lanes, first + index).to(np.int32)
            products = samples * load(weights, np.int16, lanes, index).to(np.int32)
            store(target, vectors.saturate(products >> shift.to(np.int32), np.int16), first + index)


@lowers_custom(FftAutoScale)
def auto_scale(lowering: Lowering, kernel: FftAutoScale) -> None:
    lowering.call(
        _auto_scale,
        source=lowering.input(),
        target=lowering.output(),
        chosen=lowering.output(1),
        count=lowering.node.output.size,
    )


def _auto_scale(*, source: Value, target: Value, chosen: Value, count: Value) -> None:
    magnitudes = Variable(constant(0, np.int16, _SAMPLES_AT_ONCE))
    for index, lanes in strips(count, _SAMPLES_AT_ONCE):
        samples = load(source, np.int16, lanes, index)
        magnitudes.value |= where(samples < 0, -samples, samples)
    # Only the peak's highest bit counts. It is the sign only after a sample of -32768.
    peak = Variable(vectors.fold_lanes(magnitudes.value, operator.or_).to(np.int32))
    with when(peak.value < 0):
        peak.value = constant(0, np.int32)
        for index in loop(count):
            sample, before = load(source, np.int16, index=index).to(np.int32), peak.value
            wrapped = vectors.maximum(before, -sample).to(np.int16).to(np.int32)
            peak.value = where(sample > before, sample, wrapped)
    shift = where(peak.value > 0, leading_zeros(peak.value.to(np.uint32)) - 17, 0)
    for index, lanes in strips(count, _SAMPLES_AT_ONCE):
        store(target, load(source, np.int16, lanes, index) << shift.to(np.int16), index)
    store(chosen, shift)


@lowers_custom(Energy)
def energy(lowering: Lowering, kernel: Energy) -> None:
    lowering.call(
        _energy,
        source=lowering.input().cut(0, 4 * kernel.end),
        target=lowering.output(),
        count=lowering.node.output.size,
        start=kernel.start,
        bins=kernel.end - kernel.start,
    )


def _energy(*, source: Value, target: Value, count: Value, start: Value, bins: Value) -> None:
    for index, lanes in vectors.spans(count):
        store(target, constant(0, np.int32, lanes), index)
    for index, lanes in vectors.spans(bins):
        pairs = load(source, np.int16, 2 * lanes, (start + index) * 2)
        squares = vectors.add_pair_products(constant(0, np.int32, lanes), pairs, pairs)
        store(target, squares, start + index)
