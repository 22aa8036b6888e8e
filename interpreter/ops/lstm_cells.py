"""One time step of an LSTM, from the sums of its gates to its new state."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from microtwin.interpreter.core.fixed_point import (
    INT16_MAX,
    INT16_MIN,
    Multiplier,
    logistic_int16,
    round_half_away,
    tanh_int16,
)
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.ops.common.hybrid import row_quantizer
from microtwin.interpreter.ops.common.output_stage import OutputStage, output_stage
from microtwin.interpreter.ops.common.recurrence import FLOAT_ACTIVATIONS, float_activation, sigmoid
from microtwin.interpreter.ops.common.scale_quirks import checked_multiplier, report_assumed_scale
from microtwin.interpreter.ops.common.sum_configuration import configure_sum, read_sum_operands
from microtwin.interpreter.ops.common.weighted_sum import MATRIX, WeightedSum
from microtwin.schema import Activation, Array, Tensor

# Positions among the inputs. Each group starts with the input gate's.
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES = (1, 2, 3, 4), (5, 6, 7, 8), (12, 13, 14, 15)
PEEPHOLES, NORMS = (9, 10, 11), (20, 21, 22, 23)
PROJECTION, PROJECTION_BIAS, HIDDEN, CELL = 16, 17, 18, 19
INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(4)

GATE_POWER = -12
"""An integer gate's sum is Q3.12, and its activation Q0.15."""
_ACTIVATED_SCALE = 2.0**-15
_CELL_POWERS = range(-30, 3)
_CELL_SCALE_TOLERANCE = 0.01
_NORM_EPSILON = 1e-8


# Each table is indexed by an int16 value, so its negative half comes last.


def _every_int16() -> Array:
    return np.arange(2**16).astype(np.int16).astype(np.int64)


@cache
def gate_table() -> Array:
    """From Q3.12 to the Q0.15 logistic."""
    return logistic_int16(3 * _every_int16())


@cache
def tanh_table(power: int) -> Array:
    """From units of 2^power to the Q0.15 tanh. Bits below Q3.12 are rounded off, ties upward."""
    left, right = max(power - GATE_POWER, 0), max(GATE_POWER - power, 0)
    return tanh_int16(((3 * _every_int16() << left) + (1 << right >> 1)) >> right)


@dataclass(frozen=True, slots=True, eq=False)
class IntegerCell:
    forget: Multiplier
    """forget gate * cell, to the cell's scale."""
    admit: Multiplier
    """input gate * cell gate, to the cell's scale."""
    low: int
    high: int
    power: int
    """The tanh of the cell takes its scale to be 2^power."""
    hidden: OutputStage
    """output gate * tanh(cell), to the hidden state."""

    def step(self, from_input: Array, from_hidden: Array, io: Operands) -> None:
        sums = _saturate(from_input + from_hidden).reshape(len(from_input), 4, -1)
        gates = gate_table()[sums]
        candidate = tanh_table(GATE_POWER)[sums[:, CELL_GATE]]
        state = io.inputs[CELL].reshape(candidate.shape)
        kept = _saturate(self.forget.apply(gates[:, FORGET_GATE] * state))
        admitted = _saturate(self.admit.apply(gates[:, INPUT_GATE] * candidate))
        state[...] = cell = np.minimum(np.maximum(kept + admitted, self.low), self.high)
        self.hidden.store(gates[:, OUTPUT_GATE] * tanh_table(self.power)[cell], io.inputs[HIDDEN])


def _saturate(values: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(values, INT16_MIN), INT16_MAX))


