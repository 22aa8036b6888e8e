import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.tools.diff import diff_models
from microtwin.tools.inputs import dequantize
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8, TEST_SET
from support.networks import chain, lstm_network, with_negated_weights


@pytest.mark.parametrize(
    ("model", "operator"), [(INT8.read_bytes(), 2), (lstm_network(), 1)], ids=["cnn", "lstm"]
)
def test_one_changed_layer_owns_the_error_and_later_ones_inherit_it(model, operator):
    report = diff_models(
        model, with_negated_weights(model, operator), random_runs(Interpreter(model), 4)
    )
    assert report.first_difference.operator == report.worst_layer.operator == operator
    assert [layer.operator for layer in report.layers if layer.own.differing] == [operator]
    inheriting = [layer.operator for layer in report.layers if layer.inherited.differing]
    assert inheriting[0] == operator + 1


def test_float_against_quantised():
    result = microtwin("diff", FLOAT, INT8, TEST_SET, "--json")
    layers = result.json["layers"]
    assert (result.status, [layer["operator"] for layer in layers]) == (1, [None, *range(7)])
    real, quantized = Interpreter(FLOAT), Interpreter(INT8)
    x = np.load(TEST_SET)["x"].reshape(-1, *real.inputs[0].shape)
    expected = real.run_batch(x)[0].astype(float)
    stored = quantized.run_batch((np.rint(x * 255) - 128).astype(np.int8))[0]
    error = dequantize(stored, quantized.outputs[0]) - expected
    snr = 10 * np.log10(np.square(expected).sum() / np.square(error).sum())
    assert layers[-1]["total"]["snr_db"] == pytest.approx(snr, abs=0.01)
    statuses = [
        microtwin("diff", FLOAT, INT8, TEST_SET, "--min-snr", snr + d).status for d in (-1, 1)
    ]
    assert statuses == [0, 1]


def test_one_model_under_two_settings():
    assert microtwin("diff", INT8, "--target", "fallback", "--other-target", "native").status == 0
    result = microtwin("diff", INT8, TEST_SET, "--other-arithmetic", "single-rounding")
    assert (result.status, "First difference: operator 0" in result.out) == (1, True)


def test_what_cannot_be_compared(tmp_path):
    (tmp_path / "other.tflite").write_bytes(chain("ab"))
    assert "take different tensors" in microtwin("diff", INT8, tmp_path / "other.tflite").err
    assert "nothing to compare" in microtwin("diff", INT8).err
