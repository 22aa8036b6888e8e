"""The metrics by name, as scikit-learn defines them, and the gates on them."""

import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from math import sqrt

import numpy as np

from microtwin.schema import Array, InputError, UsageError
from microtwin.tools.detection.metrics import BOX_METRICS, ImageBoxes
from microtwin.tools.inputs.labels import Classes

UNKNOWN = -1
"""The true class of a sample without one, or of a pixel that a mask leaves out."""

# Each from a class's hits, its number of samples, and how often it was chosen.
RATIOS: dict[str, Callable[[Array, Array, Array], tuple[Array, Array]]] = {
    "precision": lambda hits, true, chosen: (hits, chosen),
    "recall": lambda hits, true, chosen: (hits, true),
    "f1": lambda hits, true, chosen: (2 * hits, true + chosen),
    "iou": lambda hits, true, chosen: (hits, true + chosen - hits),
}
AREAS = ("auc", "pauc")
ERRORS = ("mae", "rmse")
NAMES = ("accuracy", *RATIOS, "top-K", *AREAS, *ERRORS, *BOX_METRICS, "agreement")

_METRIC = re.compile(
    rf"(?P<kind>accuracy|agreement|{'|'.join(ERRORS)})|top[-_]?(?P<top>[1-9][0-9]{{0,8}})"
    rf"|(?P<by_class>{'|'.join((*RATIOS, *AREAS, *BOX_METRICS))})(?::(?P<of>.+))?",
    re.IGNORECASE,
)
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_GATE = re.compile(r"(.+?)(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*")


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    """The name as the user wrote it."""
    kind: str
    of: str | None = None
    """A class, or "mean"."""
    top: int = 1


@dataclass(frozen=True, slots=True)
class Requirement:
    """A gate such as "mae<=0.1", and how the model did."""

    text: str
    metric: str
    value: float
    is_met: bool


@dataclass(frozen=True, slots=True)
class Gate:
    text: str
    metric: Metric
    comparison: str
    bound: float

    def judge(self, value: float) -> Requirement:
        is_met = _COMPARISONS[self.comparison](value, self.bound)
        return Requirement(self.text, self.metric.name, value, is_met)


def parse_metric(name: str) -> Metric:
    if not (match := _METRIC.fullmatch(name := name.strip())):
        fix = f"Use one of: {', '.join(NAMES)}. For one class, write recall:NAME"
        raise UsageError(f"invalid metric {name!r}", fix=fix)
    kind = match["kind"] or match["by_class"] or "top"
    return Metric(name, kind.lower(), match["of"], int(match["top"] or 1))


def parse_gate(text: str) -> Gate:
    if not (match := _GATE.fullmatch(text)):
        fix = 'Write it as "mae<=0.1" or "accuracy>=95%", in quotes for the shell'
        raise UsageError(f"invalid requirement {text!r}", fix=fix)
    metric = parse_metric(match[1])
    digits, _, exponent = match[3].lower().partition("e")
    bound = float(f"{digits}e{int(exponent or 0) - (2 if match[4] else 0)}")  # Rounded only once.
    if (metric.kind in ERRORS and match[4]) or (metric.kind not in ERRORS and not 0 <= bound <= 1):
        fix = "A share lies between 0 and 1, or has a %; an error has none"
        raise UsageError(f"{text!r} has a bound that {metric.name} cannot have", fix=fix)
    return Gate(text, metric, match[2], bound)


