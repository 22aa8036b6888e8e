"""Fixed-point multipliers and requantisation, and how TFLM's versions differ in them.

Values are int32 on the device and int64 arrays here, so that no product overflows. A mantissa is
Q31: it has 31 fractional bits beside the sign. docs/arithmetic.md derives the rules.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, Op, UsageError

Rounding = Literal["double", "single", "wide"]

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1


def round_half_away(values: ArrayLike) -> Array:
    """Round as C's round() does, in the precision of the argument."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * (np.asarray(values) - whole)))


@dataclass(frozen=True, eq=False)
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
        """Return mantissa and shift as flat arrays of one length, or as ints if there is one."""
        mantissa, shift = self.mantissa, self.shift
        if mantissa.size == shift.size == 1:
            return mantissa.item(), shift.item()
        if mantissa.shape != shift.shape:
            mantissa, shift = np.broadcast_arrays(mantissa, shift)
        return mantissa.ravel(), shift.ravel()

    def widened(self) -> "Multiplier":
        """Return the form for 64-bit accumulators, whose mantissa keeps only 15 bits."""
        reduced = np.minimum((self.mantissa + (1 << 15)) >> 16, 0x7FFF)
        return Multiplier(np.asarray(reduced << 16), self.shift, "wide")

    def shifted(self, bits: int) -> "Multiplier":
        """Return this times 2^bits. Under 2^-32 it is zero."""
        shift = np.asarray(self.shift + bits)
        return Multiplier(self.mantissa * (shift >= -31), np.maximum(shift, -31), self.rounding)

    def divided(self, count: int) -> "Multiplier":
        """Return this over `count`, as MEAN folds it in: the mantissa is truncated, not rounded."""
        bits = np.minimum(min(count.bit_length() - 1, 32), 31 + self.shift)
        mantissa = np.asarray((self.mantissa << bits) // count)
        return Multiplier(mantissa, np.asarray(self.shift - bits), self.rounding)

    @cached_property
    def _left(self) -> Array | None:
        return np.maximum(self.shift, 0) if (self.shift > 0).any() else None

    @cached_property
    def _tie_step(self) -> Array:
        """Taken off a negative product, this sends the second rounding's ties downward."""
        return np.asarray((self.shift < 0) * np.int64(1 << 31))

    @cached_property
    def _upward(self) -> tuple[Array, Array]:
        """Two roundings with ties upward are one: add both halves, then shift by both."""
        bits = 31 + np.maximum(-self.shift, 0)
        return (1 << 30) + (1 << (bits - 1)) * (bits > 31), bits

    def apply(self, values: ArrayLike, negatives_matter: bool = True) -> Array:
        """Multiply, giving int64: TFLM's MultiplyByQuantizedMultiplier.

        "double" shifts left in 32 bits, rounds the Q31 product with ties upward (gemmlowp's
        SaturatingRoundingDoublingHighMul), then shifts right with ties away from zero
        (RoundingDivideByPOT). "single" and "wide" round once, with ties upward. Negative results
        do not matter if a ReLU follows, and their ties may then go upward too.
        """
        if self.rounding == "double":
            if self._left is not None:
                values = (np.asarray(values, np.int64) << self._left).astype(np.int32)
            halves, bits = self._upward
            result = np.multiply(values, self.mantissa, dtype=np.int64)
            if negatives_matter:
                result -= (result < -(1 << 30)) * self._tie_step
            result += halves
            result >>= bits
            return np.asarray(result)
        dropped = 16 if self.rounding == "wide" else 0
        bits = np.maximum(31 - dropped - self.shift, 1)
        product = np.multiply(values, self.mantissa >> dropped, dtype=np.int64)
        return np.asarray((product + (1 << (bits - 1))) >> bits).astype(np.int32).astype(np.int64)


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
    """Return a multiplier that layers with the same factor share, with all that it caches."""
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
    reduces_in_float: bool = False
    """Whether a quantised MEAN or SUM rescales in float32, and not in fixed point."""
    in_float64: tuple[Op, ...] = ()
    """The operators whose precision is float64 all the same."""

    def multiplier(self, real: ArrayLike) -> Multiplier:
        """Return a Q31 mantissa, with ties away from zero, and an exponent. Under 2^-32 is zero."""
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
        """Return the multiplier from a difference of logits to Q5.26, capped as in TFLM."""
        cap = 2 ** (30 if self.rounding == "single" else 31) - 1
        return self.multiplier(min(real * 2**26, cap))


ARITHMETICS = {
    arithmetic.name: arithmetic
    for arithmetic in (
        Arithmetic("tflm", "double", np.float64),
        Arithmetic("tflm-2026-08", "double", np.float32),
        Arithmetic("tflm-2023-02", "double", np.float32, True),
        Arithmetic(
            "tflm-2023-01", "double", np.float32, True, (Op.SUB, Op.RELU, Op.LEAKY_RELU, Op.SVDF)
        ),
        Arithmetic("single-rounding", "single", np.float64),
    )
}


def find_arithmetic(name: str) -> Arithmetic:
    if name not in ARITHMETICS:
        fix = f"Use one of: {', '.join(ARITHMETICS)}"
        raise UsageError(f"unknown arithmetic {name!r}", fix=fix)
    return ARITHMETICS[name]
