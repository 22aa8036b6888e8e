"""Operators that compute shapes. Once input shapes are known, so are their results."""

from itertools import zip_longest
from math import ceil, isfinite

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import NO_DATA
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.movement import (
    Derived,
    integers,
    layout,
    limit_working_memory,
)
from microtwin.schema import Array, Op, Shape


def _fold(node: Node, values: Array) -> Array:
    node.set_output_shape(values.shape)
    node.fold(values)
    return values


@configures(Op.SHAPE, types=["any -> int32"], extra_types=["any -> int64"], roles=NO_DATA)
def configure_shape(node: Node) -> Array:
    return _fold(node, np.array(node.input(0).shape, node.output.dtype))


@configures(Op.RANK, extra_types=["any -> int32"], roles=NO_DATA)
def configure_rank(node: Node) -> Array:
    return _fold(node, np.array(len(node.input(0).shape), node.output.dtype))


@configures(Op.RANGE, extra_types=each("T, T, T -> T", "float32 int32 int64"), roles=NO_DATA)
def configure_range(node: Node) -> Array:
    for tensor in node.inputs:
        node.require(tensor.size == 1, "must have one element", tensor)
    start, limit, delta = (node.constant(i, tflm_needs_stored=False).item() for i in range(3))
    number = node.output.dtype.type
    if node.output.dtype.kind == "f":
        steps = float((number(limit) - number(start)) / number(delta))
    else:
        steps = -((start - limit) // delta) if delta else -1
    leads_there = isfinite(steps) and steps >= 0 and (limit - start) * delta >= 0
    node.require(leads_there, f"cannot count from {start} to {limit} by {delta}")
    limit_working_memory(node, ceil(steps) * node.output.dtype.itemsize)
    increments = np.full(ceil(steps), delta, number)
    increments[:1] = start
    return _fold(node, np.cumsum(increments, dtype=number))  # LiteRT adds step by step.


@executes(Op.SHAPE, Op.RANK, Op.RANGE)
def write_known(values: Array, io: Operands) -> None:
    io.output[...] = values


def _common_shape(node: Node, first: Array, second: Array) -> tuple[list[int], Shape]:
    left, right = integers(node, 0, first), integers(node, 1, second)
    pairs = list(zip_longest(reversed(left), reversed(right), fillvalue=1))
    message = f"the shapes {left} and {right} do not broadcast"
    node.require(all(a == b or 1 in (a, b) for a, b in pairs), message)
    return [b if a == 1 else a for a, b in reversed(pairs)], (len(pairs),)


@configures(Op.BROADCAST_ARGS, types=each("T, T -> T", "int32 int64"), roles=NO_DATA)
def configure_broadcast_args(node: Node) -> Derived[list[int]]:
    node.set_output_shape([max(node.input(position, rank=1).size for position in (0, 1))])
    return layout(node, [0, 1], _common_shape)


@executes(Op.BROADCAST_ARGS)
def broadcast_args(common: Derived[list[int]], io: Operands) -> None:
    io.output[...] = common(io)
