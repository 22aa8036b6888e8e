"""The real FFT on int16 or int32, rounded at the same points as TFLM's, which is KISS FFT 1.3.

It is a mixed-radix decimation in time. Each stage first divides by its radix, so both directions
give the plain sum divided by the length. Products round with ties upward, and sums wrap around.
Here a complex array has a first axis of two, and every stage handles all butterflies at once.
"""

from math import prod
from typing import Any

import numpy as np

from microtwin.interpreter.ops.signal.butterflies import Butterflies
from microtwin.schema import Array


def radices(length: int) -> list[int] | None:
    """The stages for `length` real samples, in order. None if TFLM has no butterfly for one."""
    stages, rest = [], length // 2
    for radix in (4, 2, 3, 5):
        while rest % radix == 0:
            stages.append(radix)
            rest //= radix
    return stages[::-1] if rest == 1 and stages else None


def _conjugate(values: Array) -> Array:
    return np.array([values[0], -values[1]])


class IntegerFft(Butterflies):
    def __init__(self, stages: list[int], dtype: np.dtype[np.signedinteger], inverse: bool) -> None:
        super().__init__(dtype, inverse)
        self._points = points = prod(stages)
        self._stages = [
            (radix, self.stage_roots(points, radix, prod(stages[:number]))[:, None, :, None])
            for number, radix in enumerate(stages)
        ]
        self._twist = self.twist(points)[:, None]

    def forward(self, samples: Array) -> Array:
        """[rows, length] to [rows, length / 2 + 1, 2]."""
        packed = self._transform(samples.reshape(len(samples), -1, 2).transpose(2, 0, 1))
        even, odd = (part.astype(np.int64) for part in self._untangle(packed))
        spectrum = np.zeros((2, len(samples), self._points + 1), self.dtype)
        self._place(spectrum, (even + odd) >> 1, _conjugate(even - odd) >> 1)
        real, imaginary = self.divide(packed[:, :, 0], 2)
        spectrum[0, :, 0], spectrum[0, :, -1] = real + imaginary, real - imaginary
        return spectrum.transpose(1, 2, 0)

    def backward(self, pairs: Array) -> Array:
        """[rows, length / 2 + 1, 2] to [rows, length]."""
        spectrum = pairs.transpose(2, 0, 1)
        even, odd = self._untangle(spectrum)
        packed = np.empty((2, len(pairs), self._points), self.dtype)
        self._place(packed, even + odd, _conjugate(even - odd))
        lowest, highest = spectrum[0, :, 0], spectrum[0, :, -1]
        packed[:, :, 0] = self.divide(np.array([lowest + highest, lowest - highest]), 2)
        return self._transform(packed).transpose(1, 2, 0).reshape(len(pairs), -1)

    def _untangle(self, bins: Array) -> tuple[Array, Array]:
        """What bins k and N - k, for k from 1 to N / 2, say about the even and the odd samples."""
        half = self._points // 2
        low = self.divide(bins[..., 1 : half + 1], 2)
        high = self.divide(_conjugate(bins[..., self._points - half : self._points][..., ::-1]), 2)
        return low + high, self._rotate(low - high, self._twist)

    def _place(self, bins: Array, low: Array, high: Array) -> None:
        """Fill bins k and N - k. Where they are the same bin, `high` wins."""
        half = self._points // 2
        bins[..., 1 : half + 1] = low
        bins[..., self._points - half : self._points] = high[..., ::-1]

    def _transform(self, values: Array) -> Array:
        """The complex FFT along the last axis of [2, rows, points]."""
        rows = values.shape[1]
        for radix, roots in self._stages:
            # [2, rows, branch of the butterfly, partial transform, its bin]
            branches = self.divide(values, radix).reshape(2, rows, radix, -1, roots.shape[-1])
            branches[:, :, 1:] = self._rotate(branches[:, :, 1:], roots)
            values = np.concatenate(self.butterfly(*branches.transpose(2, 0, 1, 3, 4)), axis=-1)
        return values.reshape(2, rows, -1)

    def times_i(self, values: Array) -> Array:
        return np.array([-values[1], values[0]])

    def scale(self, values: Array, factor: Any) -> Array:
        return self._rounded(np.multiply(values, factor, dtype=np.int64))

    def _rotate(self, values: Array, roots: Array) -> Array:
        return self._rounded(values * roots[0] + self.times_i(values * roots[1]))

    def _rounded(self, products: Array) -> Array:
        return np.asarray(((products + (1 << (self.bits - 1))) >> self.bits).astype(self.dtype))
