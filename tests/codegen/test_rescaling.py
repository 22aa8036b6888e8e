"""The cheaper requantisations, against TFLM's arithmetic on every sum within the bounds."""

import itertools

import numpy as np
import pytest

from microtwin.codegen.rescaling import bound_sums, fit_line, fit_plane
from microtwin.interpreter import Graph
from microtwin.interpreter.core.fixed_point import ARITHMETICS
from microtwin.interpreter.core.primitives import Multiplier, Requantization, WeightedSum
from microtwin.schema import load_model
from support.builder import Builder

INT8 = np.dtype(np.int8)


def layer(weights, bias, reals, *, arithmetic="tflm", zero_point=-128, low=-128, high=127):
    return WeightedSum(
        weights=np.asarray(weights, INT8),
        channel_axis=0,
        weight_zero_points=np.zeros(1, np.int32),
        bias=np.asarray(bias, np.int32),
        input_type=INT8,
        input_zero_point=5,
        wide=False,
        requantization=Requantization(
            low, high, ARITHMETICS[arithmetic].multiplier(reals), zero_point
        ),
    )


def of_channel(stage, channel):
    numbers = (np.asarray(x[channel]) for x in stage.multiplier.numbers())
    multiplier = Multiplier(*numbers, stage.multiplier.rounding)
    return Requantization(stage.low, stage.high, multiplier, stage.zero_point)


def within_int32(values):
    assert np.array_equal(values, values.astype(np.int32))
    return values


def test_bounds_are_the_extreme_sums():
    total = layer([[3, -128, 127], [-1, -2, 0]], [40, -7], [0.01, 0.3])
    sums = bound_sums(total, total.weights)
    corners = np.array(list(itertools.product((-128, 127), repeat=3)))
    reached = (corners - 5) @ total.weights.T + total.bias
    assert np.array_equal(reached, corners @ sums.weights.T + sums.bias)
    assert np.array_equal([sums.low, sums.high], [reached.min(0), reached.max(0)])


@pytest.mark.parametrize("seed", range(12))
def test_a_line_equals_tflm_on_every_sum(seed):
    rng, channels = np.random.default_rng(seed), 12
    zero_point = int(rng.choice([-128, -20]))
    single = seed % 3 == 0
    reals = 2 ** rng.uniform(-6, 0, channels) * rng.choice([0.4, 0.02, 0.002])
    reals[:2] = 2.0**-9, 1e-9  # Exact ties, and a dead channel.
    total = layer(
        rng.integers(-128, 128, (channels, rng.integers(1, 9))),
        rng.integers(-20_000, 20_000, channels),
        reals,
        arithmetic="single-rounding" if single else "tflm",
        zero_point=zero_point,
        low=-128 if single else zero_point,
        high=rng.choice([127, 60]),
    )
    stage, bits = total.requantization, np.arange(channels) % 2 * 8
    sums = bound_sums(total, total.weights)
    line = fit_line(sums, bits)
    assert not sums.weights[1].any()
    assert np.ptp(line.shift - bits) == 0
    for channel, weights in enumerate(total.weights.astype(np.int64)):
        ends = np.sort([weights * -128, weights * 127], axis=0).sum(1)
        products = np.arange(ends[0], ends[1] + 1)
        expected = of_channel(stage, channel).apply(
            products - 5 * weights.sum() + total.bias[channel]
        )
        products *= sums.weights[channel].any()
        assert np.array_equal(
            of_channel(sums.stage, channel).apply(products + sums.bias[channel]), expected
        )
        start, slope, offset, shift = (x[channel] for x in vars(line).values())
        scaled = within_int32(start + (products << bits[channel]))
        found = within_int32((scaled * slope >> 32) + offset) >> shift
        assert np.array_equal(found.clip(stage.low, stage.high), expected)


@pytest.mark.parametrize(
    ("total", "bits"),
    [
        pytest.param(layer([[90]], [0], [0.01], zero_point=0), 0, id="negatives survive"),
        pytest.param(layer([[1]], [0], [0.7]), 0, id="no right shift"),
        pytest.param(layer([[127]], [2**31 - 100], [1e-8]), 0, id="the sum wraps"),
        pytest.param(layer([[127] * 600], [0], [1e-4]), 8, id="the scaled sum wraps"),
    ],
)
def test_no_line_where_it_would_be_wrong(total, bits):
    assert fit_line(bound_sums(total, total.weights), bits) is None


def binary(operator, type, scales, zero_points):
    b = Builder()
    inputs = [b.input((4,), type, scales[i], zero_points[i]) for i in range(2)]
    b.op(operator, inputs, [b.output((4,), type, scales[2], zero_points[2])])
    graph = Graph(load_model(b.build()))
    return graph.nodes[graph.entry][0].primitive


@pytest.mark.parametrize("seed", range(10))
def test_a_plane_equals_tflm_on_every_pair(seed):
    rng = np.random.default_rng(seed)
    scales, zero_points = rng.uniform(0.01, 0.2, 3), rng.integers(-128, 128, 3)
    primitive = binary(["ADD", "SUB"][seed % 2], "int8", scales, zero_points)
    plane, (a, b) = fit_plane(primitive), np.mgrid[-128:128, -128:128]
    found = within_int32(a * plane.slopes[0] + b * plane.slopes[1] + plane.offset) >> plane.shift
    scaled = [
        x.multiplier.apply(values - x.zero_point << x.left_shift)
        for x, values in zip(primitive.scalings, (a, b), strict=True)
    ]
    expected = primitive.requantization.apply(scaled[0] + scaled[1] * (-1) ** seed)
    assert np.array_equal(found.clip(-128, 127), expected)


def test_no_plane_for_wider_inputs_or_a_product():
    assert fit_plane(binary("ADD", "int16", [0.1, 0.2, 0.3], [0, 0, 0])) is None
    assert fit_plane(binary("MUL", "int8", [0.1, 0.2, 0.3], [0, 0, 0])) is None
