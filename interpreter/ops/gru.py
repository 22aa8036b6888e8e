"""Circle's GRU. It keeps no state: each run starts from its last input."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.ops.common.recurrence import limit_steps, sigmoid
from microtwin.schema import Op


@dataclass(frozen=True, slots=True)
class Gru:
    time_major: bool
    return_sequences: bool


@configures(
    Op.GRU, extra_types=["float32, float32, float32?, float32, float32?, float32 -> float32"]
)
def configure_gru(node: Node) -> Gru:
    data, initial = node.input(0, rank=3), node.input(5)
    units, depth = node.input(3, rank=2).shape[1], data.shape[2]
    node.require(data.size and units, "is empty")
    for position, shape in ((1, (3 * units, depth)), (3, (3 * units, units))):
        weights = node.input(position)
        message = f"is {weights.describe()}, but must be {list(shape)}"
        node.require(weights.shape == shape, message, weights)
        if bias := node.optional_input(position + 1):
            message = f"has {bias.size} values for {3 * units} rows of weights"
            node.require(bias.size == 3 * units, message, bias)
    # onert-micro ignores the options, so files exist whose options contradict their shapes.
    fitting = [axis for axis in (1, 0) if data.shape[axis] * units == initial.size]
    message = f"is {initial.describe()}, which does not fit {units} units and {data.describe()}"
    node.require(fitting, message, initial)
    time_major = fitting == [1] or (len(fitting) == 2 and bool(node.options.time_major))
    steps, batches = data.shape[:2] if time_major else data.shape[1::-1]
    limit_steps(node, steps)
    sequences = bool(node.options.return_sequences) and node.output.size != initial.size
    last = node.output.shape if node.output.size == initial.size else (batches, units)
    node.set_output_shape((*data.shape[:2], units) if sequences else last)
    node.multiply_adds = steps * batches * 3 * units * (depth + units)
    return Gru(time_major, sequences)


@executes(Op.GRU)
def gru(op: Gru, io: Operands) -> None:
    """The rows of the weights are the update gate's, the reset gate's and the candidate's."""
    data, weights, bias, recurrent_weights, recurrent_bias, initial = io.inputs[:6]
    bias, recurrent_bias = (
        b.reshape(-1) if b.size else np.zeros(1, data.dtype) for b in (bias, recurrent_bias)
    )
    from_inputs = (data if op.time_major else data.swapaxes(0, 1)) @ weights.T + bias
    hidden, states = initial.reshape(-1, recurrent_weights.shape[1]), []
    for from_input in from_inputs:
        p = np.split(from_input, 3, axis=1)
        q = np.split(hidden @ recurrent_weights.T + recurrent_bias, 3, axis=1)
        update, reset = sigmoid(p[0] + q[0]), sigmoid(p[1] + q[1])
        hidden = update * hidden + (1 - update) * np.tanh(p[2] + reset * q[2])
        states.append(hidden)
    result = np.stack(states, 0 if op.time_major else 1) if op.return_sequences else hidden
    io.output[...] = result.reshape(io.output.shape)
