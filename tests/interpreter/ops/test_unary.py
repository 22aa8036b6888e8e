"""Functions of one tensor: activations, softmaxes, mathematics and conversions."""

import math

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError
from support.builder import Builder, random_values
from support.cases import AS_TFLM, Family, typed
from support.reals import on_reals

family = Family(__file__)

FORMULAS = {
    **{
        name: getattr(np, name.lower())
        for name in ("CEIL", "COS", "FLOOR", "ROUND", "SIN", "SQUARE")
    },
    "ABS": np.abs,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "EXP": np.exp,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LOG": np.log,
    "NEG": np.negative,
    "RSQRT": lambda x: x**-0.5,
    "SQRT": np.sqrt,
}


def every_value(b, type, *quantization, lowest=None):
    """An input with all 8-bit codes, or many wider ones, in a length that no vector divides."""
    count = 256 + b.integer(1, 70)

    def draw(rng):
        values = random_values(rng, count, type)
        if values.itemsize == 1:
            values[:256] = np.arange(256).astype(type)
        elif type == "int16":
            values[:200] >>= rng.integers(0, 12, 200).astype(type)
        return values if lowest is None else np.where(values < lowest, lowest, values)

    return b.input((1, count), type, *quantization, values=draw)


def add_map(b, operator, data, *quantization, **options):
    output = b.output(data.shape, data.type, *quantization)
    b.op(operator, [data], [output], **options)
    return output


