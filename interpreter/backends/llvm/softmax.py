"""SOFTMAX for 8-bit and float logits."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import reals, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    Variable,
    constant,
    intrinsic,
    load,
    loop,
    store,
    strips,
)
from microtwin.interpreter.backends.llvm.lowering import Lowering, Region, lowers, require
from microtwin.interpreter.core.fixed_point import INT32_MAX, invert, plain_product
from microtwin.interpreter.ops.softmax import SUM_INTEGER_BITS, ByteSoftmax
from microtwin.schema import Op


@lowers(Op.SOFTMAX)
def softmax(lowering: Lowering) -> None:
    node, data = lowering.node, lowering.node.input(0)
    require(data.size and data.size == node.output.size)
    fields: dict[str, Region | float] = {
        "source": lowering.input(),
        "target": lowering.output(),
        "rows": data.size // data.shape[-1],
        "length": data.shape[-1],
    }
    if data.type == "float32":
        lowering.call(_real_softmax, beta=float(node.options.beta), **fields)
        return
    require(isinstance(node.params, ByteSoftmax))
    tables = node.params.exponentials
    terms, powers = (lowering.constant(table, np.int32) for table in (tables.terms, tables.values))
    lowering.call(
        _byte_softmax, data.dtype, node.output.dtype, terms=terms, powers=powers, **fields
    )


def _largest(row: Value, dtype: DType, length: Value) -> Value:
    largest = Variable(load(row, dtype))
    for index, lanes in strips(length, 16):
        found = vectors.fold_lanes(load(row, dtype, lanes, index), vectors.maximum)
        largest.value = vectors.maximum(largest.value, found)
    return largest.value


def _real_softmax(*, source: Value, target: Value, rows: Value, length: Value, beta: Value) -> None:
    for row in loop(rows):
        logits, shares = source + row * length * 4, target + row * length * 4
        largest = _largest(logits, np.dtype(np.float32), length)
        for index, lanes in strips(length, 8):
            lowered = load(logits, np.float32, lanes, index) - largest
            store(shares, reals.exp(lowered * beta.to(np.float32)), index)
        total = Variable(constant(0, np.float32))
        for index in loop(length):
            total.value += load(shares, np.float32, index=index)
        for index, lanes in strips(length, 8):
            store(shares, load(shares, np.float32, lanes, index) / total.value, index)


def _reciprocal(value: Value) -> tuple[Value, Value]:
    """`fixed_point.reciprocal`, on one int64."""
    zeros = intrinsic("ctlz.{}", np.int64, 1, value, constant(0, bool))
    half = ((value << zeros).to(np.uint64) >> 33).to(np.int64)
    return vectors.minimum(invert(half) << 1, INT32_MAX), -zeros + 63


def _byte_softmax(
    logit: DType,
    dtype: DType,
    *,
    source: Value,
    target: Value,
    rows: Value,
    length: Value,
    terms: Value,
    powers: Value,
) -> None:
    bounds = np.iinfo(dtype)
    for row in loop(rows):
        logits = source + row * length
        largest = _largest(logits, logit, length)
        total = Variable(constant(0))
        for index in loop(length):
            distance = (largest - load(logits, logit, index=index)).to(np.uint8)
            total.value += vectors.look_up(terms, np.int32, distance).to(np.int64)
        inverse, exponent = _reciprocal(total.value)
        bits = exponent + (SUM_INTEGER_BITS - bounds.bits)
        for index, lanes in strips(length, 8):
            distances = (largest - load(logits, logit, lanes, index)).to(np.uint8)
            shares = plain_product(
                vectors.look_up(powers, np.int32, distances).to(np.int64), inverse
            )
            steps = ((shares >> (bits - 1)) + 1) >> 1
            result = vectors.minimum(steps.to(np.int32) + bounds.min, bounds.max)
            store(target, result.to(dtype), row * length + index)
