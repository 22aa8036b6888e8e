"""TFLM's signal library, but for the FFT."""

import operator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter.backends.llvm.bounds import require_modest
from microtwin.interpreter.backends.llvm.codegen import ir, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, store, where
from microtwin.interpreter.backends.llvm.copying import gather_elements
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.core.primitives import DType, signal
from microtwin.schema import Array

_SAMPLES_AT_ONCE = 32
_CHANNELS_AT_ONCE = 8


def _read_stream(lowering: NativeLowering, history: Array, picks: Array) -> None:
    """Output the `picks` of each row's history and samples, whose end becomes its history."""
    samples, kept = 2 * lowering.node.input(0).shape[-1], 2 * history.shape[-1]
    stream, state = lowering.working(kept + samples), lowering.resident(history)
    require_modest(8 * picks.size)
    for row in range(lowering.input().size // samples):
        lowering.copy(stream.cut(0, kept), state.part(row, kept))
        lowering.copy(stream.cut(kept, samples), lowering.input().part(row, samples))
        lowering.copy(state.part(row, kept), stream.cut(samples, kept))
        target = lowering.output().part(row, 2 * picks.size)
        gather_elements(lowering, target, stream, picks, 2)


def _clear(target: Value, dtype: DType, count: Value) -> None:
    for index, lanes in vectors.spans(count):
        store(target, ir.constant(0, dtype, lanes), index)


@lowers(signal.Delay)
def delay(lowering: NativeLowering, op: signal.Delay) -> None:
    _read_stream(lowering, op.history, np.arange(lowering.node.output.shape[-1]))


@lowers(signal.Framer)
def framer(lowering: NativeLowering, op: signal.Framer) -> None:
    output = lowering.node.output
    stream = np.arange(op.history.shape[-1] + lowering.node.input(0).shape[-1])
    _read_stream(lowering, op.history, sliding_window_view(stream, op.size)[:: op.step])
    lowering.call(
        _clear_early_frames,
        target=lowering.output(),
        valid=lowering.output(1),
        waiting=lowering.resident(op.steps_to_wait),
        count=output.size,
        frames=output.shape[-2],
        size=op.size,
    )


def _clear_early_frames(f: Fields) -> None:
    early = vectors.minimum(load(f.waiting, np.int64), f.frames)
    for first in loop(f.count, step=f.frames * f.size):
        _clear(f.target + first * 2, np.dtype(np.int16), early * f.size)
    store(f.valid, (early < 1).to(np.uint8))
    store(f.waiting, load(f.waiting, np.int64) - early)


@lowers(signal.OverlapAdd)
def overlap_add(lowering: NativeLowering, op: signal.OverlapAdd) -> None:
    *_, frames, size = lowering.node.input(0).shape
    dtype = lowering.node.output.dtype
    step, rows = op.step * dtype.itemsize, lowering.node.input(0).size // (frames * size)
    sums = lowering.working((frames + op.pieces - 1) * step)
    state, zeros = lowering.resident(op.pending), lowering.constant(np.zeros(sums.size, "u1"))
    for row in range(rows):
        pending = [state.part(piece * rows + row, step) for piece in range(op.pieces - 1)]
        lowering.copy(sums, zeros)
        for piece, kept in enumerate(pending):
            lowering.copy(sums.part(piece, step), kept)
        source = lowering.input().part(row, frames * size * dtype.itemsize)
        lowering.call(
            _add_frames, dtype, source=source, sums=sums, frames=frames, size=size, step=op.step
        )
        lowering.copy(lowering.output().part(row, frames * step), sums.cut(0, frames * step))
        for piece, kept in enumerate(pending, frames):
            lowering.copy(kept, sums.part(piece, step))


def _add_frames(dtype: DType, f: Fields) -> None:
    for frame in loop(f.frames):
        for index, lanes in vectors.spans(f.size):
            old = load(f.sums, dtype, lanes, frame * f.step + index)
            new = load(f.source, dtype, lanes, frame * f.size + index)
            total = old + new if old.is_float else vectors.apply("sadd.sat", old, new)
            store(f.sums, total, frame * f.step + index)


@lowers(signal.Stacker)
def stacker(lowering: NativeLowering, op: signal.Stacker) -> None:
    lowering.call(
        _stack,
        source=lowering.input(),
        target=lowering.output(),
        valid=lowering.output(1),
        stack=lowering.resident(op.stack),
        started=lowering.resident(op.started),
        waiting=lowering.resident(op.frames_to_wait),
        frame=lowering.input().size,
        size=op.stack.nbytes,
        step=op.step,
    )


def _stack(f: Fields) -> None:
    ir.move_bytes(f.stack, f.stack + f.frame, f.size - f.frame)
    for at in loop(f.size, where(load(f.started, np.uint8) > 0, f.size - f.frame, 0), f.frame):
        ir.move_bytes(f.stack + at, f.source, f.frame)
    store(f.started, ir.constant(1, np.uint8))
    left = load(f.waiting, np.int64)
    store(f.waiting, where(left < 1, f.step, left) - 1)
    store(f.valid, (left < 1).to(np.uint8))
    ir.move_bytes(f.target, f.stack, f.size)
    with ir.when(left > 0):
        _clear(f.target, np.dtype(np.int16), f.size >> 1)


@lowers(signal.FftAutoScale)
def auto_scale(lowering: NativeLowering, op: signal.FftAutoScale) -> None:
    lowering.call(
        _auto_scale,
        source=lowering.input(),
        target=lowering.output(),
        chosen=lowering.output(1),
        count=lowering.node.output.size,
    )


def _auto_scale(f: Fields) -> None:
    magnitudes = ir.Variable(ir.constant(0, np.int16, _SAMPLES_AT_ONCE))
    for index, lanes in ir.strips(f.count, _SAMPLES_AT_ONCE):
        samples = load(f.source, np.int16, lanes, index)
        magnitudes.value |= where(samples < 0, -samples, samples)
    # Only the peak's highest bit counts. It is the sign only after a sample of -32768.
    peak = ir.Variable(vectors.fold_lanes(magnitudes.value, operator.or_).to(np.int32))
    with ir.when(peak.value < 0):
        peak.value = ir.constant(0, np.int32)
        for index in loop(f.count):
            sample, before = load(f.source, np.int16, index=index).to(np.int32), peak.value
            wrapped = vectors.maximum(before, -sample).to(np.int16).to(np.int32)
            peak.value = where(sample > before, sample, wrapped)
    zeros = ir.intrinsic("ctlz.{}", np.uint32, 1, peak.value, ir.constant(0, bool))
    shift = where(peak.value > 0, zeros - 17, 0)
    for index, lanes in ir.strips(f.count, _SAMPLES_AT_ONCE):
        store(f.target, load(f.source, np.int16, lanes, index) << shift.to(np.int16), index)
    store(f.chosen, shift)


@lowers(signal.Energy)
def energy(lowering: NativeLowering, op: signal.Energy) -> None:
    lowering.call(
        _energy,
        source=lowering.input().cut(0, 4 * op.end),
        target=lowering.output(),
        count=lowering.node.output.size,
        start=op.start,
        bins=op.end - op.start,
    )


def _energy(f: Fields) -> None:
    for index, lanes in vectors.spans(f.count):
        store(f.target, ir.constant(0, np.int32, lanes), index)
    for index, lanes in vectors.spans(f.bins):
        pairs = load(f.source, np.int16, 2 * lanes, (f.start + index) * 2)
        squares = vectors.add_pair_products(ir.constant(0, np.int32, lanes), pairs, pairs)
        store(f.target, squares, f.start + index)


@lowers(signal.FilterBank)
def bands(lowering: NativeLowering, op: signal.FilterBank) -> None:
    """Lower a filter bank, with each channel's weights spread from its first bin to its last."""
    size, channels = lowering.node.input(0).size, lowering.node.output.size
    require_modest(size * channels + 64 * len(op.bins))
    lanes = _CHANNELS_AT_ONCE if size >= _CHANNELS_AT_ONCE else 1
    starts, weights, ends = [], [], []
    for first, last in zip(op.edges[:-1], op.edges[1:], strict=True):
        spread = np.zeros(size, np.uint64)
        np.add.at(spread, op.bins[first:last], op.weights[first:last])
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
        channels=channels,
        starts=lowering.constant(starts, np.int64),
        weights=lowering.constant(weights, np.uint64),
        ends=lowering.constant([0, *ends], np.int64),
    )


