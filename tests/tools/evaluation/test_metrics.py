"""Each metric equals scikit-learn's, gates work, and a metric that does not suit names the flag."""

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sklearn

from microtwin import Interpreter, MicrotwinError, evaluate
from microtwin.tools.inputs import InputOptions, dequantize, quantize
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8, LABELS, TEST_SET
from support.shared import SHARED, model_path, needs_shared

with np.load(TEST_SET) as arrays:
    X, Y = arrays["x"], arrays["y"]


def real_outputs(model, x):
    interpreter = Interpreter(model)
    (taken,), (given,) = interpreter.inputs, interpreter.outputs
    stack = interpreter.run_batch(quantize(x, taken).reshape(-1, *taken.shape))[0]
    return dequantize(stack, given).reshape(len(x), -1).astype(float)


def copying(*shape):
    """Its output is its input, so that a test chooses the scores."""
    b = Builder()
    b.op("MUL", [b.input((1, *shape)), b.constant([1], "float32")], [b.output((1, *shape))])
    return b.build()


def halving(width):
    b = Builder()
    b.op("MUL", [b.input((1, width)), b.constant([0.5], "float32")], [b.output((1, width))])
    return b.build()


def assert_metrics(expected, model, x, **settings):
    found = evaluate(model, x, metrics=list(expected), **settings)
    assert found.metrics == pytest.approx(expected, rel=1e-12)
    return found


def test_many_classes():
    """The int8 scores tie often, and noise makes enough mistakes."""
    x = (X + np.random.default_rng(0).uniform(0, 0.6, X.shape)).clip(0, 1)
    scores = real_outputs(INT8, x)
    chosen, hot = scores.argmax(axis=1), np.eye(10)[Y]
    ratios = {
        "precision": sklearn.precision_score,
        "recall": sklearn.recall_score,
        "f1": sklearn.f1_score,
        "iou": sklearn.jaccard_score,
    }
    each = {name: of(Y, chosen, average=None, zero_division=0) for name, of in ratios.items()}
    expected = {
        "accuracy": sklearn.accuracy_score(Y, chosen),
        **{name: of(Y, chosen, average="macro", zero_division=0) for name, of in ratios.items()},
        "recall:eight": each["recall"][8],
        "f1:3": each["f1"][3],
        **{f"top-{k}": sklearn.top_k_accuracy_score(Y, scores, k=k) for k in (2, 5)},
        "auc": sklearn.roc_auc_score(hot, scores),
        "pauc": sklearn.roc_auc_score(hot, scores, max_fpr=0.1),
        "auc:nine": sklearn.roc_auc_score(Y == 9, scores[:, 9]),
    }
    assert 0.3 < expected["accuracy"] < expected["top-5"] < 1
    found = assert_metrics(expected, INT8, x, truth=Y, labels=LABELS, workers=2)
    for name, values in each.items():
        np.testing.assert_allclose(found.by_class[name], values, rtol=1e-12)


def test_a_mean_leaves_out_classes_that_occur_nowhere():
    truth, chosen = [0, 0, 1, 1], [0, 1, 1, 3]
    expected = {"f1": sklearn.f1_score(truth, chosen, average="macro")}
    assert_metrics(expected, copying(5), np.eye(5)[chosen], truth=truth, score="output")


@pytest.mark.parametrize("max_fpr", [0.01, 0.25, 1])
@pytest.mark.parametrize("width", [1, 2])
def test_two_classes(width, max_fpr):
    rng = np.random.default_rng(width)
    truth = rng.integers(0, 2, 600)
    score = np.float32(np.rint(rng.uniform(0, 6, 600) + 2 * truth) / 8)
    expected = {
        "auc": sklearn.roc_auc_score(truth, score),
        "pauc": sklearn.roc_auc_score(truth, score, max_fpr=max_fpr),
        "precision": sklearn.precision_score(truth, score > 0.3),
        "f1:mean": sklearn.f1_score(truth, score > 0.3, average="macro"),
    }
    x = np.stack([1 - score, score], axis=1)[:, -width:]
    assert_metrics(expected, copying(width), x, truth=truth, max_fpr=max_fpr, threshold=0.3)


def test_a_logit_needs_its_threshold():
    x, truth = np.float32([-4, 0.25, 3, -1]), [0, 1, 1, 0]
    with pytest.raises(MicrotwinError, match="--threshold 0"):
        evaluate(copying(1), x, truth=truth)
    assert evaluate(copying(1), x, truth=truth, threshold=0).accuracy == 1
    assert evaluate(copying(1), x, truth=truth, metrics=["auc"]).metrics == {"auc": 1}


