"""From a spectrum's energies to features. The fallback's classes explain the arithmetic."""

import operator

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    Value,
    Variable,
    constant,
    join,
    load,
    loop,
    split,
    store,
    strips,
    where,
)
from microtwin.interpreter.backends.llvm.lowering import Lowering, present, require, require_modest
from microtwin.interpreter.backends.llvm.signal.operands import leading_zeros, lowers_custom
from microtwin.interpreter.ops.signal import filter_bank as fallback
from microtwin.interpreter.ops.signal.spectrum import FftAutoScale

_CHANNELS_AT_ONCE = 8
_FULL_GAIN_TABLE = 125
"""Enough for a noise of any size."""


def _gather(table: Value, dtype: type[np.integer], indices: Value) -> Value:
    return join([load(table, dtype, index=index.to(np.int64)) for index in split(indices, 1)])


def _normalised(values: Value, bits: int) -> tuple[Value, Value]:
    """The bit length of positive values, and the `bits` bits that follow the highest."""
    zeros = leading_zeros(values)
    return -zeros + 32, (values << zeros << 1) >> (32 - bits)


@lowers_custom(fallback.FilterBank)
def bands(lowering: Lowering, kernel: fallback.FilterBank) -> None:
    """A channel's weights are spread over the bins from its first to its last, to be read along."""
    node = lowering.node
    terms, _ = kernel.find_terms(node, *(present(node.known(i)) for i in range(1, 6)))
    size = node.input(0).size
    require_modest(size * kernel.channels + 64 * len(terms.bins))
    lanes = _CHANNELS_AT_ONCE if size >= _CHANNELS_AT_ONCE else 1
    starts, weights, ends = [], [], []
    for first, last in zip(terms.edges[:-1], terms.edges[1:], strict=True):
        spread = np.zeros(size, np.uint64)
        np.add.at(spread, terms.bins[first:last], terms.weights[first:last])
        while len(left := np.flatnonzero(spread)):
            start = min(int(left[0]), size - lanes)
            starts.append(start)
            weights.append(spread[start : start + lanes].copy())
            spread[start : start + lanes] = 0
        ends.append(len(starts))
    lowering.call(
        _bands,
        lanes,
        source=lowering.input(),
        target=lowering.output(),
        channels=kernel.channels,
        starts=lowering.constant(starts, np.int64),
        weights=lowering.constant(weights, np.uint64),
        ends=lowering.constant([0, *ends], np.int64),
    )


def _bands(
    lanes: int,
    *,
    source: Value,
    target: Value,
    channels: Value,
    starts: Value,
    weights: Value,
    ends: Value,
) -> None:
    for channel in loop(channels):
        total = Variable(constant(0, np.uint64, lanes))
        first, last = (load(ends, np.int64, index=channel + side) for side in (0, 1))
        for piece in loop(last, first):
            energies = load(source, np.uint32, lanes, load(starts, np.int64, index=piece))
            total.value += energies.to(np.uint64) * load(weights, np.uint64, lanes, piece * lanes)
        store(target, vectors.fold_lanes(total.value, operator.add), channel)


@lowers_custom(fallback.FilterBankSquareRoot)
def square_root(lowering: Lowering, kernel: fallback.FilterBankSquareRoot) -> None:
    """A kernel cannot fail, so the shift must be one that is sure to be valid."""
    node, known = lowering.node, lowering.node.known(1)
    if known is None:
        scalers = (n for n in node.graph.all_nodes if type(n.params) is FftAutoScale)
        shifts = ((n.subgraph, n.outputs[1].index) for n in scalers)
        require((node.subgraph, node.input(1).index) in shifts)
    else:
        require(0 <= known.item() < 32)
    lowering.call(
        _square_root,
        source=lowering.input(),
        shift=lowering.input(1),
        target=lowering.output(),
        count=node.output.size,
    )


def _square_root(*, source: Value, shift: Value, target: Value, count: Value) -> None:
    bits = load(shift, np.uint32)
    for index, lanes in strips(count, _CHANNELS_AT_ONCE):
        values = load(source, np.uint64, lanes, index)
        real = vectors.minimum(vectors.apply("sqrt", values.to(np.float64)), 2.0**32 - 1)
        root = real.to(np.uint64)
        root -= (root * root > values).to(np.uint64)
        root += (values - root * root > root).to(np.uint64)
        largest = where(values >= 2**32, constant(2**32 - 1, np.uint64), 2**16 - 1)
        store(target, vectors.minimum(root, largest).to(np.uint32) >> bits, index)


