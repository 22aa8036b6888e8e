"""The native target's own mechanisms, against the fallback, which has none of them."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.fixed_point import ARITHMETICS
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
