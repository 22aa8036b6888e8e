"""Element-wise operators of two tensors, in rows along which each is whole or repeats a value."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import ldexp, prod
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import DType, Value, load, loop, store, where
from microtwin.interpreter.backends.llvm.copying import copy_elements
from microtwin.interpreter.backends.llvm.finishing import (
    STEP,
    Finish,
    is_worth_estimating,
    plan_finish,
)
from microtwin.interpreter.backends.llvm.lowering import (
    Lowering,
    Region,
    lowers,
    require,
    require_modest,
)
from microtwin.interpreter.backends.llvm.rescaling import (
    Method,
    plan_rescaling,
    stage_fields,
    uniform,
)
from microtwin.interpreter.backends.llvm.tabulating import as_table, may_repay_a_table
from microtwin.interpreter.core.fixed_point import Multiplier
from microtwin.interpreter.ops.common.elementwise import Binary, InputStage
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.interpreter.ops.rectifiers import IntegerPrelu
from microtwin.schema import Array, Op, Shape

_OPERATIONS: dict[int, Callable[[Value, Value], Value]] = {
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: lambda a, b: a / b,
    Op.MAXIMUM: lambda a, b: where(a > b, a, b),
    Op.MINIMUM: lambda a, b: where(a < b, a, b),
    Op.SQUARED_DIFFERENCE: lambda a, b: (a - b) * (a - b),
    Op.PRELU: lambda a, b: where(a >= 0, a, a * b),
}
_SHORT_ROW = 64
_LONG_ROW = 4096
_LARGEST_EXPANSION = 1 << 18
_WIDEST_MARGIN = 200
"""Beyond this, a third of all estimates would be in doubt."""


class _Side(NamedTuple):
    dtype: DType
    repeats: bool
    shifts: bool
    method: Method


def _row_axes(shapes: list[Shape], output: Shape) -> int:
    """The first of the trailing axes that each operand either has in full or lacks altogether."""

    def is_row(axis: int) -> bool:
        return all(prod(shape[axis:]) in (1, prod(output[axis:])) for shape in shapes)

    return next(filter(is_row, range(len(output) + 1)))


class _Rows(NamedTuple):
    number: int
    length: int
    repeats: list[bool]
    """Whether each operand has one value for a whole row."""
    offsets: Array
    """[rows, operands], in bytes."""


@lru_cache(maxsize=64)
def _rows(operands: tuple[tuple[Shape, DType], ...], output: Shape) -> _Rows:
    shapes = [(1,) * (len(output) - len(shape)) + shape for shape, _ in operands]
    require(prod(output) and np.broadcast_shapes(*shapes) == output)
    axis = _row_axes(shapes, output)
    require_modest(16 * prod(output[:axis]))
    offsets = [
        np.arange(prod(shape[:axis])).reshape(shape[:axis]) * prod(shape[axis:]) * dtype.itemsize
        for shape, (_, dtype) in zip(shapes, operands, strict=True)
    ]
    repeats = [prod(shape[axis:]) == 1 for shape in shapes]
    table = np.stack(np.broadcast_arrays(*offsets), -1).astype(np.int64)
    return _Rows(prod(output[:axis]), prod(output[axis:]), repeats, table)


def _lengthening(rows: _Rows) -> int:
    """How often to repeat one row that meets all the others, such as a gate for each channel."""
    most = 0 if any(rows.repeats) else min(rows.number // 4, _LONG_ROW // rows.length)
    return next((times for times in range(most, 0, -1) if rows.number % times == 0), 1)


def _repeated(lowering: Lowering, row: Region, times: int) -> Region:
    copies = lowering.working(times * row.size)
    copy_elements(lowering, copies, np.arange(times), row, np.zeros(times, np.int64), row.size)
    return copies


def _lay_out(lowering: Lowering) -> tuple[list[bool], dict[str, Region | float]]:
    """Whether each operand repeats along a row, and the fields that describe the rows."""
    node, output = lowering.node, lowering.node.output.shape
    operands = [(tensor.shape, tensor.dtype) for tensor in node.inputs]
    regions, rows = [lowering.input(0), lowering.input(1)], _rows(tuple(operands), output)
    sizes = [prod(shape) for shape, _ in operands]
    if sorted(sizes) == [rows.length, prod(output)] and (times := _lengthening(rows)) > 1:
        side, length = sizes.index(rows.length), times * rows.length
        regions[side] = _repeated(lowering, regions[side], times)
        operands = [
            ((size // length or 1, length), x[1]) for size, x in zip(sizes, operands, strict=True)
        ]
        rows = _rows(tuple(operands), (rows.number // times, length))
    elif rows.length < _SHORT_ROW <= prod(output) <= _LARGEST_EXPANSION:
        for side in (0, 1):
            if (values := node.known(side)) is not None and values.size > 1:
                operands[side] = output, values.dtype
                regions[side] = lowering.constant(np.broadcast_to(values, output))
        rows = _rows(tuple(operands), output)
    return rows.repeats, {
        "left": regions[0],
        "right": regions[1],
        "target": lowering.output(),
        "rows": rows.number,
        "length": rows.length,
        "offsets": lowering.constant(rows.offsets),
    }


def _require_supported(lowering: Lowering, params: Binary) -> None:
    node, opcode = lowering.node, lowering.node.operator.opcode
    if node.output.type == "float32":
        return
    require(opcode != Op.DIV and node.output.dtype.itemsize <= 4)
    require(isinstance(params.operation, np.ufunc) or opcode in (Op.SQUARED_DIFFERENCE, Op.PRELU))
    if params.left is None or params.right is None:
        require(node.output.type == "int32" or opcode in (Op.MAXIMUM, Op.MINIMUM))
    elif node.output.type == "int16":  # Otherwise a product could overflow.
        require(not params.left.zero_point and not params.right.zero_point)


def _simplified(stage: InputStage) -> InputStage:
    """The operand with the larger scale is shifted left and then exactly halved."""
    if stage.left_shift and _factor(stage.multiplier) == 0.5:
        return InputStage(stage.zero_point, stage.left_shift - 1)
    return stage


def _unclamped(dtype: DType) -> OutputStage:
    if dtype.kind == "f":
        return OutputStage(-np.inf, np.inf)
    return OutputStage(np.iinfo(dtype).min, np.iinfo(dtype).max)


lowers(*_OPERATIONS)(partial(as_table, None))


@lowers(*_OPERATIONS)
def binary(lowering: Lowering) -> None:
    node, params = lowering.node, lowering.node.params
    require(isinstance(params, Binary))
    _require_supported(lowering, params)
    lowering.after = as_table if may_repay_a_table(node) else None
    dtype = node.output.dtype
    stage: OutputStage = params.stage or _unclamped(dtype)
    repeats, fields = _lay_out(lowering)
    loads = [_simplified(side or InputStage(0)) for side in (params.left, params.right)]
    rescalings = [plan_rescaling(side.multiplier) for side in loads]
    finish, output_rows = plan_finish(stage, dtype)
    fields |= stage_fields(stage, dtype)
    if isinstance(prelu := params.operation, IntegerPrelu):
        rescalings = [plan_rescaling(prelu.above), plan_rescaling(prelu.below)]
        fields["zero_point"] = prelu.zero_point
    sides = zip(node.inputs, repeats, loads, rescalings, strict=True)
    line = _line(node.operator.opcode, loads, stage, dtype) if finish.estimate_rows else None
    lowering.call(
        _combine,
        node.operator.opcode,
        tuple(_Side(t.dtype, same, x.left_shift > 0, plan.method) for t, same, x, plan in sides),
        finish,
        line is not None,
        centring=lowering.constant([(s.zero_point, s.left_shift) for s in loads], np.int32),
        left_rows=lowering.constant(rescalings[0].rows),
        right_rows=lowering.constant(rescalings[1].rows),
        output_rows=lowering.constant(output_rows),
        line=lowering.constant(line, np.float32) if line else 0,
        **fields,
    )


def _factor(multiplier: Multiplier | None) -> float:
    return ldexp(multiplier.mantissa.item(), multiplier.shift.item() - 31) if multiplier else 1


def _line(
    opcode: int, loads: list[InputStage], stage: OutputStage, dtype: DType
) -> list[float] | None:
    """A sum of bytes as one estimate for `Finish.settle`: two slopes, an offset and the margin."""
    if opcode not in (Op.ADD, Op.SUB):
        return None
    unit = _factor(stage.multiplier) * STEP
    slopes = [ldexp(_factor(side.multiplier), side.left_shift) * unit for side in loads]
    slopes[1] *= 1 if opcode == Op.ADD else -1
    offset = (stage.zero_point + 0.5) * STEP
    offset -= sum(slope * side.zero_point for slope, side in zip(slopes, loads, strict=True))
    largest = abs(offset) + sum(map(abs, slopes)) * (128 if dtype.kind == "i" else 255)
    # TFLM rounds each operand and the sum by up to a unit. In float32, the constants, the products
    # and each of the two additions lose up to 2^-24 of the largest sum, and the result up to 1.
    margin = int(3 * unit + 4 * largest / 2**24) + 3
    return [*slopes, offset + margin, margin] if margin <= _WIDEST_MARGIN else None


def _combine(
    opcode: int,
    sides: tuple[_Side, _Side],
    finish: Finish,
    is_line: bool,
    *,
    left: Value,
    right: Value,
    target: Value,
    rows: Value,
    length: Value,
    offsets: Value,
    centring: Value,
    left_rows: Value,
    right_rows: Value,
    output_rows: Value,
    line: Value,
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    first, second = uniform(sides[0].method, left_rows), uniform(sides[1].method, right_rows)
    constants = [load(output_rows, np.int32, index=row) for row in range(finish.row_count)]
    centres = [[load(centring, np.int32, index=2 * side + i) for i in (0, 1)] for side in (0, 1)]
    terms = [load(line, np.float32, index=term) for term in range(4 * is_line)]

    def read(side: _Side, start: Value, index: Value, lanes: int) -> Value:
        values = load(start, side.dtype) if side.repeats else load(start, side.dtype, lanes, index)
        return (values if values.is_float else values.to(np.int32)).splat(lanes)

    def combined(*operands: Value) -> Value:
        a, b = (
            values if values.is_float else values - centre << (shift if side.shifts else 0)
            for values, side, (centre, shift) in zip(operands, sides, centres, strict=True)
        )
        if opcode == Op.PRELU and not a.is_float:
            return where(a < 0, second(a * b), first(a))
        return _OPERATIONS[opcode](first(a), second(b))

    def finished(a: Value, b: Value) -> Value:
        stage = constants.__getitem__, zero_point, low, high
        if not (is_line and is_worth_estimating(a)):
            return finish.apply(combined(a, b), *stage)
        estimate = vectors.multiply_add(a.to(np.float32), terms[0], terms[2])
        estimate = vectors.multiply_add(b.to(np.float32), terms[1], estimate)
        return finish.settle(
            estimate, terms[3], lambda: finish.exact(combined(a, b), *stage), low, high
        )

    for row in loop(rows):
        starts = [
            base + load(offsets, np.int64, 1, row * 2 + i) for i, base in enumerate([left, right])
        ]
        for index, lanes in vectors.spans(length):
            a, b = (read(*place, index, lanes) for place in zip(sides, starts, strict=True))
            store(target, finished(a, b), row * length + index)
