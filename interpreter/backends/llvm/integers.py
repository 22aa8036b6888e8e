"""CAST from integers, and DIV of plain integers: what audio front ends do between their stages."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import DType, Value, load, store
from microtwin.interpreter.backends.llvm.lowering import Lowering, lowers, present, require
from microtwin.interpreter.ops.common.elementwise import Binary
from microtwin.schema import Op


@lowers(Op.CAST)
def cast(lowering: Lowering) -> None:
    data, output = lowering.node.input(0), lowering.node.output
    require(data.dtype.kind in "iu" and data.size == output.size)
    require(output.dtype.kind in "iu" or output.type == "float32")
    source, target = lowering.input(), lowering.output()
    lowering.call(_cast, data.dtype, output.dtype, source=source, target=target, count=data.size)


def _cast(old: DType, new: DType, *, source: Value, target: Value, count: Value) -> None:
    for index, lanes in vectors.spans(count):
        store(target, load(source, old, lanes, index).to(new), index)


@lowers(Op.DIV)
def divide_by_constant(lowering: Lowering) -> None:
    """0 fails the run and -1 can overflow, so both are left to the fallback."""
    node, divisor = lowering.node, present(lowering.node.known(1))
    require(isinstance(node.params, Binary) and node.params.left is None)
    require(node.output.type == "int32" and node.input(0).size == node.output.size)
    require(divisor.size == 1 and divisor.item() not in (0, -1))
    lowering.call(
        _divide,
        source=lowering.input(),
        target=lowering.output(),
        count=node.output.size,
        divisor=float(divisor.item()),
        low=float(node.params.stage.low),
        high=float(node.params.stage.high),
    )


def _divide(
    *, source: Value, target: Value, count: Value, divisor: Value, low: Value, high: Value
) -> None:
    """float64 never rounds a quotient of two int32 up to the next whole number."""
    for index, lanes in vectors.spans(count):
        quotients = load(source, np.int32, lanes, index).to(np.float64) / divisor
        store(target, vectors.clamp(quotients, low, high).to(np.int32), index)
