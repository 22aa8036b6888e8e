"""CONV_2D, DEPTHWISE_CONV_2D and TRANSPOSE_CONV."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, Verdict
from microtwin.interpreter.backends.numpy import weighted
from microtwin.schema import Padding
from support.builder import Builder
from support.cases import AS_TFLM, Family
from support.compare import assert_all_equal
from support.weights import (
    LITERT_KINDS,
    TFLM_KINDS,
    as_litert_runs,
    assert_near_real,
    assert_refused,
    assert_reported,
    draw_layer,
    real_values,
    retype,
    twin,
    values_of,
)
from support.windows import draw_window

family = Family(__file__)

INT32 = 2


def add_conv(b, kind, groups=None, options=(), **layer):
    window = draw_window(b, dilated=True)
    groups = groups or b.choice(1, 1, 1, 2, 3)
    batches, depth, channels = b.integer(1, 2), b.integer(1, 9), groups * b.integer(1, 19)
    shapes = (
        (batches, *window.input, groups * depth),
        (channels, *window.taps, depth),
        (batches, *window.output, channels),
    )
    made = draw_layer(b, kind, shapes, **layer)
    b.op("CONV_2D", made.inputs, [made.output], **window.options | dict(options))
    return made


def add_depthwise(b, kind, options=(), **layer):
    window = draw_window(b, dilated=True)
    batches, depth, multiplier = b.integer(1, 2), b.integer(2, 20), b.choice(1, 1, 2, 3)
    shapes = (
        (batches, *window.input, depth),
        (1, *window.taps, depth * multiplier),
        (batches, *window.output, depth * multiplier),
    )
    made = draw_layer(b, kind, shapes, axis=3, **layer)
    options = window.options | {"depth_multiplier": multiplier} | dict(options)
    inputs = made.inputs if made.bias else made.inputs[:2]
    b.op("DEPTHWISE_CONV_2D", inputs, [made.output], **options)
    return made


def add_transposed(b, kind, misfit=0, stored_shape=True, **layer):
    window = draw_window(b)
    batches, depth, channels = b.integer(1, 2), b.integer(1, 9), b.integer(1, 19)
    shapes = (
        (batches, *(max(size + misfit, 1) for size in window.output), depth),
        (channels, *window.taps, depth),
        (batches, *window.input, channels),
    )
    made = draw_layer(b, kind, shapes, **layer)
    shape = np.int32(shapes[2])
    shape = b.constant(shape) if stored_shape else b.input((4,), "int32", values=shape)
    inputs = [shape, made.weights, made.data] + [made.bias] * (made.bias is not None)
    b.op("TRANSPOSE_CONV", inputs, [made.output], **window.options)
    return made


ADD = {"conv": add_conv, "depthwise": add_depthwise, "transposed": add_transposed}


@family.generator(*TFLM_KINDS, "int16 int8 int32", seeds=4)
@family.generator("float32 float32 -", "int8 int8 -", "int16 int8 -", seeds=2)
def conv(b, kind):
    add_conv(b, kind)


@family.generator("int16 int8 -", seeds=2)
def conv_with_a_declared_accumulator(b, kind):
    add_conv(b, kind, options={"quantized_bias_type": INT32})


@family.generator(*LITERT_KINDS, "float32 int4 float32", "int16 int4 int64", seeds=4)
def conv_beyond_tflm(b, kind):
    add_conv(b, kind, groups=1 if "uint8" in kind else None, computed=False)


@family.generator(*TFLM_KINDS, *LITERT_KINDS, seeds=4)
def depthwise(b, kind):
    add_depthwise(b, kind, per_channel=True if kind == "float32 int8 float32" else None)


@family.generator("float32 float32 -", "int8 int8 -", "int16 int8 -", seeds=2)
def depthwise_without_bias(b, kind):
    add_depthwise(b, kind)
    return AS_TFLM


@family.generator("int16 int4 int64", seeds=2)
def depthwise_with_int4_and_int16(b, kind):
    made = add_depthwise(b, kind)
    return as_litert_runs(twin(b, lambda other: retype(other, made.weights, "int8")))


@family.generator("int16 int8 int32", seeds=2)
def depthwise_with_a_narrow_bias(b, kind):
    made = add_depthwise(b, kind)
    return as_litert_runs(twin(b, lambda other: retype(other, made.bias, "int64")))


@family.generator("int16 int8 int32", seeds=2)
def transposed_with_a_narrow_bias(b, kind):
    made = add_transposed(b, kind)
    return as_litert_runs(twin(b, lambda other: retype(other, made.bias, "int64")))


@family.generator(*(kind for kind in TFLM_KINDS if "int4" not in kind), *LITERT_KINDS, seeds=4)
@family.generator("int16 int8 int16", "float32 float32 -", "int8 int8 -", "int16 int8 -", seeds=2)
def transposed(b, kind):
    add_transposed(b, kind, per_channel=True if kind == "float32 int8 float32" else None)


@family.generator("int16 int16 int64", seeds=2)
def transposed_with_int16_weights(b, kind):
    """The weights fit int8, and in that type LiteRT runs them."""
    made = add_transposed(b, "int16 int8 int64")
    narrow = b.build()
    retype(b, made.weights, "int16")
    return as_litert_runs(narrow)


@family.generator("smaller", "larger", seeds=2)
def transposed_input_of_another_size(b, kind):
    add_transposed(b, "int8 int8 int32", misfit=2 if kind == "larger" else -1, stored_shape=False)


@family.generator(*ADD, seeds=2)
def weight_zero_point_is_ignored(b, operator):
    ADD[operator](b, "int8 int8 int32", zero_points=(3, 17, -5))
    return AS_TFLM


@family.generator(*ADD, seeds=2)
def int16_zero_points_are_ignored(b, operator):
    ADD[operator](b, "int16 int8 int64", zero_points=(300, 0, -500))
    return AS_TFLM


test_generated = family.test()


def real_result(operator, made, b, data):
    """In float64, by scattering each input pixel through each tap."""
    options = b.graph.operators[0].builtinOptions
    data = real_values(data, made.data)
    weights = real_values(values_of(b, made.weights), made.weights, 3 * (operator == "depthwise"))
    result = np.zeros(made.output.shape) + real_values(values_of(b, made.bias), made.bias)
    coarse, fine = (data, result) if operator == "transposed" else (result, data)
    strides = np.array([options.strideH, options.strideW])
    dilations = np.array([getattr(options, f"dilation{axis}Factor", 1) for axis in "HW"])
    reach = (
        np.subtract(coarse.shape[1:3], 1) * strides + np.subtract(weights.shape[1:3], 1) * dilations
    )
    before = np.maximum(reach + 1 - fine.shape[1:3], 0) // 2
    for place in np.ndindex(coarse.shape[1:3]):
        for tap in np.ndindex(weights.shape[1:3]):
            y, x = place * strides + tap * dilations - before
            if not (0 <= y < fine.shape[1] and 0 <= x < fine.shape[2]):
                continue
            w = weights[:, *tap]
            if operator == "transposed":
                result[:, y, x] += data[:, *place] @ w.T
            elif operator == "conv":
                result[:, *place] += data[:, y, x] @ w.T
            else:
                result[:, *place] += np.repeat(data[:, y, x], w.size // data.shape[3], axis=1) * w
    return result, options.fusedActivationFunction


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["uint8 uint8 int32", "int16 int16 int64", "float32 int8 float32"])
@pytest.mark.parametrize("operator", ADD)
def test_circle_quantisation_follows_the_real_numbers(operator, kind, seed):
    b = Builder(seed)
    layer = {"groups": 1} if operator == "conv" else {}
    made = ADD[operator](b, kind, per_channel=True, computed=False, **layer)
    if "uint8" in kind:
        made.weights.zero_point = b.rng.integers(100, 156, len(made.weights.scale))
        b.graph.tensors[made.weights.index].quantization.zeroPoint = made.weights.zero_point
    [data] = b.sample()
    real, activation = real_result(operator, made, b, data)
    for target in ("fallback", "native"):
        [actual] = Interpreter(b.build(b"CIR0"), target=target).run(data)
        assert_near_real(actual, real, made.output, activation)


@pytest.mark.parametrize("seed", range(3))
def test_patches_taken_in_parts_give_the_same(monkeypatch, seed):
    b = Builder(seed)
    add_conv(b, "int8 int8 int32")
    interpreter, inputs = Interpreter(b.build(), target="fallback"), b.sample()
    whole = interpreter.run(*inputs)
    monkeypatch.setattr(weighted, "_LARGEST_COPY", 50)
    assert_all_equal(interpreter.run(*inputs), whole)


def small_conv(operator="CONV_2D", weights=(4, 3, 3, 2), bias=4, scales=0.1, axis=0, **options):
    b = Builder()
    inputs = [
        b.input((1, 5, 5, 2), "int8", 0.1),
        b.random_constant(weights, "int8", scales, 0, axis),
        b.random_constant((bias,), "int32", 0.01),
    ]
    if operator == "TRANSPOSE_CONV":
        inputs = [b.constant(np.int32(options.pop("shape"))), inputs[1], inputs[0], inputs[2]]
    output = b.output((1, 5, 5, 4), "int8", options.pop("output_scale", 0.5))
    b.op(operator, inputs, [output], **{"stride_h": 1, "stride_w": 1} | options)
    return b


DEPTHWISE = {"operator": "DEPTHWISE_CONV_2D", "weights": (1, 3, 3, 4)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": (4, 3, 3, 3)}, "does not fit an input with 2 channels"),
        ({"weights": (4, 3, 2)}, "must have rank 4"),
        ({"weights": (4, 3, 0, 2)}, "is empty"),
        ({"bias": 5}, "has 5 values for 4 channels"),
        ({"scales": None}, "has no scale"),
        ({"scales": [0.1] * 3, "axis": 1}, "needs 1, or 4 along axis 0"),
        ({"scales": [0.1, np.nan, 0.1, 0.1]}, "negative or not finite"),
        ({"dilation_h_factor": 0}, "dilation of 0"),
        ({"padding": Padding.VALID}, r"the inputs give \[1, 3, 3, 4\]"),
        (DEPTHWISE | {"weights": (2, 3, 3, 4)}, "does not fit"),
        ({"operator": "TRANSPOSE_CONV", "shape": [1, 5, 5]}, "four positive numbers"),
        ({"operator": "TRANSPOSE_CONV", "shape": [1, 6, 5, 4]}, r"give \[1, 6, 5, 4\]"),
    ],
)
def test_refusals(arguments, message):
    assert_refused(small_conv(**arguments), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (DEPTHWISE | {"depth_multiplier": 1}, "depth_multiplier of 1.*shapes give 2"),
        ({"output_scale": 1e-12}, "more than TFLM's fixed point holds"),
        ({"weights": (4, 4, 3, 2), "scales": [0.1, 0.2] * 2, "axis": 1}, "along axis 1"),
    ],
)
def test_misbehaviour_is_reported(arguments, message):
    assert_reported(small_conv(**arguments), Verdict.TFLM_MISBEHAVES, message)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (4, 3), (1, 2), (2, 2)])
def test_a_transposed_convolution_spreads_nan_only_under_its_kernel(kernel, stride, value):
    b, side = Builder(), 3 * stride + kernel
    shape, weights = (1, side, side, 3), b.constant(np.ones((3, kernel, kernel, 2)), "float32")
    operands = [b.constant(shape, "int32"), weights, b.input((1, 4, 4, 2))]
    options = {"padding": Padding.VALID, "stride_h": stride, "stride_w": stride}
    b.op("TRANSPOSE_CONV", operands, [b.output(shape)], **options)
    image = np.zeros((1, 4, 4, 2), np.float32)
    image[0, 1, 1] = value
    for target in ("fallback", "native"):
        interpreter = Interpreter(b.build(), target=target)
        assert np.count_nonzero(interpreter.run(image)[0]) == kernel * kernel * 3
        assert interpreter.is_compiled == (target == "native")
