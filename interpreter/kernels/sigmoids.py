"""LOGISTIC and TANH. Their integer kernels give outputs at one fixed scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import fixed_point
from microtwin.interpreter.fixed_point import INT32_MAX, SIGMOID_UNIT, rounding_shift_right
from microtwin.interpreter.kernels.common.affine import require_symmetric_int16
from microtwin.interpreter.kernels.common.elementwise import (
    ElementMap,
    Unary,
    computes,
    exp,
    integer_map,
    real_map,
    rounded_once,
)
from microtwin.interpreter.node import Node
from microtwin.interpreter.type_rules import each
from microtwin.schema import Op
from microtwin.schema.tensor import Array

LOGISTIC_IS_EXP_BELOW = -9
_LOG2_TOLERANCE = 1e-3


@dataclass(frozen=True, slots=True)
class _Sigmoid:
    real: Unary
    q31: Unary
    q15: Callable[[Array], Array]
    int8_bits: int
    """The int8 output has this many fractional bits."""
    int8_zero_point: int
    exact_shifts: tuple[int, ...]
    """An int16 input scale of about 2^(shift - 12) is taken to be exactly that."""


def _logistic(values: Array) -> Array:
    far = values < LOGISTIC_IS_EXP_BELOW
    powers = exp(np.where(far, values, -values))
    return np.where(far, powers, 1 / (1 + powers))


_SIGMOIDS: dict[int, _Sigmoid] = {
    Op.LOGISTIC: _Sigmoid(
        _logistic, fixed_point.logistic, fixed_point.logistic_int16, 8, -128, (0,)
    ),
    Op.TANH: _Sigmoid(
        rounded_once(np.tanh), fixed_point.tanh, fixed_point.tanh_int16, 7, 0, (0, 1)
    ),
}


@computes(
    Op.LOGISTIC,
    Op.TANH,
    types=each("T -> T", "float32 int8 int16"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
)
def configure_sigmoid(node: Node) -> ElementMap:
    sigmoid, output = _SIGMOIDS[node.operator.opcode], node.output
    if output.type == "int8":
        zero_point = node.quantization(output)[1]
        if node.operator.opcode == Op.TANH or zero_point == sigmoid.int8_zero_point:
            return _int8_map(node, sigmoid)
        node.tflm_refuses(f"has the zero point {zero_point}, but TFLM needs -128", output)
    elif output.type == "int16":
        require_symmetric_int16(node)
        scale = node.quantization(output)[0]
        if _is_near_power(scale, -15):
            return _int16_map(node, sigmoid)
        node.tflm_refuses(f"has the scale {scale:g}, but TFLM needs 1/32768", output)
    return real_map(node, sigmoid.real)


def _is_near_power(scale: float, exponent: int) -> bool:
    return abs(math.log2(scale) - exponent) < _LOG2_TOLERANCE


def _int8_map(node: Node, sigmoid: _Sigmoid) -> ElementMap:
    """TFLM assumes the output's scale, and for TANH its zero point too."""
    factor = node.quantization(node.input(0))[0] * 2**27
    to_q4 = node.arithmetic.multiplier(factor)
    radius = math.floor(math.ldexp(15, 27 - math.frexp(factor)[1]))

    def function(steps: Array) -> Array:
        inside = rounding_shift_right(sigmoid.q31(to_q4.apply(steps)), 31 - sigmoid.int8_bits)
        return np.select([steps <= -radius, steps >= radius], [-INT32_MAX, INT32_MAX], inside)

    return integer_map(node, function, sigmoid.int8_zero_point)


def _int16_map(node: Node, sigmoid: _Sigmoid) -> ElementMap:
    scale = node.quantization(node.input(0))[0]
    for shift in sigmoid.exact_shifts:
        if _is_near_power(scale, shift - 12):
            scale = 2.0 ** (shift - 12)
    # The factor keeps 15 bits, truncated.
    factor, bits = min(scale * SIGMOID_UNIT, 2.0**20), 0
    while factor <= 32767 / 2 and bits < 31:
        factor, bits = 2 * factor, bits + 1
    if factor >= 2**16:
        message = f"has the scale {scale:g}, at which large values overflow in TFLM"
        node.tflm_misbehaves(message, node.input(0), "Clamp the values before this layer")
    mantissa, half = int(factor), (1 << bits) >> 1
    return integer_map(node, lambda steps: sigmoid.q15((steps * mantissa + half) >> bits))
