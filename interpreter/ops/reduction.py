"""Operators that combine many elements: MEAN, SUM, REDUCE_*, ARG_*, ADD_N and CUMSUM."""

import operator
from collections.abc import Callable
from functools import reduce
from math import prod

import numpy as np

from microtwin.interpreter.core.fixed_point import INT32_MAX
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import (
    FLOAT32,
    INT32,
    INT64,
    CumulativeSum,
    Expr,
    Map,
    Primitive,
    Reduce,
    Reduction,
    operand,
)
from microtwin.interpreter.core.registry import Configure, configures
from microtwin.interpreter.core.traits import ALL_DATA, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.formulas import (
    QUANTIZED_TYPES,
    Unary,
    elements,
    input_scaling,
    is_scaled,
    make_map,
    real_input,
    real_output,
    requantize_wide,
    round_and_saturate,
)
from microtwin.interpreter.ops.common.quirks import checked_multiplier, largest_steps
from microtwin.interpreter.ops.common.requantization import (
    output_requantization,
    sum_requantization,
)
from microtwin.schema import Array, Op, affine

_FLOAT_MEAN_AXES = 4
_LEFT_SHIFT = 20


def _reducer(
    *opcodes: int, types: str = "", extra: str = "", traits: Trait = Trait.NONE
) -> Callable[[Configure], Configure]:
    return configures(
        *opcodes,
        types=each("T, int32 -> T", types),
        extra_types=[*each("T, int32|int64 -> T", extra), *each("T, int64 -> T", types)],
        traits=Trait.REDUCES | traits,
    )


def _axes(node: Node, listed: Array) -> tuple[int, ...]:
    rank = len(node.input(0).shape)
    if not rank:  # TFLM reduces a scalar to itself, whatever the axes.
        return ()
    if (outside := listed[(listed < -rank) | (listed >= rank)]).size:
        raise node.error(f"has the axis {outside[0]}, but its input has rank {rank}")
    return tuple(np.unique(listed % rank).tolist())


def _set_shape(node: Node) -> None:
    """Set the output's shape, if the axes are constant."""
    if (listed := node.known(1)) is None:
        return
    axes, shape = _axes(node, listed), node.input(0).shape
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    dropped = (extent for axis, extent in enumerate(shape) if axis not in axes)
    if node.output.shape != kept:  # TFLM goes by the output's shape, whatever the option says.
        node.set_output_shape(kept if node.options.get("keep_dims") else dropped)


def _configure_reducer(node: Node) -> Expr:
    """Set the shape and check the scales. Returns an element of the input."""
    _set_shape(node)
    for tensor in filter(is_scaled, (node.input(0), node.output)):
        node.quantization(tensor)  # Refuses a scale per channel.
    return elements(node)[0]


def _reduce(
    node: Node, operation: Reduction, initial: float, term: Expr, result: Expr
) -> Primitive:
    """Return the primitive. TFLM reads the axes afresh on each run, so they may be data."""

    def along(listed: Array) -> Reduce:
        axes, shape, output = _axes(node, listed), node.input(0).shape, node.output
        node.require(
            prod(extent for axis, extent in enumerate(shape) if axis not in axes) == output.size,
            f"reducing the axes {list(axes)} of {list(shape)} "
            f"does not give the output's shape {list(output.shape)}",
        )
        return Reduce(operation, axes, initial, term, result.to(output.dtype))

    listed = node.known(1)
    return node.defer([1], along) if listed is None else along(listed)


