"""What an evaluation found, from the sums over all shards."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isnan, nan
from typing import Any

import numpy as np

from microtwin.schema import Array, InputError
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.records import Report, as_fields
from microtwin.tools.detection.detector import Detector
from microtwin.tools.detection.metrics import box_figures, center_figures
from microtwin.tools.evaluation.metrics import (
    RATIOS,
    Gate,
    Metric,
    MetricSums,
    Requirement,
    chosen_class,
    class_ratios,
    measure,
)
from microtwin.tools.evaluation.scoring import Scored
from microtwin.tools.evaluation.task import Task, TaskKind
from microtwin.tools.evaluation.truth import TruthSpec
from microtwin.tools.inputs.labels import Classes

_MOST_CLASSES_IN_MATRIX = 1024


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a second model did on the same samples."""

    agreement: float | None
    """The share of samples on which both models choose the same class, if they choose any."""
    accuracy: float | None
    largest_difference: float
    """The largest difference between the two models' real scores. NaN for detectors."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    on_device: OnDevice = field(default_factory=OnDevice)


@dataclass(frozen=True, slots=True)
class Evaluation(Report):
    """A model's results on a dataset. For masks, classes are counted by the pixel."""

    samples: int
    """The number of samples that were run."""
    correct: int | None
    accuracy: float | None
    confusion: Array | None
    """Counts by [true class, predicted class]. None without true classes, or for over 1,024."""
    predicted: Array
    """How often each class was chosen."""
    class_names: tuple[str, ...]
    against: Comparison | None
    clipped: int
    """Input values that quantising had to clip."""
    unreadable: tuple[str, ...]
    notes: tuple[str, ...]
    """How the files were read."""
    task: TaskKind = "classes"
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The values, by the names that were asked for."""
    by_class: Mapping[str, Array] = field(default_factory=dict)
    """Each class's precision, recall, f1 and iou, or a detector's own metrics."""
    requirements: tuple[Requirement, ...] = ()
    warnings: tuple[str, ...] = ()
    on_device: OnDevice = field(default_factory=OnDevice)
    confusion_cells: Array | None = None
    """The confusion matrix's filled cells, as rows of true class, predicted class and count."""

    @property
    def passed(self) -> bool:
        """Whether every requirement is met."""
        return all(requirement.is_met for requirement in self.requirements)

    def _shown(self) -> dict[str, Any]:
        return as_fields(self) | {"passed": self.passed}


def summarize(
    total: Scored,
    spec: TruthSpec,
    tasks: Sequence[Task],
    metrics: Sequence[Metric],
    gates: Sequence[Gate],
    max_fpr: float,
    verdicts: Sequence[OnDevice],
) -> Evaluation:
    """Return the report. `tasks` and `verdicts` have an entry for each model."""
    task, classes, samples = spec.task, spec.classes, total.counts["samples"]
    sums, choices = total.sums[0], total.counts["choices"]
    cells, agreement = sums.cells(), total.counts["agreeing"] / choices if choices else None

    def figures(model: int) -> tuple[dict[str, float], dict[str, Array]]:
        """Return one model's metrics by name, and each class's by kind."""
        its_task, its_sums = tasks[model], total.sums[model]
        if its_task.detector:
            return _detection_figures(metrics, its_sums, its_task.detector, classes)
        agreeing = agreement or 0.0
        measured = partial(measure, its_sums, classes, max_fpr, its_task.may_be_logits)
        values = {m.name: agreeing if m.kind == "agreement" else measured(m) for m in metrics}
        counts = its_sums.by_class(classes.count)
        return values, {kind: class_ratios(kind, *counts) for kind in RATIOS if counts[1].any()}

    (first, by_class), comparison = figures(0), None
    if len(tasks) > 1:
        largest = nan if task.detector else total.largest_difference
        accuracy = total.sums[1].accuracy()
        comparison = Comparison(agreement, accuracy, largest, figures(1)[0], verdicts[1])
    predicted = np.zeros(task.classes, np.int64)
    for (_, chosen), count in sums.pairs.items():
        predicted[chosen] += count
    confusion = None
    if len(cells) and task.classes <= _MOST_CLASSES_IN_MATRIX:
        confusion = np.zeros((task.classes, task.classes), np.int64)
        confusion[cells[:, 0], cells[:, 1]] = cells[:, 2]
    return Evaluation(
        samples=samples,
        correct=int(sums.by_class(task.classes)[0].sum()) if len(cells) else None,
        accuracy=sums.accuracy(),
        confusion=confusion,
        predicted=predicted,
        class_names=tuple(classes.names or map(str, range(task.classes))),
        against=comparison,
        clipped=total.counts["clipped"],
        unreadable=tuple(total.unreadable),
        notes=(*spec.notes, *_counted(total.notes, samples)),
        task=task.kind,
        metrics=first,
        by_class=by_class,
        requirements=tuple(gate.judge(first[gate.metric.name]) for gate in gates),
        warnings=_counted(total.warnings, samples),
        on_device=verdicts[0],
        confusion_cells=cells if len(cells) else None,
    )


def _detection_figures(
    metrics: Sequence[Metric], sums: MetricSums, detector: Detector, classes: Classes
) -> tuple[dict[str, float], dict[str, Array]]:
    if not any(len(image.true) for image in sums.images):
        raise InputError("the ground truth has no object in any image")
    score = center_figures if detector.finds_centers else box_figures
    figures, values = score(sums.images, detector.classes), {}
    for metric in metrics:
        value, each = figures[metric.kind]
        if metric.of:
            one = chosen_class(metric, classes)
            value = float(np.nanmean(each) if one is None else each[one])
        if isnan(value):
            raise InputError(f"{metric.name} needs an object of that class")
        values[metric.name] = value
    return values, {kind: each for kind, (_, each) in figures.items()}


def _counted(texts: Counter[str], samples: int) -> tuple[str, ...]:
    return tuple(t if n >= samples else f"{t} ({n:,} of the samples)" for t, n in texts.items())
