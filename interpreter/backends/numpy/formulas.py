"""Maps, normalisations and reductions."""

from math import prod
from typing import Any

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import prepares
from microtwin.interpreter.core import Execute, Node, Operands, primitives
from microtwin.interpreter.core.primitives import Evaluator, Expr, lookup, operand, tabulate
from microtwin.schema import Array

_EXTREMES = {"max": np.fmax, "min": np.fmin, "argmax": np.fmax, "argmin": np.fmin}


def _with_tables(expression: Expr) -> Expr:
    """Return it with a lookup for each rescaling of one 8-bit input."""
    new: dict[Expr, Expr] = {}
    for node in expression.nodes():
        if node.operation == "requantize" and (table := tabulate(node, 1)) is not None:
            (source,) = node.inputs().items()
            new[node] = lookup(table, operand(*source).to(np.uint8))
        elif not new.keys().isdisjoint(node.operands):
            operands = tuple(new.get(x, x) for x in node.operands)
            new[node] = Expr(node.operation, node.dtype, operands, node.value)
    return new.get(expression, expression)


@prepares(primitives.Map)
def prepare_map(op: primitives.Map, node: Node) -> Execute:
    if op.table is not None:
        evaluate = Evaluator(lookup(op.table, operand(0, node.input(0).dtype).to(np.uint8)))
    else:
        evaluate = Evaluator(_with_tables(op.expression))
    fails = op.failure and Evaluator(op.failure.condition)
    as_they_are = op.shapes == tuple(tensor.shape for tensor in node.inputs)

    def execute(io: Operands) -> None:
        inputs, output = io.inputs, io.outputs[0]
        if not as_they_are:
            inputs = [x.reshape(shape) for x, shape in zip(inputs, op.shapes, strict=False)]
            output = output.reshape(np.broadcast_shapes(*op.shapes) if inputs else -1)
        if op.failure and fails and fails(*inputs).any():
            raise node.failure(op.failure.message, op.failure.fix)
        output[...] = evaluate(*inputs)

    return execute


@prepares(primitives.Normalize)
def prepare_normalize(op: primitives.Normalize, node: Node) -> Execute:
    evaluate = Evaluator(op.expression, op.axis)

    def execute(io: Operands) -> None:
        if io.output.size:
            pairs = zip(io.inputs, op.shapes, strict=False)
            inputs = (x.reshape(-1)[: prod(shape)].reshape(shape) for x, shape in pairs)
            io.output.reshape(op.shapes[0])[...] = evaluate(*inputs)

    return execute


def _totals(op: primitives.Reduce, rows: Array) -> Array:
    initial: Any = np.array(op.initial).astype(rows.dtype)[()]
    if op.operation == "sum":
        return np.asarray(primitives.sum_in_order(rows) + initial)
    if op.operation == "product":
        return np.asarray(rows.prod(1, rows.dtype, initial=initial))
    if op.operation in ("max", "min"):
        return np.asarray(_EXTREMES[op.operation].reduce(rows, axis=1, initial=initial))
    best = _EXTREMES[op.operation].reduce(rows, axis=1, keepdims=True)
    return np.asarray(np.argmax(rows == best, axis=1), np.int64)


@prepares(primitives.Reduce)
def prepare_reduce(op: primitives.Reduce, node: Node) -> Execute:
    term, result = Evaluator(op.term), Evaluator(op.result)
    kept = [axis for axis in range(len(node.input(0).shape)) if axis not in op.axes]

    def execute(io: Operands) -> None:
        if io.output.size:
            rows = io.inputs[0].transpose(*kept, *op.axes).reshape(io.output.size, -1)
            io.output[...] = result(_totals(op, term(rows))).reshape(io.output.shape)

    return execute


@prepares(primitives.CumulativeSum)
def prepare_cumulative_sum(op: primitives.CumulativeSum, node: Node) -> Execute:
    term, result = Evaluator(op.term), Evaluator(op.result)
    order = slice(None, None, -1 if op.reverse else 1)

    def execute(io: Operands) -> None:
        terms = np.moveaxis(term(io.inputs[0]), op.axis, 0)[order]
        sums = np.add.accumulate(terms, dtype=terms.dtype)
        if op.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        io.output[...] = result(np.moveaxis(sums[order], 0, op.axis))

    return execute