@_reducer(Op.MEAN, Op.SUM, types="float32 int8 int16", extra="uint8 int32 int64")
def configure_mean(node: Node) -> Primitive:
    element, data = _configure_reducer(node), node.input(0)
    averages, terms = node.operator.opcode == Op.MEAN, data.size // max(node.output.size, 1)
    count = max(terms, 1) if averages else 1
    if data.type == "float32":
        if averages and node.input(1).size > _FLOAT_MEAN_AXES:
            node.tflm_misbehaves(
                "float-mean-axes",
                "lists over 4 axes, which overruns TFLM's stack",
                node.input(1),
                "Average in two steps",
                doubt="it depends on what the compiler put there",
            )
        return _reduce(node, "sum", 0, element, operand(0, FLOAT32) / count)
    total = operand(0, INT64)
    if data.type in ("int32", "int64"):
        return _reduce(node, "sum", 0, element.to(INT64), total / count)
    if not (is_scaled(data) or is_scaled(node.output)):
        message = "has no scale, without which TFLM gives only zeros"
        node.tflm_misbehaves("missing-scale", message, data, "Cast to float32 for plain arithmetic")
        return _reduce(node, "sum", 0, element.to(INT64), (total / count).saturate(data.dtype))
    scale, zero_point = node.quantization(data)
    if node.arithmetic.reduces_in_float and data.type != "uint8":
        return _reduce(node, "sum", 0, element.to(INT32), _rescaled_in_float(node, terms))
    factor, largest = scale / node.quantization(node.output)[0], largest_steps(data) * terms
    multiplier = checked_multiplier(node, factor, largest / count).divided(count)
    stage, initial = output_requantization(node, multiplier), -zero_point * terms
    if largest > INT32_MAX:
        return _reduce(node, "sum", initial, element.to(INT64), requantize_wide(total, stage))
    result = operand(0, INT32).requantize(stage, data.dtype)
    return _reduce(node, "sum", initial, element.to(INT32), result)


def _rescaled_in_float(node: Node, terms: int) -> Expr:
    """Return a MEAN's or SUM's result from its total, as TFLM computed it before March 2023."""
    data, output, total = node.input(0), node.output, operand(0, INT32)
    (scale, zero_point), (output_scale, output_zero) = map(node.quantization, (data, output))
    averages, count = node.operator.opcode == Op.MEAN, max(terms, 1)
    if averages and (scale, zero_point) == (output_scale, output_zero):
        return (total / count).to(output.dtype)
    factor = np.float32(scale) / np.float32(output_scale)
    value, bias = total.to(FLOAT32), np.float32(-zero_point) * factor
    value, bias = (value / count, bias) if averages else (value, bias * np.float32(terms))
    # GCC fuses this multiplication and addition on a core with an FPU, and so rounds once.
    steps = (value.to(np.float64) * float(factor) + float(bias)).to(FLOAT32)
    if averages:
        return round_and_saturate(steps, output_zero, output.dtype)
    steps = steps.clamp(-(2**30), 2**30)
    whole = steps.to(INT32)
    return (whole + ((steps - whole.to(FLOAT32)) * 2).to(INT32) + output_zero).to(output.dtype)


@_reducer(
    Op.REDUCE_MAX,
    Op.REDUCE_MIN,
    types="float32 int8",
    extra="uint8 int16 int32 int64",
    traits=Trait.KEEPS_SCALE,
)
def configure_extremum(node: Node) -> Primitive:
    """As in TFLM, the search starts from the type's finite bound."""
    term, data, output = _configure_reducer(node), node.input(0), node.output
    result = term
    if data.type in QUANTIZED_TYPES and affine(data) != affine(output):
        fix = "Give the output the quantisation of the input"
        message = "has another scale or zero point than the input"
        node.tflm_refuses("unequal-scales", message, output, fix)
        term, result = real_input(node), real_output(node, operand(0, FLOAT32))
    bounds = np.finfo(term.dtype) if term.dtype.kind == "f" else np.iinfo(term.dtype)
    number = float if term.dtype.kind == "f" else int
    if node.operator.opcode == Op.REDUCE_MAX:
        return _reduce(node, "max", number(bounds.min), term, result)
    return _reduce(node, "min", number(bounds.max), term, result)


@_reducer(Op.REDUCE_PROD, extra="float32 int8 int16 int32 int64")
def configure_product(node: Node) -> Primitive:
    """Quantised values go through float32, as in onert-micro."""
    element = _configure_reducer(node)
    if is_scaled(node.input(0)) or is_scaled(node.output):
        return _reduce(node, "product", 1, real_input(node), real_output(node, operand(0, FLOAT32)))
    return _reduce(node, "product", 1, element, element)


