import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.inputs import quantize, random_inputs
from support.peers import needs_tflm, run_tflm
from support.shared import MODELS, SHARED, TFLM_MODELS, model_path, needs_shared

pytestmark = [needs_shared, needs_tflm]

BEYOND_REPAIR = {"lstm_flex": "flex", "mdrnn_flex": "flex", "person_detect_vela": "npu"}
INEXACT = {"cnn_hybrid", "kws_ref_model_float32", "mobilenet_v1_uint8"}
PATHS = [
    *sorted(SHARED.glob("keras/*.tflite")),
    *(model_path(name) for name in MODELS if name not in TFLM_MODELS),
]
SPOILT_BY_ESPHOME = {
    "kws_ref_model", "ds_cnn_s", "pretrainedResnet_quant", "vww_96_int8", "nano_u",
    "micro_speech_quantized", "conv1d_csi", "transformer_csi", "speech_enhance_16x8",
}  # fmt: skip


def interface(model):
    def described(index):
        tensor = model.main.tensors[index]
        found = tensor.quantization
        return tensor.name, tensor.type, found and (found.scale, found.zero_point)

    ends = [list(map(described, indices)) for indices in (model.main.inputs, model.main.outputs)]
    signatures = [
        (s.key, {name: described(i) for name, i in (*s.inputs.items(), *s.outputs.items())})
        for s in model.signatures
    ]
    return ends, signatures, dict(model.metadata), model.description


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_the_wheel_runs_the_repaired_model_as_it_was_meant(path):
    model = load_model(path)
    runs = random_inputs([model.main.tensors[i] for i in model.main.inputs], 2)
    if path.stem in BEYOND_REPAIR:
        fixed = fix_model(model, inexact=True)
        assert fixed.data is None
        assert BEYOND_REPAIR[path.stem] in {finding.cause for finding in fixed.report.remaining}
        return
    if path.stem in INEXACT:
        assert not fix_model(model).report.passed
    fixed = fix_model(model, inexact=path.stem in INEXACT, inputs=runs)
    assert interface(load_model(fixed.data)) == interface(model)
    interpreter = Interpreter(model, expected_runs=2)
    for inputs, outputs in zip(runs, run_tflm(fixed.data, runs).outputs, strict=True):
        for position, expected in enumerate(interpreter.run(*inputs)):
            allowed = 1e-4 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
            if path.stem in INEXACT:
                error = fixed.report.errors[position]
                allowed += error.largest if error.steps is None else error.steps
            assert np.abs(outputs[position].astype(np.float64) - expected).max() <= allowed


def test_the_dilated_classifier_scores_as_it_was_trained():
    data = fix_model(SHARED / "keras" / "dilated2d_int8.tflite").data
    pictures, labels = np.load(SHARED / "keras" / "pictures.npz").values()
    tensor = Interpreter(data).inputs[0]
    runs = [[quantize(picture, tensor).reshape(tensor.shape)] for picture in pictures]
    answers = [scores.argmax() for (scores,) in run_tflm(data, runs).outputs]
    assert f"{np.mean(answers == labels):.2%}" == "94.21%"


@pytest.mark.parametrize("name", TFLM_MODELS)
def test_esphome_is_left_with_no_defect_and_the_same_outputs(name):
    model, device = load_model(model_path(name)), "esp32-s3@1.3.3+1.1.2"
    fixed = fix_model(model, device, flash="16M")
    assert bool(fixed.report.repairs) == (name in SPOILT_BY_ESPHOME)
    if fixed.report.repairs:
        report = check_model(fixed.data, device)
        assert report.passed and not [f for f in report.warnings if f.cause == "device"]
        runs = random_inputs(Interpreter(model).inputs, 2)
        before, after = (run_tflm(data, runs).outputs for data in (model.data, fixed.data))
        np.testing.assert_equal(after, before)
    else:
        left = (*fixed.report.remaining, *fixed.report.warnings)
        assert not [f for f in left if f.cause in ("device", "encoding")]
