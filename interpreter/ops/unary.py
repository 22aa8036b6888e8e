"""Mathematical functions of one tensor, and conversions between types."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from microtwin.interpreter.core import Node, Trait, advice, configures, each, primitives
from microtwin.interpreter.core.fixed_point import INT32_MAX, Rounding
from microtwin.interpreter.core.primitives import Expr, Map, constant, where
from microtwin.interpreter.ops.common import fixed_math, formulas, quirks
from microtwin.interpreter.ops.common.formulas import elements, elementwise, make_map, real_map
from microtwin.schema import Array, Op, is_per_channel

_ROOT_BITS = 20
_OVERFLOWING_SCALE = 2.0**-27
_PER_TENSOR = "Convert the whole model to integers, so that only weights have a scale per channel"


def _configure_function(function: formulas.Unary, sampled: bool, node: Node) -> Map:
    if node.output.type in ("int32", "int64"):
        return make_map(node, function(*elements(node)))
    return real_map(node, function, sampled=sampled)


# TFLM has these in float32 only. The last column is what else we take.
_FUNCTIONS: list[tuple[Op, formulas.Unary, str]] = [
    (Op.CEIL, lambda x: x.apply("ceil"), "int8"),
    (Op.COS, lambda x: x.apply("cos"), "int8"),
    (Op.EXP, lambda x: x.apply("exp"), "int8 uint8 int16"),
    (Op.FLOOR, lambda x: x.apply("floor"), "int8"),
    (Op.LOG, lambda x: x.apply("log"), "int8 uint8 int16"),
    (Op.NEG, lambda x: -x, "int8 uint8 int16 int32 int64"),
    (Op.ROUND, lambda x: x.apply("rint"), "int8"),
    (Op.SIN, lambda x: x.apply("sin"), "int8"),
    (Op.SQRT, lambda x: x.apply("sqrt"), "int8 uint8 int16"),
    (Op.SQUARE, lambda x: x * x, "int8"),
]
for _opcode, _function, _extra in _FUNCTIONS:
    _configure = partial(_configure_function, _function, _opcode in (Op.EXP, Op.LOG))
    elementwise(_opcode, types="float32", extra=_extra)(_configure)


@elementwise(Op.ABS, types="float32 int8 int16", extra="uint8 int32")
def configure_abs(node: Node) -> Map:
    data, precision = node.input(0), node.arithmetic.precision
    if not formulas.is_scaled(data):
        if data.type == "int8":
            node.tflm_refuses("missing-scale", "has no scale, which TFLM needs for int8", data)
        return make_map(node, abs(elements(node)[0]))
    if data.type == "uint8":
        return real_map(node, abs)
    quirks.require_symmetric_int16(node)
    scale, output_scale = (precision(node.quantization(t)[0]) for t in (data, node.output))
    multiplier = quirks.checked_multiplier(node, scale / output_scale, quirks.largest_steps(data))
    return formulas.integer_map(node, lambda steps: abs(steps).rescale(multiplier))


def _inverse_root(steps: Expr, rounding: Rounding) -> Expr:
    mantissa, shift = fixed_math.inverse_sqrt(steps.to(np.int64))
    roots = fixed_math.multiply(constant(1, np.int64), mantissa, shift + _ROOT_BITS, rounding)
    return roots.to(np.int32)


@cache
def _byte_roots(rounding: Rounding) -> Array:
    return fixed_math.on_arrays(_inverse_root, rounding)(np.arange(256, dtype=np.int64))


@elementwise(Op.RSQRT, types="float32 int8 int16", extra="uint8")
def configure_rsqrt(node: Node) -> Map:
    if node.output.type == "float32":
        return real_map(node, lambda x: 1 / x.apply("sqrt"))
    quirks.require_symmetric_int16(node)
    arithmetic, precision = node.arithmetic, node.arithmetic.precision
    scale, zero_point = node.quantization(node.input(0))
    divisor = np.sqrt(precision(scale)) * precision(node.quantization(node.output)[0])
    factor = arithmetic.multiplier(1 / np.float64(divisor))
    multiplier = factor.shifted(-_ROOT_BITS)
    quirks.report_overflow(node, multiplier, 2**_ROOT_BITS)
    if factor.shift - _ROOT_BITS < -31:
        message = "has a scale so far above its values that TFLM shifts by more than 31 bits"
        node.tflm_misbehaves("rsqrt-shift", message, node.output, advice.LIVE_RANGE)

    def inverse_roots(steps: Expr) -> Expr:
        if node.output.dtype.itemsize == 1:
            roots = primitives.lookup(_byte_roots(arithmetic.rounding), steps.maximum(0))
        else:
            roots = _inverse_root(steps.maximum(0), arithmetic.rounding)
        return where(steps > 0, roots.rescale(multiplier), INT32_MAX)

    negative = elements(node)[0] < zero_point
    failure = primitives.Failure(negative, "an input is negative, and has no square root")
    return replace(formulas.integer_map(node, inverse_roots), failure=failure)


@configures(
    Op.QUANTIZE,
    types=[
        *each("float32 -> T", "int8 int16"),
        *each("int8 -> T", "int8 int16 int32 uint8"),
        *each("int16 -> T", "int8 int16 int32"),
        *each("int32 -> T", "int8 int16"),
        "uint8 -> int8",
    ],
    extra_types=[*each("T -> uint8", "float32 uint8 int16"), "uint8 -> int16"],
    inplace=[0],
    traits=Trait.ELEMENTWISE,
)
def configure_quantize(node: Node) -> Map:
    data, output = node.input(0), node.output
    node.set_output_shape(data.shape)
    if is_per_channel(output):
        message = "has a scale per channel, but TFLM needs one"
        node.tflm_refuses("quantize-per-channel", message, output, _PER_TENSOR)
    if data.type == "float32":
        scales, zero_points = formulas.parameters(node, output)
        if not is_per_channel(output) and scales < _OVERFLOWING_SCALE:
            node.tflm_misbehaves(
                "quantize-overflow",
                f"has the scale {scales:g}, at which ordinary values overflow 32 bits",
                output,
                advice.LIVE_RANGE,
                doubt="only values far beyond its range do, to other integers on each processor",
            )
        steps = elements(node)[0] / constant(scales, np.float32)
        # On x86, TFLM makes -2^31 of what does not fit, which a negative zero point wraps upward.
        overflow = constant(np.where(zero_points < 0, np.inf, -np.inf), np.float32)
        steps = where(abs(steps) < 2.0**31, steps, overflow)
        stored = formulas.round_and_saturate(steps, constant(zero_points, np.int32), output.dtype)
        made = make_map(node, stored)
        if is_per_channel(output):
            return made
        scale, zero_point = node.quantization(output)
        return primitives.Quantize(made.expression, made.shapes, scale=scale, zero_point=zero_point)
    if is_per_channel(output) and "int32" not in (data.type, output.type):
        return make_map(node, formulas.real_output(node, formulas.real_input(node)))
    factor = node.quantization(data)[0] / node.quantization(output)[0]
    multiplier = quirks.checked_multiplier(node, factor, quirks.largest_steps(data))
    return formulas.integer_map(node, lambda steps: steps.rescale(multiplier))


@configures(
    Op.DEQUANTIZE,
    types=each("T -> float32", "int8 int16 uint8"),
    extra_types=each("T -> float32", "float16 int4 int32"),
    traits=Trait.ELEMENTWISE,
)
def configure_dequantize(node: Node) -> Map:
    data = node.input(0)
    if data.type == "float16":
        return make_map(node, elements(node)[0])
    reals = formulas.dequantized(node)
    quirks.report_first_scale(node, data, _PER_TENSOR)
    return make_map(node, reals)


_CASTS = "float32|int8|int16|int32|uint32|bool"
_MORE_CASTS = f"{_CASTS}|uint8|uint16|int64|float16|float64"


@configures(
    Op.CAST,
    types=[f"{_CASTS} -> {_CASTS}"],
    extra_types=[f"{_MORE_CASTS} -> {_MORE_CASTS}"],
    inplace=[0],
    traits=Trait.ELEMENTWISE,
)
def configure_cast(node: Node) -> Map:
    """Convert the stored values, whatever their scales. Integers wrap around."""
    return make_map(node, formulas.convert(elements(node)[0], node.output.dtype))
