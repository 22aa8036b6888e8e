"""All fixed-point arithmetic, and the ways in which TFLM's versions differ in it.

Values are int32 on the device and int64 arrays here, so that no product overflows.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema.tensor import Array

Rounding = Literal["double", "single", "wide"]

INT32_MAX = 2**31 - 1


def round_half_away(values: ArrayLike) -> Array:
    """C's round(), in the precision of its argument."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * (np.asarray(values) - whole)))


def wrap_int32(values: ArrayLike) -> Array:
    return np.asarray(values).astype(np.int32).astype(np.int64)


def doubling_high_product(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b / 2^31 with ties upward: the Q31 product. Only -2^31 squared saturates."""
    product = np.multiply(a, b, dtype=np.int64)
    return np.asarray(np.minimum((product + (1 << 30)) >> 31, INT32_MAX))


def rounding_shift_right(values: ArrayLike, bits: ArrayLike) -> Array:
    """values / 2^bits with ties away from zero."""
    values, bits = np.asarray(values, np.int64), np.asarray(bits, np.int64)
    return np.asarray((values + ((1 << bits) >> 1) - ((values < 0) & (bits > 0))) >> bits)


@dataclass(frozen=True, slots=True, eq=False)
class Multiplier:
    """The real number mantissa * 2^(shift - 31): a scalar, or one per index of the last axis."""

    mantissa: Array
    shift: Array
    rounding: Rounding

    def widened(self) -> "Multiplier":
        """The form for 64-bit accumulators, whose mantissa keeps only 15 bits."""
        reduced = np.minimum((self.mantissa + (1 << 15)) >> 16, 0x7FFF)
        return Multiplier(np.asarray(reduced << 16), self.shift, "wide")

    def apply(self, values: ArrayLike) -> Array:
        """Multiply, giving int64.

        "double" shifts left in 32 bits, rounds the Q31 product with ties upward, then shifts right
        with ties away from zero. "single" and "wide" round once, with ties upward.
        """
        if self.rounding == "double":
            if (self.shift > 0).any():
                values = wrap_int32(np.asarray(values, np.int64) << np.maximum(self.shift, 0))
            high = doubling_high_product(values, self.mantissa)
            return rounding_shift_right(high, np.maximum(-self.shift, 0))
        dropped = 16 if self.rounding == "wide" else 0
        bits = np.maximum(31 - dropped - self.shift, 1)
        product = np.multiply(values, self.mantissa >> dropped, dtype=np.int64)
        return wrap_int32((product + (1 << (bits - 1))) >> bits)


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """One TFLM version or build."""

    name: str
    rounding: Rounding
    precision: type[np.floating[Any]]
    """For the scale expressions that versions disagree on: `precision(a) * precision(b)`."""

    def multiplier(self, real: ArrayLike) -> Multiplier:
        """A Q31 mantissa, with ties away from zero, and an exponent. Under 2^-32 is zero."""
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        mantissa = round_half_away(fraction * 2.0**31).astype(np.int64)
        carried = mantissa == 1 << 31
        mantissa, shift = mantissa >> carried, exponent.astype(np.int64) + carried
        mantissa, shift = np.where(shift < -31, 0, mantissa), np.where(shift < -31, 0, shift)
        if self.rounding == "single":
            mantissa, shift = np.where(shift > 30, INT32_MAX, mantissa), np.minimum(shift, 30)
        return Multiplier(np.asarray(mantissa), np.asarray(shift), self.rounding)


ARITHMETICS = {
    arithmetic.name: arithmetic
    for arithmetic in (
        Arithmetic("tflm", "double", np.float64),
        Arithmetic("tflm-2026-08", "double", np.float32),
        Arithmetic("single-rounding", "single", np.float64),
    )
}
