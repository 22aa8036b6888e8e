"""UNIDIRECTIONAL_SEQUENCE_LSTM.

The gates (input, forget, cell, output) are stacked, so that a step is one weighted sum of the input
and one of the hidden state. TFLM has the plain form only. Coupled gates, peepholes, a projection
and layer normalisation follow LiteRT, for float data.
"""

from dataclasses import dataclass, replace

import numpy as np

from microtwin.interpreter.core.advice import FULL_INTEGER
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.ops.common import weight_quirks as quirks
from microtwin.interpreter.ops.common.hybrid import row_quantizer
from microtwin.interpreter.ops.common.output_stage import fused_activation
from microtwin.interpreter.ops.common.recurrence import limit_steps, state_variable
from microtwin.interpreter.ops.common.sum_configuration import (
    SumOperands,
    channel_quantization,
    configure_sum,
    read_sum_operands,
)
from microtwin.interpreter.ops.common.weighted_sum import MATRIX, WeightedSum
from microtwin.interpreter.ops.lstm_cells import (
    BIASES,
    CELL,
    FORGET_GATE,
    GATE_POWER,
    HIDDEN,
    INPUT_GATE,
    INPUT_WEIGHTS,
    NORMS,
    OUTPUT_GATE,
    PEEPHOLES,
    PROJECTION,
    RECURRENT_WEIGHTS,
    FloatCell,
    IntegerCell,
    configure_float_cell,
    configure_integer_cell,
)
from microtwin.schema import Activation, Array, Op, Quantization, Shape, is_per_channel

_TFLM_INPUTS = 24


def _row(data: str, weights: str, bias: str, cell: str) -> str:
    """Which of the optional inputs must go together is left to `_check_operands`."""
    gates, biases = [f"{weights}?", *[weights] * 3], [f"{bias}?", *[bias] * 3]
    peepholes, norms = [f"{weights if data == 'float32' else cell}?"] * 3, [f"{cell}?"] * 4
    inputs = [data, *gates, *gates, *peepholes, *biases, gates[0], biases[0], data, cell, *norms]
    return f"{', '.join(inputs)} -> {data}"


@dataclass(frozen=True, slots=True)
class Lstm:
    input: WeightedSum
    """The stacked gates' sums over the input, with their biases. Integers saturate to int16."""
    recurrent: WeightedSum
    """The same over the hidden state, with no bias."""
    cell: IntegerCell | FloatCell
    time_major: bool


@configures(
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
    types=[
        _row("float32", "float32", "float32", "float32"),
        _row("int8", "int8", "int32", "int16"),
        _row("int16", "int8", "int32|int64", "int16"),
        _row("float32", "int8|uint8", "float32", "float32"),  # It loads; see below.
    ],
    pure=False,
)
def configure_lstm(node: Node) -> Lstm:
    data, time_major = node.input(0, rank=3), bool(node.options.time_major)
    steps, batches = data.shape[:2] if time_major else data.shape[1::-1]
    cells, units = node.input(RECURRENT_WEIGHTS[OUTPUT_GATE], rank=2).shape
    hidden = state_variable(node, HIDDEN, (batches, units))
    cell = state_variable(node, CELL, (batches, cells))
    if hidden.shape[1:2] != (units,):
        message = f"is {hidden.describe()}, but TFLM takes its second axis for the {units} units"
        node.tflm_misbehaves(
            "lstm-state-shape", message, hidden, "Correct the shape", cause=Cause.SHAPE
        )
    gates = range(INPUT_GATE if node.optional_input(INPUT_WEIGHTS[0]) else FORGET_GATE, 4)
    _check_operands(node, gates, cells, units)
    limit_steps(node, steps)
    node.set_output_shape((*data.shape[:2], units))
    sums = steps * batches * len(gates) * cells
    node.graph.limits.enforce("arena_bytes", sums, "its number of gate values", node.location())
    node.multiply_adds = sums * (data.shape[2] + units)

    # With layer normalisation, the biases are added after it.
    biases = None if node.optional_input(NORMS[FORGET_GATE]) else BIASES
    quirks.report_narrow_bias(node, data, node.input(BIASES[FORGET_GATE]))
    from_input, from_hidden = (
        configure_sum(
            node,
            operands,
            row_quantizer(node),
            wide=data.type == "int16",
            scaling="versioned product",
            activation=Activation.NONE,
        )
        for operands in (
            _stacked(node, gates, 0, INPUT_WEIGHTS, biases),
            _stacked(node, gates, HIDDEN, RECURRENT_WEIGHTS, None),
        )
    )
    if fused_activation(node) != Activation.TANH:
        fix = "Convert the layer with unroll=True, or train it again with tanh"
        node.tflm_misbehaves(
            "lstm-activation", "has an activation other than tanh, which TFLM lacks", fix=fix
        )
    if data.type == "float32" and node.input(INPUT_WEIGHTS[-1]).type != "float32":
        message = "is hybrid (dynamic-range), and TFLM reads its 8-bit weights as float32"
        node.tflm_misbehaves("lstm-hybrid", message, fix=FULL_INTEGER, cause=Cause.HYBRID)
    if data.type == "float32":
        return Lstm(from_input, from_hidden, configure_float_cell(node, gates), time_major)
    return Lstm(from_input, from_hidden, configure_integer_cell(node, hidden, cell), time_major)


