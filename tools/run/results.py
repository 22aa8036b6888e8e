"""Each run's results, made from the stacked outputs only when they are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from microtwin.schema import Array, Tensor
from microtwin.tools.inputs import dequantize
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.run.meaning import Classifier, Detector, Row

_MOST_RUNS = 1024


@dataclass(frozen=True, slots=True)
class Run:
    """What one run gave."""

    outputs: list[Array]
    """As they are stored."""
    real_outputs: list[Array]
    top: list[Row] | None
    """With labels, the best classes, each with `class`, `label` and `score`."""
    detections: list[Row] | None
    """A detector's boxes, likewise, with `box` as (top, left, bottom, right)."""


@dataclass(frozen=True, slots=True, repr=False)
class Results(Sequence[Run]):
    length: int
    stacks: Sequence[Array]
    tensors: Sequence[Tensor]
    meaning: Classifier | Detector | None

    def __repr__(self) -> str:
        return f"<{self.length:,} runs>"

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.length)[index]
        if isinstance(chosen, range):
            return [self[run] for run in chosen]
        return next(self._runs(chosen, chosen + 1))

    def __iter__(self) -> Iterator[Run]:
        step = batch_length(self.tensors, _MOST_RUNS)
        for first in range(0, self.length, step):
            yield from self._runs(first, min(first + step, self.length))

    def _runs(self, first: int, stop: int) -> Iterator[Run]:
        stored, meaning = [stack[first:stop] for stack in self.stacks], self.meaning
        real = list(map(dequantize, stored, self.tensors))
        ranked = meaning.rank(stored) if isinstance(meaning, Classifier) else None
        for run in range(stop - first):
            values = [stack[run, ...] for stack in real]
            boxes = meaning.boxes(values) if isinstance(meaning, Detector) else None
            yield Run([s[run, ...] for s in stored], values, ranked[run] if ranked else None, boxes)
