"""LOGISTIC and TANH. Their integer kernels give outputs at one fixed scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from microtwin.interpreter.core import fixed_point
from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.fixed_point import (
    INT32_MAX,
    SIGMOID_UNIT,
    Arithmetic,
    rounding_shift_right,
)
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import require_symmetric_int16
from microtwin.interpreter.ops.common.elementwise import (
    ElementMap,
    Unary,
    computes,
    exp,
    integer_map,
    real_map,
    rounded_once,
)
from microtwin.interpreter.ops.common.scale_quirks import report_assumed_scale
from microtwin.schema import Array, Op

LOGISTIC_IS_EXP_BELOW = -9
_LOG2_TOLERANCE = 1e-3
_MOST_STEPS = 255
"""Between an int8 value and its zero point."""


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
        node.tflm_refuses(
            "sigmoid-zero-point", f"has the zero point {zero_point}, but TFLM needs -128", output
        )
    elif output.type == "int16":
        require_symmetric_int16(node)
        scale = node.quantization(output)[0]
        if _is_near_power(scale, -15):
            return _int16_map(node, sigmoid)
        node.tflm_refuses(
            "sigmoid-output-scale", f"has the scale {scale:g}, but TFLM needs 1/32768", output
        )
    return real_map(node, sigmoid.real)


def _is_near_power(scale: float, exponent: int) -> bool:
    return abs(math.log2(scale) - exponent) < _LOG2_TOLERANCE


def _report_dead_range(node: Node) -> None:
    message = "has a dead calibration range: its scale is too small for TFLM's fixed point"
    node.tflm_misbehaves("sigmoid-small-scale", message, node.input(0), LIVE_RANGE)


def _int8_map(node: Node, sigmoid: _Sigmoid) -> ElementMap:
    """TFLM assumes the output's scale, and for TANH its zero point too."""
    report_assumed_scale(node, (2.0**-sigmoid.int8_bits, sigmoid.int8_zero_point))
    factor = node.quantization(node.input(0))[0] * 2**27
    to_q4 = node.arithmetic.multiplier(factor)
    radius = math.floor(math.ldexp(15, 27 - math.frexp(factor)[1]))
    if to_q4.shift < 0 or not to_q4.mantissa:
        _report_dead_range(node)
    elif not radius:
        message = "has a scale so large that TFLM gives its lowest output for an input of 0"
        fix, doubt = "Clamp the values before this layer", "no input may be exactly 0"
        node.tflm_misbehaves(
            "sigmoid-large-scale", message, node.input(0), fix, doubt=doubt, reproduced=True
        )
    table = _by_steps(sigmoid, node.arithmetic, factor, radius)
    return integer_map(node, lambda steps: table[steps + _MOST_STEPS], sigmoid.int8_zero_point)


@lru_cache(maxsize=512)
def _by_steps(sigmoid: _Sigmoid, arithmetic: Arithmetic, factor: float, radius: int) -> Array:
    """Kept, since each pass that rewrites a model configures all of it again."""
    steps = np.arange(-_MOST_STEPS, _MOST_STEPS + 1)
    q31 = sigmoid.q31(arithmetic.multiplier(factor).apply(steps))
    inside = rounding_shift_right(q31, 31 - sigmoid.int8_bits)
    return np.where(steps <= -radius, -INT32_MAX, np.where(steps >= radius, INT32_MAX, inside))


def _int16_map(node: Node, sigmoid: _Sigmoid) -> ElementMap:
    scale = node.quantization(node.input(0))[0]
    for shift in sigmoid.exact_shifts:
        if _is_near_power(scale, shift - 12):
            scale = 2.0 ** (shift - 12)
    # The factor keeps 15 bits, truncated.
    factor, bits = min(scale * SIGMOID_UNIT, 2.0**20), 0
    while factor <= 32767 / 2 and bits < 31:
        factor, bits = 2 * factor, bits + 1
    if factor < 1:
        _report_dead_range(node)
    elif factor >= 2**16:
        message = f"has the scale {scale:g}, at which large values overflow in TFLM"
        doubt = None if factor >= 2**17 else "only those in the outer half of its range do"
        node.tflm_misbehaves(
            "sigmoid-overflow",
            message,
            node.input(0),
            "Clamp the values before this layer",
            doubt=doubt,
        )
    mantissa, half = int(factor), (1 << bits) >> 1
    return integer_map(node, lambda steps: sigmoid.q15((steps * mantissa + half) >> bits))
