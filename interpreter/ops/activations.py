"""RELU and its relatives, LOGISTIC and TANH."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each
from microtwin.interpreter.core.fixed_point import Arithmetic, round_half_away
from microtwin.interpreter.core.primitives import Expr, Map, every_value, lookup, operand, where
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.interpreter.ops.common import fixed_math, formulas, quirks
from microtwin.interpreter.ops.common.fixed_math import SIGMOID_UNIT
from microtwin.interpreter.ops.common.formulas import elementwise, integer_map, make_map, real_map
from microtwin.interpreter.ops.common.requantization import output_requantization
from microtwin.schema import Activation, Op, integer_range, is_per_channel

_RANGES: dict[int, tuple[float, float]] = {
    Op.RELU: (0, math.inf),
    Op.RELU6: (0, 6),
    Op.RELU_N1_TO_1: (-1, 1),
    Op.RELU_0_TO_1: (0, 1),
}
_PRELU_FLOAT_RANK = 4
_HARD_SWISH_SHIFT = 7
_LOGISTIC_IS_EXP_BELOW = -9
_LOG2_TOLERANCE = 1e-3
_CLAMP = "Clamp the values before this layer"


def _scales(node: Node) -> list[np.floating]:
    """Return the input's and the output's scale, in the precision that they are combined in."""
    precision = np.float32 if node.output.type == "uint8" else node.arithmetic.precision
    return [precision(node.quantization(tensor)[0]) for tensor in (node.input(0), node.output)]


@elementwise(Op.RELU, Op.RELU6, types="float32 int8 int16", extra="uint8")
@elementwise(Op.RELU_N1_TO_1, Op.RELU_0_TO_1, extra="float32 int8 uint8")
def configure_relu(node: Node) -> Map:
    data, bounds = node.input(0), _RANGES[node.operator.opcode]
    if data.type == "float32":
        return real_map(node, lambda x: x.clamp(*bounds))
    if node.operator.opcode == Op.RELU6 and data.type != "uint8":
        # TFLM clamps at the input's scale and never looks at the output's.
        scaling = node.quantization(data)
        stage = output_requantization(node, None, Activation.RELU6, data)
        ends = int(stage.low), int(stage.high)
        quirks.report_assumed_scale(node, scaling, ends, defect="relu6-rescales")
        return make_map(node, formulas.elements(node)[0].clamp(*ends))
    quirks.require_symmetric_int16(node)
    scale, output_scale = _scales(node)
    multiplier = quirks.checked_multiplier(node, scale / output_scale, quirks.largest_steps(data))
    ends_in_steps = np.array(bounds, np.float32) / np.float32(output_scale)
    low, high = round_half_away(ends_in_steps.clip(-(2**20), 2**20))
    return integer_map(node, lambda steps: steps.rescale(multiplier).clamp(low, high))


@elementwise(Op.LEAKY_RELU, types="float32 int8 int16", extra="uint8")
def configure_leaky_relu(node: Node) -> Map:
    alpha = float(node.options.alpha)
    node.require(math.isfinite(alpha), f"has the slope {alpha}")
    if node.output.type == "float32":
        return real_map(node, lambda x: where(x > 0, x, x * alpha))
    scale, output_scale = _scales(node)
    largest = quirks.largest_steps(node.input(0))
    above = quirks.checked_multiplier(node, scale / output_scale, largest)
    # A negative slope is applied as a positive one and then negated, which moves the ties.
    below = quirks.checked_multiplier(node, scale * abs(alpha) / output_scale, largest)
    sign = -1 if alpha < 0 else 1
    return integer_map(node, lambda x: where(x < 0, sign * x.rescale(below), x.rescale(above)))


@configures(
    Op.PRELU,
    types=[*each("T, T -> T", "float32 int8"), "int16, int8 -> int16"],
    extra_types=each("T, T -> T", "uint8 int16"),
    inplace=[0],
    traits=Trait.ELEMENTWISE,
    roles=ALL_DATA,
)
def configure_prelu(node: Node) -> Map:
    formulas.broadcast_inputs(node)
    data, alpha = node.inputs
    if data.type == "float32":
        if len(node.output.shape) > _PRELU_FLOAT_RANK:
            message = "TFLM aborts on a float32 PRELU above rank 4"
            node.tflm_refuses("rank-limit", message, cause=Cause.SHAPE)
        return make_map(node, _prelu(*formulas.elements(node)))
    quirks.report_first_scale(node, alpha, "Quantise the slopes with one scale")
    if is_per_channel(alpha) or alpha.type == "int16":
        return make_map(
            node,
            formulas.real_output(
                node, _prelu(formulas.real_input(node), formulas.real_input(node, 1))
            ),
        )
    (scale, _), (alpha_scale, _) = map(node.quantization, node.inputs)
    output_scale, output_zero_point = node.quantization(node.output)
    precision = np.float32 if data.type == "uint8" else np.float64
    largest = quirks.largest_steps(data)
    above = quirks.checked_multiplier(node, precision(scale) / output_scale, largest)
    factor = precision(scale) * alpha_scale / output_scale
    below = quirks.checked_multiplier(node, factor, largest * quirks.largest_steps(alpha))
    steps, slopes = formulas.centred_elements(node)
    sloped = where(steps < 0, (steps * slopes).rescale(below), steps.rescale(above))
    low, high = integer_range(data.dtype)
    return make_map(node, formulas.offset_and_clamp(sloped, output_zero_point, low, high))


def _prelu(x: Expr, slope: Expr) -> Expr:
    return where(x >= 0, x, x * slope)


@elementwise(Op.ELU, types="float32 int8", extra="uint8 int16")
def configure_elu(node: Node) -> Map:
    if node.output.type == "float32":
        return real_map(node, lambda x: where(x < 0, x.apply("expm1"), x))
    (scale, zero_point), output_scale = node.quantization(node.input(0)), _scales(node)[1]
    if node.output.type == "int8" and (127 - zero_point) * scale / output_scale >= 2**31:
        message = f"has the scale {output_scale:g}, at which TFLM's table overflows"
        node.tflm_misbehaves("elu-table-overflow", message, node.output, advice.LIVE_RANGE)
    return real_map(node, lambda x: where(x < 0, x.apply("exp") - 1, x))


@elementwise(Op.HARD_SWISH, types="float32 int8", extra="uint8 int16")
def configure_hard_swish(node: Node) -> Map:
    if node.output.dtype.itemsize > 1:
        return real_map(node, _hard_swish)
    scale, output_scale = _scales(node)
    fine = scale / 2**_HARD_SWISH_SHIFT
    gate = node.arithmetic.multiplier(fine / (3 / 2**15))
    rescale = node.arithmetic.multiplier(fine / output_scale)
    if rescale.shift > 0:
        message = "has a scale under 1/128 of the input's, TFLM's limit"
        node.tflm_refuses("hard-swish-scale", message, node.output, advice.LIVE_RANGE)
        return real_map(node, _hard_swish)
    if min(gate.shift, rescale.shift) < -fixed_math.INT16_SHIFT_LIMIT:
        message = "at these scales TFLM shifts by more than 16 bits hold, and rounds the wrong way"
        node.tflm_misbehaves(
            "hard-swish-shift",
            message,
            fix=advice.LIVE_RANGE,
            doubt="it is one step off",
            reproduced=True,
        )
    return integer_map(
        node, lambda x: fixed_math.hard_swish(x.to(np.int64) << _HARD_SWISH_SHIFT, gate, rescale)
    )


def _hard_swish(x: Expr) -> Expr:
    return x * (x + 3).clamp(0, 6) / 6


@elementwise(Op.GELU, extra="float32 int8 uint8 int16")
def configure_gelu(node: Node) -> Map:
    return real_map(node, _tanh_gelu if node.options.approximate else _gelu, sampled=True)


def _gelu(x: Expr) -> Expr:
    x = x.to(np.float64)
    return (x * (x * -math.sqrt(0.5)).apply("erfc") / 2).to(np.float32)


def _tanh_gelu(x: Expr) -> Expr:
    x = x.to(np.float64)
    argument = math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)
    return (x * (1 + argument.apply("tanh")) / 2).to(np.float32)


@dataclass(frozen=True, slots=True)
class _Sigmoid:
    real: formulas.Unary
    q31: formulas.Unary
    q15: formulas.Unary
    int8_bits: int
    """The int8 output has this many fractional bits."""
    int8_zero_point: int
    exact_shifts: tuple[int, ...]
    """An int16 input scale of about 2^(shift - 12) is taken to be exactly that."""


def _logistic(x: Expr) -> Expr:
    far = x < _LOGISTIC_IS_EXP_BELOW
    power = where(far, x, -x).apply("exp")
    return where(far, power, 1 / (1 + power))


def _tanh(x: Expr) -> Expr:
    return x.apply("tanh")


_SIGMOIDS: dict[int, _Sigmoid] = {
    Op.LOGISTIC: _Sigmoid(_logistic, fixed_math.logistic, fixed_math.logistic_int16, 8, -128, (0,)),
    Op.TANH: _Sigmoid(_tanh, fixed_math.tanh, fixed_math.tanh_int16, 7, 0, (0, 1)),
}


@elementwise(Op.LOGISTIC, Op.TANH, types="float32 int8 int16", extra="uint8")
def configure_sigmoid(node: Node) -> Map:
    sigmoid, output = _SIGMOIDS[node.operator.opcode], node.output
    if output.type == "int8":
        zero_point = node.quantization(output)[1]
        if node.operator.opcode == Op.TANH or zero_point == sigmoid.int8_zero_point:
            return _int8_map(node, sigmoid)
        message = f"has the zero point {zero_point}, but TFLM needs -128"
        node.tflm_refuses("sigmoid-zero-point", message, output)
    elif output.type == "int16":
        quirks.require_symmetric_int16(node)
        scale = node.quantization(output)[0]
        if _is_near_power(scale, -15):
            return _int16_map(node, sigmoid)
        message = f"has the scale {scale:g}, but TFLM needs 1/32768"
        node.tflm_refuses("sigmoid-output-scale", message, output)
    return real_map(node, sigmoid.real)


def _is_near_power(scale: float, exponent: int) -> bool:
    return abs(math.log2(scale) - exponent) < _LOG2_TOLERANCE


def _report_dead_range(node: Node) -> None:
    message = "has a dead calibration range: its scale is too small for TFLM's fixed point"
    node.tflm_misbehaves("sigmoid-small-scale", message, node.input(0), advice.LIVE_RANGE)


def _int8_map(node: Node, sigmoid: _Sigmoid) -> Map:
    """Return the int8 kernel. TFLM assumes the output's scale, and for TANH its zero point too."""
    quirks.report_assumed_scale(node, (2.0**-sigmoid.int8_bits, sigmoid.int8_zero_point))
    scale, zero_point = node.quantization(node.input(0))
    factor = scale * 2**27
    to_q4 = node.arithmetic.multiplier(factor)
    radius = math.floor(math.ldexp(15, 27 - math.frexp(factor)[1]))
    if to_q4.shift < 0 or not to_q4.mantissa:
        _report_dead_range(node)
    elif not radius:
        message = "has a scale so large that TFLM gives its lowest output for an input of 0"
        doubt = "no input may be exactly 0"
        node.tflm_misbehaves(
            "sigmoid-large-scale", message, node.input(0), _CLAMP, doubt=doubt, reproduced=True
        )
    return make_map(node, _int8_lookup(sigmoid, node.arithmetic, factor, radius, zero_point))


@lru_cache(maxsize=512)
def _int8_lookup(
    sigmoid: _Sigmoid, arithmetic: Arithmetic, factor: float, radius: int, zero_point: int
) -> Expr:
    """Return the table's lookup. It is cached, since each pass configures a model again."""
    steps = every_value(np.dtype(np.int8)) - np.array([zero_point])
    q31 = fixed_math.on_arrays(sigmoid.q31)(arithmetic.multiplier(factor).apply(steps))
    inside = fixed_math.on_arrays(fixed_math.rounding_shift_right, 31 - sigmoid.int8_bits)(q31)
    inside = (inside + sigmoid.int8_zero_point).clip(-128, 127)
    table = np.where(steps <= -radius, -128, np.where(steps >= radius, 127, inside))
    return lookup(table.astype(np.int8), operand(0, np.int8).to(np.uint8))


def _int16_map(node: Node, sigmoid: _Sigmoid) -> Map:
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
        node.tflm_misbehaves("sigmoid-overflow", message, node.input(0), _CLAMP, doubt=doubt)
    mantissa, half = int(factor), (1 << bits) >> 1
    return integer_map(node, lambda x: sigmoid.q15((x.to(np.int64) * mantissa + half) >> bits))
