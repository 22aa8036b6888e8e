"""Arithmetic, comparisons and selection, with broadcasting."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError, ModelError
from support.builder import Builder, random_values
from support.cases import Family, typed
from support.reals import on_reals, real

family = Family(__file__)

COMPARISONS = {
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
}


def broadcast_shapes(b, count=2):
    """The output's, then each input's. The last axis is at times longer than any vector."""
    shape = (*b.shape(b.integer(0, 3), 4), b.choice(b.integer(1, 9), b.integer(10, 80)))

    def reduced():
        kept = tuple(b.choice(extent, extent, 1) for extent in shape)
        return b.choice(shape, shape, kept, kept[b.integer(0, len(shape)) :])

    shapes = [reduced() for _ in range(count)]
    return np.broadcast_shapes(*shapes), *shapes


def activation(b):
    return {"fused_activation_function": b.choice(0, 0, 1, 2, 3)}


def nonzero(shape, type, zero=0):
    def draw(rng):
        values = random_values(rng, shape, type)
        return np.where(values == zero, np.array(zero ^ 1, values.dtype), values)

    return draw


@family.generator(*typed("ADD SUB", "int8 int16"), seeds=16)
@family.generator(*typed("ADD SUB", "float32 int32 uint8 int64"), seeds=4)
def add(b, kind):
    operator, type = kind
    shape, left, right = broadcast_shapes(b)
    first, second = b.quantization(type, 1e-5, 2), b.quantization(type, 1e-5, 2)
    output = first and (max(first[0], second[0]) * b.scale(0.25, 8), b.zero_point(type))
    operand = b.choice(b.input, b.input, b.random_constant)
    inputs = [b.input(left, type, *first), operand(right, type, *second)]
    b.op(operator, inputs, [b.output(shape, type, *output)], **activation(b))


@family.generator("int8", "int16", seeds=16)
@family.generator("float32", "int32", "uint8", "int64", seeds=4)
def mul(b, type):
    shape, left, right = broadcast_shapes(b)
    first, second = b.quantization(type), b.quantization(type)
    reach = 2**15 if type == "int16" else 2**7
    output = first and (first[0] * second[0] * b.scale(reach / 200, reach * 2), b.zero_point(type))
    operand = b.choice(b.input, b.input, b.random_constant)
    inputs = [b.input(left, type, *first), operand(right, type, *second)]
    b.op("MUL", inputs, [b.output(shape, type, *output)], **activation(b))


@family.generator("ADD", "MUL", seeds=2)
def constant_of_zeros_with_the_scale_0(b, operator):
    zeros = b.constant(np.zeros((1, 9)), "int16", 0.0)
    b.op(operator, [b.input((1, 9), "int16", 0.01), zeros], [b.output((1, 9), "int16", 0.01)])
    return lambda x: [x]  # For ADD, which TFLM refuses.


@family.generator("float32", "int8", "int16", "int32", "uint8")
def squared_difference(b, type):
    shape, *shapes = broadcast_shapes(b)
    inputs = [b.input(operand, type, *b.quantization(type, 0.01)) for operand in shapes]
    quantization = ()
    if inputs[0].scale:
        reach = 2**15 if type == "int16" else 2**8
        quantization = max(t.scale for t in inputs) ** 2 * reach * b.scale(0.1, 4), 0
    if type == "uint8":  # No runtime has this, but it must equal int8 with zero points moved.
        inputs[0].scale = inputs[1].scale = 0.5
        for tensor in inputs:
            b.graph.tensors[tensor.index].quantization.scale[:] = 0.5
        quantization = 16.0, 0
    output = b.output(shape, type, *quantization)
    b.op("SQUARED_DIFFERENCE", inputs, [output])
    return on_reals(lambda x, y: (x - y) ** 2, inputs, output) if type == "uint8" else None


@family.generator("float32", "int32", "int64", seeds=4)
def div(b, type):
    shape, left, right = broadcast_shapes(b)
    inputs = [b.input(left, type), b.input(right, type, values=nonzero(right, type))]
    b.op("DIV", inputs, [b.output(shape, type)], fused_activation_function=0)
    return lambda x, y: [np.trunc(x / y).astype(type)]


@family.generator("int8", "uint8", "int16")
def quantized_div(b, type):
    shape, left, right = broadcast_shapes(b)
    zero = 128 if type == "uint8" else 0
    divisors = b.rng.choice([-7, -3, -1, 1, 3, 5, 7], right) + zero
    dividends = b.input(left, type, 0.5, b.zero_point(type))
    output = b.output(shape, type, 0.25 if type == "int16" else b.scale(0.05, 0.25), zero)
    b.op("DIV", [dividends, b.constant(divisors, type, 0.5, zero)], [output], **activation(b))
    if type == "int16":
        b.graph.operators[0].builtinOptions.fusedActivationFunction = 0
        return on_reals(lambda x: x / (divisors / 2), [dividends], output)
    return None


@family.generator(*typed("FLOOR_DIV FLOOR_MOD", "float32 int32 int64"), seeds=3)
def floored(b, kind):
    (operator, type), (shape, left, right) = kind, broadcast_shapes(b)
    inputs = [b.input(left, type), b.input(right, type, values=nonzero(right, type))]
    b.op(operator, inputs, [b.output(shape, type)])
    return lambda x, y: [(x // y if operator == "FLOOR_DIV" else x - x // y * y)]


@family.generator(*typed("MAXIMUM MINIMUM", "float32 int8 int16 int32 int64 uint8"), seeds=3)
def extremum(b, kind):
    (operator, type), (shape, *shapes) = kind, broadcast_shapes(b)
    quantization = b.quantization(type)
    inputs = [b.input(operand, type, *quantization) for operand in shapes]
    b.op(operator, inputs, [b.output(shape, type, *quantization)])


@family.generator("float32", "int32", "uint8", "int16", seeds=2)
def power(b, type):
    shape, left, right = broadcast_shapes(b)
    quantization = (0.25, 0) if type in ("uint8", "int16") else ()
    inputs = [
        b.input(operand, type, *quantization, values=b.rng.integers(1, 7, operand))
        for operand in (left, right)
    ]
    output = b.output(shape, type, *(quantization and (0.013, 0)))
    b.op("POW", inputs, [output])
    return on_reals(np.power, inputs, output) if quantization else None


@family.generator("float32", "int8", "int16", "uint8", "int16 slopes")
def prelu(b, kind):
    type, slope_type = kind.split()[0], {"int16": "int8", "int16 slopes": "int16"}.get(kind, kind)
    shape = (*b.shape(3, 4), b.integer(1, 40))
    exact = slope_type == "int16"
    data = b.input(shape, type, *((2.0**-8, 0) if exact else b.quantization(type)))
    scaling = (2.0**-4, 0) if exact else b.quantization(slope_type, 1e-3, 1e-2)
    slopes = b.input(b.choice(shape[-1:], shape[1:]), slope_type, *scaling)
    scale = data.scale and (2.0**-12 if exact else data.scale * b.scale(0.5, 2))
    output = b.output(shape, type, scale, b.zero_point(type))
    b.op("PRELU", [data, slopes], [output])
    return (
        on_reals(lambda x, a: np.where(x < 0, x * a, x), [data, slopes], output) if exact else None
    )


@family.generator(
    *typed(" ".join(COMPARISONS), "float32 int8 int16 int32 int64 uint8"),
    *typed("EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR", "bool"),
    seeds=2,
)
def compare(b, kind):
    (operator, type), (shape, *shapes) = kind, broadcast_shapes(b)

    def operand(shape):
        quantization = (b.choice(0.25, 0.5, 0.3), b.integer(0, 1)) if "8" in type else ()
        quantization = (b.choice(0.25, 0.5), 0) if type == "int16" else quantization
        return b.input(shape, type, *quantization, values=lambda rng: rng.integers(0, 4, shape))

    inputs = [operand(shape) for shape in shapes]
    b.op(operator, inputs, [b.output(shape, "bool")])
    if type == "int16":
        return lambda *values: [COMPARISONS[operator](*map(real, inputs, values))]
    return None


@family.generator(*typed("SELECT SELECT_V2", "float32 int8 int16 uint8 int32 int64 bool"), seeds=2)
def select(b, kind):
    (operator, type), (shape, *shapes) = kind, broadcast_shapes(b, 3)
    if operator == "SELECT":
        shapes = b.choice(shape, shape[:1]), shape, shape
    quantization = b.quantization(type)
    choices = [b.input(operand, type, *quantization) for operand in shapes[1:]]
    b.op(operator, [b.input(shapes[0], "bool"), *choices], [b.output(shape, type, *quantization)])


@family.generator("float32", "int8", "int32")
def add_n(b, type):
    shape, quantization = b.shape(b.integer(1, 4)), b.quantization(type)
    inputs = [b.input(shape, type, *quantization) for _ in range(b.integer(2, 5))]
    output = quantization and (quantization[0] * b.scale(1, 8), b.zero_point(type))
    b.op("ADD_N", inputs, [b.output(shape, type, *output)])


test_generated = family.test()


def test_shapes_that_do_not_broadcast():
    b = Builder()
    b.op("ADD", [b.input((2, 3)), b.input((4,))], [b.output((2, 3))])
    with pytest.raises(ModelError, match=r"\[2, 3\] and \[4\], which do not broadcast"):
        Interpreter(b.build()).prepare()


@pytest.mark.parametrize("operator", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_integer_division_by_zero(operator):
    b = Builder()
    b.op(operator, [b.input((2,), "int32"), b.input((2,), "int32")], [b.output((2,), "int32")])
    with pytest.raises(ExecutionError, match=rf"\({operator}\): a divisor is zero"):
        Interpreter(b.build()).run(np.int32([1, 2]), np.int32([1, 0]))
