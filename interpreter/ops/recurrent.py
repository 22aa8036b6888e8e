"""UNIDIRECTIONAL_SEQUENCE_LSTM, SVDF, and Circle's GRU.

TFLM has the plain LSTM only. Coupled gates, peepholes, a projection and layer normalisation follow
LiteRT, for float data.
"""

from dataclasses import replace
from functools import cache, partial
from math import inf, prod

import numpy as np

from microtwin.interpreter.core import Cause, Node, advice, configures, primitives
from microtwin.interpreter.core.fixed_point import INT16_MAX, INT16_MIN, round_half_away
from microtwin.interpreter.core.primitives import Expr, Lstm, Svdf, WeightedSum, operand
from microtwin.interpreter.ops.common import checks, fixed_math, quirks, weighted
from microtwin.interpreter.ops.common.requantization import fused_activation, output_requantization
from microtwin.interpreter.ops.common.weighted import SumOperands, configure_sum, read_sum_operands
from microtwin.schema import Activation, Array, Op, Quantization, Shape, Tensor, is_per_channel

_X = operand(0, np.float32)
_LOGISTIC = 1 / (1 + (-_X).apply("exp"))
_ACTIVATIONS: dict[int, Expr] = {
    Activation.NONE: _X,
    Activation.RELU: _X.maximum(0),
    Activation.RELU_N1_TO_1: _X.clamp(-1, 1),
    Activation.RELU6: _X.clamp(0, 6),
    Activation.TANH: _X.apply("tanh"),
    Activation.SIGN_BIT: ((_X < 0) | (1 / _X < 0)).to(np.float32),
}
_TFLM_INPUTS = 24
_GATE_POWER = -12
"""An integer gate's sum is Q3.12, and its activation Q0.15."""
_ACTIVATED_SCALE = 2.0**-15
_CELL_POWERS = range(-30, 3)
_CELL_SCALE_TOLERANCE = 0.01
_BIAS_SCALE_TOLERANCE = 1e-5
_CORRECT = "Correct the shape"

_inner_sum = partial(configure_sum, activation=Activation.NONE)
"""Configures a sum within a layer, to which the layer's activation does not apply."""


def _float_activation(node: Node) -> Expr:
    activation = fused_activation(node)
    node.require(activation in _ACTIVATIONS, f"has the unknown activation {activation}")
    return _ACTIVATIONS[activation]


def _state_variable(node: Node, position: int, shape: Shape) -> Tensor:
    state = node.input(position)
    node.require(state.is_variable, "holds state, so it must be a variable", state)
    checks.expect(node, state, state.size == prod(shape), f"but the state must be {list(shape)}")
    return state


def _row(data: str, weights: str, bias: str, cell: str) -> str:
    """Return a row of types. `_check_operands` decides which optional inputs go together."""
    gates, biases = [f"{weights}?", *[weights] * 3], [f"{bias}?", *[bias] * 3]
    peepholes, norms = [f"{weights if data == 'float32' else cell}?"] * 3, [f"{cell}?"] * 4
    inputs = [data, *gates, *gates, *peepholes, *biases, gates[0], biases[0], data, cell, *norms]
    return f"{', '.join(inputs)} -> {data}"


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
    cells, units = node.input(Lstm.RECURRENT_WEIGHTS[Lstm.OUTPUT_GATE], rank=2).shape
    hidden = _state_variable(node, Lstm.HIDDEN, (batches, units))
    cell = _state_variable(node, Lstm.CELL, (batches, cells))
    if hidden.shape[1:2] != (units,):
        message = f"is {hidden.describe()}, but TFLM takes its second axis for the {units} units"
        node.tflm_misbehaves("lstm-state-shape", message, hidden, _CORRECT, cause=Cause.SHAPE)
    first_gate = Lstm.INPUT_GATE if node.optional_input(Lstm.INPUT_WEIGHTS[0]) else Lstm.FORGET_GATE
    gates = range(first_gate, 4)
    _check_operands(node, gates, cells, units)
    checks.enforce(node, "iterations", steps, "its number of time steps")
    node.set_output_shape((*data.shape[:2], units))
    sums = steps * batches * len(gates) * cells
    checks.enforce(node, "arena_bytes", sums, "its number of gate values")
    node.multiply_adds = sums * (data.shape[2] + units)

    # With layer normalisation, the biases are added after it.
    biases = None if node.optional_input(Lstm.NORMS[Lstm.FORGET_GATE]) else Lstm.BIASES
    quirks.report_narrow_bias(node, data, node.input(Lstm.BIASES[Lstm.FORGET_GATE]))
    from_input = _stacked(node, gates, 0, Lstm.INPUT_WEIGHTS, biases)
    from_hidden = _stacked(node, gates, Lstm.HIDDEN, Lstm.RECURRENT_WEIGHTS, None)
    if fused_activation(node) != Activation.TANH:
        message = "has an activation other than tanh, which TFLM lacks"
        fix = "Convert the layer with unroll=True, or train it again with tanh"
        node.tflm_misbehaves("lstm-activation", message, fix=fix)
    if data.type == "float32" and node.input(Lstm.INPUT_WEIGHTS[-1]).type != "float32":
        message = "is hybrid (dynamic-range), and TFLM reads its 8-bit weights as float32"
        node.tflm_misbehaves("lstm-hybrid", message, fix=advice.FULL_INTEGER, cause=Cause.HYBRID)
    if data.type == "float32":
        return Lstm(from_input, from_hidden, _configure_float_cell(node, gates), time_major)
    return Lstm(from_input, from_hidden, _configure_integer_cell(node, hidden, cell), time_major)


