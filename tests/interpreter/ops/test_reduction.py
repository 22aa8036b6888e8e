"""Operators that work along axes: reductions, running sums and normalisations."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError, ModelError
from support.builder import Builder
from support.cases import Family, typed
from support.reals import on_reals

family = Family(__file__)


def draw_shape(b, rank):
    return (*b.shape(rank - 1, 5), b.choice(b.integer(1, 8), b.integer(9, 70)))


def add_reduction(b, operator, data, quantization, axis_type="int32"):
    rank, keep = len(data.shape), b.choice(False, True)
    axes = [b.integer(-rank, rank - 1) for _ in range(b.integer(1, rank))]
    shape = np.zeros(data.shape).sum(tuple({axis % rank for axis in axes}), keepdims=keep).shape
    computed = axis_type == "int32" and b.rng.random() < 0.2
    listed = (
        b.input((len(axes),), "int32", values=axes) if computed else b.constant(axes, axis_type)
    )
    output = b.output(shape, data.type, *quantization)
    b.op(operator, [data, listed], [output], keep_dims=keep)
    return tuple({axis % rank for axis in axes}), output


@family.generator(*typed("MEAN SUM", "float32 int8 int16"), seeds=12)
@family.generator(*typed("MEAN SUM", "uint8 int32 int64"), seeds=2)
def total(b, kind):
    operator, type = kind
    data = b.input(draw_shape(b, b.integer(1, 4)), type, *b.quantization(type))
    factor = b.choice(1, b.scale(0.1, 4) if operator == "MEAN" else b.scale(1, 30))
    add_reduction(b, operator, data, (data.scale and data.scale * factor, b.zero_point(type)))


@family.generator(*typed("REDUCE_MAX REDUCE_MIN", "float32 int8 uint8 int16 int32 int64"), seeds=3)
@family.generator(*typed("REDUCE_ALL REDUCE_ANY", "bool"), seeds=3)
def extremum(b, kind):
    (operator, type), quantization = kind, b.quantization(kind[1])
    data = b.input(b.shape(b.integer(1, 4)), type, *quantization)
    add_reduction(b, operator, data, quantization)


@family.generator(*typed("REDUCE_PROD", "float32 int8 int16 int32 int64"), seeds=2)
@family.generator(*typed("MEAN SUM", "float32 int8 int16"), seeds=1)
@family.generator(*typed("REDUCE_MAX REDUCE_MIN", "float32 int8"), ("REDUCE_ALL", "bool"), seeds=1)
def with_int64_axes(b, kind):
    """Values are multiples of 12, so that every mean is whole."""
    (operator, type), shape = kind, (2, 2)
    values = b.rng.integers(-1 if type == "bool" else 1, 3, shape) * (
        1 if "PROD" in operator else 12
    )
    quantization = (0.5, 0) if type in ("int8", "int16") else ()
    data = b.input(shape, type, *quantization, values=values)
    axes, output = add_reduction(b, operator, data, quantization, "int64")
    function = getattr(np, operator.removeprefix("REDUCE_").lower())
    return on_reals(lambda x: function(x, axes), [data], output)


@family.generator(*typed("ARG_MAX ARG_MIN", "float32 int8 uint8"), seeds=4)
def position(b, kind):
    (operator, type), rank = kind, b.integer(1, 4)
    shape, axis = b.shape(rank), b.integer(-rank, rank - 1)
    data = b.input(shape, type, *b.quantization(type), values=lambda rng: rng.integers(0, 4, shape))
    result, code = ("int64", 4) if type == "uint8" else ("int32", 2)
    output = b.output(np.delete(shape, axis), result)
    b.op(operator, [data, b.constant([axis], "int32")], [output], output_type=code)


@family.generator("float32", "int8", "int32", "int64")
def cumsum(b, type):
    rank = b.integer(1, 4)
    data = b.input(b.shape(rank), type, *b.quantization(type))
    output = b.output(
        data.shape, type, data.scale and data.scale * b.scale(1, 6), b.zero_point(type)
    )
    axis = b.constant(b.integer(-rank, rank - 1), "int32")
    b.op("CUMSUM", [data, axis], [output], exclusive=b.choice(0, 1), reverse=b.choice(0, 1))


@family.generator("float32", "int8", "uint8")
def l2_normalization(b, type):
    data = b.input(draw_shape(b, b.integer(1, 4)), type, *b.quantization(type))
    quantization = () if type == "float32" else (1 / 128, np.iinfo(type).min + 128)
    output = b.output(data.shape, type, *quantization)
    b.op("L2_NORMALIZATION", [data], [output], fused_activation_function=0)


def circle_operands(b, type, shapes):
    """The inputs, and an output that is shaped like the first."""
    quantization = {"float32": (), "uint8": (0.0213, 120), "int16": (1.07e-4, 0)}[type]
    inputs = [b.input(shape, type, *quantization) for shape in shapes]
    coarse = quantization and (0.0931, quantization[1])
    return inputs, b.output(shapes[0], type, *coarse)


@family.generator("float32", "uint8", "int16", seeds=3)
def instance_norm(b, type):
    shape = b.shape(b.integer(3, 4))
    axes, channels = ((1, 2), (shape[-1],)) if len(shape) == 4 else ((2,), (shape[1], 1))
    inputs, output = circle_operands(b, type, [shape, channels[:1], channels[:1]])
    b.op("INSTANCE_NORM", inputs, [output], epsilon=0.01)

    def normalize(x, gamma, beta):
        x = x.astype(float)
        unit = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01)
        return unit * gamma.reshape(channels) + beta.reshape(channels)

    return on_reals(normalize, inputs, output)


@family.generator("float32", "uint8", "int16", seeds=3)
def rms_norm(b, type):
    shape = b.shape(b.integer(3, 4))
    inputs, output = circle_operands(b, type, [shape, b.choice(shape[-1:], (1,))])
    b.op("RMS_NORM", inputs, [output], epsilon=0.01)

    def normalize(x, gamma):
        return gamma * x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 0.01)

    return on_reals(normalize, inputs, output)


@family.generator("float32", "uint8", "int16", seeds=3)
def rope(b, type):
    half = b.integer(1, 5)
    table = (1, 1, 1, 2 * half)
    inputs, output = circle_operands(b, type, [(*b.shape(3), 2 * half), table, table])
    b.op("ROPE", inputs, [output], mode=0)
    signs = np.repeat(np.float32([-1, 1]), half)
    return on_reals(
        lambda x, sin, cos: x * cos + signs * np.roll(x, half, -1) * sin, inputs, output
    )


@family.generator(*typed("MEAN SUM", "int8 int16"), seeds=1)
def unscaled(b, kind):
    (operator, type), bounds = kind, np.iinfo(kind[1])
    inputs = [b.input((5, 3, 20), type), b.constant([1], "int32")]
    b.op(operator, inputs, [b.output((5, 20), type)], keep_dims=False)
    combine = np.mean if operator == "MEAN" else np.sum
    return lambda x: [np.trunc(combine(x, 1, float)).clip(bounds.min, bounds.max).astype(type)]


test_generated = family.test()


def test_an_axis_out_of_range():
    stored, computed = Builder(), Builder()
    for b, axis in (
        (stored, stored.constant([2], "int32")),
        (computed, computed.input((1,), "int32")),
    ):
        b.op("SUM", [b.random_constant((2, 3)), axis], [b.output((2,))], keep_dims=False)
    with pytest.raises(ModelError, match="axis 2, but its input has rank 2"):
        Interpreter(stored.build()).prepare()
    with pytest.raises(ExecutionError, match="axis 2, but its input has rank 2"):
        Interpreter(computed.build()).run(np.int32([2]))
