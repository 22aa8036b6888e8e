"""Cheaper forms of requantisation, each proved equal to TFLM's for every sum that can occur.

Both forms are monotone, so they are equal if they step to each output at the same sum. A fit that
finds no such constants returns None, and the layer then rounds as TFLM does.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from microtwin.interpreter.core.primitives import (
    Evaluator,
    Multiplier,
    QuantizedBinary,
    Requantization,
    WeightedSum,
    every_value,
)
from microtwin.schema import Array, integer_range

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_NEIGHBOURS = 0, 1, -1, 2, -2, 3, -3
_LONGEST_SHIFT = 21
"""An output times 2^(32 + shift) then fits int64 with room to spare."""
_FAR = 2**62


@dataclass(frozen=True, eq=False)
class Sums:
    """Channel c gives `stage(bias[c] + weights[c] . inputs)`, for inputs as they are stored.

    The inputs' zero point is part of the bias, so padding must hold it. All arrays but the weights
    are int64, and the stage's multiplier has a mantissa and a shift for each channel.
    """

    weights: Array
    """[channels, products], less their zero points."""
    bias: Array
    low: Array
    high: Array
    """The bounds of each sum, bias included. A sum beyond int32 wraps unless the layer is wide."""
    stage: Requantization

    @property
    def multiplier(self) -> Multiplier:
        assert self.stage.multiplier
        return self.stage.multiplier

    @property
    def is_monotone(self) -> Array:
        """Whether neither a channel's sum nor its left shift can wrap."""
        limit = INT32_MAX >> self.multiplier.shift.clip(0, 31)
        fits = np.maximum(self.high, -self.low) <= limit
        return np.asarray(fits & (self.multiplier.mantissa >= 0))


def bounded(
    stage: Requantization, weights: Array, bias: ArrayLike, low: ArrayLike, high: ArrayLike
) -> Sums:
    """Return sums whose bounds are known.

    A channel with only one possible output loses its weights and gets an ordinary multiplier, since
    its own is often extreme.
    """
    assert stage.multiplier
    bias, low, high, mantissa, shift = (
        np.broadcast_to(x, len(weights)).astype(np.int64)
        for x in (bias, low, high, *stage.multiplier.numbers())
    )
    multiplier = Multiplier(mantissa, shift, stage.multiplier.rounding)
    sums = Sums(weights, bias, low, high, replace(stage, multiplier=multiplier))
    least, most = sums.stage.apply(np.stack([low, high]))
    constant = sums.is_monotone & (least == most) & (abs(least - stage.zero_point) < 2**17)
    mantissa[constant], shift[constant] = 1 << 30, -12
    bias[constant] = low[constant] = high[constant] = (least[constant] - stage.zero_point) << 13
    stage = replace(stage, multiplier=replace(multiplier))  # A copy has nothing cached.
    return Sums(weights * ~constant[:, None], bias, low, high, stage)


def bound_sums(total: WeightedSum, weights: Array) -> Sums:
    """Bound an integer layer with a constant bias, given its centred weights by channel."""
    assert total.bias is not None
    weights = weights.reshape(len(weights), -1)
    rising, falling = (x.sum(1, np.int64) for x in (weights.clip(min=0), weights.clip(max=0)))
    zero_point, (least, most) = total.input_zero_point, integer_range(total.input_type)
    least, most = min(least, zero_point), max(most, zero_point)
    bias = total.bias.astype(np.int64) - zero_point * (rising + falling)
    low, high = bias + rising * least + falling * most, bias + rising * most + falling * least
    return bounded(total.requantization, weights, bias, low, high)


@dataclass(frozen=True, eq=False)
class Line:
    """output = clamp(((total * slope >> 32) + offset) >> shift), by channel. Nothing leaves int32.

    The total is `start + scale * (weights . inputs)`. The zero point is part of the offset, and the
    clamp is the stage's.
    """

    start: Array
    slope: Array
    offset: Array
    shift: Array
    """One number for all channels of equal scale, from 0 to 21."""


