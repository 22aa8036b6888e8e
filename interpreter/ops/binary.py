"""Element-wise operators of several tensors: arithmetic, comparisons, logic and selection."""

import operator
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Literal

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each, primitives
from microtwin.interpreter.core.primitives import Expr, Failure, InputScaling, Map, where
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.interpreter.ops.common import fixed_math, formulas, quirks
from microtwin.interpreter.ops.common.formulas import elements, elementwise, is_scaled, make_map
from microtwin.interpreter.ops.common.requantization import fused_activation, output_requantization
from microtwin.schema import Op

_ORDINARY_DIVIDEND_BITS = 5
_DIVIDEND_HEADROOM = 23
"""The bits that the largest int8 dividend leaves free of 31."""
_COMPARISONS: dict[int, Callable[[Expr, Expr], Expr]] = {
    Op.EQUAL: Expr.equals,
    Op.NOT_EQUAL: Expr.differs,
    Op.GREATER: operator.gt,
    Op.GREATER_EQUAL: operator.ge,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
}
_LEFT_SHIFT = 8
_ALL_ALIKE = 2**-14
"""A scale at which the whole of int8 spans four of TFLM's steps."""
_ORDERED = "float32 int8 int32 int64"

_binary = partial(elementwise, row="T, T -> T")
_compares = partial(elementwise, row="T, T -> bool")


def _is_plain(node: Node) -> bool:
    """Set the output's shape, and return whether the operands are plain numbers."""
    formulas.broadcast_inputs(node)
    tensors = *node.inputs, node.output
    if any(map(is_scaled, tensors)):
        return False
    if node.output.type in formulas.QUANTIZED_TYPES:
        message = "has no scale, without which TFLM cannot compute in 8 or 16 bits"
        fix = "Cast to int32 for plain arithmetic"
        node.tflm_misbehaves("missing-scale", message, node.output, fix)
    elif node.output.type == "int32" and node.operator.opcode in (Op.ADD, Op.SUB, Op.DIV):
        for tensor in tensors if node.operator.opcode == Op.SUB else node.inputs:
            if tensor.quantization:
                message = "has a scale, which TFLM does not allow for int32"
                node.tflm_refuses("int32-scale", message, tensor)
    return True


def _scales(node: Node) -> list[float]:
    return [node.quantization(tensor)[0] for tensor in (*node.inputs, node.output)]


def _aligned_inputs(
    node: Node, left_shift: int, precision: Callable[[float], float | np.floating] = float
) -> list[InputScaling]:
    """Return scalings to twice the larger scale over 2^left_shift, so that a sum fits int32."""
    *scales, _ = _scales(node)
    common = precision(2 * max(scales))
    for tensor in node.inputs:
        if tensor.quantization and not tensor.quantization.scale:
            message = "has the scale 0, on which TFLM aborts here"
            node.tflm_refuses("zero-scale", message, tensor, "Give it any other")
    return [
        formulas.input_scaling(node, tensor, left_shift, float(precision(scale) / common))
        for tensor, scale in zip(node.inputs, scales, strict=True)
    ]


def _clamped(node: Node, values: Expr, failure: Failure | None = None) -> Map:
    """Return the map of plain numbers, with the fused activation."""
    return make_map(node, values.requantize(output_requantization(node), values.dtype), failure)


def _quantized_binary(
    node: Node,
    operation: Literal["add", "subtract", "multiply"],
    scalings: list[InputScaling],
    total: Expr,
    stage: primitives.Requantization,
) -> primitives.QuantizedBinary:
    return primitives.QuantizedBinary(
        total.requantize(stage, node.output.dtype),
        tuple(tensor.shape for tensor in node.inputs),
        operation=operation,
        scalings=(scalings[0], scalings[1]),
        requantization=stage,
    )


def _overflows_int32(node: Node) -> bool:
    """Return whether a product may: for int16 with a zero point, which TFLM refuses."""
    return node.output.type == "int16" and any(map(quirks.has_zero_point, node.inputs))


@_binary(Op.ADD, Op.SUB, types="float32 int8 int16 int32", extra="uint8 int64")
def configure_add(node: Node) -> Map:
    adds = node.operator.opcode == Op.ADD
    operation = operator.add if adds else operator.sub
    if _is_plain(node):
        if not (adds and node.output.type == "int32"):
            return _clamped(node, operation(*elements(node)))
        if fused_activation(node):
            message = "has a fused activation, which TFLM, like microtwin, ignores for int32"
            fix = f"{advice.OWN_LAYER}, as MAXIMUM and MINIMUM"
            node.tflm_misbehaves("add-activation", message, fix=fix, reproduced=True)
        return make_map(node, operation(*elements(node)))
    left_shift = 15 if node.output.type == "int16" else 20
    precision = np.float64 if adds else node.arithmetic.precision
    *scales, output_scale = _scales(node)
    factor = float(precision(2 * max(scales)) / precision(output_scale * 2**left_shift))
    stage, limit = formulas.sum_requantization(node, factor)
    scalings = _aligned_inputs(node, left_shift, precision)
    total = operation(*formulas.scaled_elements(node, scalings))
    if limit:
        return make_map(node, total.clamp(-limit, limit).requantize(stage, node.output.dtype))
    return _quantized_binary(node, "add" if adds else "subtract", scalings, total, stage)