def _check_operands(node: Node, gates: range, cells: int, units: int) -> None:
    """Check that each optional part is there for all of its gates or for none."""
    data, has = node.input(0), node.optional_input
    shapes: dict[int, Shape] = {}
    for gate in gates:
        shapes[Lstm.INPUT_WEIGHTS[gate]] = (cells, data.shape[2])
        shapes[Lstm.RECURRENT_WEIGHTS[gate]] = (cells, units)
        shapes[Lstm.BIASES[gate]] = (cells,)
    variants: dict[str, dict[int, Shape]] = {
        "peepholes": dict.fromkeys(Lstm.PEEPHOLES[gates.start :], (cells,)),
        "layer normalisation": dict.fromkeys(Lstm.NORMS[gates.start :], (cells,)),
        "a projection": {Lstm.PROJECTION: (units, cells)},
    }
    used = [name for name, parts in variants.items() if any(map(has, parts))]
    for name in used:
        shapes |= variants[name]
    for position, shape in shapes.items():
        checks.expect_shape(node, node.input(position), shape)
    node.require(has(Lstm.PROJECTION) or cells == units, f"has {cells} cells for {units} outputs")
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
) -> WeightedSum:
    """Return one sum for all gates, from the inputs at these positions."""
    parts = [
        read_sum_operands(node, 0, data, weights[g], biases[g] if biases else None) for g in gates
    ]
    first = parts[0]
    alike = all(part.weights.type == first.weights.type for part in parts)
    node.require(alike, "has gates whose weights differ in type")
    found = None if first.weights.type == "float32" else _stacked_quantization(node, parts)
    shape = len(parts) * first.channels, first.weights.shape[1]
    stacked = replace(first, weights=replace(first.weights, shape=shape, quantization=found))
    stacked.weight_values = _joined([part.weight_values for part in parts])
    stacked.bias_values = _joined([part.bias_values for part in parts])
    if first.is_integer:
        gate_scale = Quantization(np.array([2.0**_GATE_POWER], np.float32), np.zeros(1, np.int64))
        stacked.output = replace(first.output, type="int16", quantization=gate_scale)
    wide, quantizer = node.input(0).type == "int16", weighted.row_quantizer(node)
    return _inner_sum(node, stacked, quantizer, wide=wide, scaling="versioned product")


def _stacked_quantization(node: Node, parts: list[SumOperands]) -> Quantization:
    scales, zero_points = [], []
    for part in parts:
        if part.is_integer:
            quirks.report_asymmetric_weights(node, part.weights)
            if is_per_channel(part.weights):
                message = "has a scale per channel, for which TFLM's LSTM computes garbage"
                node.tflm_misbehaves("lstm-per-channel", message, part.weights, quirks.PER_TENSOR)
        scale, zero_point = weighted.channel_quantization(node, part.weights, 0)
        scales.append(np.broadcast_to(scale, part.channels))
        zero_points.append(np.broadcast_to(zero_point, part.channels))
    return Quantization(np.concatenate(scales), np.concatenate(zero_points))


