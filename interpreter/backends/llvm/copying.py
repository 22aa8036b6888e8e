"""Copying bytes, in one piece or by a map of elements."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, move_bytes, store
from microtwin.interpreter.backends.llvm.codegen.vectors import minimum
from microtwin.interpreter.backends.llvm.gathering import VECTOR, gather
from microtwin.interpreter.backends.llvm.lowering import Lowering, Region, require
from microtwin.interpreter.core.fixed_point import INT32_MAX
from microtwin.schema import Array

_WIDEST_MOVE = 64


def copy(lowering: Lowering, target: Region, source: Region) -> None:
    """The two may overlap."""
    require(target.size == source.size)
    lowering.call(_copy, target=target, source=source, count=source.size)


def _copy(*, target: Value, source: Value, count: Value) -> None:
    move_bytes(target, source, count)


def copy_elements(
    lowering: Lowering, target: Region, to: Array, source: Region, of: Array, itemsize: int
) -> None:
    """target[to[i]] = source[of[i]], moved as runs of the longest length that all of them have."""
    if not to.size:
        return
    require(min(to.min(), of.min()) >= 0)
    target = target.cut(0, (int(to.max()) + 1) * itemsize)
    source = source.cut(0, (int(of.max()) + 1) * itemsize)
    require(max(target.size, source.size) < INT32_MAX - VECTOR)
    breaks = np.flatnonzero((np.diff(to) != 1) | (np.diff(of) != 1)) + 1
    run = int(np.gcd.reduce(breaks, initial=to.size))
    offsets, length = np.stack([to[::run], of[::run]], axis=1) * itemsize, run * itemsize
    if len(offsets) == 1:
        start, origin = offsets[0].tolist()
        copy(lowering, target.cut(start, length), source.cut(origin, length))
        return
    width = min(1 << (length.bit_length() - 1), _WIDEST_MOVE)
    if width == length < VECTOR and (np.diff(offsets[:, 0]) == length).all():
        target = target.cut(int(offsets[0, 0]), len(offsets) * length)
        gather(lowering, target, source, offsets[:, 1], length)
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


def _copy_runs(
    width: int,
    single: bool,
    *,
    target: Value,
    source: Value,
    runs: Value,
    offsets: Value,
    length: Value,
) -> None:
    for run in loop(runs):
        to, of = (load(offsets, np.int32, index=run * 2 + side).to(np.int64) for side in (0, 1))
        if single:
            store(target + to, load(source + of, np.uint8, width))
            continue
        for start in loop(length, step=width):
            inside = minimum(start, length - width)  # The last move overlaps the one before.
            store(target + to, load(source + of, np.uint8, width, inside), inside)
