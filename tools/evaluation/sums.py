"""What the metrics need to know of some samples, in a form that adds up."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np

from microtwin.schema import Array

UNKNOWN = -1
"""The true class of a sample without one, or of a pixel that a mask leaves out."""


@dataclass(slots=True)
class Sums:
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """By true and chosen class."""
    ranks: Counter[int] = field(default_factory=Counter)
    """By the number of classes that come before the true one."""
    values: int = 0
    absolute_error: float = 0.0
    squared_error: float = 0.0
    scores: list[Array] = field(default_factory=list)
    truths: list[Array] = field(default_factory=list)
    """Like the scores, kept only for an area under the curve."""

    def add(self, other: "Sums") -> None:
        for name in (found.name for found in fields(self)):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)

    def add_errors(self, errors: Array) -> None:
        self.values += errors.size
        self.absolute_error += float(np.abs(errors).sum())
        self.squared_error += float(np.square(errors).sum())

    def add_choices(self, truth: Array, chosen: Array) -> None:
        span = int(chosen.max()) + 1
        codes, counts = np.unique(truth.astype(np.int64) * span + chosen, return_counts=True)
        pairs = (divmod(code, span) for code in codes.tolist())
        self.pairs.update(dict(zip(pairs, counts.tolist(), strict=True)))

    def add_ranks(self, truth: Array, scores: Array) -> None:
        """Of equal scores the later class comes first, as in scikit-learn."""
        own = np.take_along_axis(scores, truth[:, None], axis=1)
        is_later = np.arange(scores.shape[1]) > truth[:, None]
        self.ranks.update(((scores > own) | ((scores == own) & is_later)).sum(axis=1).tolist())

    def predicted(self, classes: int) -> Array:
        counts = np.zeros(classes, np.int64)
        for (_, chosen), count in self.pairs.items():
            counts[chosen] += count
        return counts

    def confusion(self, classes: int) -> Array | None:
        """[true class, chosen class], or None without true classes."""
        known = {pair: count for pair, count in self.pairs.items() if pair[0] != UNKNOWN}
        if not known:
            return None
        matrix = np.zeros((classes, classes), np.int64)
        matrix[tuple(zip(*known, strict=True))] = list(known.values())
        return matrix
