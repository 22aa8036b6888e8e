"""Arithmetic on two tensors, with broadcasting."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from microtwin.interpreter.core import fixed_point
from microtwin.interpreter.core.advice import OWN_LAYER
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.registry import Configure
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import (
    QUANTIZED_TYPES,
    is_quantized,
    require_symmetric_int16,
)
from microtwin.interpreter.ops.common.elementwise import (
    Binary,
    Formula,
    InputStage,
    Operation,
    broadcast_inputs,
    computes,
    input_stage,
    rounded_once,
    through_reals,
)
from microtwin.interpreter.ops.common.output_stage import fused_activation, output_stage
from microtwin.interpreter.ops.common.scale_quirks import (
    checked_multiplier,
    largest_steps,
    report_copied_scale,
)
from microtwin.interpreter.ops.common.summation import sum_stage
from microtwin.schema import Array, Op

_ORDINARY_DIVIDEND_BITS = 5
_DIVIDEND_HEADROOM = 23
"""The bits that the largest int8 dividend leaves free of 31."""


def _binary(*opcodes: int, types: str = "", extra: str = "") -> Callable[[Configure], Configure]:
    row = "T, T -> T"
    return computes(*opcodes, types=each(row, types), extra_types=each(row, extra), inplace=[0, 1])


def _is_plain(node: Node) -> bool:
    """Broadcasts, and tells whether the operands hold the numbers themselves."""
    broadcast_inputs(node)
    tensors = *node.inputs, node.output
    if any(map(is_quantized, tensors)):
        return False
    if node.output.type in QUANTIZED_TYPES:
        message = "has no scale, without which TFLM cannot compute in 8 or 16 bits"
        node.tflm_misbehaves(
            "missing-scale", message, node.output, "Cast to int32 for plain arithmetic"
        )
    elif node.output.type == "int32" and node.operator.opcode in (Op.ADD, Op.SUB, Op.DIV):
        for tensor in tensors if node.operator.opcode == Op.SUB else node.inputs:
            if tensor.quantization:
                node.tflm_refuses(
                    "int32-scale", "has a scale, which TFLM does not allow for int32", tensor
                )
    return True


def _scales(node: Node) -> list[float]:
    return [node.quantization(tensor)[0] for tensor in (*node.inputs, node.output)]


def _centred_inputs(node: Node) -> list[InputStage]:
    return [InputStage(node.quantization(tensor)[1]) for tensor in node.inputs]


def _aligned_inputs(
    node: Node, left_shift: int, precision: Callable[[float], float | np.floating] = float
) -> list[InputStage]:
    """Both at twice the larger scale, over 2^left_shift: their sum or difference then fits."""
    *scales, _ = _scales(node)
    common = precision(2 * max(scales))
    for tensor in node.inputs:
        if tensor.quantization and not tensor.quantization.scale:
            node.tflm_refuses(
                "zero-scale",
                "has the scale 0, on which TFLM aborts here",
                tensor,
                "Give it any other",
            )
    return [
        input_stage(node, tensor, left_shift, float(precision(scale) / common))
        for tensor, scale in zip(node.inputs, scales, strict=True)
    ]


@_binary(Op.ADD, Op.SUB, types="float32 int8 int16 int32", extra="uint8 int64")
def configure_add(node: Node) -> Binary:
    adds = node.operator.opcode == Op.ADD
    operation: Operation = np.add if adds else np.subtract
    if _is_plain(node):
        if not (adds and node.output.type == "int32"):
            return Binary(operation, output_stage(node))
        if fused_activation(node):
            message = "has a fused activation, which TFLM, like microtwin, ignores for int32"
            fix = f"{OWN_LAYER}, as MAXIMUM and MINIMUM"
            node.tflm_misbehaves("add-activation", message, fix=fix, reproduced=True)
        return Binary(operation)
    left_shift = 15 if node.output.type == "int16" else 20
    precision = np.float64 if adds else node.arithmetic.precision
    *scales, output_scale = _scales(node)
    factor = float(precision(2 * max(scales)) / precision(output_scale * 2**left_shift))
    stage, limit = sum_stage(node, factor)
    inputs = _aligned_inputs(node, left_shift, precision)
    if limit:
        return Binary(lambda a, b: np.clip(operation(a, b), -limit, limit), stage, *inputs)
    return Binary(operation, stage, *inputs)


@_binary(Op.MUL, types="float32 int8 int16 int32", extra="uint8 int64")
def configure_mul(node: Node) -> Binary:
    if _is_plain(node):
        return Binary(np.multiply, output_stage(node))
    require_symmetric_int16(node)
    # LiteRT, the reference for uint8, combines the scales in float32.
    precision: type[np.floating] = np.float32 if node.output.type == "uint8" else np.float64
    left, right, output = map(precision, _scales(node))
    largest = prod(map(largest_steps, node.inputs))
    stage = output_stage(node, checked_multiplier(node, left * right / output, largest))
    return Binary(np.multiply, stage, *_centred_inputs(node))


@_binary(Op.SQUARED_DIFFERENCE, types="float32 int8 int16 int32", extra="uint8")
def configure_squared_difference(node: Node) -> Binary:
    if _is_plain(node):
        return Binary(_squared_difference)
    require_symmetric_int16(node)
    left_shift = 0 if node.output.type == "int16" else 7
    *scales, output_scale = _scales(node)
    factor = (2 * max(scales)) ** 2 / (output_scale * 4**left_shift)
    stage = output_stage(node, checked_multiplier(node, factor, 2**30))
    return Binary(_squared_difference, stage, *_aligned_inputs(node, left_shift))


def _squared_difference(a: Array, b: Array) -> Array:
    return np.asarray(np.square(a - b))


def _nonzero_divisors(node: Node, operation: Operation) -> Operation:
    def checked(dividends: Array, divisors: Array) -> Array:
        if not divisors.all():
            raise node.failure("a divisor is zero")
        return operation(dividends, divisors)

    return checked


@_binary(Op.DIV, types="float32 int8 int32", extra="uint8 int16 int64")
def configure_div(node: Node) -> Binary:
    if _is_plain(node):
        whole = _nonzero_divisors(node, fixed_point.truncating_divide)
        return Binary(np.divide if node.output.type == "float32" else whole, output_stage(node))
    precision = node.arithmetic.precision if node.output.type == "int8" else np.float32
    left, right, output = map(precision, _scales(node))
    factor = node.arithmetic.multiplier(left / (right * output))
    _check_quotients(node, factor)
    zero_point = node.quantization(node.output)[1]

    def divide(dividends: Array, divisors: Array) -> Array:
        quotients = fixed_point.divide(dividends, np.where(divisors, divisors, 1), factor)
        infinities = np.sign(dividends) * fixed_point.INT32_MAX
        return np.asarray(np.where(divisors, quotients, infinities) + zero_point)

    return Binary(divide, output_stage(node), *_centred_inputs(node))


def _check_quotients(node: Node, factor: fixed_point.Multiplier) -> None:
    """TFLM's last shift is up to 31 + log2(divisor) - factor.shift, and undefined beyond 31."""
    divisors, fix = node.known(1), "Multiply by a reciprocal, or keep this layer in float32"
    if node.output.type != "int8":
        return
    if divisors is not None:
        divisors = divisors - np.int64(node.quantization(node.input(1))[1])
    if divisors is None or not divisors.all():
        doubt = "no divisor may ever be" if divisors is None else None
        message = "TFLM returns garbage wherever an int8 divisor is zero"
        node.tflm_misbehaves("divide-by-zero", message, fix=fix, doubt=doubt)
    if factor.shift > _DIVIDEND_HEADROOM:
        message = "at these scales the quotients are larger than TFLM's fixed point holds"
        node.tflm_misbehaves("divide-overflow", message, fix=fix)
    largest = 255 if divisors is None else int(np.abs(divisors).max(initial=0))
    if (excess := largest.bit_length() - 1 - factor.shift) > 0:
        # Each further bit doubles the dividends that are too small.
        doubt = None if excess > _ORDINARY_DIVIDEND_BITS else "only a small dividend gives one"
        message = "at these scales TFLM returns garbage for quotients near 0"
        node.tflm_misbehaves("divide-underflow", message, fix=fix, doubt=doubt)


