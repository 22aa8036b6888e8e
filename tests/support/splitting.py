"""Comparing a split model with its original on the wheel."""

from microtwin.passes.planning.levels import recorded_origins
from microtwin.passes.verification import written
from microtwin.schema import load_model
from microtwin.schema.editor import Editor
from microtwin.static_alloc.offline import OFFLINE_PLAN
from support.peers import run_tflm


def bits(runs):
    return [[values.tobytes() for values in run] for run in runs]


def assert_equal_on_the_wheel(original, split, runs):
    """Every bit of the outputs, under the plan, and of each tensor that both have.

    Returns the wheel's head. It can keep all tensors only with no offline plan.
    """
    model = load_model(split)
    made = {index for op in model.main.operators for index in op.outputs}
    origins = {new: old for new, old in recorded_origins(model).items() if new in made}
    expected, planned = run_tflm(original, runs, origins.values()), run_tflm(split, runs)
    assert bits(planned.outputs) == bits(expected.outputs)
    if origins:
        editor = Editor(model)
        del editor.metadata[OFFLINE_PLAN]
        traces = run_tflm(written(editor.finish()[0]).data, runs, origins).traces
        assert bits(t.values() for t in traces) == bits(t.values() for t in expected.traces)
    return planned.head
