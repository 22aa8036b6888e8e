import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from microtwin import fix_model
from microtwin.interpreter import Interpreter, Kernel, register_kernel
from microtwin.interpreter.backends.numpy.dispatch import prepare
from microtwin.tools.golden import Tolerance, check_golden, load_golden, record_golden
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8, TEST_SET
from support.networks import branchy, chain, edited, lstm_network, with_negated_weights
from support.small_layers import data, ints, weights_and_bias

VERSION_1 = Path(__file__).with_name("version_1.npz")


@pytest.fixture
def golden(tmp_path):
    path = tmp_path / "golden.npz"
    assert microtwin("golden", "record", INT8, "--random", 3, "--layers", "-o", path).status == 0
    return path


def recorded(model, runs=3, **options):
    return record_golden(model, random_runs(Interpreter(model), runs), layers=True, **options)


def test_the_file_is_plain_and_repeatable(golden, tmp_path):
    again = tmp_path / "again.npz"
    microtwin("golden", "record", INT8, "--random", 3, "--layers", "-o", again)
    assert again.read_bytes() == golden.read_bytes()
    with np.load(golden, allow_pickle=False) as arrays:
        manifest = json.loads(arrays["manifest"].tobytes())
        assert np.array_equal(Interpreter(INT8).run_batch(arrays["input_0"])[0], arrays["output_0"])
    assert (manifest["version"], manifest["arithmetic"], len(manifest["layers"])) == (1, "tflm", 7)


def test_a_version_1_file_opens_whole():
    old = load_golden(VERSION_1)
    assert (old.runs, len(old.layers), old.arena_head, old.arena_minimum) == (2, 7, 2048, 3680)
    report = check_golden(INT8, old)
    assert (report.passed, report.layers_compared, report.model_changed) == (True, 7, False)


@pytest.mark.parametrize("operator", [0, 2, 5])
def test_a_changed_weight(golden, tmp_path, operator):
    model = tmp_path / "changed.tflite"
    model.write_bytes(with_negated_weights(INT8.read_bytes(), operator))
    result = microtwin("golden", "check", model, golden, "--json")
    first = result.json["first_difference"]
    assert (result.status, first["operator"]) == (1, operator)
    scale = Interpreter(model).model.main.tensors[first["tensor"]].quantization.scale
    assert first["count"] > 0 and first["max_real"] == pytest.approx(first["max_steps"] * scale)
    assert f"operator {operator} (" in microtwin("golden", "check", model, golden).out
    assert microtwin("golden", "check", model, golden, "--steps", 255).status == 0


def test_a_changed_rounding_rule(tmp_path):
    golden = tmp_path / "golden.npz"
    microtwin("golden", "record", INT8, TEST_SET, "--layers", "-o", golden)
    result = microtwin("golden", "check", INT8, golden, "--arithmetic", "single-rounding", "--json")
    first = result.json["first_difference"]
    assert (result.status, first["operator"], first["max_steps"]) == (1, 0, 1)


def test_lost_lstm_state():
    class Forgetful(Kernel):
        def execute(self, io):
            io.inputs[18][...] = io.inputs[19][...] = 0
            prepare(io.node.primitive, io.node)(io)

    register_kernel("UNIDIRECTIONAL_SEQUENCE_LSTM", "forgetful", Forgetful)
    model = lstm_network()
    assert check_golden(model, recorded(model)).passed
    first = check_golden(Interpreter(model, target="forgetful"), recorded(model)).first_difference
    assert (first.operator, first.run) == (1, 1)
    assert check_golden(
        Interpreter(model, target="forgetful"), recorded(model, reset_every=1)
    ).passed


def test_a_replanned_and_reordered_model_passes():
    result = optimize_model(branchy(), overlap=True, device="cortex-m4")
    report = check_golden(result.data, recorded(branchy()))
    assert result.report.reordered and report.passed and report.model_changed
    assert report.layers_compared == 9 and report.arena.growth < 0


def test_renamed_tensors_still_match():
    def rename(b):
        for tensor in b.graph.tensors:
            tensor.name = ""

    model = edited(with_negated_weights(INT8.read_bytes(), 2), rename)
    assert check_golden(model, recorded(INT8)).first_difference.operator == 2


def test_arena_growth_can_fail():
    golden = recorded(optimize_model(INT8, overlap=True, device="cortex-m4").data)
    growth = check_golden(INT8, golden).arena.growth
    limits = None, growth, growth - 1
    assert [check_golden(INT8, golden, max_arena_growth=n).passed for n in limits] == [
        True,
        True,
        False,
    ]


def test_float_tolerance():
    def scale_bias(b):
        buffer = b.model.buffers[b.graph.tensors[b.graph.operators[5].inputs[2]].buffer]
        buffer.data = (buffer.data.view(np.float32) + 0.01).view(np.uint8)

    model, golden = edited(FLOAT.read_bytes(), scale_bias), recorded(FLOAT)
    assert check_golden(model, golden).first_difference.operator == 5
    assert check_golden(model, golden, tolerance=Tolerance(atol=0.011)).passed


def rewritten(golden, **changes):
    with np.load(golden) as arrays:
        members = dict(arrays)
    manifest = json.loads(members["manifest"].tobytes()) | changes.pop("manifest", {})
    members["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez_compressed(golden, **(members | changes))


def test_a_recompressed_golden_opens(golden):
    rewritten(golden)
    assert zipfile.ZipFile(golden).infolist()[0].compress_type == zipfile.ZIP_DEFLATED
    assert microtwin("golden", "check", INT8, golden).status == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "not a valid golden"),
        (lambda path: path.write_bytes(TEST_SET.read_bytes()), "no array 'manifest'"),
        (lambda path: rewritten(path, manifest={"version": 2}), "Upgrade microtwin"),
        (lambda path: rewritten(path, output_0=np.array([{}])), "'output_0'"),
    ],
)
def test_an_unusable_golden(golden, damage, message):
    damage(golden)
    result = microtwin("golden", "check", INT8, golden)
    assert (result.status, message in result.err) == (2, True)


def test_another_models_golden(golden, tmp_path):
    (tmp_path / "other.tflite").write_bytes(chain("ab"))
    result = microtwin("golden", "check", tmp_path / "other.tflite", golden)
    assert (result.status, "was recorded for" in result.err) == (2, True)


@pytest.mark.parametrize("stripped", [False, True])
def test_an_activation_that_a_repair_took_out_of_its_layer(stripped):
    b = Builder()
    source = data(b, (1, 4, 4, 2))
    weights, bias, _ = weights_and_bias(b, source, (2, 2, 2, 2))
    middle = b.tensor((1, 8, 8, 2), "int8", 0.05, -23)
    options = {"padding": 0, "stride_w": 2, "stride_h": 2, "fused_activation_function": 1}
    b.op("TRANSPOSE_CONV", [ints(b, 1, 8, 8, 2), weights, source, bias], [middle], **options)
    b.op("LOGISTIC", [middle], [b.output((1, 8, 8, 2), "int8", 1 / 256, -128)])
    fixed = fix_model(b.build(), "esp32-s3@1.3.3+1.1.2")
    assert [repair.name for repair in fixed.report.repairs] == ["own-activation"]
    new = optimize_model(fixed.data, strip=True).data if stripped else fixed.data
    for before, after in (b.build(), new), (new, b.build()):
        report = check_golden(after, recorded(before))
        assert (report.passed, report.layers_compared) == (True, 1 if stripped else 2)
