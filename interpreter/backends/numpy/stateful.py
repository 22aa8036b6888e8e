"""Variables, control flow and the recurrent layers. Calls copy their arguments, as in TFLM."""

from collections.abc import Callable
from functools import partial

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import executes, prepares
from microtwin.interpreter.backends.numpy.weighted import Summer
from microtwin.interpreter.core import Execute, Node, Operands, primitives
from microtwin.interpreter.core.fixed_point import INT16_MAX, INT16_MIN
from microtwin.interpreter.core.operands import EndRun, copy_all
from microtwin.interpreter.core.primitives import Evaluator, Lstm, Svdf, WeightedSum, tabulate
from microtwin.schema import Array

_NORM_EPSILON = 1e-8


def _variable(handle: int | None, io: Operands, like: Array) -> Array:
    handle = int(io.inputs[0].item()) if handle is None else handle
    stored = io.node.graph.state.resources.get(handle)
    if stored is None or len(stored) != like.nbytes:
        raise io.node.failure(f"there is no variable {handle} of {like.nbytes} bytes")
    return np.ndarray(like.shape, like.dtype, stored)


@executes(primitives.ReadVariable)
def read_variable(op: primitives.ReadVariable, io: Operands) -> None:
    io.output[...] = _variable(op.handle, io, io.output)


@executes(primitives.AssignVariable)
def assign_variable(op: primitives.AssignVariable, io: Operands) -> None:
    _variable(op.handle, io, io.inputs[1])[...] = io.inputs[1]


@executes(primitives.CallSubgraph)
def call(op: primitives.CallSubgraph, io: Operands) -> None:
    io.runtime.call(op.subgraph, io.inputs, io.outputs)


@executes(primitives.CallOnce)
def call_once(op: primitives.CallOnce, io: Operands) -> None:
    if not op.called:
        io.runtime.call(op.subgraph, [], [])
        op.called[...] = True


@executes(primitives.If)
def branch(op: primitives.If, io: Operands) -> None:
    subgraph = op.then_subgraph if io.inputs[0].item() else op.else_subgraph
    io.runtime.call(subgraph, io.inputs[1:], io.outputs)


@executes(primitives.While)
def loop(op: primitives.While, io: Operands) -> None:
    going = np.zeros((), bool)
    copy_all(io.outputs, io.inputs)
    io.runtime.call(op.condition, io.outputs, [going])
    while going:
        io.runtime.count_iteration(io.node)
        io.runtime.call(op.body, io.outputs, io.outputs)
        io.runtime.call(op.condition, io.outputs, [going])


@executes(primitives.CircularBuffer)
def circular_buffer(op: primitives.CircularBuffer, io: Operands) -> None:
    history = io.output if op.history is None else op.history
    history[:, :-1] = history[:, 1:]
    history[:, -1:] = io.inputs[0]
    io.output[...] = history
    op.runs[...] += 1
    if op.runs % op.period:
        raise EndRun


_Cell = Callable[[Array, Array, Operands], Array]
"""Updates an LSTM's cell from its gates' sums, as [batch, gate, unit]. Gives the hidden state."""


@prepares(Lstm)
def prepare_lstm(op: Lstm, node: Node) -> Execute:
    from_input, from_hidden, cell = Summer(op.input), Summer(op.recurrent), op.cell
    step = _float_cell(cell) if isinstance(cell, primitives.FloatCell) else _integer_cell(cell)
    first = 0 if node.optional_input(Lstm.INPUT_WEIGHTS[0]) else 1

    def stacked(total: WeightedSum, io: Operands, *groups: tuple[int, ...]) -> list[Array]:
        """Return the stacked operands, if the graph computes any of them at run time."""
        if total.weights is not None and total.bias is not None:
            return []
        return [np.concatenate([io.inputs[p] for p in group[first:]]) for group in groups]

    def execute(io: Operands) -> None:
        data, output = (x if op.time_major else x.swapaxes(0, 1) for x in (io.inputs[0], io.output))
        hidden = io.inputs[Lstm.HIDDEN].reshape(output.shape[1:])
        state = io.inputs[Lstm.CELL].reshape(len(hidden), -1)
        recurrent = stacked(op.recurrent, io, Lstm.RECURRENT_WEIGHTS)
        operands = stacked(op.input, io, Lstm.INPUT_WEIGHTS, Lstm.BIASES)
        for time, sums in enumerate(from_input(data, operands)):
            gates = (sums + from_hidden(hidden, recurrent)).reshape(len(hidden), 4 - first, -1)
            output[time] = hidden[...] = step(gates, state, io)

    return execute


