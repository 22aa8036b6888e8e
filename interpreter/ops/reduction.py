"""Operators that collapse axes: MEAN, SUM, REDUCE_* and ARG_*."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from microtwin.interpreter.core.fixed_point import truncating_divide
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import Configure
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import QUANTIZED_TYPES, is_quantized
from microtwin.interpreter.ops.common.axes import Axes, configure_axes
from microtwin.interpreter.ops.common.elementwise import (
    Unary,
    computes,
    sum_in_order,
    through_reals,
)
from microtwin.interpreter.ops.common.movement import affine
from microtwin.interpreter.ops.common.output_stage import OutputStage, output_stage
from microtwin.interpreter.ops.common.scale_quirks import checked_multiplier, largest_steps
from microtwin.schema import Array, Op, Shape

_FLOAT_MEAN_AXES = 4


@dataclass(frozen=True, slots=True, eq=False)
class Reduction:
    axes: Axes
    combine: Unary
    """From [outputs, inputs of each] to the outputs."""
    stage: OutputStage | None = None
    """For a quantised MEAN or SUM, whose `combine` adds up the inputs less their zero point."""

    def execute(self, io: Operands) -> None:
        data, output, axes = io.inputs[0], io.output, self.axes.resolve(io)
        kept = [axis for axis in range(data.ndim) if axis not in axes]
        if prod(data.shape[axis] for axis in kept) != output.size:
            raise io.node.failure(
                f"reducing the axes {list(axes)} of {list(data.shape)} "
                f"does not give the output's shape {list(output.shape)}"
            )
        if not output.size:
            return
        result = self.combine(data.transpose(*kept, *axes).reshape(output.size, -1))
        if self.stage:
            self.stage.store(result, output)
        else:
            output[...] = result.reshape(output.shape)


def _reducer(
    *opcodes: int, types: str = "", extra: str = "", traits: Trait = Trait.NONE
) -> Callable[[Configure], Configure]:
    return computes(
        *opcodes,
        types=each("T, int32 -> T", types),
        extra_types=[*each("T, int32|int64 -> T", extra), *each("T, int64 -> T", types)],
        traits=Trait.REDUCES | traits,
        roles=Roles(),
    )


def _configure_shape(node: Node, keep_dims: bool) -> Axes:
    axes, shape = configure_axes(node), node.input(0).shape
    if axes.known is not None:
        kept: Shape = tuple(1 if i in axes.known else extent for i, extent in enumerate(shape))
        dropped = tuple(extent for i, extent in enumerate(shape) if i not in axes.known)
        if node.output.shape != kept:  # TFLM goes by the output's shape, whatever the option says.
            node.set_output_shape(kept if keep_dims else dropped)
    return axes


def _configure_reducer(node: Node) -> Axes:
    axes = _configure_shape(node, bool(node.options.keep_dims))
    for tensor in filter(is_quantized, (node.input(0), node.output)):
        node.quantization(tensor)  # Refuses a scale per channel.
    return axes


@_reducer(Op.MEAN, Op.SUM, types="float32 int8 int16", extra="uint8 int32 int64")
def configure_sum(node: Node) -> Reduction:
    axes, data = _configure_reducer(node), node.input(0)
    averages = node.operator.opcode == Op.MEAN
    count = max(data.size // max(node.output.size, 1), 1) if averages else 1
    if data.type == "float32":
        if averages and node.input(1).size > _FLOAT_MEAN_AXES:
            node.tflm_misbehaves(
                "float-mean-axes",
                "lists over 4 axes, which overruns TFLM's stack",
                node.input(1),
                "Average in two steps",
                doubt="it depends on what the compiler put there",
            )
        return Reduction(axes, lambda rows: sum_in_order(rows) / count)

    def whole(rows: Array) -> Array:
        return truncating_divide(rows.sum(1, np.int64), count)

    if data.type in ("int32", "int64"):
        return Reduction(axes, whole)
    if not (is_quantized(data) or is_quantized(node.output)):
        message = "has no scale, without which TFLM gives only zeros"
        node.tflm_misbehaves("missing-scale", message, data, "Cast to float32 for plain arithmetic")
        low, high = np.iinfo(data.dtype).min, np.iinfo(data.dtype).max
        return Reduction(axes, lambda rows: whole(rows).clip(low, high))
    scale, zero_point = node.quantization(data)
    factor, terms = scale / node.quantization(node.output)[0], data.size / max(node.output.size, 1)
    multiplier = checked_multiplier(node, factor, largest_steps(data) * terms / count)
    stage = output_stage(node, multiplier.divided(count))
    return Reduction(axes, lambda rows: rows.sum(1, np.int64) - zero_point * rows.shape[1], stage)


@_reducer(
    Op.REDUCE_MAX,
    Op.REDUCE_MIN,
    types="float32 int8",
    extra="uint8 int16 int32 int64",
    traits=Trait.KEEPS_SCALE,
)
def configure_extremum(node: Node) -> Reduction:
    axes, data, output = _configure_reducer(node), node.input(0), node.output
    extremum = partial(_extremum, node.operator.opcode == Op.REDUCE_MAX)
    if data.type in QUANTIZED_TYPES and affine(data) != affine(output):
        fix = "Give the output the quantisation of the input"
        node.tflm_refuses(
            "unequal-scales", "has another scale or zero point than the input", output, fix
        )
        return Reduction(axes, through_reals(node, extremum).function)
    return Reduction(axes, extremum)


def _extremum(largest: bool, rows: Array) -> Array:
    """As in TFLM, NaN is passed over and the search starts from the type's finite bound."""
    bounds = np.finfo(rows.dtype) if rows.dtype.kind == "f" else np.iinfo(rows.dtype)
    operation, start = (np.fmax, bounds.min) if largest else (np.fmin, bounds.max)
    return np.asarray(operation.reduce(rows, axis=1, initial=start))


@_reducer(Op.REDUCE_PROD, extra="float32 int8 int16 int32 int64")
def configure_product(node: Node) -> Reduction:
    """Quantised values go through float32, as in onert-micro."""
    product = through_reals(node, lambda rows: rows.prod(1, rows.dtype)).function
    return Reduction(_configure_reducer(node), product)


@_reducer(Op.REDUCE_ALL, types="bool")
@_reducer(Op.REDUCE_ANY, extra="bool")
def configure_logical(node: Node) -> Reduction:
    combine = np.all if node.operator.opcode == Op.REDUCE_ALL else np.any
    return Reduction(_configure_reducer(node), lambda rows: np.asarray(combine(rows, axis=1)))


@computes(
    Op.ARG_MAX,
    Op.ARG_MIN,
    types=each("T, int32 -> int32", "float32 int8"),
    extra_types=["float32|int8|uint8|int16|int32|bool, int32|int64 -> int32|int64"],
    traits=Trait.REDUCES,
    roles=Roles(),
)
def configure_position(node: Node) -> Reduction:
    """The output tensor's type decides; real files have options that contradict it."""
    data, axis = node.inputs
    node.require(axis.size == 1, f"lists {axis.size} axes, but needs one", axis)
    node.require(data.size and data.shape, f"is {data.describe()}, with no axis to search", data)
    largest = node.operator.opcode == Op.ARG_MAX
    return Reduction(_configure_shape(node, keep_dims=False), partial(_position, largest))


def _position(largest: bool, rows: Array) -> Array:
    """The first of equals. NaN is passed over, and a row of nothing else gives 0."""
    best = (np.fmax if largest else np.fmin).reduce(rows, axis=1, keepdims=True)
    return np.asarray(np.argmax(rows == best, axis=1))