@family.generator(
    *["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LOG", "LOGISTIC", "NEG"],
    *["RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "RSQRT", "SIN", "SQRT", "SQUARE"],
    "TANH",
    seeds=2,
)
def real_function(b, operator):
    count, spread = b.integer(40, 90), b.choice(0.01, 1, 8)

    def draw(rng):
        values = np.append(rng.normal(0, spread, count - 6), [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])
        return np.abs(values) if operator in ("LOG", "SQRT", "RSQRT") else values

    options = {"approximate": b.choice(False, True)} if operator == "GELU" else {}
    add_map(b, operator, b.input((count,), values=draw), **options)


@family.generator(*typed("LOGISTIC TANH ELU EXP", "float32"), seeds=1)
def extreme_arguments(b, kind):
    add_map(b, kind[0], b.input((8,), values=[-np.inf, -1e30, -90, -1e-20, 0, 1e-20, 20, 80]))


@family.generator(*typed("RELU RELU6 ABS", "int8 int16"), ("HARD_SWISH", "int8"), ("ELU", "int8"))
@family.generator(*typed("RELU RELU6 HARD_SWISH", "uint8"), seeds=3)
@family.generator(*typed("RELU_N1_TO_1 RELU_0_TO_1", "int8 uint8"), seeds=2)
@family.generator(*typed("EXP GELU", "int8"), ("GELU", "uint8"), ("GELU", "int16"), seeds=2)
def rescaling_function(b, kind):
    operator, type = kind
    data = every_value(b, type, *b.quantization(type, 1e-4 if type == "int16" else 1e-2, 0.2))
    add_map(b, operator, data, data.scale * b.scale(0.2, 4), b.zero_point(type))


@family.generator("tiny input", "coarse output", seeds=2)
def hard_swish_shifts_beyond_16_bits(b, kind):
    scale, factor = (1e-7, 1) if kind == "tiny input" else (b.scale(1e-2, 0.2), 1000)
    add_map(b, "HARD_SWISH", every_value(b, "int8", scale, 3), scale * factor, -5)
    return AS_TFLM


@family.generator("float32", "int8", "int16", "uint8")
def leaky_relu(b, type):
    data = every_value(b, type, *b.quantization(type))
    quantization = data.scale and data.scale * b.scale(0.2, 4), b.zero_point(type)
    add_map(b, "LEAKY_RELU", data, *quantization, alpha=b.choice(0.01, 0.1, 0.25, 0.3, 1.5))


@family.generator(
    *typed("ABS ELU EXP LOG NEG SQRT RSQRT", "uint8"),
    *typed("CEIL COS FLOOR LOG NEG ROUND SIN SQRT SQUARE", "int8"),
    *typed("ELU HARD_SWISH NEG SQRT", "int16"),
    *typed("ABS NEG", "int32"),
    ("NEG", "int64"),
    seeds=1,
)
def function_that_no_peer_has(b, kind):
    operator, type = kind
    positive = operator in ("LOG", "SQRT", "RSQRT")
    if type in ("int32", "int64"):
        data, quantization = every_value(b, type), ()
    elif type == "int16":
        data = every_value(b, type, 1.73e-4, lowest=1 if positive else None)
        quantization = 0.0371, 0
    else:
        zero = 0 if type == "int8" else 100
        data = every_value(b, type, 0.0173, zero, lowest=zero + 1 if positive else None)
        quantization = 0.0371, zero
    return on_reals(FORMULAS[operator], [data], add_map(b, operator, data, *quantization))


@family.generator("EXP", "LOG", seeds=2)
def sampled_function(b, operator):
    data = every_value(b, "int16", b.scale(2e-5, 1e-4), lowest=256 if operator == "LOG" else None)
    add_map(b, operator, data, 1e-3, 0)


@family.generator("int8", "int16")
def rsqrt(b, type):
    scale, zero_point = b.quantization(type)
    data = every_value(b, type, scale, zero_point, lowest=zero_point)
    reach = 2**15 if type == "int16" else 2**8
    add_map(b, "RSQRT", data, b.scale(0.05, 2) / scale**0.5 / reach, b.zero_point(type))


@family.generator(*typed("LOGISTIC TANH", "int8 int16"), seeds=12)
@family.generator(*typed("LOGISTIC TANH", "uint8"), seeds=3)
def sigmoid(b, kind):
    operator, type = kind
    if type == "int16":
        scale, quantization = b.choice(2.0**-12, 2.0**-11, b.scale(1e-6, 0.01)), (2.0**-15, 0)
    else:
        low = np.iinfo(type).min
        scale, quantization = b.scale(1e-3, 2), (2.0**-7, low + 128)
        quantization = (2.0**-8, low) if operator == "LOGISTIC" else quantization
    add_map(b, operator, every_value(b, type, scale, b.zero_point(type)), *quantization)


def logits(b, type, *quantization):
    shape = (*b.shape(b.integer(0, 3), 3), b.choice(b.integer(1, 12), b.integer(13, 200)))
    return b.input(shape, type, *quantization)


@family.generator("float32", "int8", "int16", "int8 int16", "uint8", seeds=12)
def softmax(b, kind):
    type, result = kind.split()[0], kind.split()[-1]
    quantization = {
        "int8": (2.0**-8, -128),
        "uint8": (2.0**-8, 0),
        "int16": (2.0**-15, 0),
        "int8 int16": (2.0**-16, -32768),
    }.get(kind, ())
    data = logits(b, type, *b.quantization(type, *((1e-5, 0.01) if type == "int16" else (1e-3, 4))))
    output = b.output(data.shape, result, *quantization)
    b.op("SOFTMAX", [data], [output], beta=b.choice(1.0, 1.0, 0.5, 2.3))


@family.generator("float32", "int8", "uint8")
def log_softmax(b, type):
    quantization = () if type == "float32" else (1 / 16, np.iinfo(type).max)
    add_map(b, "LOG_SOFTMAX", logits(b, type, *b.quantization(type, 0.01)), *quantization)


@family.generator("bool", seeds=2)
def logical_not(b, type):
    add_map(b, "LOGICAL_NOT", b.input(b.shape(3), type))


@family.generator("int8", "int16", "uint8")
def quantize(b, type):
    count, (scale, zero_point) = b.integer(1, 100), b.quantization(type)
    reach = 1.2 * np.iinfo(type).max

    def draw(rng):  # Halves are ties.
        return np.round(rng.uniform(-reach, reach, count) * 4) / 4 * scale

    output = b.output((count,), type, scale, zero_point)
    b.op("QUANTIZE", [b.input((count,), values=draw)], [output])


@family.generator(-5, 5, seeds=1)
def quantize_beyond_int32(b, zero_point):
    data = b.input((40,), values=np.resize([np.nan, np.inf, -np.inf, 1e20, -1e20, 2e8, -2e8], 40))
    b.op("QUANTIZE", [data], [b.output((40,), "int8", 0.1, zero_point)])


@family.generator(
    *(("int8", to) for to in ("int8", "int16", "int32", "uint8")),
    *(("int16", to) for to in ("int8", "int16", "int32", "uint8")),
    *(("uint8", to) for to in ("int8", "uint8", "int16")),
    *(("int32", to) for to in ("int8", "int16")),
    seeds=4,
)
def requantize(b, kind):
    source, target = kind
    data = every_value(b, source, b.scale(), b.zero_point(source))
    without_peer = kind in (("int16", "uint8"), ("uint8", "int16"))
    factor = b.choice(0.25, 0.5) if without_peer else b.choice(1, b.scale(0.01, 300))
    output = b.output(data.shape, target, data.scale * factor, b.zero_point(target))
    b.op("QUANTIZE", [data], [output])
    return on_reals(np.asarray, [data], output) if without_peer else None


@family.generator("int8", "int16", "uint8", "int32", "float16", seeds=3)
def dequantize(b, type):
    data = every_value(b, type, *(() if type == "float16" else (b.scale(), b.zero_point(type))))
    output = b.output(data.shape)
    b.op("DEQUANTIZE", [data], [output])
    return on_reals(np.asarray, [data], output)


@family.generator("int4", seeds=2)
def dequantize_weights(b, type):
    weights, scales = random_values(b.rng, (3, 5), type), np.float32([0.1, 0.2, 0.3])
    b.op("DEQUANTIZE", [b.constant(weights, type, scales)], [b.output((3, 5))])
    return lambda: [weights * scales[:, None]]


TFLM_CASTS = "float32", "int8", "int16", "int32", "uint32", "bool"


@family.generator(
    *((source, target) for source in TFLM_CASTS for target in TFLM_CASTS),
    *[("uint8", "float32"), ("int64", "int32"), ("float32", "int64"), ("int32", "uint8")],
    seeds=1,
)
def cast(b, kind):
    source, target = kind
    low = 0 if target == "uint32" else -127
    values = b.rng.uniform(low, 127, 50).round(1) if source == "float32" else None
    b.op("CAST", [b.input((50,), source, values=values)], [b.output((50,), target)])


test_generated = family.test()


def test_rsqrt_of_a_negative_integer_fails():
    b = Builder()
    add_map(b, "RSQRT", b.input((2,), "int8", 0.1, 0), 0.1, 0)
    with pytest.raises(ExecutionError, match="negative"):
        Interpreter(b.build()).run(np.int8([4, -1]))
