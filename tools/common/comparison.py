"""Comparing values within a tolerance, and finding which difference came first."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import isfinite

import numpy as np

from microtwin.passes import FLOAT_TOLERANCE, value_scales
from microtwin.schema import Array, Location, Tensor, UsageError, dequantize
from microtwin.tools.common.encoding import describe_encoding, same_encoding
from microtwin.tools.common.layers import LayerTensor


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An integer may be off by `steps`; a float by `atol` + `rtol` * its channel's scale."""

    steps: int = 0
    rtol: float = FLOAT_TOLERANCE
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not all(isfinite(value) and value >= 0 for value in (self.steps, self.rtol, self.atol)):
            raise UsageError(f"a tolerance must be finite and not negative, unlike in {self}")


DEFAULT_TOLERANCE = Tolerance()


def float_allowance(expected: Array, tolerance: Tolerance) -> Array:
    """Return how far each value may be off."""
    return tolerance.atol + tolerance.rtol * value_scales(expected)


@dataclass(frozen=True, slots=True)
class Difference:
    """How one tensor differs. A figure is None where it is unknown, as for a checksum."""

    operator: int | None
    opcode: str | None
    tensor: int
    tensor_name: str
    run: int
    """The run in which it first shows. The figures cover all runs that differ."""
    count: int | None = None
    """Values outside the tolerance."""
    total: int | None = None
    max_steps: int | None = None
    max_real: float | None = None
    note: str | None = None

    def __str__(self) -> str:
        where = Location(None, None, self.operator, self.opcode, self.tensor, self.tensor_name)
        parts = [self.note] if self.note else []
        if self.count:
            amount = f"{self.max_real:.3g}"
            if self.max_steps is not None:
                steps = f"{self.max_steps:,} step{'s' * (self.max_steps != 1)}"
                amount = f"{steps} ({amount} in real units)"
            parts.insert(0, f"{self.count:,} of {self.total:,} values differ, by up to {amount}")
        return f"{where}, from run {self.run}: {'; '.join(parts)}"


def difference_at(layer: LayerTensor, run: int, note: str | None = None) -> Difference:
    tensor = layer.tensor
    return Difference(layer.operator, layer.opcode, tensor.index, tensor.name, run, note=note)


def compare(
    old: Tensor, expected: Array, new: LayerTensor, actual: Array, run: int, tolerance: Tolerance
) -> Difference | None:
    """Return how the values of `new` differ from those of `old`; None within the tolerance."""
    alike = same_encoding(old, new.tensor)
    if np.squeeze(expected).shape != np.squeeze(actual).shape:
        return difference_at(new, run, f"is {new.tensor.describe()}, but was {old.describe()}")
    if alike and expected.tobytes() == actual.tobytes():
        return None
    with np.errstate(all="ignore"):
        before, after = dequantize(expected, old).ravel(), dequantize(actual, new.tensor).ravel()
        error = real_error(before, after)
        if old.dtype.kind in "fc":
            steps, wrong = None, error > float_allowance(expected, tolerance).ravel()
        else:
            steps = _distance(expected.ravel(), actual.ravel()) if alike else _in_steps(error, old)
            wrong = steps > tolerance.steps
    # Where integers must be exact, so must their meaning: firmware depends on both.
    integers = old.dtype.kind not in "fc"
    if not wrong.any() and (alike or not integers or tolerance.steps):
        return None
    change = f"is {describe_encoding(new.tensor)}, but was {describe_encoding(old)}"
    return replace(
        difference_at(new, run, None if alike else change),
        count=int(wrong.sum()),
        total=wrong.size,
        max_steps=None if steps is None else int(steps.max(initial=0)),
        max_real=float(error.max(initial=0)),
    )


def real_error(a: Array, b: Array) -> Array:
    """Return |a - b|. NaN and infinities equal themselves, and are infinitely far from all else."""
    if np.result_type(a, b).kind in "biu":
        return _distance(a, b).astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _distance(a: Array, b: Array) -> Array:
    """Return |a - b| exactly, even for int64: it fits uint64, where subtraction wraps."""
    return np.asarray(np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64))


def _in_steps(error: Array, tensor: Tensor) -> Array:
    scale = abs(tensor.quantization.scale) if tensor.quantization else 1
    return np.asarray(np.rint(np.nan_to_num(error / scale).clip(0, 2.0**63)))


def gather_differences(
    found: Iterable[Difference | None], resets: Array
) -> tuple[Difference | None, tuple[Difference, ...]]:
    """Return the difference that caused the others, and one for each tensor that differs.

    State carries an error back to earlier operators, so within a sequence only the first run that
    differs shows the cause. Among sequences, the earliest operator does.
    """
    sequence_of = np.cumsum(resets)
    by_place: dict[tuple[int, int], Difference] = {}
    causes: dict[int, tuple[int, tuple[int, int]]] = {}
    for difference in filter(None, found):
        place = (-1 if difference.operator is None else difference.operator, difference.tensor)
        by_place[place] = _merge(by_place[place], difference) if place in by_place else difference
        sequence, cause = int(sequence_of[difference.run]), (difference.run, place)
        causes[sequence] = min(causes.get(sequence, cause), cause)
    first = by_place[min(place for _, place in causes.values())] if causes else None
    return first, tuple(by_place[place] for place in sorted(by_place))


def _merge(a: Difference, b: Difference) -> Difference:
    merged = replace(a, run=min(a.run, b.run), note=a.note or b.note)
    if b.count is None:
        return merged
    return replace(
        merged,
        count=(a.count or 0) + b.count,
        total=(a.total or 0) + (b.total or 0),
        max_steps=None if b.max_steps is None else max(a.max_steps or 0, b.max_steps),
        max_real=max(a.max_real or 0, b.max_real or 0),
    )