@_binary(Op.FLOOR_DIV, types="float32", extra="int32 int64")
def configure_floor_div(node: Node) -> Binary:
    broadcast_inputs(node)
    if node.output.type != "float32":
        return Binary(_nonzero_divisors(node, np.floor_divide))
    # In float32 a quotient just under a whole number could round up to it.
    return Binary(_nonzero_divisors(node, lambda a, b: np.floor(np.divide(a, b, dtype=np.float64))))


@_binary(Op.FLOOR_MOD, types="float32", extra="int32 int64")
def configure_floor_mod(node: Node) -> Binary:
    broadcast_inputs(node)
    return Binary(np.mod if node.output.type == "float32" else _nonzero_divisors(node, np.mod))


@computes(
    Op.MAXIMUM,
    Op.MINIMUM,
    types=each("T, T -> T", "float32 int8 int16 int32 int64"),
    extra_types=["uint8, uint8 -> uint8"],
    inplace=[0, 1],
    traits=Trait.ELEMENTWISE | Trait.KEEPS_SCALE,
)
def configure_extremum(node: Node) -> Binary:
    """Compares the stored values, whatever their scales."""
    broadcast_inputs(node)
    report_copied_scale(node)
    largest = node.operator.opcode == Op.MAXIMUM
    if node.output.type == "float32":
        return Binary(partial(_first_if, np.greater if largest else np.less))
    return Binary(np.maximum if largest else np.minimum)


def _first_if(prefer: Operation, a: Array, b: Array) -> Array:
    """If either is NaN, TFLM takes the second."""
    return np.where(prefer(a, b), a, b)


@_binary(Op.POW, extra="float32 int32 uint8 int16")
def configure_pow(node: Node) -> Formula:
    broadcast_inputs(node)
    if node.output.type != "int32":
        return through_reals(node, rounded_once(np.power), 2)

    def whole_power(bases: Array, exponents: Array) -> Array:
        if (exponents < 0).any():
            raise node.failure("an int32 exponent is negative", "Cast the operands to float32")
        return np.power(bases, exponents)

    return Formula(whole_power, 2)
