"""Building the formulas of arithmetic operators, so that each is only its function and scales."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from microtwin.interpreter.core import Node, Trait, advice, configures, each
from microtwin.interpreter.core.primitives import (
    DType,
    Expr,
    Failure,
    InputScaling,
    Like,
    Map,
    Requantization,
    constant,
    operand,
    where,
)
from microtwin.interpreter.core.registry import ConfigureT
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.interpreter.ops.common import checks, fixed_math
from microtwin.interpreter.ops.common.fixed_math import interpolate_int16, sample_int16
from microtwin.interpreter.ops.common.requantization import output_requantization
from microtwin.schema import Array, Shape, Tensor, integer_range, scales_and_zero_points, scales_fit

Unary = Callable[[Expr], Expr]

QUANTIZED_TYPES = ("int8", "uint8", "int16")
_BEYOND_INT16 = 2.0**17


def elementwise(
    *opcodes: int,
    types: str = "",
    extra: str = "",
    row: str = "T -> T",
    traits: Trait = Trait.NONE,
) -> Callable[[ConfigureT], ConfigureT]:
    """Register an element-wise operator. An output of type `T` may overwrite any such input.

    `types` lists those that TFLM accepts for the `T` in `row`, and `extra` those that only we do.
    """
    *inputs, output = row.replace(" ->", ",").split(", ")
    return configures(
        *opcodes,
        types=each(row, types),
        extra_types=each(row, extra),
        inplace=[position for position, name in enumerate(inputs) if name == output],
        traits=Trait.ELEMENTWISE | traits,
        roles=ALL_DATA,
    )


def is_scaled(tensor: Tensor) -> bool:
    """Return whether kernels heed its scale. They take wider integers as plain numbers."""
    return tensor.type in QUANTIZED_TYPES and tensor.quantization is not None


def elements(node: Node) -> list[Expr]:
    """Return an element of each input, as it is stored."""
    return [operand(position, tensor.dtype) for position, tensor in enumerate(node.inputs)]


def broadcast_shape(node: Node, tensors: Sequence[Tensor]) -> Shape:
    if len({tensor.shape for tensor in tensors}) == 1:
        return tensors[0].shape
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise node.error(f"has inputs of the shapes {shapes}, which do not broadcast") from None


def broadcast_inputs(node: Node) -> None:
    node.set_output_shape(broadcast_shape(node, node.inputs))


def make_map(node: Node, expression: Expr, failure: Failure | None = None) -> Map:
    """Return the map of the node's inputs, converted to the output's type. Sets the shape."""
    broadcast_inputs(node)
    return Map(expression.to(node.output.dtype), tuple(t.shape for t in node.inputs), failure)


def offset_and_clamp(steps: Expr, zero_point: int, low: float, high: float) -> Expr:
    """Add the zero point to integers and clamp the sums, in an order that cannot overflow."""
    return steps.clamp(low - zero_point, high - zero_point) + zero_point


def requantize_wide(values: Expr, stage: Requantization) -> Expr:
    """Requantise int64 values that may not fit the int32 which `Expr.requantize` takes."""
    assert stage.multiplier
    (mantissa, shift), rounding = stage.multiplier.numbers(), stage.multiplier.rounding
    steps = fixed_math.multiply(values, mantissa, constant(shift, np.int64), rounding)
    return offset_and_clamp(steps, stage.zero_point, stage.low, stage.high)


def integer_map(node: Node, function: Unary) -> Map:
    """Return the map of a function from the int32 input less its zero point to the output less its.

    The results saturate.
    """
    steps = elements(node)[0].to(np.int32) - node.quantization(node.input(0))[1]
    offset = node.quantization(node.output)[1]
    results = function(steps)
    results = results.to(np.int64) if node.output.type == "int32" else results
    return make_map(node, offset_and_clamp(results, offset, *integer_range(node.output.dtype)))


def real_map(node: Node, function: Unary, *, sampled: bool = False) -> Map:
    """Return the map of a float32 function, quantised as in the tables of TFLM and LiteRT.

    `sampled` is for the functions whose int16 form LiteRT interpolates from 513 values.
    """
    data, (element,) = node.input(0), elements(node)
    if data.type == "float32":
        return make_map(node, function(element))
    scale, zero_point = node.quantization(data)
    output_scale, output_zero_point = node.quantization(node.output)
    if sampled and data.type == "int16" and not output_zero_point:
        samples = sample_int16(function, scale, zero_point, output_scale)
        return make_map(node, interpolate_int16(samples, element))
    per_unit = 1 / np.float32(output_scale)  # Not a division, which can round the other way.
    steps = function(dequantized(node)) * per_unit
    return make_map(node, round_and_saturate(steps, output_zero_point, node.output.dtype))


def parameters(node: Node, tensor: Tensor, view: Shape | None = None) -> tuple[Array, Array]:
    """Return a tensor's checked scales and zero points, to broadcast against it or its view."""
    found = tensor.quantization
    if found is None or not found.per_channel:
        scale, zero_point = node.quantization(tensor)
        return np.array(scale, np.float32), np.array(zero_point, np.int64)
    fault = f"but has {len(found.scales)} scales along axis {found.axis}"
    checks.expect(node, tensor, scales_fit(tensor), fault)
    usable = np.isfinite(found.scales) & (found.scales >= 0)
    node.require(usable.all(), "has a scale that is negative or not finite", tensor)
    if view is None:
        return scales_and_zero_points(tensor)
    checks.limit_working_memory(node, 8 * tensor.size)
    whole = (np.broadcast_to(values, tensor.shape) for values in scales_and_zero_points(tensor))
    scales, zero_points = (values.flat[: prod(view)].reshape(view) for values in whole)
    return scales, zero_points