@dataclass(frozen=True, slots=True, eq=False)
class FloatCell:
    activation: int
    """Of the cell gate and of the cell."""
    clip: float
    """Zero or less for none, as is `projection_clip`."""
    coupled: bool
    """Whether the input gate is absent, and is 1 - forget gate."""
    peepholes: dict[int, tuple[int, float]]
    """By gate: the position of its peephole weights, and their scale."""
    normalized: bool
    projection: WeightedSum | None
    projection_clip: float

    def step(self, from_input: Array, from_hidden: Array, io: Operands) -> None:
        sums = (from_input + from_hidden).reshape(len(from_input), 4 - self.coupled, -1)
        cell = io.inputs[CELL].reshape(len(sums), -1)
        activate = FLOAT_ACTIVATIONS[self.activation]

        def gate(index: int) -> Array:
            total = sums[:, index - self.coupled]
            if index in self.peepholes:
                position, scale = self.peepholes[index]
                weights = io.inputs[position]
                weights = weights if weights.dtype.kind == "f" else weights.view(np.int8)
                total = total + weights * np.float32(scale) * cell
            if self.normalized:
                spread = np.sqrt(total.var(axis=1, keepdims=True) + _NORM_EPSILON)
                total = (total - total.mean(axis=1, keepdims=True)) / spread
                total = total * io.inputs[NORMS[index]] + io.inputs[BIASES[index]]
            return activate(total) if index == CELL_GATE else sigmoid(total)

        forget = gate(FORGET_GATE)
        admit = 1 - forget if self.coupled else gate(INPUT_GATE)
        cell[...] = _clip(forget * cell + admit * gate(CELL_GATE), self.clip)
        hidden = gate(OUTPUT_GATE) * activate(cell)  # This gate's peephole sees the new cell.
        if self.projection is not None:
            hidden = self.projection.compute(MATRIX, hidden, io.inputs[PROJECTION:])
            hidden = _clip(hidden, self.projection_clip)
        io.inputs[HIDDEN].reshape(hidden.shape)[...] = hidden


def _clip(values: Array, bound: float) -> Array:
    return np.asarray(np.minimum(np.maximum(values, -bound), bound)) if bound > 0 else values


def configure_float_cell(node: Node, gates: range) -> FloatCell:
    peepholes = {}
    for gate, position in zip((INPUT_GATE, FORGET_GATE, OUTPUT_GATE), PEEPHOLES, strict=True):
        if gate in gates and (weights := node.optional_input(position)):
            scale = 1.0 if weights.type == "float32" else node.quantization(weights)[0]
            peepholes[gate] = position, scale
    projection = None
    if node.optional_input(PROJECTION):
        operands = read_sum_operands(node, 0, CELL, PROJECTION, PROJECTION_BIAS)
        projection = configure_sum(node, operands, row_quantizer(node), activation=Activation.NONE)
        node.multiply_adds += node.output.size * operands.weights.shape[1]
    return FloatCell(
        activation=float_activation(node),
        clip=node.options.cell_clip,
        coupled=INPUT_GATE not in gates,
        peepholes=peepholes,
        normalized=node.optional_input(NORMS[FORGET_GATE]) is not None,
        projection=projection,
        projection_clip=node.options.proj_clip,
    )


def configure_integer_cell(node: Node, hidden: Tensor, cell: Tensor) -> IntegerCell:
    """The output gets the hidden state's integers, whatever its own scale. Both use tanh."""
    scale, clip = node.quantization(cell)[0], node.options.cell_clip
    power = int(round_half_away(np.log(np.float32(scale)) * (1 / np.log(np.float32(2)))))
    node.require(power in _CELL_POWERS, f"has the scale {scale:g}, unusable for a cell", cell)
    if abs(scale / 2.0**power - 1) > _CELL_SCALE_TOLERANCE:
        message = f"has the scale {scale:g}, which TFLM's last tanh takes for {2.0**power:g}"
        fix = "Give the cell a power of two as its scale"
        node.tflm_misbehaves("lstm-cell-scale", message, cell, fix, reproduced=True)
    report_assumed_scale(node, node.quantization(hidden))
    high = int(min(clip / scale, INT16_MAX)) if clip > 0 else INT16_MAX
    to_hidden = checked_multiplier(node, _ACTIVATED_SCALE**2 / node.quantization(hidden)[0], 2**30)
    return IntegerCell(
        forget=node.arithmetic.multiplier(_ACTIVATED_SCALE),
        admit=node.arithmetic.multiplier(_ACTIVATED_SCALE**2 / scale),
        low=-high if clip > 0 else INT16_MIN,
        high=high,
        power=power,
        hidden=output_stage(node, to_hidden, Activation.NONE, hidden),
    )
