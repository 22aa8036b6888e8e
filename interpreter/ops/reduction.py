"""Operators that combine many elements: MEAN, SUM, REDUCE_*, ARG_*, ADD_N and CUMSUM."""

import operator
from collections.abc import Callable
from functools import reduce
from math import prod

import numpy as np

from microtwin.interpreter.core import Node, Trait, configures, each, primitives
from microtwin.interpreter.core.fixed_point import INT32_MAX
from microtwin.interpreter.core.primitives import Expr, Primitive, Reduction, operand
from microtwin.interpreter.core.registry import Configure
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.interpreter.ops.common import checks, formulas, quirks
from microtwin.interpreter.ops.common.formulas import Unary, elements, is_scaled, make_map
from microtwin.interpreter.ops.common.requantization import output_requantization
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
    def along(listed: Array) -> primitives.Reduce:
        axes, shape, output = _axes(node, listed), node.input(0).shape, node.output
        node.require(
            prod(extent for axis, extent in enumerate(shape) if axis not in axes) == output.size,
            f"reducing the axes {list(axes)} of {list(shape)} "
            f"does not give the output's shape {list(output.shape)}",
        )
        return primitives.Reduce(operation, axes, initial, term, result.to(output.dtype))

    return _with_axes(node, along)


def _with_axes(node: Node, along: Callable[[Array], Primitive]) -> Primitive:
    """Configure along the listed axes. TFLM reads them afresh on each run, so they may be data."""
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
        return _reduce(node, "sum", 0, element, operand(0, np.float32) / count)
    total = operand(0, np.int64)
    if data.type in ("int32", "int64"):
        return _reduce(node, "sum", 0, element.to(np.int64), total / count)
    if not (is_scaled(data) or is_scaled(node.output)):
        message = "has no scale, without which TFLM gives only zeros"
        node.tflm_misbehaves("missing-scale", message, data, "Cast to float32 for plain arithmetic")
        return _reduce(node, "sum", 0, element.to(np.int64), (total / count).saturate(data.dtype))
    scale, zero_point = node.quantization(data)
    if node.arithmetic.reduces_in_float and data.type != "uint8":
        return _reduce(node, "sum", 0, element.to(np.int32), _rescaled_in_float(node, terms))
    factor, largest = scale / node.quantization(node.output)[0], quirks.largest_steps(data) * terms
    multiplier = quirks.checked_multiplier(node, factor, largest / count).divided(count)
    stage, initial = output_requantization(node, multiplier), -zero_point * terms
    if largest > INT32_MAX:
        result = formulas.requantize_wide(total, stage)
        return _reduce(node, "sum", initial, element.to(np.int64), result)
    result = operand(0, np.int32).requantize(stage, data.dtype)
    return _reduce(node, "sum", initial, element.to(np.int32), result)


def _rescaled_in_float(node: Node, terms: int) -> Expr:
    """Return a MEAN's or SUM's result from its total, as TFLM computed it before March 2023."""
    data, output, total = node.input(0), node.output, operand(0, np.int32)
    (scale, zero_point), (output_scale, output_zero) = map(node.quantization, (data, output))
    averages, count = node.operator.opcode == Op.MEAN, max(terms, 1)
    if averages and (scale, zero_point) == (output_scale, output_zero):
        return (total / count).to(output.dtype)
    factor = np.float32(scale) / np.float32(output_scale)
    value, bias = total.to(np.float32), np.float32(-zero_point) * factor
    value, bias = (value / count, bias) if averages else (value, bias * np.float32(terms))
    # GCC fuses this multiplication and addition on a core with an FPU, and so rounds once.
    steps = (value.to(np.float64) * float(factor) + float(bias)).to(np.float32)
    if averages:
        return formulas.round_and_saturate(steps, output_zero, output.dtype)
    return (formulas.round_to_int32(steps.clamp(-(2**30), 2**30)) + output_zero).to(output.dtype)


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
    if data.type in formulas.QUANTIZED_TYPES and affine(data) != affine(output):
        fix = "Give the output the quantisation of the input"
        message = "has another scale or zero point than the input"
        node.tflm_refuses("unequal-scales", message, output, fix)
        term, result = formulas.real_input(node), formulas.real_output(node, operand(0, np.float32))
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
        return _reduce(
            node,
            "product",
            1,
            formulas.real_input(node),
            formulas.real_output(node, operand(0, np.float32)),
        )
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
    checks.expect(node, data, data.size and data.shape, "with no axis to search")
    _set_shape(node)
    operation: Reduction = "argmax" if node.operator.opcode == Op.ARG_MAX else "argmin"
    return _reduce(node, operation, 0, elements(node)[0], operand(0, np.int64))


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
    scaling = formulas.input_scaling(node, data, _LEFT_SHIFT, 0.5)
    stage, limit = formulas.sum_requantization(node, 2 * scale / (output_scale * 2**_LEFT_SHIFT))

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
def configure_add_n(node: Node) -> primitives.Map:
    first, *others = node.inputs
    for tensor in others:
        fault = f"but the first input is {first.describe()}"
        checks.expect(node, tensor, tensor.shape == first.shape, fault)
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
    result = to_result(operand(0, term.dtype))
    settings = bool(options.exclusive), bool(options.reverse), term, result
    return _with_axes(node, lambda axes: primitives.CumulativeSum(_axes(node, axes)[0], *settings))