def test_values_in_the_columns_of_a_table(tmp_path):
    rows = np.random.default_rng(0).integers(-99, 99, (300, 4)) / 8
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="u,v,a,b")
    truth, given = rows[:, :2].ravel(), rows[:, 2:].ravel() / 2
    expected = {
        "mae": sklearn.mean_absolute_error(truth, given),
        "rmse": sklearn.root_mean_squared_error(truth, given),
    }
    assert_metrics(expected, halving(2), tmp_path / "t.csv", truth_column="u:v")


@needs_shared
def test_the_error_of_hello_world(tmp_path):
    model, x = model_path("hello_world_int8"), np.linspace(0, 6.2, 500)
    np.savetxt(tmp_path / "t.csv", np.c_[x, np.sin(x)], delimiter=",", header="x,y", comments="")
    found = microtwin("eval", model, tmp_path / "t.csv", "--metric", "mae", "--json").json
    expected = sklearn.mean_absolute_error(np.sin(x), real_outputs(model, x))
    assert found["metrics"] == {"mae": pytest.approx(expected, rel=1e-12)}
    result = microtwin("eval", model, tmp_path / "t.csv")
    assert (result.status, "--metric mae" in result.err) == (2, True)


@needs_shared
def test_the_anomaly_score_of_ad01(tmp_path):
    model, rng = model_path("ad01_int8"), np.random.default_rng(0)
    truth = rng.integers(0, 2, 300)
    x = rng.normal(-30, 5 + 0.2 * truth[:, None], (300, 640)).astype(np.float32)
    np.savez(data := tmp_path / "set.npz", x=x, y=truth)
    errors = np.square(real_outputs(model, x) - x).mean(axis=1)
    expected = {
        "auc": sklearn.roc_auc_score(truth, errors),
        "pauc": sklearn.roc_auc_score(truth, errors, max_fpr=0.1),
    }
    found = microtwin("eval", model, data, "--score", "reconstruction", "--json").json
    assert found["metrics"] == pytest.approx(expected, rel=1e-12) and 0.5 < expected["auc"] < 1
    for flags in ((), ("--metric", "auc"), ("--metric", "accuracy"), ("--metric", "mae")):
        result = microtwin("eval", model, data, *flags)
        assert (result.status, "--score reconstruction" in result.err) == (2, True)


def test_a_file_of_windows_has_their_mean_error(tmp_path):
    rng, truth = np.random.default_rng(0), np.arange(20) % 2
    files = [rng.normal(0, 1 + odd / 4, (1 + i % 3, 4)).astype("f4") for i, odd in enumerate(truth)]
    for index, (windows, name) in enumerate(zip(files, ["normal", "anomaly"] * 10, strict=True)):
        (tmp_path / name).mkdir(exist_ok=True)
        windows.tofile(tmp_path / name / f"{index}.bin")
    errors = np.array([np.square(windows / 2.0, dtype=float).mean() for windows in files])
    expected = {
        "auc": sklearn.roc_auc_score(truth, errors),
        "recall": sklearn.recall_score(truth, errors > 0.3),
        "mae": np.abs(np.concatenate(files), dtype=float).mean() / 2,
    }
    assert_metrics(expected, halving(4), tmp_path, score="reconstruction", threshold=0.3)


@pytest.mark.parametrize("form", ["last", "first", "one-hot", "arg_max"])
def test_masks(form):
    rng = np.random.default_rng(0)
    scores, truth = rng.random((9, 5, 6, 3), np.float32), rng.integers(0, 3, (9, 5, 6))
    given, kept = np.eye(3)[truth], np.ones(truth.shape, bool)
    if form != "one-hot":
        kept = rng.random(truth.shape) < 0.9
        given = np.where(kept, truth, 255)
    x = scores.transpose(0, 3, 1, 2) if form == "first" else scores
    model = copying(*x.shape[1:])
    if form == "arg_max":
        b = Builder()
        operands = [b.input((1, 5, 6, 3)), b.constant([3], "int32")]
        b.op("ARG_MAX", operands, [b.output((1, 5, 6), "int32")], output_type=2)
        model = b.build()
    pixels = truth[kept], scores.argmax(axis=3)[kept]
    expected = {
        "iou": sklearn.jaccard_score(*pixels, average="macro"),
        "accuracy": sklearn.accuracy_score(*pixels),
    }
    assert_metrics(expected, model, x, truth=given)


