"""The output stage in vector form. `fixed_point.Multiplier` is its specification."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import DType, Value, constant, load
from microtwin.interpreter.backends.llvm.lowering import require
from microtwin.interpreter.core.fixed_point import Multiplier
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.schema import Array

Method = Literal["none", "away", "double", "once"]
"""Of these, "away" is a shortcut for double rounding under 1/2."""

Row = Callable[[int], Value]
"""Gives a row of a Rescaling's constants, for the channels at hand."""

_ROW_COUNTS = {"none": 0, "away": 2, "double": 4, "once": 2}


@dataclass(frozen=True, slots=True, eq=False)
class Rescaling:
    method: Method
    rows: Array
    """int32 [rows, 1 or channels]."""


_UNSCALED = Rescaling("none", np.empty((0, 1), np.int32))


def row_count(method: Method) -> int:
    return _ROW_COUNTS[method]


def always(condition: bool | Array) -> bool:
    """For the one factor, or for every channel's."""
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


def plan_stage(stage: OutputStage) -> Rescaling:
    return plan_rescaling(stage.multiplier)


def stage_fields(stage: OutputStage, dtype: DType) -> dict[str, float]:
    """The descriptor's fields for `narrow`."""
    number = float if dtype.kind == "f" else int
    zero_point = 0 if stage.multiplier is None else int(stage.zero_point)
    return {"zero_point": zero_point, "low": number(stage.low), "high": number(stage.high)}


def rescale(method: Method, values: Value, row: Row) -> Value:
    """From int32 to int32; "once" also takes int64."""
    if method == "none":
        return values
    if method == "once":
        bits = row(1).to(np.int64)
        product = values.to(np.int64) * row(0).to(np.int64)
        return (((product >> (bits - 1)) + 1) >> 1).to(np.int32)
    if method == "away":
        high = vectors.shifted_product(values, row(0), constant(1 << 30), 31)
        return (((high + (high >> 31)) >> row(1)) + 1) >> 1
    high = vectors.shifted_product(values << row(1), row(0), constant(1 << 30), 31)
    return round_shift(high, row(2), row(3))


def uniform(method: Method, rows: Value) -> Callable[[Value], Value]:
    """`rescale` with one multiplier for all lanes. Its constants are loaded now, once."""
    constants = [load(rows, np.int32, index=row) for row in range(row_count(method))]
    return lambda values: rescale(method, values, constants.__getitem__)


def round_shift(values: Value, bits: Value, mask: Value) -> Value:
    """values / 2^bits with ties away from zero, where mask is 2^bits - 1."""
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
