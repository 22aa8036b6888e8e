"""UNIDIRECTIONAL_SEQUENCE_LSTM in its plain form, and SVDF."""

from functools import cache

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import reals, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    DType,
    Value,
    Variable,
    load,
    loop,
    move_bytes,
    store,
    strips,
)
from microtwin.interpreter.backends.llvm.filters import centred_weights, stored_filter
from microtwin.interpreter.backends.llvm.lowering import Lowering, Region, lowers, present, require
from microtwin.interpreter.backends.llvm.product import PackedFilter
from microtwin.interpreter.backends.llvm.rescaling import (
    Method,
    narrow,
    plan_rescaling,
    plan_stage,
    stage_fields,
    uniform,
)
from microtwin.interpreter.backends.llvm.staging import SLACK, matrix
from microtwin.interpreter.ops import lstm_cells as cells
from microtwin.interpreter.ops.common.output_stage import output_stage
from microtwin.interpreter.ops.lstm import Lstm
from microtwin.interpreter.ops.svdf import STATE, Svdf
from microtwin.schema import Activation, Array, Op

_CLAMPS = Activation.NONE, Activation.RELU, Activation.RELU_N1_TO_1, Activation.RELU6


@cache
def _int16_table(tanh_power: int | None) -> Array:
    table = cells.gate_table() if tanh_power is None else cells.tanh_table(tanh_power)
    return table.astype(np.int16)


def _cell_constants(lowering: Lowering) -> tuple[tuple[object, ...], dict[str, Region | float]]:
    """The options and fields of the cell's kernel that are the same in every step."""
    cell, dtype = lowering.node.params.cell, lowering.node.output.dtype
    if isinstance(cell, cells.FloatCell):
        require(cell.activation == Activation.TANH and cell.projection is None)
        require(not (cell.coupled or cell.peepholes or cell.normalized))
        return (), {"clip": float(cell.clip) if cell.clip > 0 else np.inf}
    plans = plan_rescaling(cell.forget), plan_rescaling(cell.admit), plan_stage(cell.hidden)
    return (dtype, *(plan.method for plan in plans)), {
        "forget_rows": lowering.constant(plans[0].rows),
        "admit_rows": lowering.constant(plans[1].rows),
        "hidden_rows": lowering.constant(plans[2].rows),
        "gate_table": lowering.resident(_int16_table(None)),
        "candidate_table": lowering.resident(_int16_table(cells.GATE_POWER)),
        "cell_table": lowering.resident(_int16_table(cell.power)),
        "cell_low": cell.low,
        "cell_high": cell.high,
        **stage_fields(cell.hidden, dtype),
    }


@lowers(Op.UNIDIRECTIONAL_SEQUENCE_LSTM)
def lstm(lowering: Lowering) -> None:
    node, data = lowering.node, lowering.node.input(0)
    params: Lstm = node.params
    steps, batches = data.shape[:2] if params.time_major else data.shape[1::-1]
    units, real = node.output.shape[2], data.type == "float32"
    options, constants = _cell_constants(lowering)
    kind = data.dtype if real else np.dtype(np.int16)
    cell_bytes, hidden_bytes = units * kind.itemsize, units * data.dtype.itemsize
    from_input = lowering.working(steps * batches * 4 * cell_bytes + SLACK)
    from_hidden = lowering.working(batches * 4 * cell_bytes + SLACK)
    inputs = matrix(data.dtype, steps * batches, data.shape[2])
    PackedFilter(lowering, inputs, stored_filter(params.input, kind)).apply(
        lowering.input(), from_input
    )
    states = matrix(data.dtype, batches, units)
    recurrent = PackedFilter(lowering, states, stored_filter(params.recurrent, kind))
    for step in range(steps):
        recurrent.apply(lowering.input(cells.HIDDEN), from_hidden)
        for batch in range(batches):
            row = step * batches + batch if params.time_major else batch * steps + step
            lowering.call(
                _real_cell if real else _integer_cell,
                *options,
                from_input=from_input.part(row, 4 * cell_bytes),
                from_hidden=from_hidden.part(batch, 4 * cell_bytes),
                cell=lowering.input(cells.CELL).part(batch, cell_bytes),
                hidden=lowering.input(cells.HIDDEN).part(batch, hidden_bytes),
                target=lowering.output().part(row, hidden_bytes),
                units=units,
                **constants,
            )


def _real_cell(
    *,
    from_input: Value,
    from_hidden: Value,
    cell: Value,
    hidden: Value,
    target: Value,
    units: Value,
    clip: Value,
) -> None:
    for index, lanes in strips(units, 8, 4):
        admit, forget, candidate, emit = (
            load(from_input, np.float32, lanes, at) + load(from_hidden, np.float32, lanes, at)
            for at in (units * gate + index for gate in range(4))
        )
        kept = reals.logistic(forget) * load(cell, np.float32, lanes, index)
        state = kept + reals.logistic(admit) * reals.tanh(candidate)
        state = vectors.clamp(state, -clip.to(np.float32), clip.to(np.float32))
        result = reals.logistic(emit) * reals.tanh(state)
        for address, values in ((cell, state), (hidden, result), (target, result)):
            store(address, values, index)


