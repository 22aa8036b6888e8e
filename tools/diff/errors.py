"""An error's size, summed over runs."""

from dataclasses import dataclass
from math import inf

import numpy as np

from microtwin.schema.tensor import Array
from microtwin.tools.golden.comparison import real_error


@dataclass(frozen=True, slots=True)
class ErrorFigures:
    """In real units."""

    differing: int
    largest: float
    rms: float
    snr_db: float
    """The reference's power over the error's. Infinite, or null in JSON, for no error."""


@dataclass(slots=True)
class ErrorSum:
    count: int = 0
    differing: int = 0
    largest: float = 0.0
    noise: float = 0.0
    signal: float = 0.0

    def add(self, reference: Array, a: Array, b: Array) -> None:
        error = real_error(a, b)
        self.count += error.size
        self.differing += int(np.count_nonzero(error))
        self.largest = max(self.largest, float(error.max(initial=0)))
        self.noise += float(np.square(error).sum())
        self.signal += float(np.square(reference[np.isfinite(reference)]).sum())

    def figures(self) -> ErrorFigures:
        snr = float(10 * np.log10(self.signal / self.noise)) if self.noise else inf
        return ErrorFigures(
            self.differing, self.largest, (self.noise / (self.count or 1)) ** 0.5, snr
        )
