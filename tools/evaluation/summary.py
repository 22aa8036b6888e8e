"""From the sums over all shards to the report."""

from collections import Counter
from collections.abc import Sequence
from math import isnan, nan

import numpy as np

from microtwin.schema import (
    Array,
    InputError,
)
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.detection.metrics import (
    box_figures,
    center_figures,
)
from microtwin.tools.evaluation.metrics import (
    RATIOS,
    Gate,
    Metric,
    MetricSums,
    chosen_class,
    class_ratios,
    measure,
)
from microtwin.tools.evaluation.report import Comparison, Evaluation
from microtwin.tools.evaluation.scoring import Scored
from microtwin.tools.evaluation.task import Task
from microtwin.tools.evaluation.truth import TruthSpec
from microtwin.tools.inputs.labels import Classes

_MOST_CLASSES_IN_MATRIX = 1024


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
    cells = total.sums[0].cells()
    choices = total.counts["choices"]
    agreement = total.counts["agreeing"] / choices if choices else None
    (first, by_class), *second = (
        _figures(metrics, sums, its_task, classes, max_fpr, agreement)
        for sums, its_task in zip(total.sums, tasks, strict=True)
    )
    comparison = None
    if second:
        accuracy = _accuracy(total.sums[1].cells())
        comparison = Comparison(
            agreement,
            accuracy,
            nan if task.detector else total.largest_difference,
            second[0][0],
            verdicts[1],
        )
    counts, predicted = total.sums[0].by_class(task.classes), np.zeros(task.classes, np.int64)
    for (_, chosen), count in total.sums[0].pairs.items():
        predicted[chosen] += count
    confusion = None
    if len(cells) and task.classes <= _MOST_CLASSES_IN_MATRIX:
        confusion = np.zeros((task.classes, task.classes), np.int64)
        confusion[cells[:, 0], cells[:, 1]] = cells[:, 2]
    return Evaluation(
        samples=samples,
        correct=int(counts[0].sum()) if len(cells) else None,
        accuracy=_accuracy(cells),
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


def _figures(
    metrics: Sequence[Metric],
    sums: MetricSums,
    task: Task,
    classes: Classes,
    max_fpr: float,
    agreement: float | None,
) -> tuple[dict[str, float], dict[str, Array]]:
    """Return one model's metrics by name, and each class's by kind."""
    if not task.detector:
        counts, known = sums.by_class(task.classes), {"agreement": agreement or 0.0}
        values = {
            m.name: known[m.kind]
            if m.kind in known
            else measure(m, sums, classes, max_fpr, task.may_be_logits)
            for m in metrics
        }
        return values, {kind: class_ratios(kind, *counts) for kind in RATIOS if counts[1].any()}
    if not any(len(image.true) for image in sums.images):
        raise InputError("the ground truth has no object in any image")
    figures = (center_figures if task.detector.finds_centers else box_figures)(
        sums.images, task.classes
    )
    values = {}
    for metric in metrics:
        (overall, each), one = (
            figures[metric.kind],
            chosen_class(metric, classes) if metric.of else None,
        )
        values[metric.name] = (
            float(np.nanmean(each) if metric.of else overall) if one is None else float(each[one])
        )
        if isnan(values[metric.name]):
            raise InputError(f"{metric.name} needs an object of that class")
    return values, {kind: each for kind, (_, each) in figures.items()}


def _accuracy(cells: Array) -> float | None:
    true, predicted, count = cells.T
    return int(count[true == predicted].sum()) / int(count.sum()) if len(cells) else None


def _counted(texts: Counter[str], samples: int) -> tuple[str, ...]:
    return tuple(t if n >= samples else f"{t} ({n:,} of the samples)" for t, n in texts.items())
