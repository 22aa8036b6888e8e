"""All fixed-point arithmetic, and the ways in which TFLM's versions differ in it.

Values are int32 on the device and int64 arrays here, so that no product overflows. Qm.n has m
integer and n fractional bits beside the sign; Q31 is Q0.31. docs/arithmetic.md derives the rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array

Rounding = Literal["double", "single", "wide"]
Whole = TypeVar("Whole", bound=Any)
"""int64 values, in NumPy or in compiled code."""

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1


@cache
def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    bounds = np.iinfo(dtype)
    return bounds.min, bounds.max


def round_half_away(values: ArrayLike) -> Array:
    """C's round(), in the precision of its argument."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * (np.asarray(values) - whole)))


def wrap_int32(values: ArrayLike) -> Array:
    return np.asarray(values).astype(np.int32).astype(np.int64)


def bit_length(values: ArrayLike) -> Array:
    """Of magnitudes under 2^53."""
    return np.asarray(np.frexp(np.asarray(values, np.float64))[1], np.int64)


def doubling_high_product(a: ArrayLike, b: ArrayLike, bits: int = 31) -> Array:
    """a * b / 2^bits with ties upward: the Q31 or Q15 product. Only -1 squared saturates."""
    product = np.multiply(a, b, dtype=np.int64)
    return np.asarray(np.minimum((product + (1 << (bits - 1))) >> bits, (1 << bits) - 1))


def truncating_divide(a: Array, b: ArrayLike) -> Array:
    """C's integer division, which rounds toward zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def saturating_shift_left(values: ArrayLike, bits: ArrayLike, largest: int = INT32_MAX) -> Array:
    shifted = np.asarray(values, np.int64) << np.minimum(bits, 31)
    return np.asarray(np.minimum(np.maximum(shifted, -largest - 1), largest))


def rounding_shift_right(values: ArrayLike, bits: ArrayLike) -> Array:
    """values / 2^bits with ties away from zero."""
    values, bits = np.asarray(values, np.int64), np.asarray(bits, np.int64)
    return np.asarray((values + ((1 << bits) >> 1) - ((values < 0) & (bits > 0))) >> bits)


@dataclass(eq=False)
class Multiplier:
    """The real number mantissa * 2^(shift - 31): a scalar, or one per index of the last axis."""

    mantissa: Array
    shift: Array
    rounding: Rounding

    @property
    def real(self) -> float:
        """The value of a scalar multiplier."""
        return math.ldexp(self.mantissa.item(), self.shift.item() - 31)

    def numbers(self) -> tuple[Any, Any]:
        """Mantissa and shift as flat arrays of one length or, as NumPy is slow on one, as ints."""
        mantissa, shift = self.mantissa, self.shift
        if mantissa.size == shift.size == 1:
            return mantissa.item(), shift.item()
        if mantissa.shape != shift.shape:
            mantissa, shift = np.broadcast_arrays(mantissa, shift)
        return mantissa.ravel(), shift.ravel()

    def widened(self) -> "Multiplier":
        """The form for 64-bit accumulators, whose mantissa keeps only 15 bits."""
        reduced = np.minimum((self.mantissa + (1 << 15)) >> 16, 0x7FFF)
        return Multiplier(np.asarray(reduced << 16), self.shift, "wide")

    def shifted(self, bits: ArrayLike) -> "Multiplier":
        """This times 2^bits."""
        return Multiplier(self.mantissa, np.asarray(np.add(self.shift, bits)), self.rounding)

    def divided(self, count: int) -> "Multiplier":
        """This over `count`, as MEAN folds it in: the mantissa is truncated, not rounded."""
        bits = np.minimum(min(count.bit_length() - 1, 32), 31 + self.shift)
        mantissa = np.asarray((self.mantissa << bits) // count)
        return Multiplier(mantissa, np.asarray(self.shift - bits), self.rounding)

    @cached_property
    def _left(self) -> Array | None:
        return np.maximum(self.shift, 0) if (self.shift > 0).any() else None

    @cached_property
    def _is_tiny(self) -> bool:
        """Whether the two shifts together exceed 64 bits."""
        return bool((self.shift < -31).any())

    @cached_property
    def _tie_step(self) -> Array:
        """Taken off a negative product, this sends the second rounding's ties downward."""
        return np.asarray((self.shift < 0) * (1 << 31))

    @cached_property
    def _upward(self) -> tuple[Array, Array]:
        """Two roundings with ties upward are one: add both halves, then shift by both."""
        bits = 31 + np.maximum(-self.shift, 0)
        return (1 << 30) + (1 << (bits - 1)) * (bits > 31), bits

    def apply(self, values: ArrayLike, negatives_matter: bool = True) -> Array:
        """Multiply, giving int64.

        "double" shifts left in 32 bits, rounds the Q31 product with ties upward, then shifts right
        with ties away from zero. "single" and "wide" round once, with ties upward. Negative results
        do not matter if a ReLU follows, and their ties may then go upward too.
        """
        if self.rounding == "double":
            if self._left is not None:
                values = wrap_int32(np.asarray(values, np.int64) << self._left)
            if self._is_tiny:
                high = doubling_high_product(values, self.mantissa)
                return rounding_shift_right(high, np.maximum(-self.shift, 0))
            # The same in fewer passes, as every weighted sum ends here.
            result, (halves, bits) = (
                np.multiply(values, self.mantissa, dtype=np.int64),
                self._upward,
            )
            if negatives_matter:
                result -= (result < -(1 << 30)) * self._tie_step
            result += halves
            result >>= bits
            return np.asarray(result)
        dropped = 16 if self.rounding == "wide" else 0
        bits = np.maximum(31 - dropped - self.shift, 1)
        product = np.multiply(values, self.mantissa >> dropped, dtype=np.int64)
        return wrap_int32((product + (1 << (bits - 1))) >> bits)


