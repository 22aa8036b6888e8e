"""Emitters for LSTM, GRU and SVDF. An iteration is one time step of one batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.codegen.emitters.copies import copy_whole
from microtwin.codegen.emitters.tuned.products import multiply_tuned
from microtwin.codegen.emitters.weighted import Sum
from microtwin.codegen.expressions import Printer, requantized
from microtwin.codegen.layer import Argument, Layer, emits
from microtwin.codegen.text import c_type
from microtwin.interpreter.core.primitives import (
    FLOAT32,
    INT16,
    DType,
    Expr,
    FloatCell,
    Gru,
    IntegerCell,
    Lstm,
    Multiplier,
    Requantization,
    Svdf,
    WeightedSum,
)
from microtwin.schema import Array, integer_range


def multiply_vector(
    layer: Layer,
    total: WeightedSum,
    source: Argument,
    target: Argument,
    dtype: DType,
    weights: int,
    bias: int | None = None,
) -> None:
    """Multiply a vector by a matrix [channels, depth], giving values of this type.

    `weights` and `bias` are the positions of the inputs to read if they are computed at run time.
    """
    if multiply_tuned(layer, total, source, target, dtype):
        return
    matrix = layer.input(weights)
    channels, depth = matrix.tensor.shape if total.weights is None else total.weights.shape
    sums = Sum(layer, total, matrix, layer.input(bias) if bias and total.bias is None else None)
    add, result = sums.add("input[i]", "channel * depth + i"), sums.result(dtype)
    layer.call(
        "matrix_product",
        {"input": source, **sums.arguments, "output": target, "channels": channels, "depth": depth},
        work=sums.work(channels * depth, channels),
        start=sums.start(),
        add=add,
        result=result,
    )


def _function(layer: Layer, name: str, expression: Expr) -> str:
    """Define a function of one value, and return its name."""
    printer = Printer(layer.source, expression, lambda leaf: "x")
    body = printer.block(f"return {printer.text(expression)};")
    kind = c_type(expression.dtype)
    return layer.source.function(name, f"static {kind}", [f"{kind} x"], body)


def _steps(layer: Layer, time_major: bool) -> tuple[Argument, Array]:
    """Make an iteration of each row of a sequence. Returns that row, and each iteration's batch."""
    data = layer.input(0)
    outer, inner, depth = data.tensor.shape
    rows = layer.repeat(outer * inner)
    return layer.read(data, depth, rows).at(), rows % inner if time_major else rows // inner


def _gate_sums(
    layer: Layer,
    total: WeightedSum,
    source: Argument,
    dtype: DType,
    weights: Sequence[int],
    biases: Sequence[int],
) -> Argument:
    """Return the sums of an LSTM's gates, whose operands are at these positions."""
    cells = layer.input(weights[0]).tensor.shape[0]
    target = layer.scratch(dtype, len(weights) * cells)
    if total.weights is not None and total.bias is not None:
        multiply_vector(layer, total, source, target, dtype, weights[0])
        return target
    for gate, positions in enumerate(zip(weights, biases, strict=True)):
        part = _channels(total, slice(gate * cells, (gate + 1) * cells))
        multiply_vector(layer, part, source, target + gate * cells, dtype, *positions)
    return target


def _channels(total: WeightedSum, channels: slice) -> WeightedSum:
    """Return the sum of only these channels, with weights that are read at run time."""
    stage, zero_points = total.requantization, total.weight_zero_points
    if found := stage.multiplier:
        part = Multiplier(found.mantissa[channels], found.shift[channels], found.rounding)
        stage, zero_points = replace(stage, multiplier=part), zero_points[channels]
    bias = None if total.bias is None else total.bias[channels]
    return replace(
        total, weights=None, bias=bias, weight_zero_points=zero_points, requantization=stage
    )


@emits(Lstm)
def emit_lstm(primitive: Lstm, layer: Layer) -> None:
    cell, output = primitive.cell, layer.output
    cells, units = layer.input(Lstm.RECURRENT_WEIGHTS[-1]).tensor.shape
    source, batches = _steps(layer, primitive.time_major)
    hidden = layer.update(layer.input(Lstm.HIDDEN)) + layer.by_row("hidden", batches * units)
    state = layer.update(layer.input(Lstm.CELL)) + layer.by_row("cell", batches * cells)
    is_real = isinstance(cell, FloatCell)
    first = int(isinstance(cell, FloatCell) and cell.coupled)
    arguments: dict[str, Argument | int] = {
        name: _gate_sums(
            layer,
            total,
            values,
            FLOAT32 if is_real else INT16,
            weights[first:],
            Lstm.BIASES[first:],
        )
        for name, total, values, weights in (
            ("sums", primitive.input, source, Lstm.INPUT_WEIGHTS),
            ("recurrent", primitive.recurrent, hidden, Lstm.RECURRENT_WEIGHTS),
        )
    }
    arguments |= {"cell": state, "cells": cells}
    if isinstance(cell, FloatCell):
        _float_cell(cell, layer, arguments, hidden)
    else:
        _integer_cell(cell, layer, arguments | {"hidden": hidden})
    copy_whole(layer, hidden, layer.write(output, units).at(), units * output.dtype.itemsize)