@_reducer(Op.REDUCE_ALL, types="bool")
@_reducer(Op.REDUCE_ANY, extra="bool")
def configure_logical(node: Node) -> Primitive:
    element, every = _configure_reducer(node), node.operator.opcode == Op.REDUCE_ALL
    return _reduce(node, "min" if every else "max", int(every), element, element)


@configures(
    Op.ARG_MAX,
    Op.ARG_MIN,
    types=each("T, int32 -> int32", "float32 int8"),
    extra_types=["float32|int8|uint8|int16|int32|bool, int32|int64 -> int32|int64"],
    traits=Trait.REDUCES,
)
def configure_position(node: Node) -> Primitive:
    """The output tensor's type decides; real files have options that contradict it."""
    data, axis = node.inputs
    node.require(axis.size == 1, f"lists {axis.size} axes, but needs one", axis)
    node.require(data.size and data.shape, f"is {data.describe()}, with no axis to search", data)
    _set_shape(node)
    operation: Reduction = "argmax" if node.operator.opcode == Op.ARG_MAX else "argmin"
    return _reduce(node, operation, 0, elements(node)[0], operand(0, INT64))


def _accumulation(node: Node) -> tuple[Unary, Unary]:
    """Return the functions from an element to a term, and from a sum of terms to the output."""
    data = node.input(0)
    node.set_output_shape(data.shape)
    if data.type != "int8":
        return lambda element: element, lambda total: total
    (scale, zero_point), output_scale = node.quantization(data), node.quantization(node.output)[0]
    if steps := round(abs(zero_point) * scale / output_scale):
        node.tflm_misbehaves(
            "add-n-zero-point",
            f"has a zero point, by which each of TFLM's sums is off: {steps:,} steps",
            data,
            "Add with ADD, or quantise it with a zero point of 0",
            doubt=None if steps > 1 else "it is one step off",
            reproduced=True,
        )
    scaling = input_scaling(node, data, _LEFT_SHIFT, 0.5)
    stage, limit = sum_requantization(node, 2 * scale / (output_scale * 2**_LEFT_SHIFT))

    def result(total: Expr) -> Expr:
        # TFLM starts from the stored value 0, not the real one, so each sum is off by a zero point.
        total -= zero_point << _LEFT_SHIFT - 1
        return (total.clamp(-limit, limit) if limit else total).requantize(stage, data.dtype)

    return scaling.apply, result


@configures(
    Op.ADD_N,
    types=each("T, T... -> T", "float32 int8"),
    extra_types=["int32, int32... -> int32"],
    traits=Trait.ELEMENTWISE,
    roles=ALL_DATA,
)
def configure_add_n(node: Node) -> Map:
    first, *others = node.inputs
    for tensor in others:
        message = f"is {tensor.describe()}, but the first input is {first.describe()}"
        node.require(tensor.shape == first.shape, message, tensor)
        same = first.type != "int8" or node.quantization(tensor) == node.quantization(first)
        node.require(same, "has another scale or zero point than the first input", tensor)
    term, result = _accumulation(node)
    return make_map(node, result(reduce(operator.add, map(term, elements(node)))))


@configures(
    Op.CUMSUM,
    types=each("T, int32 -> T", "float32 int8"),
    extra_types=each("T, int32 -> T", "int32 int64"),
    inplace=[0],
)
def configure_cumsum(node: Node) -> Primitive:
    (data, axis), options = node.inputs, node.options
    node.require(data.shape, "is a scalar, but needs an axis to sum along", data)
    node.require(axis.size == 1, f"lists {axis.size} axes, but needs one", axis)
    to_term, to_result = _accumulation(node)
    term = to_term(elements(node)[0])
    settings = (
        bool(options.exclusive),
        bool(options.reverse),
        term,
        to_result(operand(0, term.dtype)),
    )

    def along(listed: Array) -> CumulativeSum:
        return CumulativeSum(_axes(node, listed)[0], *settings)

    listed = node.known(1)
    return node.defer([1], along) if listed is None else along(listed)
