"""SOFTMAX, LOG_SOFTMAX, L2_NORMALIZATION, and Circle's INSTANCE_NORM, RMS_NORM and ROPE."""

import math
from functools import cache, lru_cache, partial
from math import prod

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each, primitives
from microtwin.interpreter.core.fixed_point import INT16_MAX, INT16_MIN, INT32_MIN, Arithmetic
from microtwin.interpreter.core.primitives import Expr, Normalize, lookup, operand, where
from microtwin.interpreter.ops.common import checks, fixed_math, quirks
from microtwin.interpreter.ops.common.fixed_math import interpolate_int16, sample_int16
from microtwin.interpreter.ops.common.formulas import elements, real_input, real_output
from microtwin.interpreter.ops.common.requantization import fused_activation, output_requantization
from microtwin.schema import Array, Op, Shape, Tensor, integer_range

_SUM_INTEGER_BITS = 12
_SCALE_TOLERANCE = 1e-3
_SMALLEST_NORM = 1e-6
_L2_OUTPUT_BITS = 7
_ROPE_NEOX = 0
_ONE_TYPES = "float32 uint8 int16"


_rowwise = partial(configures, inplace=[0], traits=Trait.ROWWISE)
_FLOAT_OR_INT8 = each("T -> T", "float32 int8")
_UINT8 = ["uint8 -> uint8"]


def _softmax(logits: Expr, beta: float) -> Expr:
    powers = ((logits - logits.apply("largest")) * beta).apply("exp")
    return powers / powers.apply("sum")


def _distances(logits: Expr) -> Expr:
    """Return how far each integer logit lies below the largest of its row."""
    return logits.apply("largest").to(np.int32) - logits.to(np.int32)