def fit_line(sums: Sums, scale_bits: ArrayLike = 0) -> Line | None:
    """Fit one multiplication and one shift to 8-bit outputs. A channel's scale is 2^scale_bits."""
    stage, multiplier = sums.stage, sums.multiplier
    if stage.keeps_negatives and multiplier.rounding == "double":
        return None  # Its ties go away from zero, so that the steps lie on two lines.
    bits = np.broadcast_to(scale_bits, sums.bias.shape)
    common = min(-int(multiplier.shift.max()) - 1, _LONGEST_SHIFT - int(bits.max()))
    if common < 0 or stage.high - stage.low > 255 or not sums.is_monotone.all():
        return None
    outputs = np.arange(int(stage.low) + 1, int(stage.high) + 1)[:, None]
    steps, shift = _steps(sums, outputs), common + bits
    ideal = np.rint(np.ldexp(multiplier.mantissa, multiplier.shift + common + 1)).astype(np.int64)
    starts, slopes, offsets = np.zeros((3, len(bits)), np.int64)
    for nudge in _NEIGHBOURS:
        (left,) = np.nonzero(slopes == 0)
        slope, step = (ideal[left] + nudge).clip(1, INT32_MAX), steps[:, left]
        low, high, scale = sums.low[left], sums.high[left], 1 << bits[left]
        # The line must reach each output at its step, and not one sum earlier.
        gaps = (outputs << 32 + shift[left]) - slope * scale * step
        least = gaps.max(0, initial=-_FAR, where=step <= high)
        most = (gaps + slope * scale - 1).min(0, initial=_FAR, where=step > low)
        rows = np.stack([left, slope, least, most, low * scale, high * scale], axis=1).tolist()
        for channel, *numbers in rows:
            if split := _split_intercept(*numbers):
                slopes[channel], (starts[channel], offsets[channel]) = numbers[0], split
        if slopes.all():
            return Line(starts + (sums.bias << bits), slopes, offsets, shift)
    return None


def _steps(sums: Sums, outputs: Array) -> Array:
    """Return the least sum within the bounds that gives each output or more, or else high + 1."""
    stage, low, high = sums.stage, sums.low, sums.high
    real = np.ldexp(sums.multiplier.mantissa, sums.multiplier.shift - 31)
    steps = ((outputs - stage.zero_point - 0.5) / real).clip(low, high + 1).astype(np.int64)
    while True:
        too_low = (steps <= high) & (stage.apply(steps) < outputs)
        too_high = (steps > low) & (stage.apply(steps - 1) >= outputs)
        if not (too_low.any() or too_high.any()):
            return np.asarray(steps)
        steps = steps + too_low - too_high


def _split_intercept(
    slope: int, least: int, most: int, low: int, high: int
) -> tuple[int, int] | None:
    """Return a start and an offset that put `start * slope + offset * 2^32` from least to most."""
    least = most - slope if least == -_FAR else least
    start, width = -(low + high) // 2, most - least
    if width < 0:
        return None
    if (excess := (start * slope - least) % 2**32) > width:
        further = _first_multiple(slope, 2**32, 2**32 - excess, 2**32 - excess + width)
        if further is None:
            return None
        start += further
    offset = -(start * slope - least >> 32)
    totals = low + start, high + start
    values = offset, *totals, *((total * slope >> 32) + offset for total in totals)
    return (start, offset) if min(values) >= INT32_MIN and max(values) <= INT32_MAX else None


def _first_multiple(step: int, modulus: int, least: int, most: int) -> int | None:
    """Return the least x with `0 < least <= x * step % modulus <= most`, by Euclid's algorithm."""
    if not step:
        return None
    if -least % step <= most - least:
        return -(-least // step)
    turns = _first_multiple(modulus % step, step, -most % step, -least % step)
    return None if turns is None else -(-(least + turns * modulus) // step)


@dataclass(frozen=True, slots=True)
class Plane:
    """output = clamp((a * slopes[0] + b * slopes[1] + offset) >> shift), all within int32."""

    slopes: tuple[int, int]
    offset: int
    shift: int


def fit_plane(binary: QuantizedBinary) -> Plane | None:
    """Fit an ADD or a SUB of two 8-bit inputs as they are stored, checking all 65,536 pairs."""
    stage, types = binary.requantization, binary.expression.inputs()
    sizes = [dtype.itemsize for dtype in (*types.values(), binary.expression.dtype)]
    if binary.operation == "multiply" or sizes != [1, 1, 1] or not stage.multiplier:
        return None
    reals = [
        stage.multiplier.real * (x.multiplier.real * 2**x.left_shift if x.multiplier else 1) * sign
        for x, sign in zip(
            binary.scalings, (1, 1 if binary.operation == "add" else -1), strict=True
        )
    ]
    a, b = every_value(types[0])[:, None], every_value(types[1])
    outputs = Evaluator(binary.expression)(a, b).astype(np.int64)
    a, b = a.astype(np.int64), b.astype(np.int64)
    shift = 31 - int(256 * (abs(reals[0]) + abs(reals[1]) + 1)).bit_length()
    if shift < 0 or outputs.min() == outputs.max():
        return None
    floors = np.where(outputs > stage.low, outputs << shift, -_FAR)
    ceilings = np.where(outputs < stage.high, outputs + 1 << shift, _FAR)
    for nudges in sorted(product(_NEIGHBOURS, repeat=2), key=lambda x: abs(x[0]) + abs(x[1])):
        first, second = (round(x * 2**shift) + n for x, n in zip(reals, nudges, strict=True))
        plane = a * first + b * second
        reach = int(abs(a * first).max() + abs(b * second).max())
        offset = max(int((floors - plane).max()), reach - INT32_MAX)
        if offset < (ceilings - plane).min() and offset + reach <= INT32_MAX:
            return Plane((first, second), offset, shift)
    return None
