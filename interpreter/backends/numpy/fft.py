"""The real FFT on int16 or int32, rounded at the same points as TFLM's, which is KISS FFT 1.3.

It is a mixed-radix decimation in time. Each stage first divides by its radix, so both directions
give the plain sum divided by the length. Products round with ties upward, and sums wrap around.
Here a complex array has a first axis of two, and every stage handles all butterflies at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import prepares
from microtwin.interpreter.core import Execute, Node, Operands
from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.primitives import DType, signal
from microtwin.schema import Array, integer_range


class Butterflies(ABC):
    """The FFT's smallest steps, whether complex numbers are held in arrays or in registers.

    Integer factors are fractions of `one`, the type's largest value.
    """

    def __init__(self, dtype: np.dtype[Any], inverse: bool) -> None:
        self.dtype = dtype
        self.inverse = inverse
        self.is_float = dtype.kind == "f"
        self.one = 1 if self.is_float else int(np.iinfo(dtype).max)
        self.bits = 8 * dtype.itemsize - 1
        self._sign = 1 if inverse else -1

    @abstractmethod
    def times_i(self, values: Any) -> Any: ...

    @abstractmethod
    def scale(self, values: Any, factor: Any) -> Any: ...

    def halve(self, values: Any) -> Any:
        return values * 0.5 if self.is_float else values >> 1

    def divide(self, values: Any, divisor: int) -> Any:
        return self.scale(values, 1 / divisor if self.is_float else self.one // divisor)

    def stage_roots(self, points: int, radix: int, done: int) -> Array:
        """Return [cosine and sine, later branch, bin], for joining transforms of `done` bins."""
        exponents = np.outer(range(1, radix), range(done)) * (points // (done * radix))
        return self._unit(2 * np.pi * exponents / points)

    def twist(self, points: int) -> Array:
        """Return the roots that turn `points` complex bins into those of 2 * points reals."""
        return self._unit(np.pi * (np.arange(1, points // 2 + 1) / points + 0.5))

    def butterfly(self, *branches: Any) -> list[Any]:
        by_radix: dict[int, Any] = {2: self._two, 3: self._three, 4: self._four, 5: self._five}
        return list(by_radix[len(branches)](*branches))

    def _two(self, a: Any, b: Any) -> list[Any]:
        return [a + b, a - b]

    def _three(self, a: Any, b: Any, c: Any) -> list[Any]:
        middle = a - self.halve(b + c)
        turned = self.times_i(self.scale(b - c, self._unit(2 * np.pi / 3)[1]))
        return [a + b + c, middle + turned, middle - turned]

    def _four(self, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
        evens, odds, gap, turned = a + c, b + d, a - c, self.times_i(b - d) * self._sign
        return [evens + odds, gap + turned, evens - odds, gap - turned]

    def _five(self, a: Any, b: Any, c: Any, d: Any, e: Any) -> list[Any]:
        scale = self.scale
        (cos1, cos2), (sin1, sin2) = self._unit(2 * np.pi * np.array([1, 2]) / 5)
        near = a + scale(b + e, cos1) + scale(c + d, cos2)
        far = a + scale(b + e, cos2) + scale(c + d, cos1)
        near_turn = self.times_i(scale(b - e, sin1) + scale(c - d, sin2))
        far_turn = self.times_i(scale(b - e, sin2) - scale(c - d, sin1))
        total = a + b + c + d + e
        return [total, near + near_turn, far + far_turn, far - far_turn, near - near_turn]

    def _unit(self, angles: Array | float) -> Array:
        parts = np.array([np.cos(angles), np.sin(self._sign * angles)])
        return parts if self.is_float else np.asarray(np.floor(0.5 + self.one * parts), np.int64)


def _conjugate(values: Array) -> Array:
    return np.array([values[0], -values[1]])


class IntegerFft(Butterflies):
    def __init__(self, stages: Sequence[int], dtype: DType, inverse: bool) -> None:
        super().__init__(dtype, inverse)
        self._points = points = prod(stages)
        self._stages = [
            (radix, self.stage_roots(points, radix, prod(stages[:number]))[:, None, :, None])
            for number, radix in enumerate(stages)
        ]
        self._twist = self.twist(points)[:, None]

    def forward(self, samples: Array) -> Array:
        """Transform [rows, length] to [rows, length / 2 + 1, 2]."""
        packed = self._transform(samples.reshape(len(samples), -1, 2).transpose(2, 0, 1))
        even, odd = (part.astype(np.int64) for part in self._untangle(packed))
        spectrum = np.zeros((2, len(samples), self._points + 1), self.dtype)
        self._place(spectrum, (even + odd) >> 1, _conjugate(even - odd) >> 1)
        real, imaginary = self.divide(packed[:, :, 0], 2)
        spectrum[0, :, 0], spectrum[0, :, -1] = real + imaginary, real - imaginary
        return spectrum.transpose(1, 2, 0)

    def backward(self, pairs: Array) -> Array:
        """Transform [rows, length / 2 + 1, 2] to [rows, length]."""
        spectrum = pairs.transpose(2, 0, 1)
        even, odd = self._untangle(spectrum)
        packed = np.empty((2, len(pairs), self._points), self.dtype)
        self._place(packed, even + odd, _conjugate(even - odd))
        lowest, highest = spectrum[0, :, 0], spectrum[0, :, -1]
        packed[:, :, 0] = self.divide(np.array([lowest + highest, lowest - highest]), 2)
        return self._transform(packed).transpose(1, 2, 0).reshape(len(pairs), -1)

    def _untangle(self, bins: Array) -> tuple[Array, Array]:
        """Return the even and the odd samples' parts of bins k and N - k, for k in 1..N/2."""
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
        """Return the complex FFT along the last axis of [2, rows, points]."""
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


@prepares(signal.Fft)
def transform(op: signal.Fft, node: Node) -> Execute:
    dtype = node.output.dtype
    fixed = IntegerFft(op.radices, dtype, op.inverse) if op.radices and dtype.kind == "i" else None

    def rounded(values: Array) -> Array:
        return values if dtype.kind == "f" else round_half_away(values).clip(*integer_range(dtype))

    def forward(samples: Array) -> Array:
        frames = np.zeros((op.rows, op.length), dtype)
        frames[:, : samples.shape[1]] = samples
        if fixed:
            return fixed.forward(frames)
        spectrum = np.fft.rfft(frames.astype(np.float64)) / (op.length if dtype.kind == "i" else 1)
        return rounded(spectrum.view(np.float64))

    def backward(pairs: Array) -> Array:
        if fixed:
            return fixed.backward(pairs.reshape(op.rows, -1, 2))
        return rounded(np.fft.irfft(pairs.astype(np.float64).view(np.complex128)))

    def execute(io: Operands) -> None:
        rows = io.inputs[0].reshape(op.rows, -1)
        io.output[...] = (backward if op.inverse else forward)(rows).reshape(io.output.shape)

    return execute
