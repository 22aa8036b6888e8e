"""Elementary functions in fixed point, as expressions on int64, so that no product overflows.

Their errors reach the outputs, so each rounds where TFLM does. Qm.n has m integer and n fractional
bits beside the sign; Q31 is Q0.31.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from microtwin.interpreter.core.fixed_point import (
    INT16_MAX,
    INT16_MIN,
    INT32_MAX,
    Rounding,
    round_half_away,
)
from microtwin.interpreter.core.primitives import (
    FLOAT32,
    INT32,
    INT64,
    Evaluator,
    Expr,
    Like,
    Multiplier,
    constant,
    lookup,
    operand,
    where,
)
from microtwin.schema import Array

SIGMOID_UNIT = 3 * 4096
"""What stands for 1 in the arguments of `logistic_int16` and `tanh_int16`: 3 times Q3.12."""
INT16_SHIFT_LIMIT = 15


@cache
def on_arrays(function: Callable[..., Expr], *settings: int | str) -> Evaluator:
    """Return one of these functions as a function of an int64 array, to make tables with."""
    return Evaluator(function(operand(0, INT64), *settings))


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def product(a: Expr, b: Like, bits: int = 31) -> Expr:
    """Return a * b / 2^bits with ties upward, for factors that are not both -1.

    This is gemmlowp's SaturatingRoundingDoublingHighMul, which saturates only for those.
    """
    return (a * b + (1 << bits - 1)) >> bits


def rounding_shift_right(values: Expr, bits: Expr | int) -> Expr:
    """Return values / 2^bits with ties away from zero: gemmlowp's RoundingDivideByPOT."""
    if isinstance(bits, int):
        return (values + (values >> 63) + (1 << bits - 1)) >> bits if bits else values
    return (values + where(bits > 0, values >> 63, 0) + (1 << bits >> 1)) >> bits


def saturating_shift_left(values: Expr, bits: Like, largest: int = INT32_MAX) -> Expr:
    """Return values * 2^bits, clamped, for at most 31 bits."""
    return (values << bits).clamp(-largest - 1, largest)


def multiply(values: Expr, mantissa: Like, shift: Expr, rounding: Rounding) -> Expr:
    """Return what `Multiplier.apply` does, for a multiplier that depends on the data."""
    if rounding != "double":
        bits = (31 - shift).clamp(1, 62)
        return ((values * mantissa + (1 << bits - 1)) >> bits).to(INT32).to(INT64)
    shifted = where(shift > 0, (values << shift.clamp(0, 32)).to(INT32).to(INT64), values)
    return rounding_shift_right(product(shifted, mantissa), (-shift).clamp(0, 62))


def _sign(values: Expr) -> Expr:
    return values.clamp(-1, 1)


def _shift(values: Expr, bits: Expr) -> Expr:
    """Shift left, or right for a negative count."""
    return values << bits.maximum(0) >> (-bits).maximum(0)


def inverse_sqrt(values: Expr) -> tuple[Expr, Expr]:
    """Return the mantissa and shift of 1 / sqrt(value), for integers from 0 on. 0 gives 1."""
    pairs = (29 - values.apply("bit_length")) >> 1  # Of bits, to bring each into [2^27, 2^29).
    half = rounding_shift_right(_shift(values, pairs * 2) >> 1, 1)
    root = constant(1 << 28, INT64)
    for _ in range(5):  # Newton's x (3 - v x^2) / 2, in Q3.28.
        cube = saturating_shift_left(product(product(root, root), root), 6)
        root = saturating_shift_left(product(root, 3 << 27) - product(half, cube), 3)
    shift = pairs - 11
    mantissa = product(root, _fixed(0.5**0.5)) << shift.maximum(0)
    return where(values <= 1, INT32_MAX, mantissa), where(values <= 1, 0, shift.minimum(0))