def _integer_cell(cell: IntegerCell, layer: Layer, arguments: dict[str, Argument | int]) -> None:
    source, (low, high) = layer.source, integer_range(INT16)
    layer.call(
        "integer_lstm",
        {**arguments, "low": cell.low, "high": cell.high},
        work={"cell": layer.output.tensor.shape[2]},
        gate=_function(layer, "logistic_int16", cell.gate),
        candidate=_function(layer, "tanh_int16", cell.candidate),
        squash=_function(layer, "tanh_int16", cell.squash),
        kept=requantized(source, "forget * cell[i]", Requantization(low, high, cell.forget)),
        admitted=requantized(source, "admit * candidate", Requantization(low, high, cell.admit)),
        result=requantized(source, "emit * squashed", cell.hidden),
        type=layer.output.dtype,
    )


def _float_cell(
    cell: FloatCell, layer: Layer, arguments: dict[str, Argument | int], hidden: Argument
) -> None:
    cells = layer.input(Lstm.BIASES[-1]).size
    positions = {f"peephole{gate}": position for gate, (position, _) in cell.peepholes.items()}
    for gate in range(cell.coupled, 4) if cell.normalized else ():
        positions |= {f"gain{gate}": Lstm.NORMS[gate], f"bias{gate}": Lstm.BIASES[gate]}
    operands = {name: layer.read(layer.input(at)).at() for name, at in positions.items()}
    result = layer.scratch(FLOAT32, cells) if cell.projection else hidden
    layer.call(
        "float_lstm",
        {**arguments, **operands, "hidden": result},
        work={"cell": cells},
        gate=_function(layer, "logistic", cell.gate),
        activation=_function(layer, "activation", cell.activation),
        form=cell,
    )
    if total := cell.projection:
        bound = min(cell.projection_clip, total.requantization.high)
        total = replace(total, requantization=Requantization(-bound, bound))
        multiply_vector(
            layer, total, result, hidden, FLOAT32, Lstm.PROJECTION, Lstm.PROJECTION_BIAS
        )


@emits(Gru)
def emit_gru(primitive: Gru, layer: Layer) -> None:
    initial, output, units = layer.input(5), layer.output, layer.input(3).tensor.shape[1]
    source, batches = _steps(layer, primitive.time_major)
    states, last = layer.accumulator(FLOAT32, initial.size), len(batches) - 1
    start = layer.read(initial, 0, 0, np.arange(len(batches)) == 0).at()
    layer.lines.append(f"if (row == 0) memcpy({states.text}, {start.text}, {4 * initial.size});")
    hidden = states + layer.by_row("hidden", batches * units)
    sums, recurrent = (layer.scratch(FLOAT32, 3 * units) for _ in range(2))
    multiply_vector(layer, primitive.input, source, sums, FLOAT32, 1, 2)
    multiply_vector(layer, primitive.recurrent, hidden, recurrent, FLOAT32, 3, 4)
    layer.call(
        "gru",
        {"sums": sums, "recurrent": recurrent, "hidden": hidden, "units": units},
        work={"cell": units},
        gate=_function(layer, "logistic", primitive.gate),
        activation=_function(layer, "activation", primitive.activation),
    )
    if primitive.return_sequences:
        copy_whole(layer, hidden, layer.write(output, units).at(), 4 * units)
    else:
        target = layer.write(output, every=last + 1).at().text
        layer.lines.append(
            f"if (row == {last}) memcpy({target}, {states.text}, {4 * output.size});"
        )


@emits(Svdf)
def emit_svdf(primitive: Svdf, layer: Layer) -> None:
    data, state, output = layer.input(0), layer.input(Svdf.STATE), layer.output
    (batches, depth), filters = data.tensor.shape, layer.input(Svdf.FEATURE).tensor.shape[0]
    rows, length = layer.repeat(batches), filters * primitive.memory
    newest, source = layer.scratch(state.dtype, filters), layer.read(data, depth, rows).at()
    multiply_vector(layer, primitive.feature, source, newest, state.dtype, Svdf.FEATURE)
    sums = Sum(layer, primitive.time, layer.input(Svdf.TIME), layer.inputs[Svdf.BIAS])
    add, result = sums.add("history[i]", "i"), sums.result(output.dtype)
    if primitive.activation is not None:
        result = f"{_function(layer, 'activation', primitive.activation)}({result})"
    arguments: dict[str, Argument | int] = {
        "newest": newest,
        "history": layer.update(state) + layer.by_row("history", rows * length),
        **sums.arguments,
        "output": layer.write(output, primitive.units).at(),
        "filters": filters,
        "memory": primitive.memory,
        "channels": primitive.units,
        "length": length // primitive.units,
    }
    work = sums.work(length, primitive.units)
    layer.call(
        "svdf", arguments, work=work, start=sums.start(), add=add, result=result, type=state.dtype
    )