def _joined(parts: list[Array | None]) -> Array | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


@cache
def _int16_logistic() -> Expr:
    return fixed_math.logistic_int16(operand(0, np.int16).to(np.int32) * 3).to(np.int16)


@cache
def _int16_tanh(power: int) -> Expr:
    """Return the tanh of units of 2^power. Bits below Q3.12 are rounded off, ties upward."""
    left, right = max(power - _GATE_POWER, 0), max(_GATE_POWER - power, 0)
    arguments = (operand(0, np.int16).to(np.int64) * (3 << left) + (1 << right >> 1)) >> right
    return fixed_math.tanh_int16(arguments).to(np.int16)


def _configure_float_cell(node: Node, gates: range) -> primitives.FloatCell:
    peepholes, peeping = {}, (Lstm.INPUT_GATE, Lstm.FORGET_GATE, Lstm.OUTPUT_GATE)
    for gate, position in zip(peeping, Lstm.PEEPHOLES, strict=True):
        if gate in gates and (weights := node.optional_input(position)):
            scale = 1.0 if weights.type == "float32" else node.quantization(weights)[0]
            peepholes[gate] = position, scale
    projection = None
    if node.optional_input(Lstm.PROJECTION):
        operands = read_sum_operands(node, 0, Lstm.CELL, Lstm.PROJECTION, Lstm.PROJECTION_BIAS)
        projection = _inner_sum(node, operands, weighted.row_quantizer(node))
        node.multiply_adds += node.output.size * operands.weights.shape[1]
    return primitives.FloatCell(
        gate=_LOGISTIC,
        activation=_float_activation(node),
        clip=node.options.cell_clip if node.options.cell_clip > 0 else inf,
        coupled=Lstm.INPUT_GATE not in gates,
        peepholes=peepholes,
        normalized=node.optional_input(Lstm.NORMS[Lstm.FORGET_GATE]) is not None,
        projection=projection,
        projection_clip=node.options.proj_clip if node.options.proj_clip > 0 else inf,
    )


def _configure_integer_cell(node: Node, hidden: Tensor, cell: Tensor) -> primitives.IntegerCell:
    """Return the cell. The output gets the hidden state's integers, whatever its own scale."""
    scale, clip = node.quantization(cell)[0], node.options.cell_clip
    power = int(round_half_away(np.log(np.float32(scale)) * (1 / np.log(np.float32(2)))))
    node.require(power in _CELL_POWERS, f"has the scale {scale:g}, unusable for a cell", cell)
    if abs(scale / 2.0**power - 1) > _CELL_SCALE_TOLERANCE:
        message = f"has the scale {scale:g}, which TFLM's last tanh takes for {2.0**power:g}"
        fix = "Give the cell a power of two as its scale"
        node.tflm_misbehaves("lstm-cell-scale", message, cell, fix, reproduced=True)
    quirks.report_assumed_scale(node, node.quantization(hidden))
    high = int(min(clip / scale, INT16_MAX)) if clip > 0 else INT16_MAX
    factor = _ACTIVATED_SCALE**2 / node.quantization(hidden)[0]
    to_hidden = quirks.checked_multiplier(node, factor, 2**30)
    return primitives.IntegerCell(
        gate=_int16_logistic(),
        candidate=_int16_tanh(_GATE_POWER),
        squash=_int16_tanh(power),
        forget=node.arithmetic.multiplier(_ACTIVATED_SCALE),
        admit=node.arithmetic.multiplier(_ACTIVATED_SCALE**2 / scale),
        low=-high if clip > 0 else INT16_MIN,
        high=high,
        hidden=output_requantization(node, to_hidden, Activation.NONE, hidden),
    )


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
    data, feature, time = (node.input(at, rank=2) for at in (0, Svdf.FEATURE, Svdf.TIME))
    (batches, depth), (filters, memory), rank = data.shape, time.shape, node.options.rank
    message = f"has the rank {rank}, which must divide its {filters} filters"
    node.require(rank > 0 and filters % rank == 0 and time.size, message)
    checks.expect_shape(node, feature, (filters, depth))
    state = _state_variable(node, Svdf.STATE, (batches, filters * memory))
    units = filters // rank
    for tensor, shape in ((state, (batches, filters * memory)), (node.output, (batches, units))):
        if tensor.shape != shape:
            message = f"is {tensor.describe()}, but TFLM needs {list(shape)}"
            node.tflm_refuses("svdf-shape", message, tensor, _CORRECT, cause=Cause.SHAPE)
    node.set_output_shape((batches, units))
    node.multiply_adds = batches * (feature.size + time.size)

    first = replace(read_sum_operands(node, 0, weights=Svdf.FEATURE, bias=None), output=state)
    second = _time_operands(node, state, units)
    if second.bias is None:
        message = "has no bias, on which TFLM crashes"
        node.tflm_misbehaves("svdf-no-bias", message, fix=quirks.ZERO_BIAS)
    for part in (first, second) if first.is_integer else ():
        part.weights = quirks.ignore_zero_point(node, quirks.first_scale_only(node, part.weights))
    quantizer = weighted.row_quantizer(node)
    feature_sum = _inner_sum(node, first, quantizer, scaling="versioned quotient")
    # The state is never quantised on the fly: a hybrid model's time weights become floats.
    time_sum = _inner_sum(node, second, None, scaling="versioned quotient")
    if first.is_integer:
        _check_integer_form(node, second, time_sum)
        return Svdf(weighted.without_output_zero_point(feature_sum), time_sum, units, memory, None)
    activation = _float_activation(node)
    return Svdf(feature_sum, time_sum, units, memory, None if activation is _X else activation)