@dataclass(frozen=True, slots=True)
class Requantization:
    """The end of most kernels: multiply, add the zero point, and clamp to the activation's range.

    Without a multiplier it only clamps.
    """

    low: float
    high: float
    multiplier: Multiplier | None = None
    zero_point: int = 0

    @property
    def keeps_negatives(self) -> bool:
        return self.low < self.zero_point

    def apply(self, values: Array) -> Array:
        if self.multiplier is None:
            return np.asarray(np.minimum(np.maximum(values, self.low), self.high))
        steps = self.multiplier.apply(values, self.keeps_negatives)
        steps += self.zero_point
        return np.asarray(np.minimum(np.maximum(steps, self.low, out=steps), self.high, out=steps))


@lru_cache(maxsize=256)
def _one_multiplier(real: float, rank: int, rounding: Rounding) -> Multiplier:
    """Layers that repeat a factor share one object, and with it what is derived from that."""
    fraction, exponent = math.frexp(real)
    mantissa = int(fraction * 2**31 + 0.5)
    carried = mantissa >> 31
    numbers = mantissa >> carried, exponent + carried
    mantissas, shifts = (np.array(number, np.int64, ndmin=rank) for number in numbers)
    return Multiplier(mantissas, shifts, rounding)


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """One TFLM version or build."""

    name: str
    rounding: Rounding
    precision: type[np.floating[Any]]
    """For the scale expressions that versions disagree on: `precision(a) * precision(b)`."""

    def multiplier(self, real: ArrayLike) -> Multiplier:
        """A Q31 mantissa, with ties away from zero, and an exponent. Under 2^-32 is zero."""
        real = np.asarray(real, np.float64)
        if real.size == 1 and 2.0**-32 <= (single := real.item()) < 2.0**29:  # Most are.
            return _one_multiplier(single, real.ndim, self.rounding)
        fraction, exponent = np.frexp(real)
        mantissa = (fraction * 2.0**31 + np.copysign(0.5, fraction)).astype(np.int64)
        carried = mantissa == 1 << 31
        mantissa, shift = mantissa >> carried, exponent.astype(np.int64) + carried
        held = shift >= -31
        mantissa, shift = mantissa * held, shift * held
        if self.rounding == "single":
            mantissa, shift = np.where(shift > 30, INT32_MAX, mantissa), np.minimum(shift, 30)
        return Multiplier(np.asarray(mantissa), np.asarray(shift), self.rounding)

    def softmax_multiplier(self, real: float) -> Multiplier:
        """From a difference of logits to Q5.26, capped at the largest shift that the build has."""
        cap = 2 ** (30 if self.rounding == "single" else 31) - 1
        return self.multiplier(min(real * 2**26, cap))

    def inverse_sqrt(self, values: ArrayLike) -> Multiplier:
        """1 / sqrt(value) for each integer; 0 gives 1."""
        values = np.asarray(values, np.int64)
        pairs = (29 - bit_length(values)) // 2  # Of bits, to bring each into [2^27, 2^29).
        normal = (values << 2 * np.maximum(pairs, 0)) >> 2 * np.maximum(-pairs, 0)
        half = rounding_shift_right(normal >> 1, 1)
        root: ArrayLike = 1 << 28
        for _ in range(5):  # Newton's x (3 - v x^2) / 2, in Q3.28.
            cube = saturating_shift_left(_product(_product(root, root), root), 6)
            root = saturating_shift_left(_product(3 << 27, root) - _product(half, cube), 3)
        shift = pairs - 11
        mantissa = _product(root, _fixed(0.5**0.5)) << np.maximum(shift, 0)
        trivial = values <= 1
        shift = np.where(trivial, 0, np.minimum(shift, 0))
        return Multiplier(np.where(trivial, INT32_MAX, mantissa), shift, self.rounding)


