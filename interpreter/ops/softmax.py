"""SOFTMAX and LOG_SOFTMAX, along the last axis."""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from microtwin.interpreter.core import fixed_point
from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.fixed_point import (
    INT16_MAX,
    INT16_MIN,
    INT32_MIN,
    Multiplier,
    interpolate_int16,
    rounding_shift_right,
)
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import require_symmetric_int16
from microtwin.interpreter.ops.common.elementwise import (
    Formula,
    computes,
    exp,
    log,
    sum_in_order,
    through_reals,
)
from microtwin.schema import Array, Op

SUM_INTEGER_BITS = 12
_SCALE_TOLERANCE = 1e-3


@dataclass(frozen=True, slots=True, eq=False)
class Exponentials:
    """For 8-bit logits, tables by the distance (0 to 255) below the row's largest."""

    multiplier: Multiplier
    radius: int
    """Beyond this distance the exponential counts as 0."""
    arguments: Array
    """Q5.26."""
    values: Array
    """Q31."""
    terms: Array
    """Q12.19, for the sum."""

    def rows(self, logits: Array) -> tuple[Array, Array]:
        """Each logit's distance, and each row's sum."""
        distances = -_below_largest(logits.astype(np.intp))
        return distances, self.terms[distances].sum(axis=-1, keepdims=True)


@dataclass(frozen=True, slots=True, eq=False)
class ByteSoftmax:
    exponentials: Exponentials

    def execute(self, io: Operands) -> None:
        distances, sums = self.exponentials.rows(io.inputs[0])
        # NumPy works far faster on a scalar than on an array of one.
        inverse, exponent = fixed_point.reciprocal(sums.flat[0] if sums.size == 1 else sums)
        shares = fixed_point.plain_product(self.exponentials.values[distances], inverse)
        bounds = np.iinfo(io.output.dtype)
        steps = rounding_shift_right(shares, exponent + SUM_INTEGER_BITS - bounds.bits)
        io.output[...] = np.minimum(steps + bounds.min, bounds.max)


@dataclass(frozen=True, slots=True, eq=False)
class ByteLogSoftmax:
    exponentials: Exponentials
    to_steps: Multiplier
    """From Q5.26 back to steps of the input."""

    def execute(self, io: Operands) -> None:
        distances, sums = self.exponentials.rows(io.inputs[0])
        logarithms = fixed_point.log_of_sum(sums)
        # Further down, the subtraction would overflow Q5.26.
        reach = np.minimum(
            self.exponentials.radius + 1, -self.to_steps.apply(logarithms + INT32_MIN)
        )
        sixteenths = rounding_shift_right(self.exponentials.arguments[distances] - logarithms, 22)
        bounds = np.iinfo(io.output.dtype)
        steps = np.clip(sixteenths + bounds.max, bounds.min, bounds.max)
        io.output[...] = np.where(distances < reach, steps, bounds.min)


@dataclass(frozen=True, slots=True, eq=False)
class Int16Softmax:
    multiplier: Multiplier
    """To steps of 10 / 65535."""

    def execute(self, io: Operands) -> None:
        exponential_table, reciprocal_table = int16_tables()
        arguments = self.multiplier.apply(_below_largest(io.inputs[0].astype(np.int64)))
        exponentials = interpolate_int16(exponential_table, arguments + INT16_MAX)
        sums = exponentials.sum(axis=-1, keepdims=True)
        bits = fixed_point.bit_length(sums) - 1
        one_to_two = ((sums << 17 >> bits) + 1) >> 1  # Q1.16
        inverse = interpolate_int16(reciprocal_table, one_to_two - (1 << 16) + INT16_MIN)
        shares = (exponentials * inverse + (1 << bits >> 1)) >> bits
        io.output[...] = np.minimum(shares, INT16_MAX)


@cache
def int16_tables() -> tuple[Array, Array]:
    """Q15 exp(x) on [-10, 0] and 1 / (1 + x) on [0, 1]."""
    return (
        fixed_point.sample_int16(exp, 10 / 65535, INT16_MAX, 2 / 65535),
        fixed_point.sample_int16(lambda x: 1 / (1 + x), 1 / 65535, INT16_MIN, 2 / 65535),
    )


def _below_largest(logits: Array) -> Array:
    return np.asarray(logits - logits.max(axis=-1, keepdims=True)) if logits.size else logits


def _softmax(beta: float, logits: Array) -> Array:
    powers = exp(_below_largest(logits) * beta)
    return np.asarray(powers / sum_in_order(powers))


def _log_softmax(logits: Array) -> Array:
    lowered = _below_largest(logits)
    return np.asarray(lowered - log(sum_in_order(exp(lowered))))


def _configure_rows(node: Node) -> None:
    data = node.input(0)
    node.require(data.shape, "is a scalar, but needs an axis to normalise along", data)
    node.set_output_shape(data.shape)


def _has_output_quantization(node: Node, scale: float, zero_point: int, exactly: bool) -> bool:
    """Whether the output is close to what the integer kernel gives."""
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


def _exponentials(node: Node, beta: float, overflowing_sum: int) -> Exponentials:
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
    multiplier = node.arithmetic.softmax_multiplier(factor)
    radius = math.floor(math.ldexp(31, 26 - int(multiplier.shift)))
    distances = np.arange(256)
    arguments = multiplier.apply(-np.minimum(distances, min(radius, 255)))
    values = np.where(distances <= radius, fixed_point.exp_of_negative(arguments, 5), 0)
    terms = rounding_shift_right(values, SUM_INTEGER_BITS)
    return Exponentials(multiplier, radius, arguments, values, terms)


@computes(
    Op.SOFTMAX,
    types=[*each("T -> T", "float32 int8 int16"), "int8 -> int16"],
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_softmax(node: Node) -> Formula | ByteSoftmax | Int16Softmax:
    _configure_rows(node)
    data, beta = node.input(0), float(node.options.beta)
    if data.type == "float32":
        return Formula(partial(_softmax, beta))
    node.require(0 <= beta < math.inf, f"has beta {beta}, but needs a positive one")
    bounds = np.iinfo(node.output.dtype)
    if data.type == "int16":
        require_symmetric_int16(node)
        if _has_output_quantization(node, 2**-15, 0, exactly=False):
            factor = node.quantization(data)[0] * beta / (10 / 65535)
            return Int16Softmax(node.arithmetic.multiplier(factor))
    elif _has_output_quantization(node, 2**-bounds.bits, bounds.min, exactly=bounds.bits == 8):
        return ByteSoftmax(_exponentials(node, beta, 512 if bounds.bits == 8 else 4096))
    return through_reals(node, partial(_softmax, beta))


@computes(
    Op.LOG_SOFTMAX,
    types=each("T -> T", "float32 int8"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_log_softmax(node: Node) -> Formula | ByteLogSoftmax:
    _configure_rows(node)
    output = node.output
    if output.type == "float32" or not _has_output_quantization(
        node, 1 / 16, np.iinfo(output.dtype).max, exactly=True
    ):
        return through_reals(node, _log_softmax)
    exponentials = _exponentials(node, 1.0, 4096)
    mantissa, shift = exponentials.multiplier.mantissa, int(exponentials.multiplier.shift)
    return ByteLogSoftmax(exponentials, node.arithmetic.multiplier(2.0 ** (31 - shift) / mantissa))
