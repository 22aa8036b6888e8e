"""FULLY_CONNECTED and BATCH_MATMUL."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from support.builder import Builder
from support.cases import AS_TFLM, Family
from support.weights import (
    LITERT_KINDS,
    TFLM_KINDS,
    assert_near_real,
    assert_refused,
    draw_layer,
    real_values,
    retype,
    twin,
    values_of,
)
from support.windows import draw_activation

family = Family(__file__)

INT32, INT64 = 2, 4


def add_dense(b, kind, options=(), depth=None, **layer):
    rows, units, keep = b.shape(b.integer(1, 3), 3), b.integer(2, 40), b.choice(True, False)
    depth = depth or b.choice(b.integer(1, 70), b.integer(1, 70), 1500)
    shapes = (*rows, depth), (units, depth), (*rows, units) if keep else (np.prod(rows), units)
    made = draw_layer(b, kind, shapes, **layer)
    options = {
        "fused_activation_function": draw_activation(b),
        "keep_num_dims": keep,
        "asymmetric_quantize_inputs": b.choice(True, False),
    } | dict(options)
    b.op("FULLY_CONNECTED", made.inputs, [made.output], **options)
    return made


@family.generator(*TFLM_KINDS, "int16 int8 int32", *LITERT_KINDS, seeds=4)
@family.generator("float32 float32 -", "int8 int8 -", "int16 int8 -", seeds=2)
@family.generator("float32 uint8 float32", "float32 int4 -", seeds=2)
def dense(b, kind):
    add_dense(b, kind, per_channel=False)


@family.generator("int8 int8 int32", "int16 int8 int32", "int16 int8 int64", seeds=3)
@family.generator("float32 int8 float32", seeds=3)
def dense_per_channel(b, kind):
    add_dense(b, kind, per_channel=True)


@family.generator("int16 int8 -", seeds=2)
def dense_with_a_declared_accumulator(b, kind):
    add_dense(b, kind, {"quantized_bias_type": INT32})


@family.generator("int16 int16 int64", seeds=3)
def dense_with_int16_weights(b, kind):
    add_dense(b, kind, {"quantized_bias_type": INT64})


@family.generator("int8 int8 int32", seeds=2)
def channel_zero_points_are_ignored(b, kind):
    add_dense(b, kind, per_channel=True, zero_points=(3, 17, -5))
    return AS_TFLM


@family.generator("int8 int8 int32", seeds=2)
def one_weight_zero_point_is_applied(b, kind):
    add_dense(b, kind, per_channel=False, zero_points=(3, 17, -5))
    return AS_TFLM


@family.generator("int8 int4 int32", seeds=2)
def int4_per_channel(b, kind):
    made = add_dense(b, kind, per_channel=True)
    # LiteRT rounds an int8 FULLY_CONNECTED in another way; the twin is TFLM's own.
    model = twin(b, lambda other: retype(other, made.weights, "int8"))
    return Interpreter(model, target="fallback").run


@family.generator("int8 int8 int32", seeds=2)
def bias_scale_that_differs(b, kind):
    made = add_dense(b, kind, per_channel=False)
    model = b.build()
    b.graph.tensors[made.bias.index].quantization.scale += np.float32(0.03 * made.output.scale)
    return Interpreter(model, target="fallback").run


@family.generator("float32", seeds=2)
def shuffled(b, _):
    units, depth = 16 * b.integer(1, 3), b.integer(2, 20)
    weights = b.rng.normal(size=(units, depth)).astype(np.float32)
    order = [(16 * i + k, j) for i in range(units // 16) for j in range(depth) for k in range(16)]
    stored = b.constant(np.reshape([weights[place] for place in order], weights.shape))
    b.op(
        "FULLY_CONNECTED", [b.input((2, depth)), stored], [b.output((2, units))], weights_format=127
    )
    return lambda x: [x @ weights.T]


@family.generator("int16 int8 int64", seeds=2)
def dense_with_int16_zero_points(b, kind):
    add_dense(b, kind, zero_points=(300, 0, -500))


def add_matmul(b, kind, rank=None, **layer):
    batches = b.shape(rank - 2 if rank else b.integer(0, 3), 3)
    rows, depth, columns = b.integer(1, 9), b.integer(1, 40), b.integer(2, 20)
    adj_x, adj_y = b.choice(True, False), b.choice(True, False)
    sides = [tuple(b.choice(n, n, 1) for n in batches) for _ in range(2)]
    shorter = b.integer(0, 1)
    sides[shorter] = sides[shorter][b.integer(0, len(batches)) :]
    left = sides[0] + ((depth, rows) if adj_x else (rows, depth))
    right = sides[1] + ((columns, depth) if adj_y else (depth, columns))
    shapes = left, right, (*np.broadcast_shapes(*sides), rows, columns)
    made = draw_layer(b, kind, shapes, len(right) - 1 - adj_y, **{"per_channel": False} | layer)
    asymmetric = b.choice(True, False)
    options = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": asymmetric}
    b.op("BATCH_MATMUL", made.inputs[:2], [made.output], **options)
    return made, adj_x, adj_y


@family.generator("float32", "int8", "int16", seeds=6)
def matmul(b, type):
    zero_points = tuple(b.zero_point(type) for _ in range(3))
    add_matmul(b, f"{type} {type} -", computed=b.choice(True, True, False), zero_points=zero_points)


@family.generator("float32 int8 -", "int16 int8 -", seeds=4)
def matmul_beyond_tflm(b, kind):
    # With more batch axes, LiteRT's hybrid kernel gives rows the scales of other rows.
    add_matmul(b, kind, rank=b.integer(2, 3) if "float32" in kind else None)


@family.generator("int8 int8 -", seeds=2)
def matmul_uses_the_first_scale(b, kind):
    add_matmul(b, kind, per_channel=True)
    return AS_TFLM


@family.generator("rank-6", "zero-point", seeds=1)
def matmul_that_tflm_refuses(b, kind):
    batches, zero = ((2, 1, 2, 1), 0) if kind == "rank-6" else ((), 9)
    left = b.input(
        (*batches, 3, 4), "int16", 1, zero, values=b.rng.integers(-50, 50, (*batches, 3, 4))
    )
    right = b.constant(b.rng.integers(-50, 50, (4, 5)), "int16", 1)
    b.op("BATCH_MATMUL", [left, right], [b.output((*batches, 3, 5), "int16", 1)], adj_x=False)
    return lambda x: [(x - zero) @ values_of(b, right)]


test_generated = family.test()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kind",
    [
        "uint8 uint8 int32",
        "int16 int16 int64",
        "int16 int4 int64",
        "float32 int16 float32",
        "float32 uint8 float32",
    ],
)
def test_circle_quantisation_follows_the_real_numbers(kind, seed):
    b = Builder(seed)
    made = add_dense(b, kind, per_channel=True, computed=False)
    if "uint8" in kind:
        made.weights.zero_point = b.rng.integers(100, 156, len(made.weights.scale))
        b.graph.tensors[made.weights.index].quantization.zeroPoint = made.weights.zero_point
    [data] = b.sample()
    weights, bias = (real_values(values_of(b, t), t) for t in (made.weights, made.bias))
    real = real_values(data, made.data) @ weights.T + bias
    activation = b.graph.operators[0].builtinOptions.fusedActivationFunction
    for target in ("fallback", "native"):
        [actual] = Interpreter(b.build(b"CIR0"), target=target).run(data)
        assert_near_real(actual, real, made.output, activation)


@pytest.mark.parametrize("seed", range(4))
def test_hybrid_matmul_with_batch_axes_errs_by_its_quantisation_only(seed):
    b = Builder(seed)
    made, adj_x, adj_y = add_matmul(b, "float32 int8 -", rank=5)
    [data] = b.sample()
    left = data.swapaxes(-1, -2) if adj_x else data
    right = real_values(values_of(b, made.weights), made.weights)
    right = right.swapaxes(-1, -2) if adj_y else right
    half_steps = np.abs(left).max(axis=-1, keepdims=True) / 254
    [actual] = Interpreter(b.build()).run(data)
    bound = half_steps * np.abs(right).sum(axis=-2, keepdims=True)
    assert (np.abs(actual - left @ right) <= 1.001 * bound).all()


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_input_of_zeros_gives_the_bias(asymmetric):
    b = Builder()
    options = {"asymmetric_quantize_inputs": asymmetric, "fused_activation_function": 0}
    made = add_dense(b, "float32 int8 float32", options)
    [actual] = Interpreter(b.build()).run(np.zeros(made.data.shape, np.float32))
    assert (actual == values_of(b, made.bias)).all()


@pytest.mark.parametrize(
    ("operator", "shapes", "options", "message"),
    [
        ("FULLY_CONNECTED", [(2, 5), (3, 4), (2, 3)], {}, "does not fit the input"),
        ("FULLY_CONNECTED", [(2, 4), (3, 4), (2, 5)], {}, r"the inputs give \[2, 3\]"),
        ("FULLY_CONNECTED", [(2, 4), (3, 4), (2, 3)], {"weights_format": 1}, "weights format 1"),
        ("FULLY_CONNECTED", [(2, 4), (3, 4), (2, 3)], {"weights_format": 127}, "16 \\* n rows"),
        ("BATCH_MATMUL", [(4,), (4, 3), (3,)], {}, "not a matrix"),
        ("BATCH_MATMUL", [(2, 4), (4, 3), (2, 3)], {"adj_y": True}, "cannot multiply"),
        ("BATCH_MATMUL", [(2, 2, 4), (3, 4, 3), (3, 2, 3)], {}, "cannot multiply"),
    ],
)
def test_refusals(operator, shapes, options, message):
    b = Builder()
    inputs = [b.input(shapes[0]), b.random_constant(shapes[1])]
    b.op(operator, inputs, [b.output(shapes[2])], **options)
    assert_refused(b, message)
