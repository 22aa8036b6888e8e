"""Requantisation in vector form. `Multiplier.apply` is its specification.

Exact rescaling needs products of 64 bits. For bytes, a float32 estimate is far cheaper and is off
by under 2^-13 of a step, so it settles every result that lies further than that from a rounding
boundary. A vector with a lane that does not is computed again, exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import require
from microtwin.interpreter.backends.llvm.codegen import ir, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, where
from microtwin.interpreter.core.primitives import DType, Multiplier, Requantization
from microtwin.schema import Array, integer_range

Method = Literal["none", "away", "double", "once"]
"""How a product is rounded. "away" is a shortcut for double rounding of a factor under 1/2."""

Row = Callable[[int], Value]
"""Gives a row of a Rescaling's constants, for the channels at hand."""

_ROW_COUNTS = {"none": 0, "away": 2, "double": 4, "once": 2}
STEP = 2.0**16
"""Estimates count in these parts of an output step."""

_MARGIN = 6
"""Above an estimate's error, in such parts. Within the range of a byte no term is much over 2^24,
so rounding the sum, the factor, the offset, the product, their sum and its fraction costs under 1
each."""


@dataclass(frozen=True, slots=True, eq=False)
class Rescaling:
    method: Method
    rows: Array
    """int32 [rows, 1 or channels]."""


_UNSCALED = Rescaling("none", np.empty((0, 1), np.int32))


def row_count(method: Method) -> int:
    return _ROW_COUNTS[method]


def always(condition: bool | Array) -> bool:
    """Return whether it holds for the one factor, or for every channel's."""
    return condition if isinstance(condition, bool) else bool(condition.all())


def _positive_part(numbers: Any) -> Any:
    return numbers * (numbers > 0)


@lru_cache(maxsize=64)
def plan_rescaling(multiplier: Multiplier | None) -> Rescaling:
    if multiplier is None:
        return _UNSCALED
    mantissa, shift = multiplier.numbers()
    require(always((mantissa >> 31 == 0) & (abs(shift) <= 31)))
    shift = shift - (mantissa == 0) * (shift + 2)  # Any shift suits 0, so it takes a quick one.
    twice = multiplier.rounding == "double"
    method: Method
    if twice and always(shift < 0):
        method, rows = "away", [mantissa, -1 - shift]
    elif twice:
        right = _positive_part(-shift)
        method, rows = "double", [mantissa, _positive_part(shift), right, (1 << right) - 1]
    else:
        dropped = 16 if multiplier.rounding == "wide" else 0
        method, rows = "once", [mantissa >> dropped, 1 + _positive_part(30 - dropped - shift)]
    return Rescaling(method, np.array(rows, np.int32).reshape(len(rows), -1))


def stage_fields(stage: Requantization, dtype: DType) -> dict[str, float]:
    """Return the descriptor's fields for `narrow`."""
    number = float if dtype.kind == "f" else int
    zero_point = 0 if stage.multiplier is None else int(stage.zero_point)
    return {"zero_point": zero_point, "low": number(stage.low), "high": number(stage.high)}


def rescale(method: Method, values: Value, row: Row) -> Value:
    """Multiply int32 values, giving int32. The method "once" also takes int64."""
    if method == "none":
        return values
    if method == "once":
        bits = row(1).to(np.int64)
        product = values.to(np.int64) * row(0).to(np.int64)
        return (((product >> (bits - 1)) + 1) >> 1).to(np.int32)
    if method == "away":
        high = vectors.shifted_product(values, row(0), ir.constant(1 << 30), 31)
        return (((high + (high >> 31)) >> row(1)) + 1) >> 1
    high = vectors.shifted_product(values << row(1), row(0), ir.constant(1 << 30), 31)
    return round_shift(high, row(2), row(3))


def uniform(method: Method, rows: Value) -> Callable[[Value], Value]:
    """Return `rescale` with one multiplier for all lanes, whose constants are loaded now."""
    constants = [load(rows, np.int32, index=row) for row in range(row_count(method))]
    return lambda values: rescale(method, values, constants.__getitem__)


def round_shift(values: Value, bits: Value, mask: Value) -> Value:
    """Return values / 2^bits with ties away from zero, where mask is 2^bits - 1."""
    beyond_half = (values & mask) + (values >> 31) > mask >> 1
    return (values >> bits) + beyond_half.to(np.int32)