@_binary(Op.MUL, types="float32 int8 int16 int32", extra="uint8 int64")
def configure_mul(node: Node) -> Map:
    if _is_plain(node):
        return _clamped(node, operator.mul(*elements(node)))
    quirks.require_symmetric_int16(node)
    # LiteRT, the reference for uint8, combines the scales in float32.
    precision: type[np.floating] = np.float32 if node.output.type == "uint8" else np.float64
    left, right, output = map(precision, _scales(node))
    largest = prod(map(quirks.largest_steps, node.inputs))
    multiplier = quirks.checked_multiplier(node, left * right / output, largest)
    stage = output_requantization(node, multiplier)
    scalings = [InputScaling(node.quantization(tensor)[1]) for tensor in node.inputs]
    a, b = formulas.scaled_elements(node, scalings)
    if _overflows_int32(node):
        return make_map(node, formulas.requantize_wide(a.to(np.int64) * b.to(np.int64), stage))
    return _quantized_binary(node, "multiply", scalings, a * b, stage)


@_binary(Op.SQUARED_DIFFERENCE, types="float32 int8 int16 int32", extra="uint8")
def configure_squared_difference(node: Node) -> Map:
    if _is_plain(node):
        difference = operator.sub(*elements(node))
        return make_map(node, difference * difference)
    quirks.require_symmetric_int16(node)
    left_shift = 0 if node.output.type == "int16" else 7
    *scales, output_scale = _scales(node)
    factor = (2 * max(scales)) ** 2 / (output_scale * 4**left_shift)
    stage = output_requantization(node, quirks.checked_multiplier(node, factor, 2**30))
    difference = operator.sub(*formulas.scaled_elements(node, _aligned_inputs(node, left_shift)))
    if _overflows_int32(node):
        wide = difference.to(np.int64)
        return make_map(node, formulas.requantize_wide(wide * wide, stage))
    return make_map(node, (difference * difference).requantize(stage, node.output.dtype))


def _zero_divisor(node: Node) -> Failure | None:
    divisors = node.known(1)
    if divisors is not None and divisors.all():
        return None
    return Failure(elements(node)[1].equals(0), "a divisor is zero")


@_binary(Op.DIV, types="float32 int8 int32", extra="uint8 int16 int64")
def configure_div(node: Node) -> Map:
    if _is_plain(node):
        failure = None if node.output.type == "float32" else _zero_divisor(node)
        return _clamped(node, operator.truediv(*elements(node)), failure)
    precision = node.arithmetic.precision if node.output.type == "int8" else np.float32
    left, right, output = map(precision, _scales(node))
    factor = node.arithmetic.multiplier(left / (right * output))
    _check_quotients(node, factor)
    stage = output_requantization(node)
    dividends, divisors = formulas.centred_elements(node, np.int64)
    steps = fixed_math.divide(dividends, divisors, factor)
    return make_map(node, formulas.offset_and_clamp(steps, stage.zero_point, stage.low, stage.high))


def _check_quotients(node: Node, factor: primitives.Multiplier) -> None:
    """Report where TFLM's last shift, up to 31 + log2(divisor) - factor.shift, exceeds 31."""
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


def _rounds_up(a: Expr, b: Expr) -> Expr:
    """Return whether C's division, which truncates, gives more than the floor."""
    remainder = a % b
    return remainder.differs(0) & (remainder < 0).differs(b < 0)


@_binary(Op.FLOOR_DIV, types="float32", extra="int32 int64")
def configure_floor_div(node: Node) -> Map:
    a, b = elements(node)
    if node.output.type != "float32":
        return make_map(node, a / b - _rounds_up(a, b).to(a.dtype), _zero_divisor(node))
    # In float32 a quotient just under a whole number could round up to it.
    return make_map(node, (a.to(np.float64) / b.to(np.float64)).apply("floor"), _zero_divisor(node))


@_binary(Op.FLOOR_MOD, types="float32", extra="int32 int64")
def configure_floor_mod(node: Node) -> Map:
    a, b = elements(node)
    failure = None if node.output.type == "float32" else _zero_divisor(node)
    return make_map(node, where(_rounds_up(a, b), a % b + b, a % b), failure)