def dequantized(node: Node, position: int = 0, view: Shape | None = None) -> Expr:
    """Return the float32 value of an element of a quantised input."""
    tensor = node.input(position)
    scales, zero_points = parameters(node, tensor, view)
    # A difference of 17 bits is exact in float32, so its product is rounded only once.
    whole, real = (np.int32, np.float32) if tensor.dtype.itemsize < 4 else (np.int64, np.float64)
    steps = operand(position, tensor.dtype).to(whole) - constant(zero_points, whole)
    return (steps.to(real) * constant(scales, real)).to(np.float32)


def real_input(node: Node, position: int = 0, view: Shape | None = None) -> Expr:
    """Return an input's element as float32, for operands that no integer kernel takes."""
    if is_scaled(tensor := node.input(position)):
        return dequantized(node, position, view)
    return operand(position, tensor.dtype).to(np.float32)


def real_output(node: Node, reals: Expr, view: Shape | None = None) -> Expr:
    """Return floats as the output stores them. Quantising divides in the floats' precision."""
    if not is_scaled(node.output):
        return convert(reals, node.output.dtype)
    scales, zero_points = parameters(node, node.output, view)
    steps = reals / constant(scales, reals.dtype)
    return round_and_saturate(steps, constant(zero_points, np.int32), node.output.dtype)


def round_and_saturate(steps: Expr, zero_point: Like, dtype: DType) -> Expr:
    """Round floats with ties away from zero, add the zero point, and saturate to 8 or 16 bits.

    NaN counts as 0.
    """
    steps = where(steps.equals(steps), steps, 0).clamp(-_BEYOND_INT16, _BEYOND_INT16)
    return (round_to_int32(steps) + zero_point).saturate(dtype)


def round_to_int32(reals: Expr) -> Expr:
    """Round floats that fit, with ties away from zero."""
    whole = reals.to(np.int32)
    return whole + ((reals - whole.to(reals.dtype)) * 2).to(np.int32)


def convert(values: Expr, dtype: DType) -> Expr:
    """Convert any value. From floats to integers this truncates and saturates, and NaN gives 0."""
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.to(dtype)
    reals, (low, high) = values.to(np.promote_types(values.dtype, "f4")), integer_range(dtype)
    inside = where((reals > low) & (reals < float(high + 1)), reals, 0).to(dtype)
    return where(reals >= float(high + 1), high, where(reals <= low, low, inside))


def input_scaling(node: Node, tensor: Tensor, left_shift: int, factor: float) -> InputScaling:
    zero_point = node.quantization(tensor)[1]
    return InputScaling(zero_point, left_shift, node.arithmetic.multiplier(factor))


def centred_elements(node: Node, dtype: DTypeLike = np.int32) -> list[Expr]:
    """Return an element of each input, less its zero point."""
    scalings = [InputScaling(node.quantization(tensor)[1]) for tensor in node.inputs]
    return [steps.to(dtype) for steps in scaled_elements(node, scalings)]


def scaled_elements(node: Node, scalings: Sequence[InputScaling]) -> list[Expr]:
    return [scaling.apply(x) for scaling, x in zip(scalings, elements(node), strict=True)]


def sum_requantization(node: Node, factor: float) -> tuple[Requantization, int | None]:
    """Return a sum's requantisation, and a bound to clamp the sums to if they overflow in it."""
    multiplier = node.arithmetic.multiplier(min(factor, _BEYOND_INT16))
    stage = output_requantization(node, multiplier)
    if int(multiplier.shift) <= 0:
        return stage, None
    message = "has a scale so far below the inputs' that TFLM aborts"
    node.tflm_refuses("sum-output-scale", message, node.output, advice.LIVE_RANGE)
    return stage, 1 << (30 - int(multiplier.shift))