@dataclass(slots=True)
class MetricSums:
    """What the metrics need to know of some samples, in a form that adds up."""

    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """Counts by true and predicted class."""
    ranks: Counter[int] = field(default_factory=Counter)
    """Counts by the number of classes that score above the true one."""
    values: int = 0
    absolute_error: float = 0.0
    squared_error: float = 0.0
    scores: list[Array] = field(default_factory=list)
    truths: list[Array] = field(default_factory=list)
    """The true classes. They and the scores are kept only for an area under the curve."""
    images: list[ImageBoxes] = field(default_factory=list)

    def add(self, other: "MetricSums") -> None:
        for name in (found.name for found in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if isinstance(ours, Counter):  # Its += goes through all that it holds.
                ours.update(theirs)
            else:
                ours += theirs
                setattr(self, name, ours)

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
        """Count each true class's rank. Of equal scores the later wins, as in scikit-learn."""
        own = np.take_along_axis(scores, truth[:, None], axis=1)
        is_later = np.arange(scores.shape[1]) > truth[:, None]
        self.ranks.update(((scores > own) | ((scores == own) & is_later)).sum(axis=1).tolist())

    def cells(self) -> Array:
        """Return the confusion matrix's filled cells, as rows of true, predicted and count."""
        filled = sorted((*pair, n) for pair, n in self.pairs.items() if pair[0] != UNKNOWN)
        return np.array(filled, np.int64).reshape(-1, 3)

    def accuracy(self) -> float | None:
        true, predicted, count = self.cells().T
        return int(count[true == predicted].sum()) / int(count.sum()) if len(count) else None

    def by_class(self, classes: int) -> tuple[Array, Array, Array]:
        """Return each class's hits, its number of samples, and how often it was predicted."""
        true, predicted, count = self.cells().T
        sides = (true, count * (true == predicted)), (true, count), (predicted, count)
        hits, samples, chosen = (np.bincount(*side, minlength=classes) for side in sides)
        return hits, samples, chosen


def chosen_class(metric: Metric, classes: Classes) -> int | None:
    """Return the class that a metric is about, or None for the mean. Of two, it is the second."""
    if metric.of is None:
        return 1 if classes.count == 2 else None
    found = classes.find(metric.of)
    if found is None and metric.of != "mean":
        raise UsageError(f"{metric.name} names no class: they are {classes.describe()}")
    return found


def measure(
    sums: MetricSums, classes: Classes, max_fpr: float, may_be_logits: bool, metric: Metric
) -> float:
    if metric.kind in ERRORS:
        mean = (sums.absolute_error if metric.kind == "mae" else sums.squared_error) / sums.values
        return mean if metric.kind == "mae" else sqrt(mean)
    if metric.kind == "top":
        return sum(n for rank, n in sums.ranks.items() if rank < metric.top) / sums.ranks.total()
    one = chosen_class(metric, classes)
    if metric.kind not in AREAS:
        hits, samples, chosen = counts = sums.by_class(classes.count)
        if metric.kind == "accuracy":
            return float(hits.sum() / samples.sum())
        ratios = class_ratios(metric.kind, *counts)
        return float(ratios[samples + chosen > 0].mean() if one is None else ratios[one])
    scores, truth = np.concatenate(sums.scores), np.concatenate(sums.truths)
    wanted = np.unique(truth) if one is None else np.array([one])
    if len(np.unique(truth)) < 2 or not np.isin(wanted, truth).all():
        raise InputError(f"{metric.name} needs samples both of a class and of others")
    scores = _log_softmax(scores) if may_be_logits and not are_probabilities(scores) else scores
    limit = max_fpr if metric.kind == "pauc" else 1.0
    return float(np.mean([_area_under_roc(scores[:, c], truth == c, limit) for c in wanted]))


def class_ratios(kind: str, *counts: Array) -> Array:
    """Return a ratio for each class, which is 0 where there is nothing to divide by."""
    part, whole = RATIOS[kind](*counts)
    return np.asarray(part / np.maximum(whole, 1))


def are_probabilities(scores: Array) -> bool:
    """Return whether every row of scores is a probability distribution already."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02))


def _log_softmax(logits: Array) -> Array:
    """Return scores that compare between samples. log1p keeps very confident ones apart."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    others = np.exp(shifted)
    others[np.arange(len(others)), shifted.argmax(axis=1)] = 0
    return np.asarray(shifted - np.log1p(others.sum(axis=1, keepdims=True)))


def _area_under_roc(scores: Array, is_positive: Array, max_fpr: float) -> float:
    """Return the area up to a false positive rate, scaled as McClish does: chance gives 0.5."""
    _, level = np.unique(-scores, return_inverse=True)
    false, true = (
        np.concatenate([[0], np.bincount(level, side).cumsum() / side.sum()])
        for side in (~is_positive, is_positive)
    )
    end = min(int(np.searchsorted(false, max_fpr, "right")), len(false) - 1)
    last = np.interp(max_fpr, false[end - 1 : end + 1], true[end - 1 : end + 1])
    area = np.trapezoid(np.append(true[:end], last), np.append(false[:end], max_fpr))
    by_chance = max_fpr**2 / 2
    return float(0.5 + 0.5 * (area - by_chance) / (max_fpr - by_chance))
