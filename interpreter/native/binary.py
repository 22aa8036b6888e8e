"""Element-wise operators of two tensors, in rows along which each is whole or repeats a value."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.kernels.common.elementwise import Binary, InputStage
from microtwin.interpreter.kernels.common.output_stage import OutputStage
from microtwin.interpreter.kernels.rectifiers import IntegerPrelu
from microtwin.interpreter.native.codegen import vectors
from microtwin.interpreter.native.codegen.ir import DType, Value, load, loop, store, where
from microtwin.interpreter.native.lowering import Lowering, Region, lowers, require, require_modest
from microtwin.interpreter.native.rescaling import (
    Method,
    narrow,
    plan_rescaling,
    plan_stage,
    stage_fields,
    uniform,
)
from microtwin.schema import Op
from microtwin.schema.tensor import Shape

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
_LARGEST_EXPANSION = 1 << 18


class _Side(NamedTuple):
    dtype: DType
    repeats: bool
    method: Method


def _row_axes(shapes: list[Shape], output: Shape) -> int:
    """The first of the trailing axes that each operand either has in full or lacks altogether."""

    def is_row(axis: int) -> bool:
        return all(prod(shape[axis:]) in (1, prod(output[axis:])) for shape in shapes)

    return next(filter(is_row, range(len(output) + 1)))


def _lay_out(lowering: Lowering) -> tuple[list[bool], dict[str, Region | float]]:
    """Whether each operand repeats along a row, and the fields that describe the rows."""
    node, output = lowering.node, lowering.node.output.shape
    shapes = [(1,) * (len(output) - len(t.shape)) + t.shape for t in node.inputs]
    regions = [lowering.input(0), lowering.input(1)]
    require(node.output.size and np.broadcast_shapes(*shapes) == output)
    if prod(output[_row_axes(shapes, output) :]) < _SHORT_ROW <= prod(output) <= _LARGEST_EXPANSION:
        for side in (0, 1):
            if (values := node.known(side)) is not None and values.size > 1:
                shapes[side], regions[side] = (
                    output,
                    lowering.constant(np.broadcast_to(values, output)),
                )
    axis = _row_axes(shapes, output)
    require_modest(16 * prod(output[:axis]))
    offsets = [
        np.arange(prod(shape[:axis])).reshape(shape[:axis]) * prod(shape[axis:]) * t.dtype.itemsize
        for shape, t in zip(shapes, node.inputs, strict=True)
    ]
    return [prod(shape[axis:]) == 1 for shape in shapes], {
        "left": regions[0],
        "right": regions[1],
        "target": lowering.output(),
        "rows": prod(output[:axis]),
        "length": prod(output[axis:]),
        "offsets": lowering.constant(np.stack(np.broadcast_arrays(*offsets), -1), np.int64),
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
    factor = stage.multiplier
    if stage.left_shift and factor and factor.mantissa == 1 << 30 and not factor.shift:
        return InputStage(stage.zero_point, stage.left_shift - 1)
    return stage


@lowers(*_OPERATIONS)
def binary(lowering: Lowering) -> None:
    node, params = lowering.node, lowering.node.params
    require(isinstance(params, Binary))
    _require_supported(lowering, params)
    dtype = node.output.dtype
    bounds = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    stage: OutputStage = params.stage or OutputStage(*bounds)
    repeats, fields = _lay_out(lowering)
    loads = [_simplified(side or InputStage(0)) for side in (params.left, params.right)]
    rescalings = [*(plan_rescaling(side.multiplier) for side in loads), plan_stage(stage)]
    fields |= stage_fields(stage, dtype)
    if isinstance(prelu := params.operation, IntegerPrelu):
        rescalings[:2] = plan_rescaling(prelu.above), plan_rescaling(prelu.below)
        fields["zero_point"] = prelu.zero_point
    sides = zip(node.inputs, repeats, rescalings, strict=False)
    lowering.call(
        _combine,
        node.operator.opcode,
        tuple(_Side(tensor.dtype, repeated, plan.method) for tensor, repeated, plan in sides),
        rescalings[2].method,
        dtype,
        centring=lowering.constant([(s.zero_point, s.left_shift) for s in loads], np.int32),
        left_rows=lowering.constant(rescalings[0].rows),
        right_rows=lowering.constant(rescalings[1].rows),
        output_rows=lowering.constant(rescalings[2].rows),
        **fields,
    )


def _combine(
    opcode: int,
    sides: tuple[_Side, _Side],
    method: Method,
    dtype: DType,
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
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    first, second = uniform(sides[0].method, left_rows), uniform(sides[1].method, right_rows)
    rescale = uniform(method, output_rows)
    centres = [[load(centring, np.int32, index=2 * side + i) for i in (0, 1)] for side in (0, 1)]

    def read(side: int, start: Value, index: Value, lanes: int) -> Value:
        kind, repeats, _ = sides[side]
        values = load(start, kind) if repeats else load(start, kind, lanes, index)
        if values.is_float:
            return values.splat(lanes)
        centred = values.to(np.int32).splat(lanes) - centres[side][0]
        return centred << centres[side][1]

    for row in loop(rows):
        starts = [
            base + load(offsets, np.int64, 1, row * 2 + i) for i, base in enumerate([left, right])
        ]
        for index, lanes in vectors.spans(length):
            a, b = (read(side, starts[side], index, lanes) for side in (0, 1))
            if opcode == Op.PRELU and not a.is_float:
                result = where(a < 0, second(a * b), first(a))
            else:
                result = rescale(_OPERATIONS[opcode](first(a), second(b)))
            store(target, narrow(result, dtype, zero_point, low, high), row * length + index)
