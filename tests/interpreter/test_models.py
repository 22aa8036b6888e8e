"""Real models, tensor by tensor."""

import pytest

from microtwin.interpreter import Interpreter, Verdict
from support.compare import CONFIGURATIONS, assert_all_equal, assert_equal, random_runs
from support.peers import needs_tflm, run_tflm
from support.shared import MODELS, TFLM_MODELS, model_path, needs_shared

pytestmark = needs_shared


def test_the_collection_is_complete():
    assert (len(MODELS), len(TFLM_MODELS)) == (54, 44)


@pytest.mark.parametrize("name", TFLM_MODELS)
def test_arena_equals_tflm(name):
    interpreter = Interpreter(model_path(name), target="fallback")
    assert interpreter.arena_bytes == MODELS[name]["tflm_head"]
    assert not [f for f in interpreter.findings if f.verdict == Verdict.TFLM_REFUSES]


@needs_tflm
@pytest.mark.parametrize("name", TFLM_MODELS)
def test_every_tensor_equals_tflm(name):
    probe = Interpreter(model_path(name), target="fallback")
    main = probe.model.main
    produced = [
        i for op in main.operators for i in op.outputs if main.tensors[i].type != "resource"
    ]
    runs = random_runs(probe, 5 if probe.is_stateful else 2)
    answer = run_tflm(probe.model.data, runs, produced)
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(model_path(name), **configuration)
        for run, inputs in enumerate(runs):
            trace = interpreter.trace(*inputs)
            for index in produced:
                context = f"{configuration}, run {run}, tensor {index}"
                assert_equal(trace[index], answer.traces[run][index], context)
        interpreter.reset()
        for run, inputs in enumerate(runs):
            assert_all_equal(
                interpreter.run(*inputs), answer.outputs[run], f"{configuration}, run {run}"
            )
