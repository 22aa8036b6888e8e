"""SignalRfft and SignalIrfft. Here a vector holds complex numbers as interleaved pairs.

Each stage reads one buffer in order and writes the other, so no bits need reversing.
"""

from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, require
from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, store
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.numpy.fft import Butterflies
from microtwin.interpreter.core.primitives import DType, signal
from microtwin.schema import Array


def _pairs(real: Value, imaginary: Value) -> Value:
    """Return the real parts of one vector beside the imaginary parts of another."""
    return ir.shuffle(real, imaginary, (i + i % 2 * real.lanes for i in range(real.lanes)))


def _conjugate(values: Value) -> Value:
    return _pairs(values, -values)


def _reverse(values: Value) -> Value:
    return ir.shuffle(values, values, ((values.lanes - 1 - i) ^ 1 for i in range(values.lanes)))


class _Vectors(Butterflies):
    def __init__(self, dtype: DType, inverse: bool) -> None:
        super().__init__(dtype, inverse)
        self.wide = dtype if self.is_float else np.dtype(f"i{2 * dtype.itemsize}")

    def times_i(self, values: Value) -> Value:
        conjugate = _conjugate(values)
        return ir.shuffle(conjugate, conjugate, (i ^ 1 for i in range(values.lanes)))

    def scale(self, values: Value, factor: Any) -> Value:
        return self._rounded(values.to(self.wide) * factor)

    def shrink(self, values: Value, divisor: int) -> Value:
        """Divide, except in the float forward transform, which gives the plain sum."""
        return values if self.is_float and not self.inverse else self.divide(values, divisor)

    def rotate(self, values: Value, table: Value, count: Value, index: Value) -> Value:
        """Multiply by the roots from `index` on, of the `count` in a table from `_roots`."""
        cosines, sines = (
            load(table, self.dtype, values.lanes, (count * part + index) * 2).to(self.wide)
            for part in (0, 1)
        )
        swapped = ir.shuffle(values, values, (i ^ 1 for i in range(values.lanes)))
        return self._rounded(values.to(self.wide) * cosines + swapped.to(self.wide) * sines)

    def _rounded(self, products: Value) -> Value:
        if self.is_float:
            return products
        return ((products + (1 << (self.bits - 1))) >> self.bits).to(self.dtype)


def _roots(lowering: NativeLowering, roots: Array) -> Region:
    """Lay out [cosine and sine, root] as every (cos, cos), then every (-sin, sin)."""
    signs = np.array([[1, 1], [-1, 1]])[:, None]
    return lowering.constant(roots[..., None] * signs, lowering.node.output.dtype)


@lowers(signal.Fft)
def transform(lowering: NativeLowering, op: signal.Fft) -> None:
    require(op.radices)
    dtype, points = lowering.node.output.dtype, op.length // 2
    numbers, options = _Vectors(dtype, op.inverse), (dtype, op.inverse)
    buffers = [lowering.working(op.length * dtype.itemsize) for _ in range(2)]
    twist = _roots(lowering, numbers.twist(points))
    untangle = partial(lowering.call, _untangle, *options, points=points)
    stages = []
    for number, radix in enumerate(op.radices):
        done, count = prod(op.radices[:number]), points // radix
        roots = np.tile(numbers.stage_roots(points, radix, done), count // done)
        # A vector holds a part of one partial transform, or several whole ones.
        lanes = gcd(count if done.bit_count() == 1 else done, lowering.isa.lanes)
        fields = {"source": buffers[number % 2], "target": buffers[1 - number % 2]}
        fields["roots"] = _roots(lowering, roots.reshape(2, -1))
        shape = radix, lanes, min(done, lanes)
        stages.append(
            partial(lowering.call, _stage, *options, *shape, **fields, count=count, done=done)
        )
    first, last, length = buffers[0], buffers[len(stages) % 2], lowering.input().size // op.rows
    for row in range(op.rows):
        source = lowering.input().part(row, length)
        target = lowering.output().part(row, lowering.output().size // op.rows)
        if op.inverse:
            untangle(source=source, target=first, twist=twist)
        else:
            zeros = lowering.constant(np.zeros(first.size - length, np.uint8))
            lowering.copy(first.cut(0, length), source)
            lowering.copy(first.cut(length, zeros.size), zeros)
        for stage in stages:
            stage()
        if op.inverse:
            lowering.copy(target, last)
        else:
            untangle(source=last, target=target, twist=twist)


def _stage(dtype: DType, inverse: bool, radix: int, lanes: int, run: int, f: Fields) -> None:
    """Write `count` butterflies, `lanes` at a time, of which each `run` are neighbouring bins."""
    numbers = _Vectors(dtype, inverse)

    def butterflies(index: Value) -> list[Value]:
        first, *others = (
            numbers.shrink(load(f.source, dtype, 2 * lanes, (f.count * branch + index) * 2), radix)
            for branch in range(radix)
        )
        turned = (
            numbers.rotate(values, f.roots, f.count * (radix - 1), f.count * branch + index)
            for branch, values in enumerate(others)
        )
        return numbers.butterfly(first, *turned)

    if run == lanes:
        for first in loop(f.count, step=f.done):
            for index in loop(f.done, step=lanes):
                for branch, values in enumerate(butterflies(first + index)):
                    store(f.target, values, (first * radix + f.done * branch + index) * 2)
        return
    order = np.arange(radix * lanes * 2).reshape(radix, -1, run * 2).swapaxes(0, 1)
    for index in loop(f.count, step=lanes):
        results = butterflies(index)
        joined = ir.join((results * 2)[: 1 << (radix - 1).bit_length()])
        for part, picks in enumerate(order.reshape(radix, -1).tolist()):
            store(f.target, ir.shuffle(joined, joined, picks), (index * radix + part * lanes) * 2)


def _untangle(dtype: DType, inverse: bool, f: Fields) -> None:
    """Convert between the transform of the samples as pairs and their own, as `IntegerFft` does."""
    numbers, half = _Vectors(dtype, inverse), f.points >> 1
    for index, lanes in ir.strips(half, ir.current_isa().lanes):
        near, far = (index + 1) * 2, (f.points - index - lanes) * 2
        low = numbers.shrink(load(f.source, dtype, 2 * lanes, near), 2)
        high = numbers.shrink(_conjugate(_reverse(load(f.source, dtype, 2 * lanes, far))), 2)
        even, odd = low + high, numbers.rotate(low - high, f.twist, half, index)
        if not inverse:
            even, odd = even.to(numbers.wide), odd.to(numbers.wide)
        for values, at in ((even + odd, near), (_reverse(_conjugate(even - odd)), far)):
            store(f.target, values if inverse else numbers.halve(values).to(dtype), at)
    if inverse:
        lowest, highest = load(f.source, dtype), load(f.source, dtype, index=f.points * 2)
        store(f.target, numbers.shrink(ir.join([lowest + highest, lowest - highest]), 2))
        return
    first, zero = numbers.shrink(load(f.source, dtype, 2), 2), ir.constant(0, dtype)
    store(f.target, ir.join([first[0] + first[1], zero]))
    store(f.target, ir.join([first[0] - first[1], zero]), f.points * 2)
