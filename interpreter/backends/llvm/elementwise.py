"""Maps: as a table where one small integer decides the result, and otherwise as a formula."""

from functools import lru_cache, partial
from itertools import permutations
from math import ldexp, prod
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm import expressions
from microtwin.interpreter.backends.llvm.bounds import Region, present, require, require_modest
from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, store, strips
from microtwin.interpreter.backends.llvm.copying import gather_elements
from microtwin.interpreter.backends.llvm.expressions import Emitter, Formula, lower_expression
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.llvm.rescaling import STEP, is_worth_estimating
from microtwin.interpreter.core import Node, primitives
from microtwin.interpreter.core.primitives import DType, Evaluator, every_value, tabulate
from microtwin.interpreter.core.registry import Decline
from microtwin.schema import Array, Shape

_MOST_INPUTS = 8
_LONGEST_CHEAP_FORMULA = 7
"""A formula this short is no slower than a lookup: a cast, a clamp or dequantising."""
_FEWEST_TABULATED = 256
"""An operator of two tensors needs this many elements to repay making a table."""
_SHORT_ROW = 64
_LONG_ROW = 4096
_LARGEST_EXPANSION = 1 << 18
_WIDEST_MARGIN = 200
"""Beyond this, a third of all estimates would be in doubt."""


@lowers(primitives.Map)
def as_table(lowering: NativeLowering, op: primitives.Map, previous: Node | None = None) -> None:
    """Lower a map as a lookup. A second input must be a scalar constant, the first again, or what
    the previous node made of the first, as in x * logistic(x)."""
    node = lowering.node
    require(op.failure is None and node.output.type != "float16")
    if len(op.shapes) == 1:
        require((itemsize := node.input(0).dtype.itemsize) <= 2)
        is_lookup = op.expression.operation == "lookup"
        require(is_lookup or len(op.expression.nodes()) > _LONGEST_CHEAP_FORMULA)
        return _look_up(lowering, 0, present(tabulate(op.expression, itemsize)))
    require(len(op.shapes) == len(node.inputs) == 2 and node.output.size >= _FEWEST_TABULATED)
    for position, (data, other) in enumerate(permutations(node.inputs)):
        if data.type not in ("int8", "uint8"):
            continue
        values = node.known(1 - position)
        if other.index == data.index:
            values = every_value(data.dtype)
        elif previous and isinstance(previous.primitive, primitives.Map):
            if (previous.input(0).index, previous.output.index) != (data.index, other.index):
                continue
            values = previous.primitive.table
        elif values is None or values.size > 1:
            continue
        require(all(x.operation != "array" for x in op.expression.nodes()))
        operands = [every_value(data.dtype), present(values).ravel()][:: -1 if position else 1]
        return _look_up(lowering, position, Evaluator(op.expression)(*operands))
    raise Decline


def _look_up(lowering: NativeLowering, position: int, entries: Array) -> None:
    """Give each element of an input the entry for its bits."""
    data, output = lowering.node.input(position), lowering.node.output
    require(data.size == output.size and entries.size == 1 << 8 * data.dtype.itemsize)
    lowering.call(
        _read_table,
        np.dtype(f"u{data.dtype.itemsize}"),
        np.dtype(f"u{output.dtype.itemsize}"),
        source=lowering.input(position),
        target=lowering.output(),
        count=data.size,
        table=lowering.constant(entries, output.dtype),
    )


def _read_table(indices: DType, entries: DType, f: Fields) -> None:
    for index, lanes in strips(f.count, *vectors.table_widths(indices, entries)):
        found = vectors.look_up(f.table, entries, load(f.source, indices, lanes, index))
        store(f.target, found, index)


