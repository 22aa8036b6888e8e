"""LSTM, GRU, SVDF and detection post-processing as compiled C."""

import numpy as np
import pytest

from microtwin.codegen import Target
from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError, load_model
from support.builder import Builder
from support.compare import random_runs
from support.compiled import assert_compiles_exactly, compiled, run_on_host
from support.generated import all_cases
from support.programs import needs
from support.shared import model_path, needs_shared

pytestmark = needs("cc")

CASES = [case for case in all_cases() if case.id.startswith(("lstm", "svdf", "gru", "detection"))]


def is_hybrid(model):
    types = {tensor.type for tensor in load_model(model).main.tensors}
    return "float32" in types and types & {"int8", "uint8"}


def test_all_but_hybrid_layers_compile():
    assert len(CASES) > 50
    for case in CASES:
        model = case.build()[0]
        if case.id.startswith("detection") or not is_hybrid(model):
            assert compiled(model).arena, case.id


@pytest.mark.parametrize("name", ["lstm-float32", "lstm-int8", "svdf-int8"])
def test_weights_that_are_computed_at_run_time(name):
    built = (case.build() for case in CASES if case.id.startswith(name))
    model, runs, _ = next(x for x in built if len(x[1][0]) > 1 and not is_hybrid(x[0]))
    assert_compiles_exactly(model, runs, target=Target(small=True))


@needs_shared
@pytest.mark.parametrize("name", ["trained_lstm_int8", "keyword_scrambled"])
def test_real_models(name):
    path = model_path(name)
    assert_compiles_exactly(path, random_runs(Interpreter(path), 3))


def detector(by_class, classes_per_box, heights=(0.1, 0.4)):
    """Scores have few values, so that they tie, and some runs leave slots empty."""
    b, boxes, most = Builder(), 30, 12
    anchors = np.hstack([b.rng.random((boxes, 2)), b.rng.uniform(*heights, (boxes, 2))])

    def scores(rng):
        values = rng.choice([0.25, 0.5, 0.75, np.nan], (1, boxes, 4), p=[0.4, 0.3, 0.25, 0.05])
        return values * (rng.random(values.shape) < rng.choice([0, 0.05, 1, 1]))

    slots = most * classes_per_box
    b.custom(
        "TFLite_Detection_PostProcess",
        [
            b.input((1, boxes, 5)),
            b.input((1, boxes, 4), values=scores),
            b.constant(anchors, "float32"),
        ],
        [b.output(shape) for shape in ((1, slots, 4), (1, slots), (1, slots), (1,))],
        max_detections=most,
        max_classes_per_detection=classes_per_box,
        detections_per_class=5,
        use_regular_nms=by_class,
        nms_score_threshold=0.25,
        nms_iou_threshold=0.2,
        num_classes=3,
        **{"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0},
    )
    return b.build(), [b.sample() for _ in range(20)]


@pytest.mark.parametrize(("by_class", "classes_per_box"), [(False, 2), (False, 4), (True, 2)])
def test_detections_with_ties_and_empty_slots(by_class, classes_per_box):
    model, runs = detector(by_class, classes_per_box)
    interpreter = Interpreter(model, target="fallback")
    assert {interpreter.run(*inputs)[3].item() for inputs in runs} > {0, 12}
    assert_compiles_exactly(model, runs)


def test_an_anchor_of_negative_size_fails_the_run():
    model, runs = detector(False, 1, heights=(-0.1, 0.4))
    with pytest.raises(ExecutionError, match="negative height"):
        Interpreter(model).run(*runs[0])
    assert run_on_host(compiled(model), runs[:1])[0].status
