"""The metrics by name, as scikit-learn defines them, and the gates on them."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt

import numpy as np

from microtwin.schema import Array, InputError, UsageError
from microtwin.tools.evaluation.classes import Classes
from microtwin.tools.evaluation.sums import Sums

# Each from a class's hits, its number of samples, and how often it was chosen.
RATIOS: dict[str, Callable[[Array, Array, Array], tuple[Array, Array]]] = {
    "precision": lambda hits, true, chosen: (hits, chosen),
    "recall": lambda hits, true, chosen: (hits, true),
    "f1": lambda hits, true, chosen: (2 * hits, true + chosen),
    "iou": lambda hits, true, chosen: (hits, true + chosen - hits),
}
AREAS = ("auc", "pauc")
ERRORS = ("mae", "rmse")
NAMES = ("accuracy", *RATIOS, "top-K", *AREAS, *ERRORS, "agreement")

_METRIC = re.compile(
    rf"(?P<kind>accuracy|agreement|{'|'.join(ERRORS)})|top[-_]?(?P<top>[1-9][0-9]{{0,8}})"
    rf"|(?P<by_class>{'|'.join((*RATIOS, *AREAS))})(?::(?P<of>.+))?",
    re.IGNORECASE,
)
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_GATE = re.compile(r"(.+?)(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*")


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    """As the user wrote it."""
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
        raise UsageError(f"there is no metric {name!r}", fix=fix)
    kind = match["kind"] or match["by_class"] or "top"
    return Metric(name, kind.lower(), match["of"], int(match["top"] or 1))


def parse_gate(text: str) -> Gate:
    if not (match := _GATE.fullmatch(text)):
        fix = 'Write it as "mae<=0.1" or "accuracy>=95%", in quotes for the shell'
        raise UsageError(f"{text!r} is no requirement", fix=fix)
    metric = parse_metric(match[1])
    digits, _, exponent = match[3].lower().partition("e")
    bound = float(f"{digits}e{int(exponent or 0) - (2 if match[4] else 0)}")  # Rounded only once.
    if (metric.kind in ERRORS and match[4]) or (metric.kind not in ERRORS and not 0 <= bound <= 1):
        fix = "A share lies between 0 and 1, or has a %; an error has none"
        raise UsageError(f"{text!r} has a bound that {metric.name} cannot have", fix=fix)
    return Gate(text, metric, match[2], bound)


def chosen_class(metric: Metric, classes: Classes) -> int | None:
    """None for the mean over classes. Of two classes, the second is the one to find."""
    if metric.of is None:
        return 1 if classes.count == 2 else None
    found = classes.find(metric.of)
    if found is None and metric.of != "mean":
        message = f"{metric.name} names no class: they are {classes.describe()}"
        raise UsageError(message)
    return found


def measure(metric: Metric, sums: Sums, classes: Classes, max_fpr: float) -> float:
    if metric.kind in ERRORS:
        mean = (sums.absolute_error if metric.kind == "mae" else sums.squared_error) / sums.values
        return mean if metric.kind == "mae" else sqrt(mean)
    if metric.kind == "top":
        return sum(n for rank, n in sums.ranks.items() if rank < metric.top) / sums.ranks.total()
    one = chosen_class(metric, classes)
    if metric.kind not in AREAS:
        confusion = sums.confusion(classes.count)
        assert confusion is not None
        if metric.kind == "accuracy":
            return float(confusion.trace() / confusion.sum())
        ratios, occurs = class_ratios(metric.kind, confusion), (confusion + confusion.T).any(axis=0)
        return float(ratios[occurs].mean() if one is None else ratios[one])
    scores, truth = np.concatenate(sums.scores), np.concatenate(sums.truths)
    wanted = np.unique(truth) if one is None else np.array([one])
    if len(np.unique(truth)) < 2 or not np.isin(wanted, truth).all():
        raise InputError(f"{metric.name} needs samples both of a class and of others")
    limit = max_fpr if metric.kind == "pauc" else 1.0
    return float(np.mean([_area_under_roc(scores[:, c], truth == c, limit) for c in wanted]))


def class_ratios(kind: str, confusion: Array) -> Array:
    """0 where there is nothing to divide by."""
    part, whole = RATIOS[kind](confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0))
    return np.asarray(part / np.maximum(whole, 1))


def _area_under_roc(scores: Array, is_positive: Array, max_fpr: float) -> float:
    """Up to a false positive rate, scaled as McClish does: chance gives 0.5, and the best 1.

    Equal scores make one straight piece of the curve.
    """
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
