"""From sums to a tensor's values, by a shortcut for bytes.

Exact rescaling needs products of 64 bits. A float32 estimate is far cheaper and is off by
under 2^-13 of a step, so it settles every result that lies further than that from a rounding
boundary. A vector with a lane that does not is computed again, exactly.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    Variable,
    constant,
    current_isa,
    when,
    where,
)
from microtwin.interpreter.backends.llvm.rescaling import (
    Method,
    Row,
    always,
    narrow,
    plan_rescaling,
    rescale,
    row_count,
)
from microtwin.interpreter.core.fixed_point import integer_range
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.schema import Array

STEP = 2.0**16
"""Estimates count in these parts of an output step."""

_MARGIN = 6
"""Above an estimate's error, in such parts. Within the range of a byte no term is much over 2^24,
so rounding the sum, the factor, the offset, the product, their sum and its fraction costs under 1
each."""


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
        """Those that nearly every vector needs."""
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
        return self.settle(estimate, constant(_MARGIN), exact, low, high)

    def settle(
        self, estimate: Value, margin: Value, exact: Callable[[], Value], low: Value, high: Value
    ) -> Value:
        """floor(x), clamped, from an estimate of x * STEP + margin that errs by under `margin`."""
        fixed = vectors.truncate(estimate)
        result = Variable(vectors.saturate_high_halves(fixed, self.dtype))
        with when(vectors.any_low_half_under(fixed, margin.to(np.uint32) * 2), rarely=True):
            result.value = exact()
        if not self.clamps:
            return result.value
        return vectors.clamp(result.value, low.to(self.dtype), high.to(self.dtype))


def is_worth_estimating(values: Value) -> bool:
    return values.lanes >= current_isa().lanes


@lru_cache(maxsize=64)
def plan_finish(stage: OutputStage, dtype: DType, wide: bool = False) -> tuple[Finish, Array]:
    """Also gives the rows, as int32 [rows, 1 or channels]."""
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
