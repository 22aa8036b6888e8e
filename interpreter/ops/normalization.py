"""SOFTMAX, LOG_SOFTMAX, L2_NORMALIZATION, and Circle's INSTANCE_NORM, RMS_NORM and ROPE."""

import math
from functools import cache, lru_cache
from math import prod

import numpy as np

from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.fixed_point import INT16_MAX, INT16_MIN, INT32_MIN, Arithmetic
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import (
    BOOL,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    ByteSoftmax,
    DType,
    Expr,
    Multiplier,
    Normalize,
    constant,
    lookup,
    operand,
    where,
)
from microtwin.interpreter.core.registry import configures
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common import fixed_math
from microtwin.interpreter.ops.common.fixed_math import interpolate_int16, sample_int16
from microtwin.interpreter.ops.common.formulas import elements, real_input, real_output
from microtwin.interpreter.ops.common.quirks import report_assumed_scale, require_symmetric_int16
from microtwin.interpreter.ops.common.requantization import fused_activation, output_requantization
from microtwin.schema import Array, Op, Shape, Tensor, integer_range

_SUM_INTEGER_BITS = 12
_SCALE_TOLERANCE = 1e-3
_SMALLEST_NORM = 1e-6
_L2_RANK = 4
_L2_OUTPUT_BITS = 7
_ROPE_NEOX = 0
_ONE_TYPES = "float32 uint8 int16"


def _softmax(logits: Expr, beta: float) -> Expr:
    powers = ((logits - logits.apply("largest")) * beta).apply("exp")
    return powers / powers.apply("sum")


def _distances(logits: Expr) -> Expr:
    """Return how far each integer logit lies below the largest of its row."""
    return logits.apply("largest").to(INT32) - logits.to(INT32)


@lru_cache(maxsize=64)
def _byte_softmax(
    arithmetic: Arithmetic, factor: float, logit: DType, output: DType, logarithmic: bool
) -> tuple[Expr, int]:
    """Return the expression, and the distance beyond which an exponential counts as 0."""
    multiplier, (low, high) = arithmetic.softmax_multiplier(factor), integer_range(output)
    mantissa, shift = multiplier.numbers()
    radius = math.floor(math.ldexp(31, 26 - shift))
    # Tables by distance: the argument in Q5.26, and its exponential in Q31.
    arguments = multiplier.apply(-np.minimum(np.arange(256), min(radius, 255)))
    powers = fixed_math.on_arrays(fixed_math.exp_of_negative, 5)(arguments).astype(np.int32)
    powers[radius + 1 :] = 0
    distance = _distances(operand(0, logit))
    power = lookup(powers, distance).to(INT64)
    total = ((power + (1 << _SUM_INTEGER_BITS - 1)) >> _SUM_INTEGER_BITS).apply("sum")
    if not logarithmic:
        inverse, exponent = fixed_math.reciprocal(total)
        bits = exponent + (_SUM_INTEGER_BITS - 8 * output.itemsize)
        steps = ((fixed_math.product(power, inverse) >> bits - 1) + 1) >> 1
        return (steps.to(INT32) + low).minimum(high).to(output), radius
    logarithm = fixed_math.log_of_sum(total)
    # Further down, the subtraction would overflow Q5.26.
    to_steps = arithmetic.multiplier(2.0 ** (31 - shift) / np.float64(mantissa))
    reach = -(logarithm + INT32_MIN).to(INT32).rescale(to_steps)
    differences = lookup(arguments.astype(np.int32), distance).to(INT64) - logarithm
    steps = (fixed_math.rounding_shift_right(differences, 22) + high).saturate(output)
    return where(distance < reach.minimum(min(radius, 255) + 1), steps, low), radius


@cache
def _int16_tables() -> tuple[Array, Array]:
    """Return Q15 exp(x) on [-10, 0], and 1 / (1 + x) on [0, 1]."""
    return (
        sample_int16(lambda x: x.apply("exp"), 10 / 65535, INT16_MAX, 2 / 65535),
        sample_int16(lambda x: 1 / (1 + x), 1 / 65535, INT16_MIN, 2 / 65535),
    )


def _int16_softmax(multiplier: Multiplier) -> Expr:
    """Return the int16 softmax. The multiplier takes logits to steps of 10 / 65535."""
    exponentials, reciprocals = _int16_tables()
    arguments = (-_distances(operand(0, INT16))).rescale(multiplier)
    powers = interpolate_int16(exponentials, arguments.minimum(0) + INT16_MAX).to(INT64)
    total = powers.apply("sum")
    bits = total.apply("bit_length") - 1
    one_to_two = ((total << 17 >> bits) + 1) >> 1  # Q1.16
    inverse = interpolate_int16(reciprocals, one_to_two + (INT16_MIN - (1 << 16))).to(INT64)
    return ((powers * inverse + (1 << bits >> 1)) >> bits).minimum(INT16_MAX).to(INT16)


