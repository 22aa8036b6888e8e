"""SVDF, UNIDIRECTIONAL_SEQUENCE_LSTM and GRU."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, Verdict
from microtwin.schema import Activation, Limits
from support.builder import Builder
from support.cases import AS_TFLM, Family
from support.weights import assert_refused, assert_reported, hybrid_weights, retype, twin, values_of
from support.windows import draw_activation

family = Family(__file__)

FLOAT, HYBRID = "float32 float32 float32", "float32 int8 float32"


def weights(b, shape, type, size=1.0, computed=False):
    """Their real values reach about `size`."""
    if type == "float32":
        values = b.rng.normal(0, size / 2, shape).astype(np.float32)
        return b.input(shape, values=values) if computed else b.constant(values)
    draw = Builder.random_constant if type == "int16" else hybrid_weights
    scale = size * b.scale(0.5, 2) / (2**15 if type == "int16" else 128)
    return b.input(shape, type, scale) if computed else draw(b, shape, type, scale)


def bias(b, count, type, scale):
    values = b.rng.normal(0, 0.5, count)
    if type == "float32":
        return b.constant(values, type)
    return b.constant(values / scale, type, scale)


def add_svdf(b, kind, activation=None):
    data_type, feature_type, time_type = kind.split()
    batches, depth, units = b.integer(1, 3), b.integer(1, 30), b.integer(1, 20)
    rank, memory, computed = b.integer(1, 3), b.integer(1, 6), b.integer(0, 4) == 0
    computed &= feature_type == data_type
    data = b.input((batches, depth), data_type, *b.quantization(data_type, 0.005, 0.02))
    feature = weights(b, (units * rank, depth), feature_type, depth**-0.5, computed)
    time = weights(b, (units * rank, memory), time_type, 1, computed)
    state_shape, output_shape = (batches, units * rank * memory), (batches, units)
    if data_type == "float32":
        state, output = b.tensor(state_shape, is_variable=True), b.output(output_shape)
        offsets = bias(b, units, "float32", None)
    else:
        scale = b.scale(0.5, 8) / np.iinfo(time_type).max
        zero_point = b.choice(0, b.integer(-128, 127))
        state = b.tensor(state_shape, time_type, scale, zero_point, is_variable=True)
        offsets = bias(b, units, "int32", scale * time.scale)
        output = b.output(output_shape, "int8", b.scale(0.01, 0.1), b.integer(-100, 100))
    if activation is None:
        activation = b.choice(*Activation) if data_type == "float32" else Activation.NONE
    options = {"rank": rank, "asymmetric_quantize_inputs": b.choice(True, False)}
    inputs = [data, feature, time, offsets, state]
    b.op("SVDF", inputs, [output], fused_activation_function=activation, **options)
    return inputs


@family.generator("float32 float32 float32", "int8 int8 int16", "int8 int8 int8", seeds=4, runs=8)
def svdf(b, kind):
    add_svdf(b, kind)


@family.generator("float32 int8 int8", "float32 uint8 uint8", seeds=2, runs=8)
def hybrid_svdf(b, kind):
    add_svdf(b, kind, draw_activation(b))


@family.generator("int8 int8 int16", seeds=1, runs=4)
def svdf_ignores_its_activation(b, kind):
    add_svdf(b, kind, Activation.RELU)
    return AS_TFLM


@family.generator("float32 float32 float32", seeds=1, runs=4)
def svdf_without_bias(b, kind):
    add_svdf(b, kind, Activation.NONE)
    b.graph.operators[0].inputs[3] = -1


@family.generator("int8 int8 int16", seeds=1, runs=4)
def svdf_bias_scale_that_differs(b, kind):
    offsets, model = add_svdf(b, kind)[3], b.build()
    b.graph.tensors[offsets.index].quantization.scale += np.float32(2e-5)
    return Interpreter(model, target="fallback").run


def add_lstm(b, kind, parts=(), activation=Activation.TANH, steps=None):
    type, weight_type, bias_type = kind.split()
    batches, depth, cells = b.integer(1, 3), b.integer(1, 20), b.integer(2, 20)
    steps, time_major = steps or b.integer(1, 6), b.choice(True, False)
    units = b.integer(2, 9) if "projection" in parts else cells
    leading = (steps, batches) if time_major else (batches, steps)
    computed = weight_type == type and b.integer(0, 3) == 0
    quantization = cell_quantization = hidden_quantization = ()
    if type != "float32":
        step = 1 / np.iinfo(type).max
        quantization = b.scale(0.5, 8) * step, b.zero_point(type)
        hidden_quantization = b.scale(0.5, 2) * step, b.integer(-50, 50) * (type == "int8")
        cell_quantization = (b.choice(2.0 ** b.integer(-15, -8), b.scale(2**-15, 2**-8)),)
    data = b.input((*leading, depth), type, *quantization)
    size = b.choice(1, 2, 20) if type != "float32" else 1
    from_input = [
        weights(b, (cells, depth), weight_type, size / depth**0.5, computed) for _ in "ifco"
    ]
    recurrent = [
        weights(b, (cells, units), weight_type, size / units**0.5, computed) for _ in "ifco"
    ]
    biases = [bias(b, cells, bias_type, quantization and data.scale * w.scale) for w in from_input]
    peepholes, projection, norms = [None] * 3, [None] * 2, [None] * 4
    if "peepholes" in parts:
        peepholes = [weights(b, (cells,), "int16" if quantization else weight_type) for _ in "ifo"]
    if "projection" in parts:
        offsets = b.choice(None, bias(b, units, "float32", None))
        projection = [weights(b, (units, cells), weight_type), offsets]
    if "norm" in parts:
        norms = [weights(b, (cells,), "float32") for _ in "ifco"]
    if "coupled" in parts:
        from_input[0] = recurrent[0] = biases[0] = peepholes[0] = norms[0] = None
    hidden = b.tensor((batches, units), type, *hidden_quantization, is_variable=True)
    cell_type = "int16" if quantization else type
    cell = b.tensor((batches, cells), cell_type, *cell_quantization, is_variable=True)
    inputs = [data, *from_input, *recurrent, *peepholes, *biases, *projection, hidden, cell, *norms]
    b.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        inputs[:20] if "short" in parts else inputs,
        [b.output((*leading, units), type, *hidden_quantization)],
        fused_activation_function=activation,
        cell_clip=b.choice(0, 10, 0.7),
        proj_clip=b.choice(0, 0.4),
        time_major=time_major,
        asymmetric_quantize_inputs=b.choice(True, False),
    )
    return inputs


@family.generator(FLOAT, "int8 int8 int32", "int16 int8 int64", seeds=5, runs=3)
@family.generator(HYBRID, "float32 uint8 float32", seeds=2, runs=3)
def lstm(b, kind):
    add_lstm(b, kind)


@family.generator("int16 int8 int32", seeds=1, runs=3)
def lstm_with_narrow_biases(b, kind):
    biases = add_lstm(b, kind)[12:16]
    model = twin(b, lambda other: [retype(other, tensor, "int64") for tensor in biases])
    return Interpreter(model, target="fallback").run


@family.generator("int8 int8 int32", seeds=1, runs=3)
def lstm_with_channel_scales(b, kind):
    weights = add_lstm(b, kind)[2]
    model, stored = b.build(), b.graph.tensors[weights.index].quantization
    stored.scale, stored.zeroPoint = (
        np.repeat(x, weights.shape[0]) for x in (stored.scale, stored.zeroPoint)
    )
    return Interpreter(model, target="fallback").run


VARIANTS = "coupled", "peepholes", "projection", "norm"


@family.generator(*VARIANTS, "short", " ".join(VARIANTS), seeds=2)
def lstm_variant(b, parts):
    add_lstm(b, FLOAT, parts.split())


@family.generator(" ".join(VARIANTS[1:]), seeds=2)
def hybrid_lstm_variant(b, parts):
    add_lstm(b, HYBRID, parts.split())


@family.generator("RELU", "RELU6", seeds=1)
def lstm_activation(b, name):
    add_lstm(b, FLOAT, activation=Activation[name])


def textbook_gru(sequence, w, w_bias, u, u_bias, state):
    """One sequence, in float64 and one unit at a time; every state."""
    units, states = len(state), []
    for x in sequence.astype(np.float64):
        new = np.empty(units)
        for unit in range(units):
            z, r, n = (
                (w[row] @ x + w_bias[row], u[row] @ state + u_bias[row])
                for row in (unit, units + unit, 2 * units + unit)
            )
            update, reset = (0.5 + np.tanh(sum(gate) / 2) / 2 for gate in (z, r))
            new[unit] = update * state[unit] + (1 - update) * np.tanh(n[0] + reset * n[1])
        states.append(state := new)
    return states


@family.generator("last", "sequences", "batch-major", "no-bias", seeds=2)
def gru(b, kind):
    steps, batches, depth, units = b.integer(4, 7), b.integer(1, 3), *b.shape(2, 9)
    time_major, sequences = kind != "batch-major", kind in ("sequences", "batch-major")
    leading = (steps, batches) if time_major else (batches, steps)
    data, initial = b.input((*leading, depth)), b.input((batches, units))
    w, u = (weights(b, (3 * units, n), "float32") for n in (depth, units))
    biases = [None if kind == "no-bias" else weights(b, (3 * units,), "float32") for _ in "wu"]
    output = b.output((*leading, units) if sequences else (batches, units))
    inputs = [data, w, biases[0], u, biases[1], initial]
    b.op("GRU", inputs, [output], return_sequences=sequences, time_major=b.choice(True, False))
    values = [values_of(b, t) if t else np.zeros(3 * units) for t in inputs[1:5]]

    def formula(x, state):
        pairs = zip(x.swapaxes(0, 1) if time_major else x, state, strict=True)
        states = np.float32([textbook_gru(sequence, *values, first) for sequence, first in pairs])
        if not sequences:
            return [states[:, -1]]
        return [states.swapaxes(0, 1) if time_major else states]

    return formula


test_generated = family.test()


@pytest.mark.parametrize(
    ("add", "kind"), [(add_lstm, "int8 int8 int32"), (add_svdf, "int8 int8 int8")]
)
def test_state_lasts_until_a_reset(add, kind):
    b = Builder(2)
    add(b, kind)
    interpreter, inputs = Interpreter(b.build()), b.sample()
    [first], [second] = interpreter.run(*inputs), interpreter.run(*inputs)
    interpreter.reset()
    assert (first != second).any()
    assert (interpreter.run(*inputs)[0] == first).all()


def test_hybrid_lstm_is_reported_as_misread():
    b = Builder()
    add_lstm(b, HYBRID)
    assert_reported(b, Verdict.TFLM_MISBEHAVES, "reads its 8-bit weights as float32")


def test_integer_lstm_variants_are_refused():
    b = Builder()
    add_lstm(b, "int8 int8 int32", ["coupled", "peepholes"])
    assert_refused(b, "has peepholes and no input gate.*Use a plain LSTM")


def test_time_steps_are_limited():
    b = Builder()
    add_lstm(b, FLOAT, steps=50)
    assert_refused(b, "time steps is 50, over the limit of 49", limits=Limits(iterations=49))


@pytest.mark.parametrize(
    ("add", "position", "shape", "message"),
    [
        (add_lstm, 18, [97, 1], "the state must be"),
        (add_lstm, 19, [97, 1], "the state must be"),
        (add_lstm, 0, [4, 4], "must have rank 3"),
        (add_svdf, 4, [997, 1], "the state must be"),
        (add_svdf, 0, [1, 97], r"but must be \[\d+, 97\]"),
    ],
)
def test_operands_that_do_not_fit(add, position, shape, message):
    b = Builder()
    b.graph.tensors[add(b, FLOAT)[position].index].shape = shape
    assert_refused(b, message)


def test_state_must_be_a_variable():
    b = Builder()
    hidden = add_lstm(b, FLOAT)[18]
    b.graph.operators[0].inputs[18] = b.random_constant(hidden.shape).index
    assert_refused(b, "must be a variable")


def test_svdf_rank_must_divide_the_filters():
    b = Builder()
    add_svdf(b, FLOAT)
    b.graph.operators[0].builtinOptions.rank = 0
    assert_refused(b, "has the rank 0")
