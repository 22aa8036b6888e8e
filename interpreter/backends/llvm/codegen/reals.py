"""Elementary functions of float32. They work in float64 and round once, as the fallback does."""

import math

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.ir import Value, alike
from microtwin.interpreter.backends.llvm.codegen.vectors import clamp, multiply_add

_SHIFTER = 1.5 * 2.0**52
"""Adding this rounds a float64 to an integer, which then fills the low bits."""
_SERIES_TERMS = 12
_BEYOND_FLOAT32 = 200.0


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Return (2^n, e^r - 1) for x = n ln 2 + r, with the smallest r."""
    x = clamp(x, -_BEYOND_FLOAT32, _BEYOND_FLOAT32)
    shifted = multiply_add(x, 1 / math.log(2), _SHIFTER)
    rest = multiply_add(shifted - _SHIFTER, -math.log(2), x)
    series = alike(1 / math.factorial(_SERIES_TERMS), rest)[0]
    for term in range(_SERIES_TERMS - 1, 0, -1):
        series = multiply_add(series, rest, 1 / math.factorial(term))
    return ((shifted.view(np.int64) + 1023) << 52).view(np.float64), series * rest


def _expm1(x: Value) -> Value:
    power, excess = _exp_parts(x)
    return multiply_add(power, excess, power - 1)


def exp(x: Value) -> Value:
    power, excess = _exp_parts(x.to(np.float64))
    return multiply_add(power, excess, power).to(np.float32)


def expm1(x: Value) -> Value:
    return _expm1(x.to(np.float64)).to(np.float32)


def tanh(x: Value) -> Value:
    excess = _expm1(x.to(np.float64) * 2)
    return (excess / (excess + 2)).to(np.float32)
