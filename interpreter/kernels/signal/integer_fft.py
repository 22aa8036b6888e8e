"""The real FFT on int16 or int32, rounded at the same points as TFLM's, which is KISS FFT 1.3.

It is a mixed-radix decimation in time. Each stage first divides by its radix, so both directions
give the plain sum divided by the length. Products round with ties upward, and sums wrap around.
Here a complex array has a first axis of two, and every stage handles all butterflies at once.
"""

from collections.abc import Callable

import numpy as np

from microtwin.schema.tensor import Array


def radices(length: int) -> list[int] | None:
    """The stages for `length` real samples, in order. None if TFLM has no butterfly for one."""
    stages, rest = [], length // 2
    for radix in (4, 2, 3, 5):
        while rest % radix == 0:
            stages.append(radix)
            rest //= radix
    return stages[::-1] if rest == 1 and stages else None


def _times_i(values: Array) -> Array:
    return np.array([-values[1], values[0]])


def _conjugate(values: Array) -> Array:
    return np.array([values[0], -values[1]])


class IntegerFft:
    def __init__(self, stages: list[int], dtype: np.dtype[np.signedinteger], inverse: bool) -> None:
        self._dtype = dtype
        self._one = np.int64(np.iinfo(dtype).max)
        self._bits = 8 * dtype.itemsize - 1
        self._sign = 1 if inverse else -1
        self._points = points = int(np.prod(stages))
        self._roots = self._unit(2 * np.pi * np.arange(points) / points)
        self._stages = []
        done = 1
        for radix in stages:
            exponents = np.outer(range(radix), range(done)) * (points // (done * radix))
            self._stages.append((radix, self._roots[:, None, exponents[1:, None]]))
            done *= radix
        self._twist = self._unit(np.pi * (np.arange(1, points // 2 + 1) / points + 0.5))[:, None]

    def forward(self, samples: Array) -> Array:
        """[rows, length] to [rows, length / 2 + 1, 2]."""
        packed = self._transform(samples.reshape(len(samples), -1, 2).transpose(2, 0, 1))
        even, odd = (part.astype(np.int64) for part in self._untangle(packed))
        spectrum = np.zeros((2, len(samples), self._points + 1), self._dtype)
        self._place(spectrum, (even + odd) >> 1, _conjugate(even - odd) >> 1)
        real, imaginary = self._divide(packed[:, :, 0], 2)
        spectrum[0, :, 0], spectrum[0, :, -1] = real + imaginary, real - imaginary
        return spectrum.transpose(1, 2, 0)

    def backward(self, pairs: Array) -> Array:
        """[rows, length / 2 + 1, 2] to [rows, length]."""
        spectrum = pairs.transpose(2, 0, 1)
        even, odd = self._untangle(spectrum)
        packed = np.empty((2, len(pairs), self._points), self._dtype)
        self._place(packed, even + odd, _conjugate(even - odd))
        lowest, highest = spectrum[0, :, 0], spectrum[0, :, -1]
        packed[:, :, 0] = self._divide(np.array([lowest + highest, lowest - highest]), 2)
        return self._transform(packed).transpose(1, 2, 0).reshape(len(pairs), -1)

    def _untangle(self, bins: Array) -> tuple[Array, Array]:
        """What bins k and N - k, for k from 1 to N / 2, say about the even and the odd samples."""
        half = self._points // 2
        low = self._divide(bins[..., 1 : half + 1], 2)
        high = self._divide(_conjugate(bins[..., self._points - half : self._points][..., ::-1]), 2)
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
            branches = self._divide(values, radix).reshape(2, rows, radix, -1, roots.shape[-1])
            branches[:, :, 1:] = self._rotate(branches[:, :, 1:], roots)
            butterfly: Callable[..., list[Array]] = getattr(self, f"_radix_{radix}")
            values = np.concatenate(butterfly(*branches.transpose(2, 0, 1, 3, 4)), axis=-1)
        return values.reshape(2, rows, -1)

    def _radix_2(self, a: Array, b: Array) -> list[Array]:
        return [a + b, a - b]

    def _radix_4(self, a: Array, b: Array, c: Array, d: Array) -> list[Array]:
        evens, odds, gap, turned = a + c, b + d, a - c, _times_i(b - d) * self._sign
        return [evens + odds, gap + turned, evens - odds, gap - turned]

    def _radix_3(self, a: Array, b: Array, c: Array) -> list[Array]:
        middle = a - ((b + c) >> 1)
        turned = _times_i(self._scale(b - c, self._roots[1, self._points // 3]))
        return [a + b + c, middle + turned, middle - turned]

    def _radix_5(self, a: Array, b: Array, c: Array, d: Array, e: Array) -> list[Array]:
        scale, fifth = self._scale, self._points // 5
        (cos1, cos2), (sin1, sin2) = self._roots[:, [fifth, 2 * fifth]]
        near = a + scale(b + e, cos1) + scale(c + d, cos2)
        far = a + scale(b + e, cos2) + scale(c + d, cos1)
        near_turn = _times_i(scale(b - e, sin1) + scale(c - d, sin2))
        far_turn = _times_i(scale(b - e, sin2) - scale(c - d, sin1))
        total = a + b + c + d + e
        return [total, near + near_turn, far + far_turn, far - far_turn, near - near_turn]

    def _unit(self, angles: Array) -> Array:
        parts = np.array([np.cos(angles), np.sin(self._sign * angles)])
        return np.asarray(np.floor(0.5 + self._one * parts), np.int64)

    def _rounded(self, products: Array) -> Array:
        return np.asarray(((products + (1 << (self._bits - 1))) >> self._bits).astype(self._dtype))

    def _scale(self, values: Array, factor: np.int64) -> Array:
        return self._rounded(np.multiply(values, factor, dtype=np.int64))

    def _divide(self, values: Array, divisor: int) -> Array:
        return self._scale(values, self._one // divisor)

    def _rotate(self, values: Array, roots: Array) -> Array:
        return self._rounded(values * roots[0] + _times_i(values * roots[1]))