def _has_output_quantization(node: Node, scale: float, zero_point: int, exactly: bool) -> bool:
    """Return whether the output is close to what the integer kernel gives."""
    found = node.quantization(node.output)
    close = found[1] == zero_point and abs(found[0] / scale - 1) <= _SCALE_TOLERANCE
    if node.output.type != "uint8" and (not close or (exactly and found[0] != scale)):
        node.tflm_refuses(
            "softmax-output-scale",
            f"has the scale {found[0]:g} and zero point {found[1]}, "
            f"but TFLM needs 1/{1 / scale:g} and {zero_point}",
            node.output,
        )
    return close


def _byte_factor(node: Node, beta: float, overflowing_sum: int) -> float:
    """Return the real size of a step of 8-bit logits, and report what TFLM cannot hold."""
    data = node.input(0)
    factor = beta * node.quantization(data)[0]
    if factor <= 2**-26:
        message = f"has a dead calibration range: TFLM aborts on a scale of {factor:g}"
        node.tflm_refuses("softmax-small-scale", message, data, LIVE_RANGE)
    if data.type == "int8" and data.shape[-1] >= overflowing_sum:
        evenly_spread = data.shape[-1] * np.exp(-factor * np.arange(256)).mean()
        node.tflm_misbehaves(
            "softmax-long-rows",
            f"has rows of {data.shape[-1]}; TFLM fails if {overflowing_sum} of a row's logits "
            "are about as large as its largest",
            data,
            "Leave the softmax out of the model",
            doubt=None
            if evenly_spread >= overflowing_sum
            else "a clear winner keeps the sum small",
        )
    return factor


def _in_bytes(node: Node, factor: float, logarithmic: bool) -> ByteSoftmax:
    types = node.input(0).dtype, node.output.dtype
    expression, radius = _byte_softmax(node.arithmetic, factor, *types, logarithmic)
    return ByteSoftmax(expression, (node.output.shape,), radius=radius)


