"""Mathematical functions of one tensor."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.fixed_point import INT32_MAX
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import is_quantized, require_symmetric_int16
from microtwin.interpreter.ops.common.elementwise import (
    ElementMap,
    Unary,
    computes,
    element_map,
    exp,
    integer_map,
    log,
    real_map,
    rounded_once,
)
from microtwin.interpreter.ops.common.scale_quirks import (
    checked_multiplier,
    largest_steps,
    report_overflow,
)
from microtwin.schema import Array, Op

_ROOT_BITS = 20


def _configure_function(function: Unary, node: Node) -> ElementMap:
    if node.output.type in ("int32", "int64"):
        return element_map(node, function)
    return real_map(node, function, sampled=function in (exp, log))


# TFLM has these in float32 only. The last column is what else we take.
_FUNCTIONS: list[tuple[Op, Unary, str]] = [
    (Op.CEIL, np.ceil, "int8"),
    (Op.COS, rounded_once(np.cos), "int8"),
    (Op.EXP, exp, "int8 uint8 int16"),
    (Op.FLOOR, np.floor, "int8"),
    (Op.LOG, log, "int8 uint8 int16"),
    (Op.NEG, np.negative, "int8 uint8 int16 int32 int64"),
    (Op.ROUND, np.rint, "int8"),
    (Op.SIN, rounded_once(np.sin), "int8"),
    (Op.SQRT, np.sqrt, "int8 uint8 int16"),
    (Op.SQUARE, np.square, "int8"),
]
for _opcode, _function, _extra in _FUNCTIONS:
    computes(
        _opcode, types=["float32 -> float32"], extra_types=each("T -> T", _extra), inplace=[0]
    )(partial(_configure_function, _function))


@computes(
    Op.ABS,
    types=each("T -> T", "float32 int8 int16"),
    extra_types=each("T -> T", "uint8 int32"),
    inplace=[0],
)
def configure_abs(node: Node) -> ElementMap:
    data, precision = node.input(0), node.arithmetic.precision
    if not is_quantized(data):
        if data.type == "int8":
            node.tflm_refuses("missing-scale", "has no scale, which TFLM needs for int8", data)
        return element_map(node, np.abs)
    if data.type == "uint8":
        return real_map(node, np.abs)
    require_symmetric_int16(node)
    scale, output_scale = (precision(node.quantization(t)[0]) for t in (data, node.output))
    multiplier = checked_multiplier(node, scale / output_scale, largest_steps(data))
    return integer_map(node, lambda steps: multiplier.apply(np.abs(steps)))


@dataclass(frozen=True, slots=True, eq=False)
class InverseRoot:
    """Quantised RSQRT, which has no NaN to give for a negative input."""

    roots: ElementMap
    zero_point: int

    def execute(self, io: Operands) -> None:
        if (io.inputs[0] < self.zero_point).any():
            raise io.node.failure("an input is negative, and has no square root")
        self.roots.execute(io)


@computes(
    Op.RSQRT,
    types=each("T -> T", "float32 int8 int16"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
)
def configure_rsqrt(node: Node) -> ElementMap | InverseRoot:
    if node.output.type == "float32":
        return element_map(node, lambda values: 1 / np.sqrt(values))
    require_symmetric_int16(node)
    arithmetic, precision = node.arithmetic, node.arithmetic.precision
    scale, zero_point = node.quantization(node.input(0))
    divisor = np.sqrt(precision(scale)) * precision(node.quantization(node.output)[0])
    multiplier = arithmetic.multiplier(1 / np.float64(divisor)).shifted(-_ROOT_BITS)
    report_overflow(node, multiplier, 2**_ROOT_BITS)
    if multiplier.shift < -31:
        message = "has a scale so far above its values that TFLM shifts by more than 31 bits"
        node.tflm_misbehaves("rsqrt-shift", message, node.output, LIVE_RANGE)

    def inverse_roots(steps: Array) -> Array:
        roots = arithmetic.inverse_sqrt(np.maximum(steps, 0)).shifted(_ROOT_BITS).apply(1)
        return np.where(steps > 0, multiplier.apply(roots), INT32_MAX)

    return InverseRoot(integer_map(node, inverse_roots), zero_point)