def _row_axes(shapes: list[Shape], output: Shape) -> int:
    """Return the first of the trailing axes that each operand has in full or lacks altogether."""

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
    """Return how often to repeat a row that meets all others, such as a gate for each channel."""
    most = 0 if any(rows.repeats) else min(rows.number // 4, _LONG_ROW // rows.length)
    return next((times for times in range(most, 0, -1) if rows.number % times == 0), 1)


def _lay_out(lowering: NativeLowering, op: primitives.Map) -> tuple[_Rows, list[Region]]:
    """Cut the operands into rows, along which each is whole or repeats one value."""
    node = lowering.node
    output = op.shapes[0] if len(set(op.shapes)) == 1 else np.broadcast_shapes(*op.shapes)
    require(prod(output) == node.output.size and 0 < len(op.shapes) <= _MOST_INPUTS)
    operands = [(shape, node.input(i).dtype) for i, shape in enumerate(op.shapes)]
    regions, rows = [*map(lowering.input, range(len(operands)))], _rows(tuple(operands), output)
    sizes = [prod(shape) for shape in op.shapes]
    if sorted(sizes) == [rows.length, prod(output)] and (times := _lengthening(rows)) > 1:
        side, length = sizes.index(rows.length), times * rows.length
        row, regions[side] = regions[side], lowering.working(times * regions[side].size)
        gather_elements(lowering, regions[side], row, np.zeros(times, np.int64), row.size)
        operands = [
            ((size // length or 1, length), x[1]) for size, x in zip(sizes, operands, strict=True)
        ]
        rows = _rows(tuple(operands), (rows.number // times, length))
    elif rows.length < _SHORT_ROW <= prod(output) <= _LARGEST_EXPANSION:
        for side, shape in enumerate(op.shapes):
            if (values := node.known(side)) is not None and values.size > 1:
                operands[side] = output, values.dtype
                regions[side] = lowering.constant(np.broadcast_to(values.reshape(shape), output))
        rows = _rows(tuple(operands), output)
    return rows, regions


@lowers(primitives.Map)
def as_formula(lowering: NativeLowering, op: primitives.Map) -> None:
    require(op.failure is None)
    formula, constants = lower_expression(lowering, op.expression)
    rows, regions = _lay_out(lowering, op)
    if len(regions) == 2 and lowering.node.output.size >= _FEWEST_TABULATED:
        lowering.after = lambda previous, later: as_table(later, op, previous)
    finish = formula[-1].finish
    line = _line(op, finish.dtype) if finish and finish.estimate_rows else None
    lowering.call(
        _map,
        formula,
        tuple((lowering.node.input(i).dtype, same) for i, same in enumerate(rows.repeats)),
        line is not None,
        target=lowering.output(),
        rows=rows.number,
        length=rows.length,
        offsets=lowering.constant(rows.offsets),
        constants=constants,
        line=lowering.constant(line, np.float32) if line else 0,
        **{f"source{position}": region for position, region in enumerate(regions)},
    )


def _line(op: primitives.Map, dtype: DType) -> list[float] | None:
    """Return a sum of bytes as an estimate for `Finish.settle`: two slopes, offset and margin."""
    if not isinstance(op, primitives.QuantizedBinary) or op.operation == "multiply":
        return None
    unit = present(op.requantization.multiplier).real * STEP
    slopes = [ldexp(present(x.multiplier).real, x.left_shift) * unit for x in op.scalings]
    slopes[1] *= 1 if op.operation == "add" else -1
    offset = (op.requantization.zero_point + 0.5) * STEP
    offset -= sum(slope * x.zero_point for slope, x in zip(slopes, op.scalings, strict=True))
    largest = abs(offset) + sum(map(abs, slopes)) * (128 if dtype.kind == "i" else 255)
    # TFLM rounds each operand and the sum by up to a unit. In float32, the constants, the products
    # and each of the two additions lose up to 2^-24 of the largest sum, and the result up to 1.
    margin = int(3 * unit + 4 * largest / 2**24) + 3
    return [*slopes, offset + margin, margin] if margin <= _WIDEST_MARGIN else None


def _map(formula: Formula, sides: tuple[tuple[DType, bool], ...], is_line: bool, f: Fields) -> None:
    """Write a map's kernel. `sides` has each input's type, and whether it repeats along a row."""
    emit, last, finish = Emitter(formula, f.constants), len(formula) - 1, formula[-1].finish
    terms = [load(f.line, np.float32, index=term) for term in range(4 * is_line)]

    def result(*inputs: Value) -> Value:
        if not (is_line and finish and is_worth_estimating(inputs[0])):
            return emit(*inputs)
        a, b = (x.to(np.int32).to(np.float32) for x in inputs)
        estimate = vectors.multiply_add(b, terms[1], vectors.multiply_add(a, terms[0], terms[2]))
        exact = partial(emit.value, last, inputs, exact=True)
        return finish.settle(estimate, terms[3], exact, *emit.bounds[last][1:])

    for row in loop(f.rows):
        starts = [
            getattr(f, f"source{i}") + load(f.offsets, np.int64, 1, row * len(sides) + i)
            for i in range(len(sides))
        ]
        for index, lanes in strips(f.length, *expressions.widths(formula)):
            inputs = (
                expressions.load_elements(at, dtype).splat(lanes)
                if repeats
                else expressions.load_elements(at, dtype, lanes, index)
                for at, (dtype, repeats) in zip(starts, sides, strict=True)
            )
            expressions.store_elements(
                f.target, result(*inputs).splat(lanes), row * f.length + index
            )
