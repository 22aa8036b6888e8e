"""The signal operators that carry samples over from one run to the next."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    constant,
    load,
    loop,
    move_bytes,
    store,
    when,
    where,
)
from microtwin.interpreter.backends.llvm.copying import copy, copy_elements
from microtwin.interpreter.backends.llvm.lowering import Lowering, require_modest
from microtwin.interpreter.backends.llvm.signal.operands import lowers_custom
from microtwin.interpreter.ops.signal.streams import Delay, Framer, OverlapAdd, Stacker
from microtwin.schema import Array


def _read_stream(lowering: Lowering, history: Array, picks: Array) -> None:
    """Output the `picks` of each row's history and samples, whose end becomes its history."""
    samples, kept = 2 * lowering.node.input(0).shape[-1], 2 * history.shape[-1]
    stream, state = lowering.working(kept + samples), lowering.resident(history)
    require_modest(8 * picks.size)
    for row in range(lowering.input().size // samples):
        copy(lowering, stream.cut(0, kept), state.part(row, kept))
        copy(lowering, stream.cut(kept, samples), lowering.input().part(row, samples))
        copy(lowering, state.part(row, kept), stream.cut(samples, kept))
        target = lowering.output().part(row, 2 * picks.size)
        copy_elements(lowering, target, np.arange(picks.size), stream, picks.reshape(-1), 2)


def _clear(target: Value, dtype: DType, count: Value) -> None:
    for index, lanes in vectors.spans(count):
        store(target, constant(0, dtype, lanes), index)


@lowers_custom(Delay)
def delay(lowering: Lowering, kernel: Delay) -> None:
    _read_stream(lowering, kernel.history, np.arange(lowering.node.output.shape[-1]))


@lowers_custom(Framer)
def framer(lowering: Lowering, kernel: Framer) -> None:
    output = lowering.node.output
    stream = np.arange(kernel.history.shape[-1] + lowering.node.input(0).shape[-1])
    _read_stream(lowering, kernel.history, sliding_window_view(stream, kernel.size)[:: kernel.step])
    lowering.call(
        _clear_early_frames,
        target=lowering.output(),
        valid=lowering.output(1),
        waiting=lowering.resident(kernel.steps_to_wait),
        count=output.size,
        frames=output.shape[-2],
        size=kernel.size,
    )


def _clear_early_frames(
    *, target: Value, valid: Value, waiting: Value, count: Value, frames: Value, size: Value
) -> None:
    early = vectors.minimum(load(waiting, np.int64), frames)
    for first in loop(count, step=frames * size):
        _clear(target + first * 2, np.dtype(np.int16), early * size)
    store(valid, (early < 1).to(np.uint8))
    store(waiting, load(waiting, np.int64) - early)


@lowers_custom(OverlapAdd)
def overlap_add(lowering: Lowering, kernel: OverlapAdd) -> None:
    *_, frames, size = lowering.node.input(0).shape
    dtype = lowering.node.output.dtype
    step, rows = kernel.step * dtype.itemsize, lowering.node.input(0).size // (frames * size)
    sums = lowering.working((frames + kernel.pieces - 1) * step)
    state, zeros = lowering.resident(kernel.pending), lowering.constant(np.zeros(sums.size, "u1"))
    for row in range(rows):
        pending = [state.part(piece * rows + row, step) for piece in range(kernel.pieces - 1)]
        copy(lowering, sums, zeros)
        for piece, kept in enumerate(pending):
            copy(lowering, sums.part(piece, step), kept)
        source = lowering.input().part(row, frames * size * dtype.itemsize)
        lowering.call(
            _add_frames, dtype, source=source, sums=sums, frames=frames, size=size, step=kernel.step
        )
        copy(lowering, lowering.output().part(row, frames * step), sums.cut(0, frames * step))
        for piece, kept in enumerate(pending, frames):
            copy(lowering, kept, sums.part(piece, step))


def _add_frames(
    dtype: DType, *, source: Value, sums: Value, frames: Value, size: Value, step: Value
) -> None:
    for frame in loop(frames):
        for index, lanes in vectors.spans(size):
            old = load(sums, dtype, lanes, frame * step + index)
            new = load(source, dtype, lanes, frame * size + index)
            total = old + new if old.is_float else vectors.apply("sadd.sat", old, new)
            store(sums, total, frame * step + index)


@lowers_custom(Stacker)
def stacker(lowering: Lowering, kernel: Stacker) -> None:
    lowering.call(
        _stack,
        source=lowering.input(),
        target=lowering.output(),
        valid=lowering.output(1),
        stack=lowering.resident(kernel.stack),
        started=lowering.resident(kernel.started),
        waiting=lowering.resident(kernel.frames_to_wait),
        frame=lowering.input().size,
        size=kernel.stack.nbytes,
        step=kernel.step,
    )


def _stack(
    *,
    source: Value,
    target: Value,
    valid: Value,
    stack: Value,
    started: Value,
    waiting: Value,
    frame: Value,
    size: Value,
    step: Value,
) -> None:
    move_bytes(stack, stack + frame, size - frame)
    for at in loop(size, where(load(started, np.uint8) > 0, size - frame, 0), frame):
        move_bytes(stack + at, source, frame)
    store(started, constant(1, np.uint8))
    left = load(waiting, np.int64)
    store(waiting, where(left < 1, step, left) - 1)
    store(valid, (left < 1).to(np.uint8))
    move_bytes(target, stack, size)
    with when(left > 0):
        _clear(target, np.dtype(np.int16), size >> 1)
