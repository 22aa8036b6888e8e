"""From the sums over all shards to the report."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from microtwin.schema import Array, InputError
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.evaluation.metrics import RATIOS, Gate, Metric, class_ratios, measure
from microtwin.tools.evaluation.report import Comparison, Evaluation
from microtwin.tools.evaluation.scoring import Scored
from microtwin.tools.evaluation.sums import Sums
from microtwin.tools.evaluation.truth import Question


def summarize(
    total: Scored,
    question: Question,
    metrics: Sequence[Metric],
    gates: Sequence[Gate],
    max_fpr: float,
    on_devices: Sequence[OnDevice],
) -> Evaluation:
    """`on_devices` has an entry for each model."""
    task, classes = question.task, question.classes
    agreement = None
    if total.choices == total.samples * question.size:
        agreement = total.agreeing / total.choices
    else:  # Logits without a threshold choose no class, though some shards may have passed.
        for sums in total.sums:
            sums.pairs.clear()
    first, last = total.sums[0], total.sums[-1]
    confusion = first.confusion(task.classes)
    if task.kind == "masks" and first.pairs and confusion is None and question.truth is not None:
        raise InputError("the masks leave out every pixel")

    def figures(sums: Sums) -> dict[str, float]:
        known = {"agreement": agreement or 0.0}
        return {
            m.name: known[m.kind] if m.kind in known else measure(m, sums, classes, max_fpr)
            for m in metrics
        }

    values, against = figures(first), None
    if len(total.sums) > 1:
        accuracy = _accuracy(last.confusion(task.classes))
        against = Comparison(
            agreement, accuracy, total.largest_difference, figures(last), on_devices[-1]
        )
    return Evaluation(
        samples=total.samples,
        correct=None if confusion is None else int(confusion.trace()),
        accuracy=_accuracy(confusion),
        confusion=confusion,
        predicted=first.predicted(task.classes),
        class_names=tuple(classes.names or map(str, range(task.classes))),
        against=against,
        clipped=total.clipped,
        unreadable=tuple(total.unreadable),
        notes=(*question.notes, *_counted(total.notes, total.samples)),
        task=task.kind,
        metrics=values,
        by_class={} if confusion is None else {k: class_ratios(k, confusion) for k in RATIOS},
        requirements=tuple(gate.judge(values[gate.metric.name]) for gate in gates),
        warnings=(*_counted(total.warnings, total.samples), *_counted_from_one(confusion)),
        on_device=on_devices[0],
    )


def _accuracy(confusion: Array | None) -> float | None:
    return None if confusion is None else int(confusion.trace()) / int(confusion.sum())


def _counted(texts: Counter[str], samples: int) -> Iterator[str]:
    for text, count in texts.items():
        yield text if count == samples else f"{text} ({count:,} of the samples)"


def _counted_from_one(confusion: Array | None) -> Iterator[str]:
    """A set that lacks its last class passes for one that counts from 0."""
    if confusion is None or confusion[0].any() or np.count_nonzero(confusion.sum(axis=1)) < 2:
        return
    if 2 * confusion.trace(-1) > confusion.sum():
        yield (
            "the true classes seem to count from 1: none is 0, and most are one above the model's. "
            "If so, name the classes 1, 2... in a file for --labels, and pass --truth-as names"
        )