ARITHMETICS = {
    arithmetic.name: arithmetic
    for arithmetic in (
        Arithmetic("tflm", "double", np.float64),
        Arithmetic("tflm-2026-08", "double", np.float32),
        Arithmetic("single-rounding", "single", np.float64),
    )
}


# Elementary functions in 32 bits. Their errors reach the outputs, so each rounds where TFLM does.

_product = doubling_high_product


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def exp_of_negative(values: Array, integer_bits: int) -> Array:
    """Q31 exp(x) for x <= 0 with at most 5 integer bits.

    x is a part in [-1/4, 0), which takes a quartic around -1/8, less a whole number of quarters,
    each bit of which contributes a constant factor.
    """
    quarter_bits = 29 - integer_bits
    quarters = ~values >> quarter_bits
    offset = ((values + (quarters << quarter_bits)) << integer_bits) + _fixed(1 / 8)
    square = _product(offset, offset)
    upper = rounding_shift_right(_product(square, square), 2) + _product(square, offset)
    series = offset + rounding_shift_right(_product(upper, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = centre + _product(centre, series)
    for bit in range(integer_bits + 2):
        factor = _fixed(math.exp(-(2**bit) / 4))
        result = np.where(quarters >> bit & 1, _product(result, factor), result)
    return np.where(values == 0, INT32_MAX, result)


_NEWTON_START, _NEWTON_STEPS = (_fixed(48 / 17, 2), _fixed(-32 / 17, 2)), 3


def plain_product(a: Whole, b: Whole | int) -> Whole:
    """The Q31 product of int64 values that cannot both be -1."""
    return cast(Whole, (a * b + (1 << 30)) >> 31)


def invert(half: Whole) -> Whole:
    """Q2.29 1 / x for Q31 x in [1/2, 1], by Newton steps. The native SOFTMAX runs this code too."""
    estimate = plain_product(half, _NEWTON_START[1]) + _NEWTON_START[0]
    for _ in range(_NEWTON_STEPS):
        shortfall = -plain_product(half, estimate) + _fixed(1, 2)
        estimate = estimate + (plain_product(estimate, shortfall) << 2)
    return cast(Whole, estimate)


def _two_over_one_plus(fractions: Array) -> Array:
    return np.asarray(invert((fractions + 2**31) >> 1))


def _one_over_one_plus(fractions: Array) -> Array:
    return saturating_shift_left(_two_over_one_plus(fractions), 1)


def reciprocal(values: Array) -> tuple[Array, Array]:
    """(r, n) such that 1 / value is the Q31 r over 2^n, for positive integers."""
    exponent = bit_length(values) - 1
    fractions = (values << np.maximum(31 - exponent, 0) >> np.maximum(exponent - 31, 0)) - 2**31
    return _one_over_one_plus(fractions), exponent


def divide(dividends: Array, divisors: Array, factor: Multiplier) -> Array:
    """factor * dividend / divisor, through the divisor's reciprocal. No divisor may be 0."""
    dividends = dividends * np.sign(divisors)
    inverse, exponent = reciprocal(np.abs(divisors))
    headroom = 31 - bit_length(np.where(dividends < 0, ~dividends, dividends))
    if factor.rounding == "single":  # Its shift ends at 30; only 0 and -1 have more room.
        headroom = np.minimum(headroom, 30)
    quotients = Multiplier(inverse, headroom, factor.rounding).apply(dividends)
    return factor.shifted(-exponent - headroom).apply(quotients)


def logistic(values: Array) -> Array:
    """From Q4.27 to Q31."""
    upper = _one_over_one_plus(exp_of_negative(-np.abs(values), 4))
    return np.select([values > 0, values < 0], [upper, INT32_MAX - upper], _fixed(0.5))


def tanh(values: Array) -> Array:
    """From Q4.27 to Q31, as 2 / (1 + exp(-2x)) - 1. Reading x as Q5.26 doubles it."""
    ratio = _two_over_one_plus(exp_of_negative(-np.abs(values), 5))
    return np.asarray(np.sign(values) * saturating_shift_left(ratio - _fixed(1, 2), 2))


def log_of_sum(values: Array) -> Array:
    """Q5.26 log(x) for Q12.19 x >= 1.

    x is r times a power of sqrt(2), with r within a factor of 2^(1/4) of c = 2^(-1/4). A rational
    function of r - c gives log(r / c).
    """
    root_half, root = _fixed(0.5**0.5), 2**0.25
    bits, bits_over_root = bit_length(values), bit_length(_product(values, root_half))
    normal = values << np.maximum(31 - bits, 0) >> np.maximum(bits - 31, 0)
    reduced = np.minimum(
        saturating_shift_left(_product(normal, root_half), 1),
        saturating_shift_left(values, np.maximum(31 - bits_over_root, 0)),
    )
    twos = np.maximum(4 * (bits - 20) + 1, 4 * (bits_over_root - 19) - 1) << 23  # Q6.25
    mean, gap = (reduced + _fixed(1 / root) + 1) >> 1, 2 * (reduced - _fixed(1 / root))
    square = _product(gap, gap)
    numerator = _product(gap, reduced) + _product(_product(gap, square), _fixed(root * 11 / 240))
    slope = _fixed(2 / root - root) + gap + _product(square, _fixed(root / 20))
    inverse = _one_over_one_plus(_product(mean, slope) + _product(gap, _fixed(root / 4)))
    remainder = _product(rounding_shift_right(numerator, 6), inverse)
    return saturating_shift_left(_product(twos, _fixed(math.log(2))) + remainder, 1)


# Functions in 16 bits.

SIGMOID_UNIT = 3 * 4096
"""What stands for 1 in the arguments of `logistic_int16` and `tanh_int16`: 3 times Q3.12."""


@cache
def sigmoid_table() -> Array:
    """2^16 logistic(i / 24), each raised by half the sag of the chord to the next."""
    exact = 2**16 / (1 + np.exp(-np.arange(513) / 48))
    nodes, middles = exact[::2], exact[1::2]
    sag = middles - (nodes[:-1] + nodes[1:]) / 2
    return np.append(np.rint(nodes[:-1] + sag / 2)[:-1], 0xFFFF).astype(np.int64)


def _interpolate_sigmoid(arguments: Array, bits: int, beyond: int) -> Array:
    table, magnitudes = sigmoid_table(), np.abs(arguments)
    index = np.minimum(magnitudes >> bits, 254)
    inside = (table[index] << bits) + (magnitudes - (index << bits)) * np.diff(table)[index]
    return np.where(magnitudes >> bits > 254, beyond, inside)


def logistic_int16(arguments: Array) -> Array:
    """From units of 1 / SIGMOID_UNIT to Q15."""
    upper = (_interpolate_sigmoid(arguments, 9, INT16_MAX << 10) + (1 << 9)) >> 10
    return np.asarray(np.where(arguments < 0, (1 << 15) - upper, upper))


def tanh_int16(arguments: Array) -> Array:
    """From units of 1 / SIGMOID_UNIT to Q15, as 2 logistic(2x) - 1."""
    upper = (_interpolate_sigmoid(arguments, 8, 0xFFFF << 8) - (1 << 23) + (1 << 7)) >> 8
    return np.asarray(np.where(arguments < 0, -upper, upper))


INT16_SHIFT_LIMIT = 15


def _shift_right_int16(values: Array, bits: Array) -> Array:
    """Beyond the limit the rounding mask has all its 16 bits set, which leaves only a sign."""
    if bits > INT16_SHIFT_LIMIT:
        return np.where(values < 0, -1, 1)
    return rounding_shift_right(values, bits)


def hard_swish(values: Array, gate: Multiplier, rescale: Multiplier) -> Array:
    """x * clamp((x + 3) / 6, 0, 1) in Q15 steps. `gate` takes the int16 x to Q15 x / 3."""
    gate_mantissa, mantissa = (m.widened().mantissa >> 16 for m in (gate, rescale))
    # The last bit of a left shift waits until after the product, so that it saturates exactly.
    early, late = np.maximum(gate.shift - 1, 0), np.clip(gate.shift, 0, 1)
    thirds = _product(saturating_shift_left(values, early, INT16_MAX), gate_mantissa, 15)
    thirds = saturating_shift_left(thirds, late, INT16_MAX)
    ramp = (_shift_right_int16(thirds, np.maximum(-gate.shift, 0)) + (1 << 15)) >> 1
    gated = truncating_divide(ramp * _product(values, mantissa, 15), 1 << 15)
    return _shift_right_int16(gated, -rescale.shift)


def sample_int16(
    function: Callable[[Array], Array], scale: float, zero_point: int, output_scale: float
) -> Array:
    """513 samples over the int16 range for `interpolate_int16`, worked out in float32.

    Each is moved by half the error that interpolation makes midway to the next.
    """
    ends = np.array([INT16_MIN, INT16_MAX], np.float32)
    first, last = np.float32(scale) * (ends - zero_point)
    step = (last - first) / 512
    per_unit = 2**16 / np.diff(np.float32(output_scale) * ends)
    nodes = first + np.arange(513, dtype=np.float32) * step
    exact = function(nodes) * per_unit
    samples = round_half_away(exact[:-1])
    middles = round_half_away(function(nodes[:-1] + step / 2) * per_unit)
    errors = round_half_away((exact[1:] + samples) / 2) - middles
    final = round_half_away(function(np.array([last])) * per_unit)
    table = np.append(samples - round_half_away(errors / 2), final)
    return np.asarray(np.clip(np.nan_to_num(table), INT16_MIN, INT16_MAX), np.int64)


def interpolate_int16(table: Array, values: Array) -> Array:
    """Linear interpolation, with ties upward. Values beyond int16 take the ends."""
    steps = np.clip(values.astype(np.int64), INT16_MIN, INT16_MAX) - INT16_MIN
    index = steps >> 7
    return np.asarray(table[index] + ((np.diff(table)[index] * (steps & 127) + 64) >> 7))
