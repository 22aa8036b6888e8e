"""Every real model at every level, on the wheel."""

from functools import cache
from statistics import geometric_mean

import pytest

from microtwin.interpreter import Interpreter
from microtwin.tools.optimize import optimize_model
from support.compare import random_runs
from support.peers import needs_tflm, run_tflm
from support.shared import MODELS, TFLM_MODELS, model_path, needs_shared

pytestmark = [needs_shared, pytest.mark.xdist_group("optimized models")]

LEVELS = {1: {}, 2: {"inplace": True}, 3: {"overlap": True, "device": "cortex-m4"}}
OVERLAPPED = {
    "kws_ref_model": 10_048,
    "pretrainedResnet_quant": 33_312,
    "vww_96_int8": 36_896,
    "str_ww_ref_model": 4_016,
    "micro_speech_quantized": 4_176,
    "mcunet_vww": 96_000,
    "mobilenet_v2_quantized_1x3x224x224": 1_247_728,
}


@cache
def optimized(name, level):
    """Without the exact search, which only ever improves on this."""
    return optimize_model(model_path(name), time_limit=0, **LEVELS[level])


@needs_tflm
@pytest.mark.parametrize("name", TFLM_MODELS)
def test_the_wheel_gives_the_same_bits_in_the_reported_head(name):
    runs = random_runs(Interpreter(model_path(name)), 3)
    expected = run_tflm(model_path(name).read_bytes(), runs).outputs
    for level in LEVELS:
        result = optimized(name, level)
        answer = run_tflm(result.data, runs)
        assert answer.head == result.report.after.head <= MODELS[name]["tflm_head"], level
        for found, wanted in zip(answer.outputs, expected, strict=True):
            assert [x.tobytes() for x in found] == [x.tobytes() for x in wanted], level


@pytest.mark.parametrize("name", OVERLAPPED)
def test_overlap_reaches_the_designs_figures(name):
    assert optimized(name, 3).report.after.head <= OVERLAPPED[name]


def test_overlap_saves_a_quarter():
    large = [name for name in TFLM_MODELS if MODELS[name]["tflm_head"] >= 10_000]
    ratios = [optimized(name, 3).report.after.head / MODELS[name]["tflm_head"] for name in large]
    assert geometric_mean(ratios) <= 0.75


def test_most_models_reach_the_lower_bound():
    assert sum(optimized(name, 1).report.optimal for name in TFLM_MODELS) >= 0.9 * len(TFLM_MODELS)
