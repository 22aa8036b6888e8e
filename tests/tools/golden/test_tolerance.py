"""Each float channel is held to its own scale, wherever two computations are compared."""

from pathlib import Path

import numpy as np
import pytest

from microtwin import (
    Interpreter,
    MicrotwinError,
    check_golden,
    check_log,
    diff_models,
    record_golden,
)
from microtwin.devices import load_device
from microtwin.passes import Rewrite, verify
from microtwin.schema import Editor, load_model
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, compare
from microtwin.tools.common.layers import outline_of
from support.builder import Builder
from support.compare import random_runs
from support.digits import FLOAT
from support.peers import needs_tflm, run_tflm
from support.programs import needs
from support.self_test import compile_self_test, run_self_test
from support.shared import model_path, needs_shared

BOXES = np.float32([[[640, 320, 96, 48, 0.52], [12, 600, 30, 200, 0.9], [8, 9, 10, 11, 0.1]]])
CASES = {
    "a score beside coordinates": (BOXES, 0.47 / 0.52, (0, 0, 4)),
    "channels first": (BOXES.transpose(0, 2, 1), 0.47 / 0.52, (0, 4, 0)),
    "flattened": (BOXES.reshape(1, -1), 0.47 / 0.52, (0, 4)),
    "a share beside a pressure": (np.float32([[101325, 0.9]]), 0.98, (0, 1)),
}


def scaling(factors):
    b = Builder()
    inputs = [b.input(factors.shape), b.constant(factors)]
    b.op("MUL", inputs, [b.output(factors.shape)], fused_activation_function=0)
    return b.build()


@pytest.fixture(params=CASES)
def case(request):
    """The factors before and after one small value changed, and inputs that give them."""
    old, change, position = CASES[request.param]
    new = old.copy()
    new[position] *= change
    assert np.abs(new - old).max() < 1e-4 * old.max()
    return old, new, [np.ones_like(old)]


def test_a_golden_and_diff_see_it(case):
    old, new, runs = scaling(case[0]), scaling(case[1]), case[2]
    golden = record_golden(old, runs)
    assert check_golden(old, golden).passed and diff_models(old, old, runs).same
    assert check_golden(new, golden).first_difference.count == 1
    assert not diff_models(old, new, runs).same


def test_the_verifier_sees_it(case):
    editor = Editor(old := load_model(scaling(case[0])))
    editor.main.update(old.main.tensors[1], data=memoryview(case[1].tobytes()))
    with pytest.raises(MicrotwinError, match="the rewrite changes"):
        verify(old, Rewrite.of(editor, []), load_device(), lambda *_: [case[2]])


@needs("gcc")
def test_the_self_test_sees_it(case, tmp_path):
    old, new, (ones,) = case
    golden = record_golden(scaling(old), [ones * 1000, ones])
    program = compile_self_test(tmp_path, scaling(old), golden)
    for last, passes in (old * np.float32(1 + 5e-5), True), (new, False):
        status, log = run_self_test(program, [(ones * 1000, {}, [old * 1000]), (ones, {}, [last])])
        assert (status == 0, check_log(log, golden).passed) == (passes, passes)


def test_rounding_noise_in_a_sum_that_cancels_passes():
    exact = np.float32([[40, -25, 0, 1e-3]])
    golden = record_golden(scaling(exact), [np.ones_like(exact)])
    assert check_golden(scaling(exact + np.float32(4e-5)), golden).passed


REAL = (
    "ad01_fp32 hard_swish_float lstm_unrolled_float magic_wand mnist_resnet_float "
    "pretrainedResnet trained_lstm vww_96_float"
)


@needs_tflm
@pytest.mark.parametrize(
    "name",
    [FLOAT, *(pytest.param(name, marks=needs_shared) for name in REAL.split())],
    ids=lambda name: Path(name).stem,
)
def test_sound_float_models_pass_between_targets_and_against_tflm(name):
    model = name if isinstance(name, Path) else model_path(name)
    native = Interpreter(model, target="native")
    runs = random_runs(native, 3)
    golden = record_golden(model, runs, layers=True)
    assert check_golden(native, golden).passed
    layers = outline_of(native).layers
    traces = run_tflm(native.model.data, runs, [layer.tensor.index for layer in layers]).traces
    for layer, recorded in zip(layers, golden.layers, strict=True):
        for run, trace in enumerate(traces):
            theirs = trace[layer.tensor.index]
            assert not compare(layer.tensor, recorded[run], layer, theirs, run, DEFAULT_TOLERANCE)


@pytest.mark.parametrize(
    ("operator", "type", "largest"), [("GREATER", "bool", 1), ("MAXIMUM", "int8", 200)]
)
def test_booleans_and_plain_integers_differ_by_their_true_distance(operator, type, largest):
    def against(limit):
        b = Builder()
        b.op(operator, [b.input((2,), "int8"), b.constant([limit], "int8")], [b.output((2,), type)])
        return b.build()

    old, new, runs = against(-100), against(100), [np.int8([-100, 0])]
    assert check_golden(new, record_golden(old, runs)).first_difference.max_real == largest
    assert diff_models(old, new, runs).first_difference.total.largest == largest
