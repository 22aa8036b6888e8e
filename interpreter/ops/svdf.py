"""SVDF: each filter keeps its latest responses to the input, and weighs them over time."""

from dataclasses import dataclass, replace

import numpy as np

from microtwin.interpreter.core.advice import OWN_LAYER
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.ops.common import weight_quirks as quirks
from microtwin.interpreter.ops.common.hybrid import row_quantizer
from microtwin.interpreter.ops.common.output_stage import output_stage
from microtwin.interpreter.ops.common.recurrence import (
    FLOAT_ACTIVATIONS,
    float_activation,
    state_variable,
)
from microtwin.interpreter.ops.common.sum_configuration import (
    SumOperands,
    configure_sum,
    read_sum_operands,
)
from microtwin.interpreter.ops.common.weighted_sum import MATRIX, WeightedSum
from microtwin.schema import Activation, Array, Op, Tensor

_FEATURE, _TIME, _BIAS, STATE = 1, 2, 3, 4
_BIAS_SCALE_TOLERANCE = 1e-5


@dataclass(frozen=True, slots=True)
class Svdf:
    feature: WeightedSum
    """From the input to one new entry for each filter, still without the state's zero point."""
    time: WeightedSum
    """From the state to the output. Its weights are [units, rank * memory]."""
    units: int
    memory: int
    activation: int
    """For float32 only."""

    def arrange(self, weights: Array) -> Array:
        return weights

    def multiply(self, data: Array, weights: Array) -> Array:
        return np.asarray(np.einsum("buk,uk->bu", data, weights))


@configures(
    Op.SVDF,
    types=[
        "float32, float32, float32, float32?, float32 -> float32",
        "int8, int8, int16, int32?, int16 -> int8",
        "int8, int8, int8, int32?, int8 -> int8",
    ],
    extra_types=["float32, int8|uint8, int8|uint8, float32?, float32 -> float32"],
    pure=False,
)
def configure_svdf(node: Node) -> Svdf:
    data, feature, time = (node.input(position, rank=2) for position in (0, _FEATURE, _TIME))
    (batches, depth), (filters, memory), rank = data.shape, time.shape, node.options.rank
    message = f"has the rank {rank}, which must divide its {filters} filters"
    node.require(rank > 0 and filters % rank == 0 and time.size, message)
    message = f"is {feature.describe()}, but must be [{filters}, {depth}]"
    node.require(feature.shape == (filters, depth), message, feature)
    state = state_variable(node, STATE, (batches, filters * memory))
    units = filters // rank
    for tensor, shape in ((state, (batches, filters * memory)), (node.output, (batches, units))):
        if tensor.shape != shape:
            message = f"is {tensor.describe()}, but TFLM needs {list(shape)}"
            node.tflm_refuses("svdf-shape", message, tensor, "Correct the shape", cause=Cause.SHAPE)
    node.set_output_shape((batches, units))
    node.multiply_adds = batches * (feature.size + time.size)

    first = replace(read_sum_operands(node, 0, weights=_FEATURE, bias=None), output=state)
    second = _time_operands(node, state, units)
    if second.bias is None:
        message = "has no bias, on which TFLM crashes"
        node.tflm_misbehaves("svdf-no-bias", message, fix=quirks.ZERO_BIAS)
    if first.is_integer:
        first, second = (_as_tflm_reads(node, operands) for operands in (first, second))
    # The state is never quantised on the fly: a hybrid model's time weights become floats.
    feature_sum, time_sum = (
        configure_sum(
            node, operands, quantizer, scaling="versioned quotient", activation=Activation.NONE
        )
        for operands, quantizer in ((first, row_quantizer(node)), (second, None))
    )
    if not first.is_integer:
        return Svdf(feature_sum, time_sum, units, memory, float_activation(node))
    _check_integer_form(node, second, time_sum)
    feature_sum = replace(feature_sum, stage=replace(feature_sum.stage, zero_point=0))
    return Svdf(feature_sum, time_sum, units, memory, Activation.NONE)


def _time_operands(node: Node, state: Tensor, units: int) -> SumOperands:
    """The filters of one unit are adjacent, so their weights make one row."""
    weights, values, bias = node.input(_TIME), node.known(_TIME), node.optional_input(_BIAS)
    if bias is not None:
        node.require(bias.size == units, f"has {bias.size} values for {units} units", bias)
    shape = (units, weights.size // units)
    values = None if values is None else values.reshape(shape)
    weights = replace(weights, shape=shape)
    return SumOperands(state, weights, bias, node.output, 0, values, node.known(_BIAS))


def _as_tflm_reads(node: Node, operands: SumOperands) -> SumOperands:
    weights = quirks.ignore_zero_point(node, quirks.first_scale_only(node, operands.weights))
    return replace(operands, weights=weights)


def _check_integer_form(node: Node, operands: SumOperands, total: WeightedSum) -> None:
    wanted = output_stage(node)
    if (wanted.low, wanted.high) != (total.stage.low, total.stage.high):
        message = "has a fused activation, which TFLM's int8 kernel, like microtwin, ignores"
        node.tflm_misbehaves("svdf-activation", message, fix=OWN_LAYER, reproduced=True)
    if quirks.has_zero_point(operands.data):
        node.tflm_misbehaves(
            "svdf-state-zero-point",
            "has a zero point, which TFLM adds after clamping, so that an entry can wrap",
            operands.data,
            quirks.SYMMETRIC,
            doubt="only an entry beyond the state's range does",
            reproduced=True,
        )
    if operands.bias is not None and operands.weights.quantization is not None:
        found = quirks.bias_scale(operands.bias)
        expected = node.quantization(operands.data)[0] * operands.weights.quantization.scale
        if not abs(found - expected) < _BIAS_SCALE_TOLERANCE:
            message = f"has the scale {found:g}, but TFLM needs state times weights, {expected:g}"
            node.tflm_refuses(
                "bias-scale", message, operands.bias, "Quantise the bias with that scale"
            )


@executes(Op.SVDF)
def svdf(op: Svdf, io: Operands) -> None:
    data, feature, time, bias, state = io.inputs[:5]
    newest = op.feature.compute(MATRIX, data, [feature])
    history = state.reshape(-1, op.memory)
    history[:, :-1] = history[:, 1:]
    history[:, -1] = newest.reshape(-1) + op.time.input_zero_point
    by_unit = state.reshape(len(data), op.units, -1)
    op.time.compute(op, by_unit, [time.reshape(op.units, -1), bias], io.output)
    if op.activation != Activation.NONE:
        io.output[...] = FLOAT_ACTIVATIONS[op.activation](io.output)
