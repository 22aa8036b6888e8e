"""UNIDIRECTIONAL_SEQUENCE_LSTM in its plain form, and SVDF."""

import numpy as np

from microtwin.interpreter.backends.llvm import rescaling
from microtwin.interpreter.backends.llvm.bounds import Region, present, require
from microtwin.interpreter.backends.llvm.codegen import ir, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, loop, store
from microtwin.interpreter.backends.llvm.expressions import Emitter, Formula, lower_expression
from microtwin.interpreter.backends.llvm.lowering import Fields, NativeLowering, lowers
from microtwin.interpreter.backends.llvm.product import PackedFilter, centred_weights, make_filter
from microtwin.interpreter.backends.llvm.rescaling import Method
from microtwin.interpreter.backends.llvm.staging import SLACK, matrix
from microtwin.interpreter.core import primitives
from microtwin.interpreter.core.primitives import DType, Lstm, Svdf, operand, tabulate


def _cell_constants(
    lowering: NativeLowering, cell: primitives.IntegerCell | primitives.FloatCell
) -> tuple[tuple[object, ...], dict[str, Region | float]]:
    """Return the options and fields of the cell's kernel that are the same in every step."""
    if isinstance(cell, primitives.FloatCell):
        require(cell.is_plain)
        gate, activation = (lower_expression(lowering, x) for x in (cell.gate, cell.activation))
        tables = {"gate_constants": gate[1], "activation_constants": activation[1]}
        return (gate[0], activation[0]), {"clip": float(cell.clip), **tables}
    plans = [rescaling.plan_rescaling(x) for x in (cell.forget, cell.admit, cell.hidden.multiplier)]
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
        **rescaling.stage_fields(cell.hidden, dtype),
    }


@lowers(Lstm)
def lstm(lowering: NativeLowering, op: Lstm) -> None:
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


def _real_cell(gate_formula: Formula, activation: Formula, f: Fields) -> None:
    logistic = Emitter(gate_formula, f.gate_constants)
    activate = Emitter(activation, f.activation_constants)
    for index, lanes in ir.strips(f.units, 8, 4):
        admit, forget, candidate, emit = (
            load(f.from_input, np.float32, lanes, at) + load(f.from_hidden, np.float32, lanes, at)
            for at in (f.units * gate + index for gate in range(4))
        )
        kept = logistic(forget) * load(f.cell, np.float32, lanes, index)
        state = kept + logistic(admit) * activate(candidate)
        state = vectors.clamp(state, -f.clip.to(np.float32), f.clip.to(np.float32))
        result = logistic(emit) * activate(state)
        for address, values in ((f.cell, state), (f.hidden, result), (f.target, result)):
            store(address, values, index)


def _integer_cell(
    dtype: DType, forget_method: Method, admit_method: Method, hidden_method: Method, f: Fields
) -> None:
    scale_kept = rescaling.uniform(forget_method, f.forget_rows)
    scale_new = rescaling.uniform(admit_method, f.admit_rows)
    scale_hidden = rescaling.uniform(hidden_method, f.hidden_rows)

    def activate(table: Value, values: Value) -> Value:
        return vectors.look_up(table, np.int16, values.to(np.uint16)).to(np.int32)

    parts_of_sums = f.from_input, f.from_hidden
    for index, lanes in ir.strips(f.units, 8):
        sums = (
            vectors.apply("sadd.sat", *(load(x, np.int16, lanes, at) for x in parts_of_sums))
            for at in (f.units * gate + index for gate in range(4))
        )
        tables = f.gate_table, f.gate_table, f.candidate_table, f.gate_table
        admit, forget, candidate, emit = map(activate, tables, sums)
        kept = scale_kept(forget * load(f.cell, np.int16, lanes, index).to(np.int32))
        parts = (vectors.saturate(part, np.int16) for part in (kept, scale_new(admit * candidate)))
        state = vectors.apply("sadd.sat", *parts)
        state = vectors.clamp(state, f.cell_low.to(np.int16), f.cell_high.to(np.int16))
        hidden = scale_hidden(emit * activate(f.cell_table, state))
        result = rescaling.narrow(hidden, dtype, f.zero_point, f.low, f.high)
        for address, values in ((f.cell, state), (f.hidden, result), (f.target, result)):
            store(address, values, index)


@lowers(Svdf)
def svdf(lowering: NativeLowering, op: Svdf) -> None:
    node = lowering.node
    data, state = node.input(0), node.input(Svdf.STATE)
    real, (batches, depth) = data.type == "float32", data.shape
    weights, filters = centred_weights(op.time), state.size // op.memory
    require(weights.size * batches == state.size and node.output.size == batches * op.units)
    newest = lowering.working(filters * state.dtype.itemsize + SLACK)
    inputs, features = matrix(data.dtype, batches, depth), make_filter(op.feature, state.dtype)
    PackedFilter(lowering, inputs, features).apply(lowering.input(), newest)
    kind, stage = primitives.FLOAT32 if real else primitives.INT32, op.time.requantization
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


def _weigh_history(entry: DType, result: Formula, activation: Formula, f: Fields) -> None:
    kind = entry if entry.kind == "f" else primitives.INT32
    finish = Emitter(result, f.result_constants)
    activate = Emitter(activation, f.activation_constants)
    ir.move_bytes(f.state, f.state + entry.itemsize, (f.filters * f.memory - 1) * entry.itemsize)
    for filter in loop(f.filters):
        value = load(f.newest, entry, index=filter) + f.state_zero_point.to(entry)
        store(f.state, value, (filter + 1) * f.memory - 1)
    for batch in loop(f.batches):
        for unit in loop(f.units):
            total, position = ir.Variable(load(f.bias, kind, index=unit)), batch * f.units + unit
            for index, lanes in ir.strips(f.length, 32, 8):
                history = load(f.state, entry, lanes, position * f.length + index).to(kind)
                weight = load(f.weights, kind, lanes, unit * f.length + index)
                products = (history - f.state_zero_point.to(kind)) * weight
                total.value += vectors.fold_lanes(products, Value.__add__)
            store(f.target, activate(finish(total.value)), position)
