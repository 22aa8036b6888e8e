"""Each run's classes or detections, made from the stacked outputs when they are asked for."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, InputError, Tensor, UsageError, dequantize
from microtwin.tools.detection.detector import Detector
from microtwin.tools.inputs.labels import Labels, class_names
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.inputs.samples import ImageRegion
from microtwin.tools.inputs.scores import class_count, class_scores, default_threshold


@dataclass(frozen=True, slots=True)
class Run:
    """What one run gave."""

    outputs: list[Array]
    """The outputs as they are stored."""
    real_outputs: list[Array]
    top: list[dict[str, Any]] | None
    """With labels, the best classes, each with `class`, `label` and `score`."""
    detections: list[dict[str, Any]] | None
    """A detector's, likewise, with `box` as fractions of the image: top, left, bottom, right."""
    source: str | None = None
    """The file that the first input came from."""


@dataclass(frozen=True, slots=True)
class Classifier:
    position: int
    tensor: Tensor
    names: list[str]
    top: int
    threshold: float
    """The value at which a single score parts its two classes."""

    def rank(self, stacks: Sequence[Array]) -> list[list[dict[str, Any]]]:
        """Return the best classes of each run."""
        scores = class_scores(stacks[self.position], self.tensor, self.threshold)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.top]
        runs = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        return [
            [{"class": i, "label": self.names[i], "score": s} for i, s in zip(*run, strict=True)]
            for run in runs
        ]


def find_classifier(
    interpreter: Interpreter, labels: Labels, top: int, threshold: float | None
) -> Classifier:
    """Return the first output that has as many classes as there are labels."""
    faults = []
    for position, tensor in enumerate(interpreter.outputs):
        try:
            names = (classes := class_count(tensor)) and class_names(labels, classes)
        except InputError as fault:
            faults.append(fault)
            continue
        if names:
            if threshold is None and tensor.size == 1:
                threshold = default_threshold(interpreter.model, tensor)
            return Classifier(position, tensor, names, top, threshold or 0)
    found = ", ".join(tensor.describe() for tensor in interpreter.outputs)
    raise faults[0] if faults else UsageError(f"--labels needs a vector of scores, not {found}")


@dataclass(frozen=True, slots=True, repr=False)
class Results(Sequence[Run]):
    length: int
    stacks: Sequence[Array]
    tensors: Sequence[Tensor]
    meaning: Classifier | Detector | None
    files: Sequence[tuple[int, str | None, ImageRegion | None]]
    """The first run of each batch, with its file and its place in the image."""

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
        step = batch_length(self.tensors, 1024)
        for first in range(0, self.length, step):
            yield from self._runs(first, min(first + step, self.length))

    def _runs(self, first: int, stop: int) -> Iterator[Run]:
        stored, meaning = [stack[first:stop] for stack in self.stacks], self.meaning
        real = list(map(dequantize, stored, self.tensors))
        ranked = meaning.rank(stored) if isinstance(meaning, Classifier) else None
        for run in range(stop - first):
            _, source, place = self.files[
                bisect_right(self.files, first + run, key=lambda f: f[0]) - 1
            ]
            values = [stack[run, ...] for stack in real]
            found = _detections(meaning, values, place) if isinstance(meaning, Detector) else None
            yield Run(
                [s[run, ...] for s in stored],
                values,
                ranked[run] if ranked else None,
                found,
                source,
            )


def _detections(
    detector: Detector, outputs: Sequence[Array], region: ImageRegion | None
) -> list[dict[str, Any]]:
    size, found = region.size if region else detector.size if detector.decode else None, []
    for *box, score, number in detector.detect(outputs, region).tolist():
        label = detector.names[round(number)] if detector.names else None
        found.append(row := {"class": round(number), "label": label, "score": score, "box": box})
        if size:
            top, left, bottom, right = row["box_pixels"] = np.multiply(box, size * 2).tolist()
            row["center_pixels"] = {"x": (left + right) / 2, "y": (top + bottom) / 2}
    return found
