"""The output stage in vector form. `fixed_point.Multiplier` is its specification."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.interpreter.fixed_point import Multiplier
from microtwin.interpreter.kernels.common.output_stage import OutputStage
from microtwin.interpreter.native.codegen import vectors
from microtwin.interpreter.native.codegen.ir import DType, Value, constant, load
from microtwin.interpreter.native.lowering import require
from microtwin.schema.tensor import Array

Method = Literal["none", "upward", "upward-once", "away", "double", "once"]
"""Both "upward" methods are shortcuts for a multiplier under 1/4 and ties that all go upward, and
"away" is one for double rounding under 1/2."""

Row = Callable[[int], Value]
"""Gives a row of a Rescaling's constants, for the channels at hand."""

_ROW_COUNTS = {"none": 0, "upward": 3, "upward-once": 3, "away": 2, "double": 4, "once": 2}


@dataclass(frozen=True, slots=True, eq=False)
class Rescaling:
    method: Method
    rows: Array
    """int32 [rows, 1 or channels]."""


def row_count(method: Method) -> int:
    return _ROW_COUNTS[method]


def plan_rescaling(multiplier: Multiplier | None, negatives_matter: bool = True) -> Rescaling:
    """`negatives_matter` is as for `Multiplier.apply`."""
    if multiplier is None:
        return Rescaling("none", np.empty((0, 1), np.int32))
    mantissa, shift = np.broadcast_arrays(np.ravel(multiplier.mantissa), np.ravel(multiplier.shift))
    require(((mantissa >= 0) & (mantissa < 2**31) & (np.abs(shift) <= 31)).all())
    shift = np.where(mantissa == 0, -2, shift)
    twice = multiplier.rounding == "double"
    method: Method
    if multiplier.rounding != "wide" and (shift <= -2).all() and not (twice and negatives_matter):
        method, rows = "upward" if twice else "upward-once", [1 << (-shift - 2), -shift - 1]
    elif twice and (shift < 0).all():
        method, rows = "away", [-shift - 1]
    elif twice:
        right = np.maximum(-shift, 0)
        method, rows = "double", [np.maximum(shift, 0), right, (1 << right) - 1]
    else:
        dropped = 16 if multiplier.rounding == "wide" else 0
        mantissa, method, rows = mantissa >> dropped, "once", [np.maximum(31 - dropped - shift, 1)]
    return Rescaling(method, np.array([mantissa, *rows], np.int32))


def plan_stage(stage: OutputStage) -> Rescaling:
    return plan_rescaling(stage.multiplier, stage.keeps_negatives)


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
    if method == "double":
        high = vectors.shifted_product(values << row(1), row(0), constant(1 << 30), 31)
        return round_shift(high, row(2), row(3))
    first_half = constant(1 << 30 if method == "upward" else 0)
    return (vectors.shifted_product(values, row(0), first_half, 32) + row(1)) >> row(2)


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