def _clamp(values: Array, low: float = INT16_MIN, high: float = INT16_MAX) -> Array:
    return np.asarray(np.minimum(np.maximum(values, low), high))


def _integer_cell(cell: primitives.IntegerCell) -> _Cell:
    # A negative index counts from the end, which is where the tables have the negative values.
    gate, candidate, squash = (
        np.asarray(tabulate(x, 2), np.int32) for x in (cell.gate, cell.candidate, cell.squash)
    )

    def step(sums: Array, state: Array, io: Operands) -> Array:
        sums = _clamp(sums)
        admit, forget, _, emit = gate[sums].swapaxes(0, 1)
        kept = _clamp(cell.forget.apply(forget * state))
        admitted = _clamp(cell.admit.apply(admit * candidate[sums[:, Lstm.CELL_GATE]]))
        state[...] = _clamp(kept + admitted, cell.low, cell.high)
        return cell.hidden.apply(emit * squash[state])

    return step


def _float_cell(cell: primitives.FloatCell) -> _Cell:
    logistic, activate = Evaluator(cell.gate), Evaluator(cell.activation)
    project = Summer(cell.projection) if cell.projection else None

    def step(sums: Array, state: Array, io: Operands) -> Array:
        def gate(index: int) -> Array:
            total = sums[:, index - cell.coupled]
            if index in cell.peepholes:
                position, scale = cell.peepholes[index]
                weights = io.inputs[position]
                weights = weights if weights.dtype.kind == "f" else weights.view(np.int8)
                total = total + weights * np.float32(scale) * state
            if cell.normalized:
                spread = np.sqrt(total.var(axis=1, keepdims=True) + _NORM_EPSILON)
                total = (total - total.mean(axis=1, keepdims=True)) / spread
                total = total * io.inputs[Lstm.NORMS[index]] + io.inputs[Lstm.BIASES[index]]
            return activate(total) if index == Lstm.CELL_GATE else logistic(total)

        forget = gate(Lstm.FORGET_GATE)
        admit = 1 - forget if cell.coupled else gate(Lstm.INPUT_GATE)
        state[...] = _clamp(forget * state + admit * gate(Lstm.CELL_GATE), -cell.clip, cell.clip)
        hidden = gate(Lstm.OUTPUT_GATE) * activate(state)  # This gate's peephole sees the new cell.
        if project is None:
            return np.asarray(hidden)
        hidden = project(hidden, io.inputs[Lstm.PROJECTION :])
        return _clamp(hidden, -cell.projection_clip, cell.projection_clip)

    return step


@prepares(primitives.Gru)
def prepare_gru(op: primitives.Gru, node: Node) -> Execute:
    logistic, activate = Evaluator(op.gate), Evaluator(op.activation)
    from_input, from_hidden = Summer(op.input), Summer(op.recurrent)

    def execute(io: Operands) -> None:
        data = io.inputs[0] if op.time_major else io.inputs[0].swapaxes(0, 1)
        hidden, states = io.inputs[5].reshape(data.shape[1], -1), []
        for sums in from_input(data, io.inputs[1:]):
            p, q = (np.split(x, 3, axis=1) for x in (sums, from_hidden(hidden, io.inputs[3:])))
            update, reset = logistic(p[0] + q[0]), logistic(p[1] + q[1])
            hidden = update * hidden + (1 - update) * activate(p[2] + reset * q[2])
            states.append(hidden)
        result = np.stack(states, 0 if op.time_major else 1) if op.return_sequences else hidden
        io.output[...] = result.reshape(io.output.shape)

    return execute


@prepares(Svdf)
def prepare_svdf(op: Svdf, node: Node) -> Execute:
    respond = Summer(op.feature)
    weigh = Summer(op.time, np.asarray, partial(np.einsum, "buk,uk->bu"))
    activate = Evaluator(op.activation) if op.activation is not None else np.asarray

    def execute(io: Operands) -> None:
        data, feature, time, bias, state = io.inputs[:5]
        history = state.reshape(-1, op.memory)
        history[:, :-1] = history[:, 1:]
        history[:, -1] = respond(data, [feature]).reshape(-1) + op.time.input_zero_point
        by_unit = state.reshape(len(data), op.units, -1)
        io.output[...] = activate(weigh(by_unit, [time.reshape(op.units, -1), bias]))

    return execute
