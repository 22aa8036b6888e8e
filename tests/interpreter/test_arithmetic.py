"""The fixed-point rules against exact fractions, and the other arithmetics against real builds."""

import hashlib
import json
from fractions import Fraction
from math import floor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.fixed_point import ARITHMETICS, Multiplier
from support.builder import Builder
from support.generated import all_cases

RECORDED = json.loads(Path(__file__).with_name("recorded_single_rounding.json").read_text())
"""Digests of what TFLM 90b983c2 built with TFLITE_SINGLE_ROUNDING gave on an emulated Cortex-M4,
for the generated cases where that differs from the default."""

HALF = Fraction(1, 2)
near_powers = st.builds(
    lambda s, p, d: s * 2**p + d, st.sampled_from([-1, 1]), st.integers(0, 30), st.integers(-1, 1)
)
values = near_powers | st.integers(-(2**31), 2**31 - 1)
mantissas = st.sampled_from([2**30, 2**31 - 1]) | st.integers(2**30, 2**31 - 1)


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(values, mantissas, st.integers(-31, 0))
def test_rounding_rules(value, mantissa, shift):
    def applied(rounding):
        return Multiplier(np.array(mantissa), np.array(shift), rounding).apply(value)

    product, step = Fraction(value * mantissa, 2**31), Fraction(1, 2**-shift)
    high = floor(product + HALF)
    assert applied("double") == np.sign(high) * floor(abs(high) * step + HALF)
    assert applied("single") == floor(product * step + HALF)


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (0.5, (2**30, 0)),
        (1 - 2**-40, (2**30, 1)),
        (2**-32, (2**30, -31)),
        (2**-33, (0, 0)),
        (0, (0, 0)),
    ],
)
def test_multipliers_at_the_edges(real, expected):
    found = ARITHMETICS["tflm"].multiplier(real)
    assert (found.mantissa, found.shift) == expected


@pytest.mark.parametrize("name", RECORDED)
def test_single_rounding(name):
    (case,) = (case for case in all_cases() if case.id == name)
    model, runs, _ = case.build()
    for target in ("fallback", "native"):
        interpreter = Interpreter(model, arithmetic="single-rounding", target=target)
        outputs = b"".join(x.tobytes() for inputs in runs for x in interpreter.run(*inputs))
        assert hashlib.sha256(outputs).hexdigest()[:16] == RECORDED[name], target


@pytest.mark.parametrize("target", ["fallback", "native"])
def test_the_older_version_multiplies_a_dense_layers_scales_in_float32(target):
    scales, b = np.float32([0.0123, 0.0456, 0.0789]), Builder()
    inputs = [b.input((2**16, 1), "int16", scales[0]), b.constant([[111]], "int8", scales[1])]
    inputs.append(b.constant([0], "int32", scales[0] * scales[1]))
    b.op("FULLY_CONNECTED", inputs, [b.output((2**16, 1), "int16", scales[2])])
    x, found = np.arange(2**16).astype(np.int16)[:, None], []
    for name, precision in (("tflm", np.float64), ("tflm-2026-08", np.float32)):
        factor = float(np.prod(scales[:2], dtype=precision)) / float(scales[2])
        found += Interpreter(b.build(), arithmetic=name, target=target).run(x)
        expected = ARITHMETICS[name].multiplier(factor).apply(x.astype(int) * 111)
        np.testing.assert_array_equal(found[-1], expected)
    assert not np.array_equal(*found)