def _bands(lanes: int, f: Fields) -> None:
    for channel in loop(f.channels):
        total = ir.Variable(ir.constant(0, np.uint64, lanes))
        first, last = (load(f.ends, np.int64, index=channel + side) for side in (0, 1))
        for piece in loop(last, first):
            energies = load(f.source, np.uint32, lanes, load(f.starts, np.int64, index=piece))
            total.value += energies.to(np.uint64) * load(f.weights, np.uint64, lanes, piece * lanes)
        store(f.target, vectors.fold_lanes(total.value, operator.add), channel)


@lowers(signal.SpectralSubtraction)
def subtraction(lowering: NativeLowering, op: signal.SpectralSubtraction) -> None:
    lowering.call(
        _subtraction,
        bool(op.clamping),
        source=lowering.input(),
        target=lowering.output(),
        estimates=lowering.output(1),
        state=lowering.resident(op.noise),
        count=op.noise.size,
        new_shares=lowering.constant(op.new_share),
        old_shares=lowering.constant(op.old_share),
        least_share=int(op.least_share),
        share_bits=op.share_bits,
        noise_bits=op.noise_bits,
    )


def _subtraction(clamping: bool, f: Fields) -> None:
    share_bits, noise_bits = f.share_bits.to(np.uint64), f.noise_bits.to(np.uint32)
    for index, lanes in ir.strips(f.count, _CHANNELS_AT_ONCE):
        values = load(f.source, np.uint32, lanes, index)
        shifted = values << noise_bits
        new = shifted.to(np.uint64) * load(f.new_shares, np.uint64, lanes, index)
        old = load(f.state, np.uint32, lanes, index).to(np.uint64)
        noise = ((new + old * load(f.old_shares, np.uint64, lanes, index)) >> share_bits).to("u4")
        removed = vectors.minimum(noise, shifted)
        least = ((values.to(np.uint64) * f.least_share.to(np.uint64)) >> share_bits).to(np.uint32)
        store(f.target, vectors.maximum((shifted - removed) >> noise_bits, least), index)
        for place in (f.state, f.estimates):
            store(place, removed if clamping else noise, index)
