"""The native target's own mechanisms, against the fallback, which has none of them."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.fixed_point import ARITHMETICS
from support.builder import Builder
from support.compare import assert_all_equal
from support.native_layers import LAYER_CASES


@pytest.mark.parametrize("case", LAYER_CASES, ids=lambda case: case.id)
def test_native_equals_the_fallback(case):
    model, (inputs,), _ = case.build()

    def compiled(step, io, execute):
        assert step.target == "native"
        execute()

    for arithmetic in {a.rounding: name for name, a in ARITHMETICS.items()}.values():
        native = Interpreter(model, target="native", arithmetic=arithmetic)
        expected = Interpreter(model, target="fallback", arithmetic=arithmetic).run(*inputs)
        assert_all_equal(native.run(*inputs), expected, arithmetic)
        assert_all_equal(native.observe(inputs, compiled), expected, arithmetic)


FLOAT_CASES = [case for case in LAYER_CASES if case.id.startswith("image_layer-float32")]


@pytest.mark.parametrize("case", FLOAT_CASES, ids=lambda case: case.id)
def test_an_infinity_reaches_only_the_windows_that_hold_it(case):
    model, ([image],), _ = case.build()
    image[0, 5, 6, 0] = np.inf
    found, expected = (Interpreter(model, target=t).run(image)[0] for t in ("native", "fallback"))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def wide_row(weights, rows=1):
    b = Builder()
    channels, depth = weights.shape
    inputs = [b.input((rows, depth)), b.constant(weights.astype(np.float32)), None]
    b.op("FULLY_CONNECTED", inputs, [b.output((rows, channels))])
    return b.build()


@pytest.mark.parametrize("channels", [128, 141, 640])
@pytest.mark.parametrize("odd_weight", [1, np.inf, np.nan])
@pytest.mark.parametrize("odd_input", [0, -0.0, -2, 1e-40, np.inf, np.nan])
@pytest.mark.parametrize("zeros", [0, 0.6, 1])
def test_zeros_in_a_float_row(channels, odd_weight, odd_input, zeros):
    rng = np.random.default_rng(0)
    weights, row = rng.normal(size=(channels, 37)), rng.normal(size=(1, 37)).astype(np.float32)
    row[rng.random(row.shape) < zeros] = 0
    weights[3, -1], row[0, -1] = odd_weight, odd_input
    model = wide_row(weights)
    found, expected = (Interpreter(model, target=t).run(row)[0] for t in ("native", "fallback"))
    largest = abs(row[np.isfinite(row)]).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * float(largest))


@pytest.mark.parametrize("rows", [2, 9, 36, 301])
@pytest.mark.parametrize("depth", [1, 45, 128])
def test_a_column_is_skipped_only_if_all_its_rows_are_zero(rows, depth):
    rng = np.random.default_rng(0)
    model = wide_row(rng.normal(size=(141, depth)), rows)
    native, fallback = (Interpreter(model, target=t) for t in ("native", "fallback"))
    for share in (1, 1 / rows, 0):
        data = np.float32(rng.normal(size=(rows, depth)) * (rng.random((rows, depth)) < share))
        assert_all_equal(native.run(data), fallback.run(data))


def test_skipping_zeros_keeps_the_bits_of_a_batch():
    """A negative product that underflows leaves -0, which adding a zero product would make 0."""
    interpreter = Interpreter(wide_row(np.full((128, 2), 1e-30)), target="native")
    rows = np.tile(np.float32([-1e-30, 0]), (512, 1, 1))
    (stack,) = interpreter.run_batch(rows, workers=1)
    assert stack.tobytes() == interpreter.run(rows[0])[0].tobytes() * len(rows)
