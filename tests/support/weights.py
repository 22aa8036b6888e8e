"""Random operands for generated operators with weights."""

import copy
import re
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import pytest
from circle_schema.v0_10.circle.TensorType import TensorType

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError
from support.builder import numpy_type, random_values
from support.compare import assert_equal
from support.peers import run_litert

_SPREAD = {"int4": 4, "int8": 64, "uint8": 64, "int16": 16_000}

# A kind is "data weights bias", with "-" for no bias.
TFLM_KINDS = (
    "float32 float32 float32",
    "int8 int8 int32",
    "int8 int4 int32",
    "int16 int8 int64",
)
LITERT_KINDS = ("uint8 uint8 int32", "float32 int8 float32")


@dataclass
class Layer:
    data: object
    weights: object
    bias: object
    output: object

    @property
    def inputs(self):
        return [self.data, self.weights, self.bias]


def draw_layer(b, kind, shapes, axis=0, *, per_channel=None, computed=None, zero_points=None):
    """`shapes` are the data's, the weights' and the output's.

    The output's scale suits the sums, or is now and then far off, so that they saturate or vanish.
    `computed` weights and biases are inputs of the model. `zero_points` are for the three tensors.
    """
    data_type, weight_type, bias_type = kind.split()
    data_shape, weight_shape, output_shape = shapes
    channels = weight_shape[axis]
    if per_channel is None:
        per_channel = weight_type != "uint8" and b.choice(True, True, False)
    if computed is None:
        computed = weight_type == data_type and b.integer(0, 4) == 0
    weight_zero = b.zero_point("uint8") if weight_type == data_type == "uint8" else 0
    zeros = zero_points or (b.zero_point(data_type), weight_zero, b.zero_point(data_type))
    operand = b.input if computed else b.random_constant
    scale = b.scale(1e-4, 0.1)
    scales = np.float32([scale * b.scale(0.25, 2) for _ in range(channels if per_channel else 1)])
    quantization = () if weight_type == "float32" else (scales, zeros[1], axis)
    if data_type == "float32":
        operand = partial(hybrid_weights, b) if quantization else operand
        data, weights = b.input(data_shape), operand(weight_shape, weight_type, *quantization)
        operand = b.input if computed else b.random_constant
        bias = None if bias_type == "-" else operand((channels,))
        return Layer(data, weights, bias, b.output(output_shape))
    data = b.input(data_shape, data_type, b.scale(1e-5, 2), zeros[0])
    weights = operand(weight_shape, weight_type, *quantization)
    spread = _SPREAD[weight_type] * (prod(weight_shape) / channels) ** 0.5
    bias = None
    if bias_type != "-":
        reach = min(spread * _SPREAD[data_type], np.iinfo(bias_type).max / 8)
        values = b.rng.normal(0, reach, channels).astype(bias_type)
        bias_quantization = bias_type, data.scale * scales
        if computed:
            bias = b.input((channels,), *bias_quantization, values=values)
        else:
            bias = b.constant(values, *bias_quantization)
    gain = b.choice(1, 1, 1, 1, 2, 1 / 8, 64)
    output_scale = data.scale * scale * 2.0 ** round(np.log2(spread * gain))
    output_scale *= b.scale(0.5, 2)
    return Layer(data, weights, bias, b.output(output_shape, data_type, output_scale, zeros[2]))


def hybrid_weights(b, shape, type, *quantization):
    """Without -128, as converters write them: LiteRT's x86 kernels cannot negate it."""
    values = np.maximum(random_values(b.rng, shape, type.lstrip("u")), -127)
    return b.constant(values.view(numpy_type(type)), type, *quantization)


def values_of(b, tensor):
    """A constant's values."""
    stored = b.model.buffers[b.graph.tensors[tensor.index].buffer].data
    if tensor.type == "int4":
        nibbles = np.column_stack([stored & 15, stored >> 4]).reshape(-1)[: prod(tensor.shape)]
        stored = (nibbles ^ 8) - 8
    return stored.view(numpy_type(tensor.type)).reshape(tensor.shape)


def real_values(values, tensor, axis=0):
    """float64 values of a tensor that may be quantised."""
    if tensor.scale is None:
        return values.astype(np.float64)
    along = [-1 if i == axis else 1 for i in range(values.ndim)]
    scale = np.reshape(np.float32(tensor.scale), along).astype(np.float64)
    return (values.astype(np.float64) - np.reshape(tensor.zero_point, along)) * scale


def assert_near_real(actual, real, output, activation):
    """Within one step of `real`, clamped and quantised as the tensor `output`."""
    low, high = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}.get(activation, (-np.inf, np.inf))
    real = np.clip(real, low, high).reshape(actual.shape)
    if output.scale is None:
        assert_equal(actual, np.float32(real))
        return
    bounds = np.iinfo(actual.dtype)
    steps = np.clip(real / np.float32(output.scale) + output.zero_point, bounds.min, bounds.max)
    np.testing.assert_allclose(actual, np.round(steps), rtol=0, atol=1)


def assert_reported(b, verdict, message):
    findings = Interpreter(b.build()).findings
    assert any(f.verdict == verdict and re.search(message, f.message) for f in findings), findings


def assert_refused(b, message, **arguments):
    with pytest.raises(ModelError, match=message):
        Interpreter(b.build(), **arguments).prepare()


def twin(b, edit):
    """The model's bytes after `edit(builder)`, which leaves `b` as it is."""
    other = copy.deepcopy(b)
    edit(other)
    return other.build()


def retype(b, tensor, type):
    """Store a constant's values in a wider type."""
    values, stored = values_of(b, tensor).astype(type), b.graph.tensors[tensor.index]
    stored.buffer, stored.type = b.buffer(values.tobytes()), getattr(TensorType, type.upper())


def as_litert_runs(model):
    """A formula: LiteRT's answer for another model, which means the same."""
    return lambda *inputs: run_litert(model, [inputs]).outputs[0]
