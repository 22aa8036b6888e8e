"""RELU and its relatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core import fixed_point
from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.registry import Configure
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import affine, require_symmetric_int16
from microtwin.interpreter.ops.common.elementwise import (
    Binary,
    ElementMap,
    Formula,
    InputStage,
    broadcast_inputs,
    computes,
    element_map,
    exp,
    integer_map,
    real_map,
    rounded_once,
    through_reals,
)
from microtwin.interpreter.ops.common.output_stage import output_stage
from microtwin.interpreter.ops.common.scale_quirks import (
    checked_multiplier,
    largest_steps,
    report_assumed_scale,
)
from microtwin.interpreter.ops.common.weight_quirks import report_first_scale
from microtwin.schema import Activation, Array, Op, is_per_channel

_RANGES: dict[int, tuple[float, float]] = {
    Op.RELU: (0, math.inf),
    Op.RELU6: (0, 6),
    Op.RELU_N1_TO_1: (-1, 1),
    Op.RELU_0_TO_1: (0, 1),
}
_PRELU_FLOAT_RANK = 4
_HARD_SWISH_SHIFT = 7


def _unary(*opcodes: int, types: str = "", extra: str = "") -> Callable[[Configure], Configure]:
    row = "T -> T"
    return computes(*opcodes, types=each(row, types), extra_types=each(row, extra), inplace=[0])


def _scales(node: Node) -> list[np.floating]:
    """The input's and the output's, in the precision that they are combined in."""
    precision = np.float32 if node.output.type == "uint8" else node.arithmetic.precision
    return [precision(node.quantization(tensor)[0]) for tensor in (node.input(0), node.output)]


@_unary(Op.RELU, Op.RELU6, types="float32 int8 int16", extra="uint8")
@_unary(Op.RELU_N1_TO_1, Op.RELU_0_TO_1, extra="float32 int8 uint8")
def configure_relu(node: Node) -> ElementMap:
    data, bounds = node.input(0), _RANGES[node.operator.opcode]
    if data.type == "float32":
        return element_map(
            node, lambda values: np.minimum(np.maximum(values, bounds[0]), bounds[1])
        )
    if node.operator.opcode == Op.RELU6 and data.type != "uint8":
        # TFLM clamps at the input's scale and never looks at the output's.
        scaling, stage = node.quantization(data), output_stage(node, None, Activation.RELU6, data)
        ends = int(stage.low), int(stage.high)
        report_assumed_scale(node, scaling, ends, defect="relu6-rescales")
        return element_map(node, lambda values: np.clip(values, *ends))
    require_symmetric_int16(node)
    scale, output_scale = _scales(node)
    multiplier = checked_multiplier(node, scale / output_scale, largest_steps(data))
    low, high = affine(node, node.output).steps(np.array(bounds, np.float32)).astype(np.int64)
    return integer_map(node, lambda steps: np.clip(multiplier.apply(steps), low, high))


@_unary(Op.LEAKY_RELU, types="float32 int8 int16", extra="uint8")
def configure_leaky_relu(node: Node) -> ElementMap:
    alpha = float(node.options.alpha)
    node.require(math.isfinite(alpha), f"has the slope {alpha}")
    if node.output.type == "float32":
        return element_map(node, lambda values: np.where(values > 0, values, values * alpha))
    scale, output_scale = _scales(node)
    largest = largest_steps(node.input(0))
    above = checked_multiplier(node, scale / output_scale, largest)
    # A negative slope is applied as a positive one and then negated, which moves the ties.
    below = checked_multiplier(node, scale * abs(alpha) / output_scale, largest)
    sign = -1 if alpha < 0 else 1
    return integer_map(
        node, lambda steps: np.where(steps < 0, sign * below.apply(steps), above.apply(steps))
    )


@dataclass(frozen=True, slots=True, eq=False)
class IntegerPrelu:
    above: fixed_point.Multiplier
    below: fixed_point.Multiplier
    zero_point: int

    def __call__(self, steps: Array, slopes: Array) -> Array:
        sloped = np.where(steps < 0, self.below.apply(steps * slopes), self.above.apply(steps))
        return np.asarray(sloped + self.zero_point)


@computes(
    Op.PRELU,
    types=[*each("T, T -> T", "float32 int8"), "int16, int8 -> int16"],
    extra_types=each("T, T -> T", "uint8 int16"),
    inplace=[0],
)
def configure_prelu(node: Node) -> Binary | Formula:
    broadcast_inputs(node)
    data, alpha = node.inputs
    if data.type == "float32":
        if len(node.output.shape) > _PRELU_FLOAT_RANK:
            node.tflm_refuses(
                "rank-limit", "TFLM aborts on a float32 PRELU above rank 4", cause=Cause.SHAPE
            )
        return Binary(_prelu)
    report_first_scale(node, alpha, "Quantise the slopes with one scale")
    if is_per_channel(alpha) or alpha.type == "int16":
        return through_reals(node, _prelu, 2)
    (scale, zero_point), (alpha_scale, alpha_zero_point) = map(node.quantization, node.inputs)
    output_scale, output_zero_point = node.quantization(node.output)
    precision = np.float32 if data.type == "uint8" else np.float64
    largest = largest_steps(data)
    above = checked_multiplier(node, precision(scale) / output_scale, largest)
    below = checked_multiplier(
        node, precision(scale) * alpha_scale / output_scale, largest * largest_steps(alpha)
    )
    prelu = IntegerPrelu(above, below, output_zero_point)
    return Binary(prelu, output_stage(node), InputStage(zero_point), InputStage(alpha_zero_point))


def _prelu(values: Array, slopes: Array) -> Array:
    return np.where(values >= 0, values, values * slopes)


@_unary(Op.ELU, types="float32 int8", extra="uint8 int16")
def configure_elu(node: Node) -> ElementMap:
    if node.output.type == "float32":
        expm1 = rounded_once(np.expm1)
        return element_map(node, lambda values: np.where(values < 0, expm1(values), values))
    (scale, zero_point), output_scale = node.quantization(node.input(0)), _scales(node)[1]
    if node.output.type == "int8" and (127 - zero_point) * scale / output_scale >= 2**31:
        message = f"has the scale {output_scale:g}, at which TFLM's table overflows"
        node.tflm_misbehaves("elu-table-overflow", message, node.output, LIVE_RANGE)
    return real_map(node, lambda values: np.where(values < 0, exp(values) - 1, values))


@_unary(Op.HARD_SWISH, types="float32 int8", extra="uint8 int16")
def configure_hard_swish(node: Node) -> ElementMap:
    if node.output.dtype.itemsize > 1:
        return real_map(node, _hard_swish)
    scale, output_scale = _scales(node)
    fine = scale / 2**_HARD_SWISH_SHIFT
    gate = node.arithmetic.multiplier(fine / (3 / 2**15))
    rescale = node.arithmetic.multiplier(fine / output_scale)
    if rescale.shift > 0:
        message = "has a scale under 1/128 of the input's, TFLM's limit"
        node.tflm_refuses("hard-swish-scale", message, node.output, LIVE_RANGE)
        return real_map(node, _hard_swish)
    if min(gate.shift, rescale.shift) < -fixed_point.INT16_SHIFT_LIMIT:
        message = "at these scales TFLM shifts by more than 16 bits hold, and rounds the wrong way"
        node.tflm_misbehaves(
            "hard-swish-shift", message, fix=LIVE_RANGE, doubt="it is one step off", reproduced=True
        )
    return integer_map(
        node, lambda steps: fixed_point.hard_swish(steps << _HARD_SWISH_SHIFT, gate, rescale)
    )


def _hard_swish(values: Array) -> Array:
    return np.asarray(values * np.clip(values + 3, 0, 6) / 6)


@_unary(Op.GELU, extra="float32 int8 uint8 int16")
def configure_gelu(node: Node) -> ElementMap:
    return real_map(node, _tanh_gelu if node.options.approximate else _gelu, sampled=True)


def _gelu(values: Array) -> Array:
    wide = values.astype(np.float64)
    tails = np.fromiter(map(math.erfc, (wide * -(0.5**0.5)).flat), np.float64, wide.size)
    return np.asarray(wide * tails.reshape(wide.shape) / 2, np.float32)


def _tanh_gelu(values: Array) -> Array:
    wide = values.astype(np.float64)
    argument = math.sqrt(2 / math.pi) * wide * (1 + 0.044715 * wide * wide)
    return np.asarray(wide * (1 + np.tanh(argument)) / 2, np.float32)
