"""What the device prints in place of a layer's values. export's golden.c computes the same."""

import zlib
from math import isfinite

import numpy as np

from microtwin.schema import Array
from microtwin.tools.common.comparison import Tolerance, float_allowance


def checksum(values: Array) -> int:
    """The CRC-32 of the bytes. Floats differ between machines in their last bits, so theirs is
    a weighted sum, as the bits of a float32."""
    if values.dtype != np.float32:
        return zlib.crc32(values.tobytes())
    mixed = np.arange(1, values.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    # Scattered signs and sizes from 0.5 to 1: no value goes unseen, and errors seldom cancel.
    weights = np.where(mixed >> 31, -1, 1) * ((mixed >> 16 | 0x8000) / 65536)
    with np.errstate(all="ignore"):
        return int(np.float32((weights * values.ravel()).sum()).view(np.uint32))


def sum_allowance(values: Array, tolerance: Tolerance) -> float:
    """Return how far a float layer's sum may be off. Errors of random sign add in quadrature."""
    if not isfinite(expected := _as_float(checksum(values))):
        return 0.0
    return float(np.linalg.norm(float_allowance(values, tolerance))) + abs(expected) * 2**-22


def checksum_passes(values: Array, found: int, tolerance: Tolerance) -> bool:
    if values.dtype != np.float32:
        return found == checksum(values)
    expected, actual = _as_float(checksum(values)), _as_float(found)
    if not isfinite(expected):
        return not isfinite(actual)
    return abs(actual - expected) <= sum_allowance(values, tolerance)


def is_judged(values: Array, tolerance: Tolerance) -> bool:
    """A CRC cannot tell one step from many."""
    return values.dtype == np.float32 or not tolerance.steps


def _as_float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))