def test_masks_in_black_and_white_pictures(tmp_path):
    rng = np.random.default_rng(0)
    pictures, masks = rng.integers(0, 256, (4, 5, 6), np.uint8), rng.random((4, 5, 6)) < 0.5
    (tmp_path / "masks").mkdir()
    for index, (picture, mask) in enumerate(zip(pictures, masks, strict=True)):
        Image.fromarray(picture).save(tmp_path / f"{index}.bmp")
        Image.fromarray(mask).convert("RGB").save(tmp_path / "masks" / f"{index}.png")
    expected = {"iou": sklearn.jaccard_score(masks.ravel(), pictures.ravel() > 127)}
    assert_metrics(
        expected,
        copying(5, 6, 1),
        tmp_path,
        truth=tmp_path / "masks",
        threshold=0.5,
        options=InputOptions(std=(255,)),
    )


@pytest.mark.parametrize(
    ("gates", "status", "text"),
    [
        (["accuracy>=94%", "recall:eight > 0.6"], 0, "PASS: recall:eight > 0.6, with 0.657143"),
        (["accuracy>=0.9", "f1>=0.95"], 1, "FAIL: f1>=0.95"),
        (["accuracy<=1e0%"], 1, "FAIL: accuracy<=1e0%"),
        (["agreement>=1"], 1, "with 0.997222"),
        (["accuracy>=95"], 2, "has a %"),
        (["accuracy=0.9"], 2, "invalid requirement"),
        (["acuracy>0.9"], 2, "invalid metric 'acuracy'"),
        (["recall:ten>0.9"], 2, "names no class"),
    ],
)
def test_requirements(gates, status, text):
    flags = [part for gate in gates for part in ("--require", gate)]
    result = microtwin("eval", INT8, TEST_SET, "--labels", LABELS, "--against", FLOAT, *flags)
    assert (result.status, text in result.out + result.err) == (status, True)


@pytest.mark.parametrize(
    ("model", "x", "settings", "message"),
    [
        (INT8, X, {"truth": Y, "metrics": ["mae"]}, "--metric accuracy"),
        (INT8, X, {"truth": Y, "metrics": ["top-10"]}, "less than the number of classes"),
        (INT8, X, {"truth": Y, "score": "reconstruction"}, "Leave out --score"),
        (INT8, X, {"truth": Y, "threshold": 0.5}, "parts two classes"),
        (INT8, X, {"truth": Y * 0, "metrics": ["auc"]}, "both of a class and of others"),
        (INT8, X, {"metrics": ["f1"]}, "--truth"),
        (halving(4), np.eye(4), {"truth": [0, 1, 0, 1]}, "--score reconstruction"),
        (halving(4), np.eye(4), {"score": "reconstruction", "metrics": ["f1"]}, "--threshold"),
        (halving(4), np.eye(4), {"truth": np.eye(4) * np.nan, "metrics": ["mae"]}, "'nan'"),
        (copying(4, 4, 1), np.eye(4), {"truth": np.eye(4)}, "--metric iou"),
        (
            copying(4, 4, 1),
            np.eye(4),
            {"truth": np.eye(4) / 2, "metrics": ["iou"], "threshold": 0},
            "--metric mae",
        ),
    ],
    ids=range(11),
)
def test_what_does_not_suit_names_the_flag(model, x, settings, message):
    with pytest.raises(MicrotwinError, match=message):
        evaluate(model, x, **settings)


def test_arrays_by_name_and_by_position():
    assert evaluate(INT8, {"x_val": X, "y_test": Y[::-1], "y_val": Y.tolist()}).correct == 341
    b = Builder()
    b.op("SUB", [b.input((1, 2)), b.input((1, 2))], [b.output((1, 2))])
    stacks = [np.ones((3, 2)), np.eye(3, 2)]
    assert_metrics({"mae": 4 / 6}, b.build(), stacks, truth=np.zeros((3, 2)))


@needs_shared
def test_numbers_that_are_not_the_devices_say_so():
    model = SHARED / "faults" / "stale_dilated.tflite"
    x = np.zeros((2, *Interpreter(model).inputs[0].shape))
    truth = np.zeros((2, *Interpreter(model).outputs[0].shape))
    found = evaluate(model, x, truth=truth, metrics=["mae"], device="cortex-m4")
    assert "not the device's" in found.on_device.warning
    assert evaluate(INT8, X, device="cortex-m4").on_device.warning is None
    stated = evaluate(INT8, X, device="cortex-m4", arithmetic="single-rounding")
    assert stated.on_device.outcome == "may-differ"