@configures(
    Op.SOFTMAX,
    types=[*each("T -> T", "float32 int8 int16"), "int8 -> int16"],
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_softmax(node: Node) -> Normalize:
    shape, data, beta = _rows(node), node.input(0), float(node.options.beta)
    if data.type != "float32":
        node.require(0 <= beta < math.inf, f"has beta {beta}, but needs a positive one")
        bounds = np.iinfo(node.output.dtype)
        if data.type == "int16":
            require_symmetric_int16(node)
            if _has_output_quantization(node, 2**-15, 0, exactly=False):
                factor = node.quantization(data)[0] * beta / (10 / 65535)
                return Normalize(_int16_softmax(node.arithmetic.multiplier(factor)), (shape,))
        elif _has_output_quantization(node, 2**-bounds.bits, bounds.min, exactly=bounds.bits == 8):
            return _in_bytes(
                node, _byte_factor(node, beta, 512 if bounds.bits == 8 else 4096), False
            )
    return Normalize(real_output(node, _softmax(real_input(node), beta)), (shape,))


@configures(
    Op.LOG_SOFTMAX,
    types=each("T -> T", "float32 int8"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_log_softmax(node: Node) -> Normalize:
    shape, output = _rows(node), node.output
    if output.type != "float32" and _has_output_quantization(
        node, 1 / 16, integer_range(output.dtype)[1], exactly=True
    ):
        return _in_bytes(node, _byte_factor(node, 1.0, 4096), True)
    logits = real_input(node)
    lowered = logits - logits.apply("largest")
    logarithm = lowered.apply("exp").apply("sum").apply("log")
    return Normalize(real_output(node, lowered - logarithm), (shape,))


def _rows(node: Node) -> Shape:
    """Give the output the shape of the input, which must have an axis, and return it."""
    data = node.input(0)
    node.require(data.shape, "is a scalar, but needs an axis to work along", data)
    node.set_output_shape(data.shape)
    return data.shape


def _require_one_per_channel(node: Node, tensor: Tensor, channels: int) -> None:
    message = f"is {tensor.describe()}, but needs 1 value or {channels}"
    node.require(tensor.size in (1, channels), message, tensor)


@configures(
    Op.L2_NORMALIZATION,
    types=each("T -> T", "float32 int8"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_l2_normalization(node: Node) -> Normalize:
    """The integer output has the scale 1/128 around the type's middle, whatever the file says."""
    shape, data, rounding = _rows(node), node.input(0), node.arithmetic.rounding
    node.require(not fused_activation(node), "has a fused activation, which no runtime allows")
    if len(data.shape) > _L2_RANK:
        node.tflm_refuses(
            "rank-limit", f"has rank {len(data.shape)}, but TFLM allows 4", data, cause=Cause.SHAPE
        )
    (x,) = elements(node)
    if data.type == "float32":
        return Normalize(x / (x * x).apply("sum").apply("sqrt").maximum(_SMALLEST_NORM), (shape,))
    steps, middle = x.to(INT64) - node.quantization(data)[1], integer_range(data.dtype)[0] + 128
    report_assumed_scale(node, (2.0**-_L2_OUTPUT_BITS, middle))
    mantissa, shift = fixed_math.inverse_sqrt((steps * steps).apply("sum"))
    if data.type == "uint8":  # LiteRT shifts the values, not the multiplier.
        units = fixed_math.multiply(steps << _L2_OUTPUT_BITS, mantissa, shift, rounding)
    else:
        units = fixed_math.multiply(steps, mantissa, shift + _L2_OUTPUT_BITS, rounding)
    return Normalize((units.clamp(-128, 127) + middle).to(data.dtype), (shape,))


@configures(Op.INSTANCE_NORM, extra_types=each("T, T, T -> T", _ONE_TYPES), inplace=[0])
def configure_instance_norm(node: Node) -> Normalize:
    """Rank 4 is [N, H, W, C], but rank 3 is [N, C, L]."""
    data, *factors = node.inputs
    rank, epsilon = len(data.shape), float(node.options.epsilon)
    node.require(rank in (3, 4), f"is {data.describe()}, but must have rank 3 or 4", data)
    node.set_output_shape(data.shape)
    view = (data.shape[0], prod(data.shape[1:3]), data.shape[3]) if rank == 4 else data.shape
    axis, channel_axis = (1, 2) if rank == 4 else (2, 1)
    for tensor in factors:
        _require_one_per_channel(node, tensor, view[channel_axis])
    views = view, *((t.size,) if rank == 4 else (t.size, 1) for t in factors)
    x, gamma, beta = (real_input(node, *pair).to(FLOAT64) for pair in enumerate(views))
    count, stage = max(view[axis], 1), output_requantization(node)
    centred = x - x.apply("sum") / count
    deviation = ((centred * centred).apply("sum") / count + epsilon).apply("sqrt")
    result = real_output(node, centred / deviation * gamma + beta, view)
    return Normalize(result.clamp(stage.low, stage.high), views, axis)


@configures(
    Op.RMS_NORM, extra_types=each("T, T -> T", _ONE_TYPES), inplace=[0], traits=Trait.ROWWISE
)
def configure_rms_norm(node: Node) -> Normalize:
    shape, gains, epsilon = _rows(node), (node.input(1).size,), float(node.options.epsilon)
    _require_one_per_channel(node, node.input(1), shape[-1])
    x = real_input(node)
    wide = x.to(FLOAT64)
    root = ((wide * wide).apply("sum") / shape[-1] + epsilon).apply("sqrt")
    scaled = (real_input(node, 1, gains) * x).to(FLOAT64)
    return Normalize(real_output(node, scaled / root), (shape, gains))


@configures(
    Op.ROPE, extra_types=each("T, T, T -> T", _ONE_TYPES), inplace=[0], traits=Trait.ROWWISE
)
def configure_rope(node: Node) -> Normalize:
    """As in ONE's runtimes, the first row of each table serves every position."""
    data, depth = node.input(0, rank=4), _rows(node)[-1]
    if node.options.mode != _ROPE_NEOX:
        message = f"has the mode {node.options.mode}, but only GPT_NEOX (0) is defined"
        raise node.error(message, cause=Cause.OPTIONS)
    node.require(depth % 2 == 0, f"is {data.describe()}, but needs an even last axis", data)
    for table in node.inputs[1:]:
        fits = table.shape[-1:] == (depth,) and table.size >= depth
        node.require(fits, f"is {table.describe()}, but needs rows of {depth}", table)
    # A row is viewed as two halves, so that a sum across them picks an element's partner.
    halves = 2, depth // 2
    views = (prod(data.shape[:3]), *halves), halves, halves
    x, sine, cosine = (real_input(node, *pair) for pair in enumerate(views))
    is_lower = constant(np.array([[True], [False]]), BOOL)
    lower, upper = where(is_lower, x, 0).apply("sum"), where(is_lower, 0, x).apply("sum")
    rotated = x * cosine + where(is_lower, -upper, lower) * sine
    return Normalize(real_output(node, rotated, views[0]), views, axis=1)