def narrow(values: Value, dtype: DType, zero_point: Value, low: Value, high: Value) -> Value:
    """Add the zero point, clamp and convert, with no overflow."""
    if dtype.kind == "f":
        return vectors.clamp(values, low.to(dtype), high.to(dtype))
    if dtype.itemsize == 1 and values.lanes > 1:
        # Saturating steps suit the packing instructions, and leave less to clamp.
        halves = vectors.apply("sadd.sat", vectors.saturate(values, np.int16), zero_point.to("i2"))
        return vectors.clamp(vectors.saturate(halves, dtype), low.to(dtype), high.to(dtype))
    low, high, zero_point = (x.to(values.dtype) for x in (low, high, zero_point))
    return (vectors.clamp(values, low - zero_point, high - zero_point) + zero_point).to(dtype)


class Finish(NamedTuple):
    """What is fixed at compile time. Its rows are the method's, then the estimate's."""

    method: Method
    dtype: DType
    estimate_rows: int
    """0, or a factor and an offset, or those and another offset for negative sums."""
    clamps: bool
    """Whether the activation's range is narrower than the type's."""

    @property
    def row_count(self) -> int:
        return row_count(self.method) + self.estimate_rows

    @property
    def usual_rows(self) -> range:
        """The rows that nearly every vector needs."""
        return range(row_count(self.method) if self.estimate_rows else 0, self.row_count)

    def exact(self, sums: Value, row: Row, zero_point: Value, low: Value, high: Value) -> Value:
        return narrow(rescale(self.method, sums, row), self.dtype, zero_point, low, high)

    def apply(self, sums: Value, row: Row, zero_point: Value, low: Value, high: Value) -> Value:
        exact = partial(self.exact, sums, row, zero_point, low, high)
        if not (self.estimate_rows and is_worth_estimating(sums)):
            return exact()
        factor, *offsets = (row(index).view(np.float32) for index in self.usual_rows)
        offset = where(sums < 0, offsets[1], offsets[0]) if offsets[1:] else offsets[0]
        estimate = vectors.multiply_add(sums.to(np.float32), factor, offset)
        return self.settle(estimate, ir.constant(_MARGIN), exact, low, high)

    def settle(
        self, estimate: Value, margin: Value, exact: Callable[[], Value], low: Value, high: Value
    ) -> Value:
        """Return floor(x), clamped, from an estimate of x * STEP + margin, off by < margin."""
        fixed = vectors.truncate(estimate)
        result = ir.Variable(vectors.saturate_high_halves(fixed, self.dtype))
        with ir.when(vectors.any_low_half_under(fixed, margin.to(np.uint32) * 2), rarely=True):
            result.value = exact()
        if not self.clamps:
            return result.value
        return vectors.clamp(result.value, low.to(self.dtype), high.to(self.dtype))


def is_worth_estimating(values: Value) -> bool:
    return values.lanes >= ir.current_isa().lanes


@lru_cache(maxsize=64)
def plan_finish(stage: Requantization, dtype: DType, wide: bool = False) -> tuple[Finish, Array]:
    """Return how to requantise, and the constants as int32 [rows, 1 or channels]."""
    plan = plan_rescaling(stage.multiplier)
    if stage.multiplier is None or dtype.itemsize > 1 or wide:
        return Finish(plan.method, dtype, 0, True), plan.rows
    mantissa, shift = stage.multiplier.numbers()
    centre, power = (stage.zero_point + 0.5) * STEP + _MARGIN, 2.0**shift
    # The first of two roundings moves each boundary towards zero, by half of what it keeps.
    nudge = (shift < 0) * power * (STEP / 2 if stage.multiplier.rounding == "double" else 0)
    estimate = [mantissa * power * (STEP / 2**31), centre + nudge]
    if stage.keeps_negatives and not always(nudge == 0):
        estimate.append(centre - nudge)
    clamps = (stage.low, stage.high) != integer_range(dtype)
    rows = np.array(estimate, np.float32).view(np.int32).reshape(len(estimate), -1)
    return Finish(plan.method, dtype, len(estimate), clamps), np.concatenate([plan.rows, rows])
