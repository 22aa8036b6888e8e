"""The FFT's smallest steps, apart from how complex numbers are held: as arrays, or in registers."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from microtwin.schema import Array


class Butterflies(ABC):
    """Integer factors are fractions of `one`, the type's largest value."""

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
        """[cosine and sine, branch after the first, bin] for joining transforms of `done` bins."""
        exponents = np.outer(range(1, radix), range(done)) * (points // (done * radix))
        return self._unit(2 * np.pi * exponents / points)

    def twist(self, points: int) -> Array:
        """The roots that turn `points` complex bins into those of twice as many real samples."""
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
