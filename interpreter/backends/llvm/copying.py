"""Copying elements by a map, in the widest moves that it allows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter.backends.llvm.bounds import Region, require
from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.ir import load, load_offset, loop, store
from microtwin.interpreter.backends.llvm.codegen.vectors import minimum, pick_bytes
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering
from microtwin.interpreter.core.fixed_point import INT32_MAX
from microtwin.schema import Array

_WIDEST_MOVE = 64
_VECTOR = 16


def gather_elements(
    lowering: NativeLowering, target: Region, source: Region, origins: Array, itemsize: int
) -> None:
    """Fill the target from its start with the source's elements at these indices."""
    copy_elements(lowering, target, np.arange(origins.size), source, origins.ravel(), itemsize)


def copy_elements(
    lowering: NativeLowering, target: Region, to: Array, source: Region, of: Array, itemsize: int
) -> None:
    """Set target[to[i]] = source[of[i]], moving the longest runs that all elements lie in."""
    if not to.size:
        return
    require(min(to.min(), of.min()) >= 0)
    target = target.cut(0, (int(to.max()) + 1) * itemsize)
    source = source.cut(0, (int(of.max()) + 1) * itemsize)
    require(max(target.size, source.size) < INT32_MAX - _VECTOR)
    breaks = np.flatnonzero((np.diff(to) != 1) | (np.diff(of) != 1)) + 1
    run = int(np.gcd.reduce(breaks, initial=to.size))
    offsets, length = np.stack([to[::run], of[::run]], axis=1) * itemsize, run * itemsize
    if len(offsets) == 1:
        start, origin = offsets[0].tolist()
        lowering.copy(target.cut(start, length), source.cut(origin, length))
        return
    width = min(1 << (length.bit_length() - 1), _WIDEST_MOVE)
    if width == length < _VECTOR and (np.diff(offsets[:, 0]) == length).all():
        target = target.cut(int(offsets[0, 0]), len(offsets) * length)
        _fill_from_runs(lowering, target, source, offsets[:, 1], length)
        return
    lowering.call(
        _copy_runs,
        width,
        width == length,
        target=target,
        source=source,
        runs=len(offsets),
        offsets=lowering.constant(offsets, np.int32),
        length=length,
    )


def _copy_runs(width: int, single: bool, f: Fields) -> None:
    for run in loop(f.runs):
        to, of = (load_offset(f.offsets, run * 2 + side) for side in (0, 1))
        if single:
            store(f.target + to, load(f.source + of, np.uint8, width))
            continue
        for start in loop(f.length, step=width):
            inside = minimum(start, f.length - width)  # The last move overlaps the one before.
            store(f.target + to, load(f.source + of, np.uint8, width, inside), inside)


def _fill_from_runs(
    lowering: NativeLowering, target: Region, source: Region, runs: Array, length: int
) -> None:
    """Fill the target from runs of `length` bytes, a power of two, at these source offsets."""
    moves = lowering, target, source, runs, length
    if not (_picked(*moves) or _turned(*moves)):
        table = lowering.constant(runs, np.int32)
        lowering.call(_gather, length, target=target, source=source, runs=len(runs), origins=table)


def _picked(
    lowering: NativeLowering, target: Region, source: Region, runs: Array, length: int
) -> bool:
    """Fill the target a vector at a time, if each draws on only a few vectors of the source."""
    most_windows = _VECTOR // length // 3
    if not (lowering.isa.picks_bytes and most_windows) or min(target.size, source.size) < _VECTOR:
        return False
    starts = np.minimum(np.arange(0, target.size, _VECTOR), target.size - _VECTOR)
    origins = np.add.outer(runs.astype(np.int32), np.arange(length, dtype=np.int32)).ravel()
    wanted = sliding_window_view(origins, _VECTOR)[starts]
    windows: list[Array] = []
    picks = []
    while wanted.min() < INT32_MAX:
        if len(windows) == most_windows:
            return False
        windows.append(np.minimum(wanted.min(axis=1), source.size - _VECTOR))
        places = wanted - windows[-1][:, None]
        picks.append(np.where(places < _VECTOR, places, 128).astype(np.uint8))
        wanted = np.where(places < _VECTOR, INT32_MAX, wanted)
    rows = np.hstack(picks).view(f"V{_VECTOR * len(picks)}").ravel()
    patterns, choices = np.unique(rows, return_inverse=True)
    table = np.stack([starts, choices * patterns.itemsize, *windows], axis=1)
    lowering.call(
        _pick,
        len(windows),
        target=target,
        source=source,
        count=len(table),
        table=lowering.constant(table, np.int32),
        patterns=lowering.constant(patterns.view(np.uint8)),
    )
    return True


def _pick(windows: int, f: Fields) -> None:
    for row in loop(f.count):
        cells = (row * (2 + windows) + column for column in range(2 + windows))
        start, pattern, *origins = (load_offset(f.table, cell, np.uint32) for cell in cells)
        found = ir.constant(0, np.uint8, _VECTOR)
        for window, origin in enumerate(origins):
            picks = load(f.patterns + pattern, np.uint8, _VECTOR, window * _VECTOR)
            found |= pick_bytes(load(f.source + origin, np.uint8, _VECTOR), picks)
        store(f.target + start, found)


def _turned(
    lowering: NativeLowering, target: Region, source: Region, runs: Array, length: int
) -> bool:
    """Transpose in squares of vectors, if the target holds the source's matrices, turned."""
    side, stride = _VECTOR // length, int(runs[1] - runs[0])
    columns = int(np.argmax(runs == runs[0] + length))
    rows = stride // length
    if min(rows, columns) < side or len(runs) % (rows * columns):
        return False
    matrices = runs.reshape(-1, rows, columns)
    within = np.add.outer(np.arange(rows) * length, np.arange(columns) * stride)
    if (matrices != matrices[:, :1, :1] + within).any():
        return False
    down, across = (np.minimum(np.arange(0, size, side), size - side) for size in (rows, columns))
    places = np.arange(len(runs)).reshape(matrices.shape) * length
    corners = np.stack([x[:, down[:, None], across] for x in (places, matrices)], axis=-1)
    lowering.call(
        _turn,
        length,
        target=target,
        source=source,
        count=corners.size // 2,
        corners=lowering.constant(corners, np.int32),
        target_stride=columns * length,
        source_stride=stride,
    )
    return True


def _turn(width: int, f: Fields) -> None:
    side = _VECTOR // width
    halves = np.arange(2 * side).reshape(2, 2, -1).transpose(1, 2, 0).reshape(2, side)
    for square in loop(f.count):
        to, of = (load_offset(f.corners, square * 2 + i, np.uint32) for i in (0, 1))
        lines = [load(f.source + of + f.source_stride * i, f"u{width}", side) for i in range(side)]
        for _ in range(side.bit_length() - 1):  # Each round riffles the first half with the second.
            pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
            lines = [ir.shuffle(a, b, half) for a, b in pairs for half in halves]
        for i, line in enumerate(lines):
            store(f.target + to + f.target_stride * i, line)


def _gather(width: int, f: Fields) -> None:
    for first, count in ir.strips(f.runs, 8):
        for run in (first + step for step in range(count)):
            origin = load_offset(f.origins, run, np.uint32)
            store(f.target, load(f.source + origin, f"u{width}"), run)