def _time_operands(node: Node, state: Tensor, units: int) -> SumOperands:
    """Return the time sum's operands. A unit's filters are adjacent, and make one row."""
    weights, values = node.input(Svdf.TIME), node.known(Svdf.TIME)
    bias = node.optional_input(Svdf.BIAS)
    if bias is not None:
        node.require(bias.size == units, f"has {bias.size} values for {units} units", bias)
    shape = (units, weights.size // units)
    values = None if values is None else values.reshape(shape)
    weights = replace(weights, shape=shape)
    return SumOperands(state, weights, bias, node.output, 0, values, node.known(Svdf.BIAS))


def _check_integer_form(node: Node, operands: SumOperands, total: WeightedSum) -> None:
    wanted = output_requantization(node)
    if (wanted.low, wanted.high) != (total.requantization.low, total.requantization.high):
        message = "has a fused activation, which TFLM's int8 kernel, like microtwin, ignores"
        node.tflm_misbehaves("svdf-activation", message, fix=advice.OWN_LAYER, reproduced=True)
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
        product = node.quantization(operands.data)[0] * operands.weights.quantization.scale
        quirks.report_bias_scale(node, operands.bias, "state", product, _BIAS_SCALE_TOLERANCE)


@configures(
    Op.GRU, extra_types=["float32, float32, float32?, float32, float32?, float32 -> float32"]
)
def configure_gru(node: Node) -> primitives.Gru:
    data, initial = node.input(0, rank=3), node.input(5)
    units, depth = node.input(3, rank=2).shape[1], data.shape[2]
    node.require(data.size and units, "is empty")
    checks.expect_shape(node, node.input(1), (3 * units, depth))
    checks.expect_shape(node, node.input(3), (3 * units, units))
    # onert-micro ignores the options, so files exist whose options contradict their shapes.
    fitting = [axis for axis in (1, 0) if data.shape[axis] * units == initial.size]
    checks.expect(node, initial, fitting, f"which does not fit {units} units and {data.describe()}")
    time_major = fitting == [1] or (len(fitting) == 2 and bool(node.options.time_major))
    steps, batches = data.shape[:2] if time_major else data.shape[1::-1]
    checks.enforce(node, "iterations", steps, "its number of time steps")
    sequences = bool(node.options.return_sequences) and node.output.size != initial.size
    last = node.output.shape if node.output.size == initial.size else (batches, units)
    node.set_output_shape((*data.shape[:2], units) if sequences else last)
    node.multiply_adds = steps * batches * 3 * units * (depth + units)
    from_input = _inner_sum(node, read_sum_operands(node, 0, data=0, weights=1, bias=2), None)
    from_hidden = _inner_sum(node, read_sum_operands(node, 0, data=5, weights=3, bias=4), None)
    tanh = _ACTIVATIONS[Activation.TANH]
    return primitives.Gru(from_input, from_hidden, _LOGISTIC, tanh, time_major, sequences)