def exp_of_negative(values: Expr, integer_bits: int) -> Expr:
    """Return Q31 exp(x) for x <= 0 with at most 5 integer bits.

    x is a part in [-1/4, 0), which takes a quartic around -1/8, less a whole number of quarters,
    each bit of which contributes a constant factor.
    """
    quarter_bits = 29 - integer_bits
    quarters = ~values >> quarter_bits
    offset = ((values + (quarters << quarter_bits)) << integer_bits) + _fixed(1 / 8)
    square = product(offset, offset)
    upper = rounding_shift_right(product(square, square), 2) + product(square, offset)
    series = offset + rounding_shift_right(product(upper, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = centre + product(series, centre)
    for bit in range(integer_bits + 2):
        factor = _fixed(math.exp(-(2**bit) / 4))
        result = where((quarters & 1 << bit) > 0, product(result, factor), result)
    return where(values.equals(0), INT32_MAX, result)


def _two_over_one_plus(fractions: Expr) -> Expr:
    """Return Q2.29 2 / (1 + x) for Q31 x in [0, 1], by Newton's method."""
    half = (fractions + 2**31) >> 1
    estimate = product(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        estimate += product(estimate, _fixed(1, 2) - product(half, estimate)) << 2
    return estimate


def _one_over_one_plus(fractions: Expr) -> Expr:
    return saturating_shift_left(_two_over_one_plus(fractions), 1)


def reciprocal(values: Expr) -> tuple[Expr, Expr]:
    """Return (r, n) such that 1 / value is the Q31 r over 2^n, for positive integers."""
    exponent = values.apply("bit_length") - 1
    return _one_over_one_plus(_shift(values, 31 - exponent) - 2**31), exponent


def divide(dividends: Expr, divisors: Expr, factor: Multiplier) -> Expr:
    """Return factor * dividend / divisor, through the reciprocal. A divisor of 0 saturates."""
    signed = dividends * _sign(divisors)
    inverse, exponent = reciprocal(abs(divisors).maximum(1))
    headroom = 31 - where(signed < 0, ~signed, signed).apply("bit_length")
    if factor.rounding == "single":  # Its shift ends at 30; only 0 and -1 have more room.
        headroom = headroom.minimum(30)
    quotients = multiply(signed, inverse, headroom, factor.rounding)
    mantissa, shift = factor.numbers()
    quotients = multiply(quotients, mantissa, shift - exponent - headroom, factor.rounding)
    return where(divisors.equals(0), _sign(dividends) * INT32_MAX, quotients)


def logistic(values: Expr) -> Expr:
    """Return the Q31 logistic of Q4.27 values."""
    upper = _one_over_one_plus(exp_of_negative(-abs(values), 4))
    return where(values > 0, upper, where(values < 0, INT32_MAX - upper, _fixed(0.5)))


def tanh(values: Expr) -> Expr:
    """Return the Q31 tanh of Q4.27 values, as 2 / (1 + exp(-2x)) - 1. As Q5.26, x is doubled."""
    ratio = _two_over_one_plus(exp_of_negative(-abs(values), 5))
    return _sign(values) * saturating_shift_left(ratio - _fixed(1, 2), 2)


def log_of_sum(values: Expr) -> Expr:
    """Return Q5.26 log(x) for Q12.19 x >= 1.

    x is r times a power of sqrt(2), with r within a factor of 2^(1/4) of c = 2^(-1/4). A rational
    function of r - c gives log(r / c).
    """
    root_half, root = _fixed(0.5**0.5), 2**0.25
    bits, bits_over_root = (x.apply("bit_length") for x in (values, product(values, root_half)))
    over_root = saturating_shift_left(product(_shift(values, 31 - bits), root_half), 1)
    reduced = over_root.minimum(saturating_shift_left(values, (31 - bits_over_root).maximum(0)))
    twos = (4 * (bits - 20) + 1).maximum(4 * (bits_over_root - 19) - 1) << 23  # Q6.25
    mean, gap = (reduced + _fixed(1 / root) + 1) >> 1, 2 * (reduced - _fixed(1 / root))
    square = product(gap, gap)
    numerator = product(gap, reduced) + product(product(gap, square), _fixed(root * 11 / 240))
    slope = _fixed(2 / root - root) + gap + product(square, _fixed(root / 20))
    inverse = _one_over_one_plus(product(mean, slope) + product(gap, _fixed(root / 4)))
    remainder = product(rounding_shift_right(numerator, 6), inverse)
    return saturating_shift_left(product(twos, _fixed(math.log(2))) + remainder, 1)


@cache
def _sigmoid_table() -> Array:
    """Return 2^16 logistic(i / 24), each raised by half the sag of the chord to the next."""
    exact = 2**16 / (1 + np.exp(-np.arange(513) / 48))
    nodes, middles = exact[::2], exact[1::2]
    sag = middles - (nodes[:-1] + nodes[1:]) / 2
    return np.append(np.rint(nodes[:-1] + sag / 2)[:-1], 0xFFFF).astype(np.uint16)


def _interpolate_sigmoid(arguments: Expr, bits: int, beyond: int) -> Expr:
    magnitudes = abs(arguments).minimum(255 << bits).to(INT32)
    index = (magnitudes >> bits).minimum(254)
    low, high = (lookup(_sigmoid_table(), at).to(INT32) for at in (index, index + 1))
    inside = (low << bits) + (magnitudes - (index << bits)) * (high - low)
    return where(magnitudes < 255 << bits, inside, beyond)


def logistic_int16(arguments: Expr) -> Expr:
    """Return the Q15 logistic, as int32, of arguments in units of 1 / SIGMOID_UNIT."""
    upper = (_interpolate_sigmoid(arguments, 9, INT16_MAX << 10) + (1 << 9)) >> 10
    return where(arguments < 0, (1 << 15) - upper, upper)


def tanh_int16(arguments: Expr) -> Expr:
    """Return the Q15 tanh likewise, as 2 logistic(2x) - 1."""
    upper = (_interpolate_sigmoid(arguments, 8, 0xFFFF << 8) + ((1 << 7) - (1 << 23))) >> 8
    return where(arguments < 0, -upper, upper)


def _shift_right_int16(values: Expr, bits: int) -> Expr:
    """Shift with rounding. Beyond the limit, TFLM's 16-bit mask leaves only the sign."""
    if bits > INT16_SHIFT_LIMIT:
        return where(values < 0, -1, 1)
    return rounding_shift_right(values, bits)


def hard_swish(values: Expr, gate: Multiplier, rescale: Multiplier) -> Expr:
    """Return x * clamp((x + 3) / 6, 0, 1) in Q15 steps. `gate` takes the int16 x to Q15 x / 3."""
    (gate_mantissa, gate_shift), (mantissa, shift) = (
        m.widened().numbers() for m in (gate, rescale)
    )
    # The last bit of a left shift waits until after the product, so that it saturates exactly.
    thirds = saturating_shift_left(values, min(max(gate_shift - 1, 0), 31), INT16_MAX)
    thirds = product(thirds, gate_mantissa >> 16, 15)
    thirds = saturating_shift_left(thirds, int(gate_shift > 0), INT16_MAX)
    ramp = (_shift_right_int16(thirds, max(-gate_shift, 0)) + (1 << 15)) >> 1
    return _shift_right_int16(ramp * product(values, mantissa >> 16, 15) / (1 << 15), -shift)


def sample_int16(
    formula: Callable[[Expr], Expr], scale: float, zero_point: int, output_scale: float
) -> Array:
    """Return 513 samples of a float32 formula over the int16 range, for `interpolate_int16`.

    Each is moved by half the error that interpolation makes midway to the next.
    """
    function = Evaluator(formula(operand(0, FLOAT32)))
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
    return np.asarray(np.clip(np.nan_to_num(table), INT16_MIN, INT16_MAX), np.int16)


def interpolate_int16(table: Array, values: Expr) -> Expr:
    """Interpolate linearly to int32, with ties upward. Values beyond int16 take the ends."""
    steps = values.clamp(INT16_MIN, INT16_MAX).to(INT32) - INT16_MIN
    low, high = (lookup(table, at).to(INT32) for at in (steps >> 7, (steps >> 7) + 1))
    return low + (((high - low) * (steps & 127) + 64) >> 7)
