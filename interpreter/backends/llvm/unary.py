"""Element-wise operators of one tensor: tables for integers, formulas for floats."""

from collections.abc import Callable

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import reals, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    constant,
    load,
    store,
    strips,
    where,
)
from microtwin.interpreter.backends.llvm.lowering import Lowering, lowers, require
from microtwin.interpreter.backends.llvm.rescaling import narrow
from microtwin.interpreter.ops.common.elementwise import ElementMap
from microtwin.interpreter.ops.conversion import Quantize
from microtwin.interpreter.ops.sigmoids import LOGISTIC_IS_EXP_BELOW
from microtwin.schema import Array, Op

_FORMULAS: dict[int, Callable[[Value, Value], Value]] = {
    Op.ABS: lambda x, _: vectors.apply("fabs", x),
    Op.ELU: lambda x, _: where(x < 0, reals.expm1(x), x),
    Op.EXP: lambda x, _: reals.exp(x),
    Op.HARD_SWISH: lambda x, _: x * vectors.clamp(x + 3, 0, 6) / 6,
    Op.LEAKY_RELU: lambda x, alpha: where(x > 0, x, x * alpha),
    Op.LOGISTIC: lambda x, _: reals.logistic(x, LOGISTIC_IS_EXP_BELOW),
    Op.NEG: lambda x, _: -x,
    Op.RELU: lambda x, _: vectors.maximum(x, 0),
    Op.RELU6: lambda x, _: vectors.clamp(x, 0, 6),
    Op.RSQRT: lambda x, _: reals.reciprocal(reals.sqrt(x)),
    Op.SQRT: lambda x, _: reals.sqrt(x),
    Op.SQUARE: lambda x, _: x * x,
    Op.TANH: lambda x, _: reals.tanh(x),
}
_BEYOND_INT16 = 2.0**17


def _map(
    lowering: Lowering, kernel: Callable[..., None], *options: object, **fields: float
) -> None:
    count = lowering.node.output.size
    require(lowering.node.input(0).size == count)
    source, target = lowering.input(), lowering.output()
    lowering.call(kernel, *options, source=source, target=target, count=count, **fields)


@lowers(*_FORMULAS)
def formula(lowering: Lowering) -> None:
    node = lowering.node
    require(node.output.type == "float32")
    _map(lowering, _formula, node.operator.opcode, alpha=float(node.options.get("alpha", 0)))


def _formula(opcode: int, *, source: Value, target: Value, count: Value, alpha: Value) -> None:
    for index, lanes in strips(count, 16, 4):
        values = load(source, np.float32, lanes, index)
        store(target, _FORMULAS[opcode](values, alpha.to(np.float32)), index)


@lowers(Op.QUANTIZE)
def quantize(lowering: Lowering) -> None:
    params, dtype = lowering.node.params, lowering.node.output.dtype
    require(isinstance(params, Quantize) and not params.target.scale.ndim)
    scale, zero_point = float(params.target.scale), int(params.target.zero_point)
    _map(lowering, _quantize, dtype, scale=scale, zero_point=zero_point)


def _quantize(
    dtype: DType, *, source: Value, target: Value, count: Value, scale: Value, zero_point: Value
) -> None:
    low, high = constant(np.iinfo(dtype).min), constant(np.iinfo(dtype).max)
    # What does not fit int32 goes to the end that `Quantize` explains.
    overflow = where(zero_point < 0, constant(_BEYOND_INT16, np.float32), -_BEYOND_INT16)
    for index, lanes in vectors.spans(count):
        steps = load(source, np.float32, lanes, index) / scale.to(np.float32)
        steps = where(vectors.apply("fabs", steps) < 2.0**31, steps, overflow)
        steps = vectors.clamp(steps, -_BEYOND_INT16, _BEYOND_INT16)
        whole = steps.to(np.int32)
        rounded = whole + ((steps - whole.to(np.float32)) * 2).to(np.int32)
        store(target, narrow(rounded, dtype, zero_point, low, high), index)


@lowers(Op.DEQUANTIZE)
def dequantize(lowering: Lowering) -> None:
    node, data = lowering.node, lowering.node.input(0)
    require(isinstance(node.params, ElementMap) and data.type in ("int8", "uint8", "int16"))
    scale, zero_point = node.quantization(data)
    _map(lowering, _dequantize, data.dtype, scale=scale, zero_point=zero_point)


def _dequantize(
    dtype: DType, *, source: Value, target: Value, count: Value, scale: Value, zero_point: Value
) -> None:
    """The product is exact in float64, so one in float32 rounds just as narrowing that would."""
    for index, lanes in vectors.spans(count):
        steps = load(source, dtype, lanes, index).to(np.int32) - zero_point.to(np.int32)
        store(target, steps.to(np.float32) * scale.to(np.float32), index)


@lowers(*_FORMULAS, Op.QUANTIZE, Op.CAST, Op.GELU, Op.LOG, Op.RELU_N1_TO_1, Op.RELU_0_TO_1)
def table(lowering: Lowering) -> None:
    """The fallback's answer to every possible input."""
    node, data = lowering.node, lowering.node.input(0)
    require(isinstance(node.params, ElementMap) and data.type in ("int8", "uint8", "int16"))
    require(node.output.type != "float16")
    indices = np.dtype(f"u{data.dtype.itemsize}")
    codes = np.arange(np.iinfo(indices).max + 1, dtype=indices).view(data.dtype)
    entries = node.params.function(codes) if node.params.table is None else node.params.table
    look_up(lowering, 0, entries)


def look_up(lowering: Lowering, position: int, entries: Array) -> None:
    """Give each element of an input the entry for its bits."""
    data, output = lowering.node.input(position), lowering.node.output
    require(data.size == output.size and entries.size == 1 << 8 * data.dtype.itemsize)
    lowering.call(
        _look_up,
        np.dtype(f"u{data.dtype.itemsize}"),
        np.dtype(f"u{output.dtype.itemsize}"),
        source=lowering.input(position),
        target=lowering.output(),
        count=data.size,
        table=lowering.constant(entries, output.dtype),
    )


def _look_up(
    indices: DType, entries: DType, *, source: Value, target: Value, count: Value, table: Value
) -> None:
    for index, lanes in strips(count, *vectors.table_widths(indices, entries)):
        store(target, vectors.look_up(table, entries, load(source, indices, lanes, index)), index)