@lowers_custom(fallback.FilterBankSpectralSubtraction)
def subtraction(lowering: Lowering, kernel: fallback.FilterBankSpectralSubtraction) -> None:
    lowering.call(
        _subtraction,
        bool(kernel.clamping),
        source=lowering.input(),
        target=lowering.output(),
        estimates=lowering.output(1),
        state=lowering.resident(kernel.noise),
        count=kernel.noise.size,
        new_shares=lowering.constant(kernel.new_share),
        old_shares=lowering.constant(kernel.old_share),
        least_share=int(kernel.least_share),
        share_bits=kernel.share_bits,
        noise_bits=kernel.noise_bits,
    )


def _subtraction(
    clamping: bool,
    *,
    source: Value,
    target: Value,
    estimates: Value,
    state: Value,
    count: Value,
    new_shares: Value,
    old_shares: Value,
    least_share: Value,
    share_bits: Value,
    noise_bits: Value,
) -> None:
    share_bits, noise_bits = share_bits.to(np.uint64), noise_bits.to(np.uint32)
    for index, lanes in strips(count, _CHANNELS_AT_ONCE):
        values = load(source, np.uint32, lanes, index)
        signal = values << noise_bits
        new = signal.to(np.uint64) * load(new_shares, np.uint64, lanes, index)
        old = load(state, np.uint32, lanes, index).to(np.uint64)
        noise = ((new + old * load(old_shares, np.uint64, lanes, index)) >> share_bits).to("u4")
        removed = vectors.minimum(noise, signal)
        least = ((values.to(np.uint64) * least_share.to(np.uint64)) >> share_bits).to(np.uint32)
        store(target, vectors.maximum((signal - removed) >> noise_bits, least), index)
        for place in (state, estimates):
            store(place, removed if clamping else noise, index)


@lowers_custom(fallback.PCAN)
def gain_control(lowering: Lowering, kernel: fallback.PCAN) -> None:
    lowering.call(
        _gain_control,
        source=lowering.input(),
        noises=lowering.input(1),
        table=lowering.input(2).cut(0, 2 * _FULL_GAIN_TABLE),
        target=lowering.output(),
        count=lowering.node.output.size,
        shift=kernel.shift,
    )


def _gain_control(
    *, source: Value, noises: Value, table: Value, target: Value, count: Value, shift: Value
) -> None:
    for index, lanes in strips(count, _CHANNELS_AT_ONCE):
        noise = load(noises, np.uint32, lanes, index)
        length, fraction = _normalised(vectors.maximum(noise, 1), 10)
        at = where(noise > 2, length * 4 - 6, noise)
        position = where(noise > 2, fraction, 0).to(np.int32)
        base, linear, square = (_gather(table + 2 * i, np.int16, at).to("i4") for i in range(3))
        slope = ((square * position) >> 5) + (linear << 5)
        gain = (base + ((slope * position + (1 << 14)) >> 15)).to(np.int16).to(np.uint32)
        product = load(source, np.uint32, lanes, index).to(np.uint64) * gain.to(np.uint64)
        ratio = (product >> shift.to(np.uint64)).to(np.uint32)
        store(target, where(ratio < 2 << 12, (ratio * ratio) >> 20, (ratio >> 6) - (1 << 6)), index)


@lowers_custom(fallback.FilterBankLog)
def logarithm(lowering: Lowering, kernel: fallback.FilterBankLog) -> None:
    lowering.call(
        _logarithm,
        source=lowering.input(),
        target=lowering.output(),
        count=lowering.node.output.size,
        excess=lowering.constant(fallback.LOG2_EXCESS, np.int32),
        shift=kernel.shift,
        scale=kernel.scale,
    )


def _logarithm(
    *, source: Value, target: Value, count: Value, excess: Value, shift: Value, scale: Value
) -> None:
    for index, lanes in strips(count, _CHANNELS_AT_ONCE):
        values = vectors.maximum(load(source, np.uint32, lanes, index) << shift.to(np.uint32), 1)
        length, fraction = (part.to(np.int32) for part in _normalised(values, 16))
        below, above = (_gather(excess + 4 * i, np.int32, fraction >> 9) for i in (0, 1))
        log2 = ((length - 1) << 16) + fraction + below + ((above - below) * (fraction & 511) >> 16)
        natural = ((log2.to(np.int64) * fallback.LN_2 + (1 << 15)) >> 16).to(np.uint32)
        scaled = (natural * scale.to(np.uint32) + (1 << 15)) >> 16
        store(target, vectors.minimum(scaled, np.iinfo(np.int16).max).to(np.int16), index)