def _check_operands(node: Node, gates: range, cells: int, units: int) -> None:
    """Each optional part is there for all of its gates or for none."""
    data, has = node.input(0), node.optional_input
    shapes: dict[int, Shape] = {}
    for gate in gates:
        shapes[INPUT_WEIGHTS[gate]] = (cells, data.shape[2])
        shapes[RECURRENT_WEIGHTS[gate]] = (cells, units)
        shapes[BIASES[gate]] = (cells,)
    variants: dict[str, dict[int, Shape]] = {
        "peepholes": dict.fromkeys(PEEPHOLES[gates.start :], (cells,)),
        "layer normalisation": dict.fromkeys(NORMS[gates.start :], (cells,)),
        "a projection": {PROJECTION: (units, cells)},
    }
    used = [name for name, parts in variants.items() if any(map(has, parts))]
    for name in used:
        shapes |= variants[name]
    for position, shape in shapes.items():
        tensor = node.input(position)
        message = f"is {tensor.describe()}, but must be {list(shape)}"
        node.require(tensor.shape == shape, message, tensor)
    node.require(has(PROJECTION) or cells == units, f"has {cells} cells for {units} outputs")
    used += ["no input gate"] * gates.start
    if used:
        message, fix = f"has {' and '.join(used)}", "Use a plain LSTM layer"
        if data.type != "float32":
            message += ", which TFLM lacks and microtwin has for float32 only"
            raise node.error(message, fix=fix, cause=Cause.OPTIONS)
        node.tflm_refuses("lstm-variant", f"{message}, which TFLM lacks", fix=fix)
    elif len(node.operator.inputs) != _TFLM_INPUTS:
        message = f"has {len(node.operator.inputs)} inputs, but TFLM needs {_TFLM_INPUTS}"
        node.tflm_refuses("lstm-inputs", message, fix="Convert the model with a current converter")


def _stacked(
    node: Node, gates: range, data: int, weights: tuple[int, ...], biases: tuple[int, ...] | None
) -> SumOperands:
    parts = [
        read_sum_operands(node, 0, data, weights[g], biases[g] if biases else None) for g in gates
    ]
    first = parts[0]
    alike = all(part.weights.type == first.weights.type for part in parts)
    node.require(alike, "has gates whose weights differ in type")
    rows = len(parts) * first.channels
    stacked = replace(first.weights, shape=(rows, first.weights.shape[1]))
    if stacked.type != "float32":
        stacked = replace(stacked, quantization=_stacked_quantization(node, parts))
    output = first.output
    if first.is_integer:
        gate_scale = Quantization(np.array([2.0**GATE_POWER], np.float32), np.zeros(1, np.int64))
        output = replace(output, type="int16", quantization=gate_scale)
    return replace(
        first,
        weights=stacked,
        output=output,
        weight_values=_joined([part.weight_values for part in parts]),
        bias_values=_joined([part.bias_values for part in parts]),
    )


def _stacked_quantization(node: Node, parts: list[SumOperands]) -> Quantization:
    scales, zero_points = [], []
    for part in parts:
        if part.is_integer:
            quirks.report_asymmetric_weights(node, part.weights)
            if is_per_channel(part.weights):
                message = "has a scale per channel, for which TFLM's LSTM computes garbage"
                node.tflm_misbehaves("lstm-per-channel", message, part.weights, quirks.PER_TENSOR)
        scale, zero_point = channel_quantization(node, part.weights, 0)
        scales.append(np.broadcast_to(scale, part.channels))
        zero_points.append(np.broadcast_to(zero_point, part.channels))
    return Quantization(np.concatenate(scales), np.concatenate(zero_points))


def _joined(parts: list[Array | None]) -> Array | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


@executes(Op.UNIDIRECTIONAL_SEQUENCE_LSTM)
def lstm(op: Lstm, io: Operands) -> None:
    data, output = (x if op.time_major else x.swapaxes(0, 1) for x in (io.inputs[0], io.output))
    hidden = io.inputs[HIDDEN].reshape(output.shape[1:])
    recurrent = _late_operands(op.recurrent, io, RECURRENT_WEIGHTS)
    operands = _late_operands(op.input, io, INPUT_WEIGHTS, BIASES)
    for step, from_input in enumerate(op.input.compute(MATRIX, data, operands)):
        op.cell.step(from_input, op.recurrent.compute(MATRIX, hidden, recurrent), io)
        output[step] = hidden


def _late_operands(total: WeightedSum, io: Operands, *groups: tuple[int, ...]) -> list[Array]:
    """The stacked operands, if the graph computes any of them at run time."""
    if total.weights is not None and total.bias is not None:
        return []
    first = 0 if io.inputs[INPUT_WEIGHTS[0]].size else 1
    return [np.concatenate([io.inputs[p] for p in group[first:]]) for group in groups]