def _integer_cell(
    dtype: DType,
    forget_method: Method,
    admit_method: Method,
    hidden_method: Method,
    *,
    from_input: Value,
    from_hidden: Value,
    cell: Value,
    hidden: Value,
    target: Value,
    units: Value,
    forget_rows: Value,
    admit_rows: Value,
    hidden_rows: Value,
    gate_table: Value,
    candidate_table: Value,
    cell_table: Value,
    cell_low: Value,
    cell_high: Value,
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    scale_kept, scale_new = uniform(forget_method, forget_rows), uniform(admit_method, admit_rows)
    scale_hidden = uniform(hidden_method, hidden_rows)

    def activate(table: Value, values: Value) -> Value:
        return vectors.look_up(table, np.int16, values.to(np.uint16)).to(np.int32)

    for index, lanes in strips(units, 8):
        sums = (
            vectors.apply(
                "sadd.sat", *(load(x, "i2", lanes, at) for x in (from_input, from_hidden))
            )
            for at in (units * gate + index for gate in range(4))
        )
        tables = gate_table, gate_table, candidate_table, gate_table
        admit, forget, candidate, emit = map(activate, tables, sums)
        kept = scale_kept(forget * load(cell, np.int16, lanes, index).to(np.int32))
        parts = (vectors.saturate(part, np.int16) for part in (kept, scale_new(admit * candidate)))
        state = vectors.apply("sadd.sat", *parts)
        state = vectors.clamp(state, cell_low.to(np.int16), cell_high.to(np.int16))
        result = narrow(
            scale_hidden(emit * activate(cell_table, state)), dtype, zero_point, low, high
        )
        for address, values in ((cell, state), (hidden, result), (target, result)):
            store(address, values, index)


@lowers(Op.SVDF)
def svdf(lowering: Lowering) -> None:
    node, data, state = lowering.node, lowering.node.input(0), lowering.node.input(STATE)
    params: Svdf = node.params
    require(params.activation in _CLAMPS)
    real, (batches, depth) = data.type == "float32", data.shape
    stage = output_stage(node, None, params.activation) if real else params.time.stage
    weights, filters = centred_weights(params.time), state.size // params.memory
    require(weights.size * batches == state.size and node.output.size == batches * params.units)
    newest = lowering.working(filters * state.dtype.itemsize + SLACK)
    features = stored_filter(params.feature, state.dtype)
    PackedFilter(lowering, matrix(data.dtype, batches, depth), features).apply(
        lowering.input(), newest
    )
    rescaling, kind = plan_stage(stage), np.float32 if real else np.int32
    require(rescaling.rows.shape[1] == 1)
    lowering.call(
        _weigh_history,
        state.dtype,
        node.output.dtype,
        rescaling.method,
        newest=newest,
        state=lowering.input(STATE),
        target=lowering.output(),
        batches=batches,
        units=params.units,
        filters=filters,
        memory=params.memory,
        length=weights.shape[1],
        weights=lowering.constant(weights, kind),
        bias=lowering.constant(present(params.time.bias), kind).cut(0, 4 * params.units),
        state_zero_point=params.time.input_zero_point,
        rows=lowering.constant(rescaling.rows),
        **stage_fields(stage, node.output.dtype),
    )


def _weigh_history(
    entry: DType,
    dtype: DType,
    method: Method,
    *,
    newest: Value,
    state: Value,
    target: Value,
    batches: Value,
    units: Value,
    filters: Value,
    memory: Value,
    length: Value,
    weights: Value,
    bias: Value,
    state_zero_point: Value,
    rows: Value,
    zero_point: Value,
    low: Value,
    high: Value,
) -> None:
    kind, rescale = entry if entry.kind == "f" else np.dtype(np.int32), uniform(method, rows)
    move_bytes(state, state + entry.itemsize, (filters * memory - 1) * entry.itemsize)
    for filter in loop(filters):
        value = load(newest, entry, index=filter) + state_zero_point.to(entry)
        store(state, value, (filter + 1) * memory - 1)
    for batch in loop(batches):
        for unit in loop(units):
            total, position = Variable(load(bias, kind, index=unit)), batch * units + unit
            for index, lanes in strips(length, 32, 8):
                history = load(state, entry, lanes, position * length + index).to(kind)
                weight = load(weights, kind, lanes, unit * length + index)
                products = (history - state_zero_point.to(kind)) * weight
                total.value += vectors.fold_lanes(products, Value.__add__)
            store(target, narrow(rescale(total.value), dtype, zero_point, low, high), position)