@lru_cache(maxsize=64)
def _byte_softmax(
    arithmetic: Arithmetic,
    factor: float,
    logit: primitives.DType,
    output: primitives.DType,
    logarithmic: bool,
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
    power = lookup(powers, distance).to(np.int64)
    total = ((power + (1 << _SUM_INTEGER_BITS - 1)) >> _SUM_INTEGER_BITS).apply("sum")
    if not logarithmic:
        inverse, exponent = fixed_math.reciprocal(total)
        bits = exponent + (_SUM_INTEGER_BITS - 8 * output.itemsize)
        steps = ((fixed_math.product(power, inverse) >> bits - 1) + 1) >> 1
        return (steps.to(np.int32) + low).minimum(high).to(output), radius
    logarithm = fixed_math.log_of_sum(total)
    # Further down, the subtraction would overflow Q5.26.
    to_steps = arithmetic.multiplier(2.0 ** (31 - shift) / np.float64(mantissa))
    reach = -(logarithm + INT32_MIN).to(np.int32).rescale(to_steps)
    differences = lookup(arguments.astype(np.int32), distance).to(np.int64) - logarithm
    steps = (fixed_math.rounding_shift_right(differences, 22) + high).saturate(output)
    return where(distance < reach.minimum(min(radius, 255) + 1), steps, low), radius


@cache
def _int16_tables() -> tuple[Array, Array]:
    """Return Q15 exp(x) on [-10, 0], and 1 / (1 + x) on [0, 1]."""
    return (
        sample_int16(lambda x: x.apply("exp"), 10 / 65535, INT16_MAX, 2 / 65535),
        sample_int16(lambda x: 1 / (1 + x), 1 / 65535, INT16_MIN, 2 / 65535),
    )


def _int16_softmax(multiplier: primitives.Multiplier) -> Expr:
    """Return the int16 softmax. The multiplier takes logits to steps of 10 / 65535."""
    exponentials, reciprocals = _int16_tables()
    arguments = (-_distances(operand(0, np.int16))).rescale(multiplier)
    powers = interpolate_int16(exponentials, arguments.minimum(0) + INT16_MAX).to(np.int64)
    total = powers.apply("sum")
    bits = total.apply("bit_length") - 1
    one_to_two = ((total << 17 >> bits) + 1) >> 1  # Q1.16
    inverse = interpolate_int16(reciprocals, one_to_two + (INT16_MIN - (1 << 16))).to(np.int64)
    return ((powers * inverse + (1 << bits >> 1)) >> bits).minimum(INT16_MAX).to(np.int16)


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


def _configure_bytes(node: Node, beta: float, logarithmic: bool) -> primitives.ByteSoftmax:
    """Return the kernel for 8-bit logits, and report what TFLM cannot hold."""
    data, output = node.input(0), node.output
    overflowing_sum = 4096 if logarithmic or output.type == "int16" else 512
    factor = beta * node.quantization(data)[0]
    if factor <= 2**-26:
        message = f"has a dead calibration range: TFLM aborts on a scale of {factor:g}"
        node.tflm_refuses("softmax-small-scale", message, data, advice.LIVE_RANGE)
    if data.type == "int8" and data.shape[-1] >= overflowing_sum:
        evenly_spread = data.shape[-1] * np.exp(-factor * np.arange(256)).mean()
        fails = evenly_spread >= overflowing_sum
        node.tflm_misbehaves(
            "softmax-long-rows",
            f"has rows of {data.shape[-1]}; TFLM fails if {overflowing_sum} of a row's logits "
            "are about as large as its largest",
            data,
            "Leave the softmax out of the model",
            doubt=None if fails else "a clear winner keeps the sum small",
        )
    types = data.dtype, output.dtype
    expression, radius = _byte_softmax(node.arithmetic, factor, *types, logarithmic)
    return primitives.ByteSoftmax(expression, (output.shape,), radius=radius)


@_rowwise(
    Op.SOFTMAX, types=[*_FLOAT_OR_INT8, "int16 -> int16", "int8 -> int16"], extra_types=_UINT8
)
def configure_softmax(node: Node) -> Normalize:
    shape, data, beta = _rows(node), node.input(0), float(node.options.beta)
    if data.type != "float32":
        node.require(0 <= beta < math.inf, f"has beta {beta}, but needs a positive one")
        bounds = np.iinfo(node.output.dtype)
        if data.type == "int16":
            quirks.require_symmetric_int16(node)
            if _has_output_quantization(node, 2**-15, 0, exactly=False):
                factor = node.quantization(data)[0] * beta / (10 / 65535)
                return Normalize(_int16_softmax(node.arithmetic.multiplier(factor)), (shape,))
        elif _has_output_quantization(node, 2**-bounds.bits, bounds.min, exactly=bounds.bits == 8):
            return _configure_bytes(node, beta, logarithmic=False)
    return Normalize(real_output(node, _softmax(real_input(node), beta)), (shape,))


@_rowwise(Op.LOG_SOFTMAX, types=_FLOAT_OR_INT8, extra_types=_UINT8)
def configure_log_softmax(node: Node) -> Normalize:
    shape, output = _rows(node), node.output
    if output.type != "float32":
        highest = integer_range(output.dtype)[1]
        if _has_output_quantization(node, 1 / 16, highest, exactly=True):
            return _configure_bytes(node, 1.0, logarithmic=True)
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
    checks.expect(node, tensor, tensor.size in (1, channels), f"but needs 1 value or {channels}")


@_rowwise(Op.L2_NORMALIZATION, types=_FLOAT_OR_INT8, extra_types=_UINT8)
def configure_l2_normalization(node: Node) -> Normalize:
    """The integer output has the scale 1/128 around the type's middle, whatever the file says."""
    shape, data, rounding = _rows(node), node.input(0), node.arithmetic.rounding
    node.require(not fused_activation(node), "has a fused activation, which no runtime allows")
    checks.report_rank_limit(node, data, 4)
    (x,) = elements(node)
    if data.type == "float32":
        return Normalize(x / (x * x).apply("sum").apply("sqrt").maximum(_SMALLEST_NORM), (shape,))
    steps, middle = x.to(np.int64) - node.quantization(data)[1], integer_range(data.dtype)[0] + 128
    quirks.report_assumed_scale(node, (2.0**-_L2_OUTPUT_BITS, middle))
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
    checks.expect(node, data, rank in (3, 4), "but must have rank 3 or 4")
    node.set_output_shape(data.shape)
    view = (data.shape[0], prod(data.shape[1:3]), data.shape[3]) if rank == 4 else data.shape
    axis, channel_axis = (1, 2) if rank == 4 else (2, 1)
    for tensor in factors:
        _require_one_per_channel(node, tensor, view[channel_axis])
    views = view, *((t.size,) if rank == 4 else (t.size, 1) for t in factors)
    x, gamma, beta = (real_input(node, *pair).to(np.float64) for pair in enumerate(views))
    count, stage = max(view[axis], 1), output_requantization(node)
    centred = x - x.apply("sum") / count
    deviation = ((centred * centred).apply("sum") / count + epsilon).apply("sqrt")
    result = real_output(node, centred / deviation * gamma + beta, view)
    return Normalize(result.clamp(stage.low, stage.high), views, axis)


@_rowwise(Op.RMS_NORM, extra_types=each("T, T -> T", _ONE_TYPES))
def configure_rms_norm(node: Node) -> Normalize:
    shape, gains, epsilon = _rows(node), (node.input(1).size,), float(node.options.epsilon)
    _require_one_per_channel(node, node.input(1), shape[-1])
    x = real_input(node)
    wide = x.to(np.float64)
    root = ((wide * wide).apply("sum") / shape[-1] + epsilon).apply("sqrt")
    scaled = (real_input(node, 1, gains) * x).to(np.float64)
    return Normalize(real_output(node, scaled / root), (shape, gains))


@_rowwise(Op.ROPE, extra_types=each("T, T, T -> T", _ONE_TYPES))
def configure_rope(node: Node) -> Normalize:
    """As in ONE's runtimes, the first row of each table serves every position."""
    data, depth = node.input(0, rank=4), _rows(node)[-1]
    if node.options.mode != _ROPE_NEOX:
        message = f"has the mode {node.options.mode}, but only GPT_NEOX (0) is defined"
        raise node.error(message, cause=Cause.OPTIONS)
    checks.expect(node, data, depth % 2 == 0, "but needs an even last axis")
    for table in node.inputs[1:]:
        fits = table.shape[-1:] == (depth,) and table.size >= depth
        checks.expect(node, table, fits, f"but needs rows of {depth}")
    # A row is viewed as two halves, so that a sum across them picks an element's partner.
    halves = 2, depth // 2
    views = (prod(data.shape[:3]), *halves), halves, halves
    x, sine, cosine = (real_input(node, *pair) for pair in enumerate(views))
    is_lower = primitives.constant(np.array([[True], [False]]), np.bool)
    lower, upper = where(is_lower, x, 0).apply("sum"), where(is_lower, 0, x).apply("sum")
    rotated = x * cosine + where(is_lower, -upper, lower) * sine
    return Normalize(real_output(node, rotated, views[0]), views, axis=1)
