"""UNIDIRECTIONAL_SEQUENCE_LSTM in its plain form, and SVDF."""

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import vectors
from microtwin.interpreter.backends.llvm.codegen.ir import (
    Value,
    Variable,
    load,
    loop,
    move_bytes,
    store,
    strips,
)
from microtwin.interpreter.backends.llvm.expressions import Emitter, Formula, lower_expression
from microtwin.interpreter.backends.llvm.lowering import Lowering, Region, lowers, present, require
from microtwin.interpreter.backends.llvm.packing import centred_weights, make_filter
from microtwin.interpreter.backends.llvm.product import PackedFilter
from microtwin.interpreter.backends.llvm.rescaling import (
    Method,
    narrow,
    plan_rescaling,
    stage_fields,
    uniform,
)
from microtwin.interpreter.backends.llvm.staging import SLACK, matrix
from microtwin.interpreter.core.primitives import (
    FLOAT32,
    INT32,
    DType,
    FloatCell,
    IntegerCell,
    Lstm,
    Svdf,
    operand,
    tabulate,
)


def _cell_constants(
    lowering: Lowering, cell: IntegerCell | FloatCell
) -> tuple[tuple[object, ...], dict[str, Region | float]]:
    """Return the options and fields of the cell's kernel that are the same in every step."""
    if isinstance(cell, FloatCell):
        require(cell.is_plain)
        gate, activation = (lower_expression(lowering, x) for x in (cell.gate, cell.activation))
        tables = {"gate_constants": gate[1], "activation_constants": activation[1]}
        return (gate[0], activation[0]), {"clip": float(cell.clip), **tables}
    plans = [plan_rescaling(x) for x in (cell.forget, cell.admit, cell.hidden.multiplier)]
    dtype = lowering.node.output.dtype
    return (dtype, *(plan.method for plan in plans)), {
        "forget_rows": lowering.constant(plans[0].rows),
        "admit_rows": lowering.constant(plans[1].rows),
        "hidden_rows": lowering.constant(plans[2].rows),
        "gate_table": lowering.resident(present(tabulate(cell.gate, 2))),
        "candidate_table": lowering.resident(present(tabulate(cell.candidate, 2))),
        "cell_table": lowering.resident(present(tabulate(cell.squash, 2))),
        "cell_low": cell.low,
        "cell_high": cell.high,
        **stage_fields(cell.hidden, dtype),
    }


@lowers(Lstm)
def lstm(lowering: Lowering, op: Lstm) -> None:
    node, data = lowering.node, lowering.node.input(0)
    steps, batches = data.shape[:2] if op.time_major else data.shape[1::-1]
    units, real = node.output.shape[2], data.type == "float32"
    options, constants = _cell_constants(lowering, op.cell)
    kind = data.dtype if real else np.dtype(np.int16)
    cell_bytes, hidden_bytes = units * kind.itemsize, units * data.dtype.itemsize
    from_input = lowering.working(steps * batches * 4 * cell_bytes + SLACK)
    from_hidden = lowering.working(batches * 4 * cell_bytes + SLACK)
    inputs = matrix(data.dtype, steps * batches, data.shape[2])
    PackedFilter(lowering, inputs, make_filter(op.input, kind)).apply(lowering.input(), from_input)
    states = matrix(data.dtype, batches, units)
    recurrent = PackedFilter(lowering, states, make_filter(op.recurrent, kind))
    for step in range(steps):
        recurrent.apply(lowering.input(Lstm.HIDDEN), from_hidden)
        for batch in range(batches):
            row = step * batches + batch if op.time_major else batch * steps + step
            lowering.call(
                _real_cell if real else _integer_cell,
                *options,
                from_input=from_input.part(row, 4 * cell_bytes),
                from_hidden=from_hidden.part(batch, 4 * cell_bytes),
                cell=lowering.input(Lstm.CELL).part(batch, cell_bytes),
                hidden=lowering.input(Lstm.HIDDEN).part(batch, hidden_bytes),
                target=lowering.output().part(row, hidden_bytes),
                units=units,
                **constants,
            )


def _real_cell(
    gate_formula: Formula,
    activation: Formula,
    *,
    from_input: Value,
    from_hidden: Value,
    cell: Value,
    hidden: Value,
    target: Value,
    units: Value,
    clip: Value,
    gate_constants: Value,
    activation_constants: Value,
) -> None:
    logistic = Emitter(gate_formula, gate_constants)
    activate = Emitter(activation, activation_constants)
    for index, lanes in strips(units, 8, 4):
        admit, forget, candidate, emit = (
            load(from_input, np.float32, lanes, at) + load(from_hidden, np.float32, lanes, at)
            for at in (units * gate + index for gate in range(4))
        )
        kept = logistic(forget) * load(cell, np.float32, lanes, index)
        state = kept + logistic(admit) * activate(candidate)
        state = vectors.clamp(state, -clip.to(np.float32), clip.to(np.float32))
        result = logistic(emit) * activate(state)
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


@lowers(Svdf)
def svdf(lowering: Lowering, op: Svdf) -> None:
    node, data, state = lowering.node, lowering.node.input(0), lowering.node.input(Svdf.STATE)
    real, (batches, depth) = data.type == "float32", data.shape
    weights, filters = centred_weights(op.time), state.size // op.memory
    require(weights.size * batches == state.size and node.output.size == batches * op.units)
    newest = lowering.working(filters * state.dtype.itemsize + SLACK)
    features = make_filter(op.feature, state.dtype)
    PackedFilter(lowering, matrix(data.dtype, batches, depth), features).apply(
        lowering.input(), newest
    )
    kind, stage = FLOAT32 if real else INT32, op.time.requantization
    require(stage.multiplier is None or stage.multiplier.mantissa.size == 1)
    result = lower_expression(lowering, operand(0, kind).requantize(stage, node.output.dtype))
    last = operand(0, node.output.dtype) if op.activation is None else op.activation
    activation = lower_expression(lowering, last)
    lowering.call(
        _weigh_history,
        state.dtype,
        result[0],
        activation[0],
        newest=newest,
        state=lowering.input(Svdf.STATE),
        target=lowering.output(),
        batches=batches,
        units=op.units,
        filters=filters,
        memory=op.memory,
        length=weights.shape[1],
        weights=lowering.constant(weights, kind),
        bias=lowering.constant(present(op.time.bias), kind).cut(0, 4 * op.units),
        state_zero_point=op.time.input_zero_point,
        result_constants=result[1],
        activation_constants=activation[1],
    )


def _weigh_history(
    entry: DType,
    result: Formula,
    activation: Formula,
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
    result_constants: Value,
    activation_constants: Value,
) -> None:
    kind = entry if entry.kind == "f" else INT32
    finish, activate = Emitter(result, result_constants), Emitter(activation, activation_constants)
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
            store(target, activate(finish(total.value)), position)