@_binary(
    Op.MAXIMUM,
    Op.MINIMUM,
    types="float32 int8 int16 int32 int64",
    extra="uint8",
    traits=Trait.KEEPS_SCALE,
)
def configure_extremum(node: Node) -> Map:
    """Compare the stored values, whatever their scales. If either is NaN, take the second."""
    quirks.report_copied_scale(node)
    a, b = elements(node)
    return make_map(node, b.maximum(a) if node.operator.opcode == Op.MAXIMUM else b.minimum(a))


@_binary(Op.POW, extra="float32 int32 uint8 int16")
def configure_pow(node: Node) -> Map:
    formulas.broadcast_inputs(node)
    if node.output.type != "int32":
        power = formulas.real_input(node) ** formulas.real_input(node, 1)
        return make_map(node, formulas.real_output(node, power))
    (base, exponent), power = elements(node), primitives.constant(1, np.int32)
    for bit in range(31):
        power, base = where((exponent & 1 << bit) > 0, power * base, power), base * base
    fix = "Cast the operands to float32"
    return make_map(node, power, Failure(exponent < 0, "an int32 exponent is negative", fix))


@_compares(Op.EQUAL, Op.NOT_EQUAL, types=f"{_ORDERED} bool", extra="uint8 int16")
@_compares(Op.GREATER, types=f"{_ORDERED} int16", extra="uint8")
@_compares(Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL, types=_ORDERED, extra="uint8 int16")
def configure_comparison(node: Node) -> Map:
    formulas.broadcast_inputs(node)
    operation, tensors = _COMPARISONS[node.operator.opcode], node.inputs
    kind = tensors[0].type
    if kind == "int16" and node.operator.opcode == Op.GREATER:
        message = "TFLM never sets up the scales of an int16 comparison, and returns garbage"
        fix = "Dequantise before comparing"
        node.tflm_misbehaves("comparison-int16", message, fix=fix, cause=Cause.TYPES)
    if not any(map(is_scaled, tensors)):
        if kind == "int8":
            message = "has no scale, on which TFLM aborts"
            node.tflm_refuses("missing-scale", message, tensors[0], "Cast to int32")
        return make_map(node, operation(*elements(node)))
    (left, _), (right, _) = map(node.quantization, tensors)
    finest, coarsest = sorted((left, right))
    if kind != "int16" and coarsest < 1:
        if kind == "int8" and finest < 2**-_LEFT_SHIFT:
            node.tflm_misbehaves(
                "comparison-small-scale",
                f"has an input with the scale {finest:g}, but TFLM compares in steps of 1/256",
                fix="Scale both inputs up before comparing them",
                doubt=None if coarsest < _ALL_ALIKE else "only close values compare wrongly",
                reproduced=True,
            )
        pairs = zip(tensors, (left, right), strict=True)
        scalings = [formulas.input_scaling(node, t, _LEFT_SHIFT, scale) for t, scale in pairs]
        return make_map(node, operation(*formulas.scaled_elements(node, scalings)))
    if kind == "int8":
        message = f"has an input with the scale {coarsest:g}; TFLM aborts from 1 upward"
        fix = "Scale both inputs down before comparing them"
        node.tflm_refuses("comparison-large-scale", message, fix=fix)
    a, b = formulas.centred_elements(node, np.float64)
    return make_map(node, operation(a * left, b * right))


@_binary(Op.LOGICAL_AND, Op.LOGICAL_OR, types="bool")
def configure_logical(node: Node) -> Map:
    a, b = elements(node)
    return make_map(node, a & b if node.operator.opcode == Op.LOGICAL_AND else a | b)


@elementwise(Op.LOGICAL_NOT, types="bool")
def configure_logical_not(node: Node) -> Map:
    return make_map(node, ~elements(node)[0])


@elementwise(
    Op.SELECT_V2,
    row="bool, T, T -> T",
    types="float32 int8 int16",
    extra="uint8 int32 int64 bool",
    traits=Trait.KEEPS_SCALE,
)
def configure_select_v2(node: Node) -> Map:
    """Copy the chosen stored values, whatever their scales."""
    quirks.report_copied_scale(node)
    return make_map(node, where(*elements(node)))


@configures(
    Op.SELECT,
    extra_types=each("bool, T, T -> T", "float32 int8 int16 uint8 int32 int64 bool"),
    inplace=[1, 2],
    traits=Trait.KEEPS_SCALE,
    roles=ALL_DATA,
)
def configure_select(node: Node) -> Map:
    """Unlike in SELECT_V2, a condition of rank 1 runs along the first axis."""
    condition, *choices = node.inputs
    shape = formulas.broadcast_shape(node, choices)
    if len(shape) > 1 and condition.shape == shape[:1]:
        node.set_output_shape(shape)
        rows = shape[:1] + (1,) * (len(shape) - 1)
        return Map(where(*elements(node)), (rows, *(choice.shape for choice in choices)))
    return configure_select_v2(node)
