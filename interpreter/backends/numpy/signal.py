"""TFLM's signal library."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter.backends.numpy.dispatch import executes
from microtwin.interpreter.core import Operands
from microtwin.interpreter.core.fixed_point import INT16_MIN
from microtwin.interpreter.core.primitives import signal
from microtwin.schema import Array


def _continue(history: Array, samples: Array) -> Array:
    """Return the history followed by the samples. The end of that becomes the history."""
    stream = np.concatenate([history, samples], axis=-1)
    history[...] = stream[..., samples.shape[-1] :]
    return stream


@executes(signal.Delay)
def delay(op: signal.Delay, io: Operands) -> None:
    io.output[...] = _continue(op.history, io.inputs[0])[..., : io.output.shape[-1]]


@executes(signal.Framer)
def frame(op: signal.Framer, io: Operands) -> None:
    stream = _continue(op.history, io.inputs[0])
    io.output[...] = sliding_window_view(stream, op.size, axis=-1)[..., :: op.step, :]
    early = min(int(op.steps_to_wait), io.output.shape[-2])
    io.output[..., :early, :] = 0
    io.outputs[1][...] = not early
    op.steps_to_wait[...] -= early


@executes(signal.OverlapAdd)
def overlap_add(op: signal.OverlapAdd, io: Operands) -> None:
    *outer, frames, size = io.inputs[0].shape
    saturates = io.output.dtype.kind == "i"
    padded = np.zeros((*outer, frames, op.pieces * op.step), "i4" if saturates else "f4")
    padded[..., :size] = io.inputs[0]
    # Piece p of frame f belongs to step f + p. The loop takes the shorter of those two axes.
    grid = np.moveaxis(padded.reshape(*outer, frames, op.pieces, -1), (-3, -2), (0, 1))
    by_piece = frames > op.pieces
    lines = list(enumerate(grid.swapaxes(0, 1)))[::-1] if by_piece else list(enumerate(grid))
    steps = np.concatenate([op.pending, np.zeros_like(grid[:, 0])])
    for first, line in lines:
        sums = steps[first : first + len(line)]
        sums += line
        if saturates:
            np.clip(sums, -(2**15), 2**15 - 1, out=sums)
    io.output[...] = np.moveaxis(steps[:frames], 0, -2).reshape(io.output.shape)
    op.pending[...] = steps[frames:]


@executes(signal.Stacker)
def stack(op: signal.Stacker, io: Operands) -> None:
    op.stack[:-1] = op.stack[1:] if op.started else io.inputs[0]
    op.stack[-1], op.started[...] = io.inputs[0], True
    ready = not op.frames_to_wait
    op.frames_to_wait[...] += (op.step if ready else 0) - 1
    io.output[...] = op.stack.reshape(-1) if ready else 0
    io.outputs[1][...] = ready


def _peak(samples: Array) -> int:
    """Return the largest magnitude as TFLM finds it, or 0 if it finds none.

    Its running maximum is an int16, which a sample of -32768 turns negative. All that came before
    is then forgotten, and so are the negative samples that rise from there.
    """
    if samples.min() == INT16_MIN:
        tail = samples[np.flatnonzero(samples == INT16_MIN)[-1] :]
        recovered = np.logical_or.accumulate((tail[1:] >= 0) | (tail[1:] <= tail[:-1]))
        samples = tail[1:][recovered]
    return int(np.abs(samples).max(initial=0))


@executes(signal.FftAutoScale)
def auto_scale(op: signal.FftAutoScale, io: Operands) -> None:
    peak = _peak(io.inputs[0])
    shift = 15 - peak.bit_length() if peak else 0
    np.left_shift(io.inputs[0], shift, out=io.output)
    io.outputs[1][...] = shift


@executes(signal.Energy)
def energy(op: signal.Energy, io: Operands) -> None:
    squares = np.square(io.inputs[0][2 * op.start : 2 * op.end], dtype=np.int64)
    io.output[...] = 0
    io.output[op.start : op.end] = squares[::2] + squares[1::2]


@executes(signal.FilterBank)
def filter_bank(op: signal.FilterBank, io: Operands) -> None:
    sums = np.zeros(len(op.bins) + 1, np.uint64)
    np.add.accumulate(io.inputs[0][op.bins] * op.weights, out=sums[1:])
    np.subtract(sums[op.edges[1:]], sums[op.edges[:-1]], out=io.output)


@executes(signal.SpectralSubtraction)
def subtract_noise(op: signal.SpectralSubtraction, io: Operands) -> None:
    values, noise = io.inputs[0] << op.noise_bits, op.noise
    noise[...] = (values * op.new_share + noise * op.old_share) >> op.share_bits
    removed = np.minimum(noise, values, out=noise if op.clamping else None)
    least = (io.inputs[0] * np.array([op.least_share], np.uint64)) >> op.share_bits
    np.maximum((values - removed) >> op.noise_bits, least.astype(np.uint32), out=io.output)
    io.outputs[1][...] = noise
