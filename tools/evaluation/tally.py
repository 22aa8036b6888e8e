"""Adding up scored shards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.schema.tensor import Array
from microtwin.tools.evaluation.scoring import Scored


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a second model did on the same samples."""

    agreement: float
    """The share of samples on which both models choose the same class."""
    accuracy: float | None
    largest_difference: float
    """Between the two models' real scores."""


@dataclass(frozen=True, slots=True)
class Evaluation:
    samples: int
    """Those that were run."""
    correct: int | None
    accuracy: float | None
    confusion: Array | None
    """[true class, predicted class]. Like the two above, None without true classes."""
    predicted: Array
    """How often each class was chosen."""
    class_names: tuple[str, ...]
    against: Comparison | None
    clipped: int
    """Input values that quantising had to clip."""
    unreadable: tuple[str, ...]
    notes: tuple[str, ...]
    """How the files were read."""


class Tally:
    def __init__(self, classes: int) -> None:
        self.samples = self._agreeing = self._second_correct = self._clipped = 0
        self._largest_difference = 0.0
        self._predicted = np.zeros(classes, np.int64)
        self._confusion: Array | None = None
        self._notes: Counter[str] = Counter()
        self.unreadable: list[str] = []

    def add(self, scored: Scored) -> None:
        self.unreadable += scored.unreadable
        if not scored.predictions:
            return
        first, second = scored.predictions[0], scored.predictions[-1]
        self.samples += len(first)
        self._agreeing += int((first == second).sum())
        self._clipped += scored.clipped
        self._notes += scored.notes
        self._largest_difference = max(self._largest_difference, scored.largest_difference)
        np.add.at(self._predicted, first, 1)
        if scored.truth is not None:
            if self._confusion is None:
                self._confusion = np.zeros(self._predicted.shape * 2, np.int64)
            np.add.at(self._confusion, (scored.truth, first), 1)
            self._second_correct += int((second == scored.truth).sum())

    def result(self, names: Sequence[str] | None, notes: Sequence[str], two: bool) -> Evaluation:
        total, confusion = self.samples, self._confusion
        correct = None if confusion is None else int(confusion.trace())
        second = None if confusion is None else self._second_correct / total
        counted = (
            note if count == total else f"{note} ({count:,} of the samples)"
            for note, count in self._notes.items()
        )
        return Evaluation(
            samples=total,
            correct=correct,
            accuracy=None if correct is None else correct / total,
            confusion=confusion,
            predicted=self._predicted,
            class_names=tuple(names or map(str, range(len(self._predicted)))),
            against=Comparison(self._agreeing / total, second, self._largest_difference)
            if two
            else None,
            clipped=self._clipped,
            unreadable=tuple(self.unreadable),
            notes=(*notes, *counted),
        )
