"""Each kind of fault gets its verdict, which the wheel bears out, and its own advice."""

import re

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.passes import strip
from microtwin.schema import load_model, write_model
from microtwin.tools.check import check_model
from microtwin.tools.common.names import keras_layer
from microtwin.tools.common.on_device import on_device
from support import faults
from support.builder import Builder
from support.c_source import xxd
from support.cli import microtwin
from support.compare import assert_all_equal, random_runs
from support.digits import FLOAT, INT8
from support.peers import PeerFailed, needs_tflm, run_tflm
from support.reals import real
from support.shared import SHARED, model_path, needs_shared

BLOCKED = {
    "outside_weights": "values after the flatbuffer",
    "outside_options": "options after the flatbuffer",
    "placeholder_bytes": "writes into flash",
    "stale_dilated": "stored shape.*batch_size=1",
    "stale_deconv": "stored shape.*batch_size=1",
    "lstm_relu": "other than tanh.*unroll=True",
    "slice_ellipsis": "ellipsis.*fails to allocate",
    "relu6_rescaled": r"up to 13\d steps",
    "add_int32_relu": "fused activation",
    "densify": "sparsity option.*EXPERIMENTAL_SPARSITY",
    "dead_softmax": "dead calibration range.*Calibrate on real inputs",
    "open_size": "input was left open.*every input size fixed",
}
BEYOND_THE_TABLE = {
    "depthwise_absent_bias": "crashes.*bias of zeros",
    "fused_relu6_at_a_dead_scale": "activation's bound",
    "unscaled_mean": "only zeros",
    "product_of_a_shape": "no such operator.*batch_size=1",
}


def assert_blocked(report, pattern):
    assert not report.passed and not report.runs
    assert any(re.search(pattern, str(blocker)) for blocker in report.blockers), report.blockers


@pytest.mark.parametrize(("name", "pattern"), (BLOCKED | BEYOND_THE_TABLE).items())
def test_blockers_name_their_cause(name, pattern):
    assert_blocked(check_model(getattr(faults, name)()), pattern)


@needs_shared
@pytest.mark.parametrize(("name", "pattern"), BLOCKED.items())
def test_the_reported_files(name, pattern):
    assert_blocked(check_model(SHARED / "faults" / f"{name}.tflite"), pattern)


@needs_tflm
@pytest.mark.parametrize(
    "name",
    [
        *("outside_weights", "outside_options", "stale_dilated", "stale_deconv", "lstm_relu"),
        *("slice_ellipsis", "dead_softmax", *BEYOND_THE_TABLE),
    ],
)
def test_the_wheel_spoils_every_run(name):
    model = getattr(faults, name)()
    interpreter = Interpreter(model, target="fallback")
    assert on_device(interpreter.graph).outcome in ("differs", "refuses")
    for inputs in random_runs(interpreter, 3):
        interpreter.reset()
        ours = interpreter.run(*inputs)
        with pytest.raises((PeerFailed, AssertionError)):
            assert_all_equal(ours, run_tflm(model, [inputs], seconds=10).outputs[0])


SIGMOID, UNIT = ("int8", 1 / 256, -128), ("int8", 1 / 128, 0)


@needs_tflm
@pytest.mark.parametrize(
    ("operator", "source", "result", "count", "meaning", "blocks"),
    [
        ("RELU6", ("int8", 0.1, 3), ("int8", 0.03, -128), 1, lambda x: x.clip(0, 6), True),
        ("TANH", ("int8", 0.02, 0), SIGMOID, 1, np.tanh, True),
        ("LOGISTIC", UNIT, ("int8", 0.01, -128), 1, lambda x: 1 / (1 + np.exp(-x)), True),
        ("L2_NORMALIZATION", UNIT, SIGMOID, 1, lambda x: x / np.linalg.norm(x), True),
        ("ADD_N", ("int8", 0.1, 40), ("int8", 0.3, 0), 2, np.add, True),
        ("MAXIMUM", UNIT, SIGMOID, 2, np.maximum, False),
        ("RESHAPE", UNIT, SIGMOID, 1, np.asarray, False),
        ("QUANTIZE", UNIT, ("int8", 2.0**-34, 0), 1, np.asarray, False),
    ],
)
def test_quirks_that_we_reproduce_are_reported(operator, source, result, count, meaning, blocks):
    options = {"fused_activation_function": 0} if operator == "L2_NORMALIZATION" else {}
    model = faults.one_layer(operator, source, result, count, **options)
    interpreter = Interpreter(model)
    (finding,), (inputs,) = interpreter.findings, random_runs(interpreter, 1)
    assert finding.reproduced and finding.blocks == blocks
    (ours,) = interpreter.run(*inputs)
    assert_all_equal([ours], run_tflm(model, [inputs]).outputs[0])
    tensor = Builder().tensor((), *source)
    meant = meaning(*(real(tensor, values) for values in inputs)) / result[1] + result[2]
    assert np.abs(meant.clip(-128, 127) - ours).max() > 2
    said = on_device(interpreter.graph)
    assert said.outcome == "same" and "the model means others" in said.warning


@pytest.mark.parametrize("name", BLOCKED | BEYOND_THE_TABLE)
def test_it_points_to_fix_only_where_that_helps(tmp_path, name):
    (model := tmp_path / "model.tflite").write_bytes(getattr(faults, name)())
    advised = re.match(r"`microtwin (fix.*?)` repairs", check_model(model).blockers[0].fix)
    command = advised[1].split() if advised else ["fix", "--inexact"]
    assert microtwin(*command, model, "-o", tmp_path / "fixed.tflite").status == (not advised)


@needs_tflm
@pytest.mark.parametrize(
    ("operator", "source", "result"),
    [
        ("ELU", ("int8", 0.125), ("int8", 1e-11)),
        ("RSQRT", ("int8", 750, -128), ("int8", 6e5)),
        ("TANH", ("int8", 1e-9), UNIT),
        ("TANH", ("int16", 3e-14), ("int16", 2**-15)),
        ("RELU6", ("int16", 4e-10), ("int16", 4e-10)),
    ],
)
def test_scales_beyond_fixed_point_are_blocked(operator, source, result):
    interpreter = Interpreter(model := faults.one_layer(operator, source, result))
    assert not check_model(model).passed
    (inputs,) = random_runs(interpreter, 1)
    assert not np.array_equal(interpreter.run(*inputs), run_tflm(model, [inputs]).outputs[0])


def test_a_relu6_that_keeps_its_scale_is_sound():
    report = check_model(faults.one_layer("RELU6", UNIT, UNIT), strict=True)
    assert report.passed


def test_per_channel_dense_needs_a_recent_tflm():
    report = check_model(faults.per_channel_dense())
    assert report.passed and report.oldest_tflm.day == "2024-09-27"
    assert check_model(faults.dense(Builder()).build()).oldest_tflm is None


@pytest.mark.parametrize(
    ("declaration", "status", "words"),
    [
        ("unsigned char", 0, ["is not aligned", "is not const"]),
        ("alignas(16) const int", 1, ["compiled array is not a model"]),
        ("alignas(16) const unsigned char", 0, []),
    ],
)
def test_c_arrays(tmp_path, declaration, status, words):
    header = tmp_path / "net.h"
    header.write_text(xxd(faults.per_channel_dense()).replace("unsigned char", declaration))
    result = microtwin("check", header, "--json")
    findings = result.json["blockers"] + result.json["warnings"]
    assert result.status == status
    assert all(word in found["message"] for word, found in zip(words, findings, strict=True))
    assert microtwin("check", header, "--strict").status == bool(words)


def test_advice_on_ram_can_reach_the_budget():
    def advice(model, ram):
        (blocker,) = check_model(model, ram=ram).blockers
        return blocker.fix

    real_valued, quantized = faults.large_picture(), faults.large_picture("int8", 0.1)
    promised = re.match(r"As int8 it needs about ([\d,]+)", advice(real_valued, "512K"))[1]
    assert abs(int(promised.replace(",", "")) - check_model(quantized).arena.minimum) < 64
    assert "optimize" not in advice(real_valued, "512K") + advice(quantized, "200K")
    assert "microtwin optimize" in advice(quantized, "300K")
    assert re.match("No flag .* can fit it.*made smaller too", advice(real_valued, "100K"))


def test_advice_on_flash_can_reach_the_budget():
    b = Builder()
    data, weights = b.input((1, 64)), b.random_constant((64, 64), name="x" * 2000)
    b.op("FULLY_CONNECTED", [data, weights], [b.output((1, 64))], keep_num_dims=False)
    budgets = (check_model(b.build()).firmware.code + 1024 * size for size in (17, 6, 3))
    fixes = [check_model(b.build(), flash=size).blockers[0].fix for size in budgets]
    starts = "microtwin optimize --strip", "As int8", "Use fewer weights"
    assert all(map(str.startswith, fixes, starts)), fixes


def test_one_fault_is_told_once_with_its_layer(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(faults.stale_dilated())
    blockers, text = microtwin("check", model, "--json").json["blockers"], microtwin("check", model)
    assert [blocker["layer"] for blocker in blockers] == ["wide", "wide"]
    assert text.out.count("blocker: ") == 1 and "blocker: layer 'wide', operator 0" in text.out


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("sequential/conv2d/convolution/SpaceToBatchND", "conv2d"),
        ("functional_4/sequential_1/head/BiasAdd;functional_4/other/Relu", "head"),
        ("functional_2/dense_3/Tensordot/Reshape", "dense_3"),
        ("model/mobilenetv2/Conv1/Conv2D", "mobilenetv2/Conv1"),
        ("model/activation/Relu;model/conv2d_2/Conv2D;model/conv2d/Conv2D1", "conv2d"),
        ("StatefulPartitionedCall:0", None),
        ("arith.constant2", None),
    ],
)
def test_keras_layers(name, layer):
    assert keras_layer(name) == layer


@pytest.mark.parametrize("device", ["cortex-m4", "nrf52840", "esp32-s3"])
@pytest.mark.parametrize(
    "pair",
    [
        (FLOAT, INT8),
        pytest.param((model_path("vww_96_float"), model_path("vww_96_int8")), marks=needs_shared),
    ],
    ids=["digits", "vww"],
)
def test_the_int8_sizes_are_those_of_the_converted_model(pair, device):
    report = check_model(pair[0], device, ram="1K", flash="1K")
    arena, flash = (
        int(re.search(r"int8\D+([\d,]+)", finding.fix)[1].replace(",", ""))
        for finding in report.blockers
    )
    assert arena == pytest.approx(check_model(pair[1], device).arena.minimum, rel=0.01)
    assert flash == pytest.approx(len(write_model(strip(load_model(pair[1])).model)), rel=0.02)


def test_a_guessed_time_says_so():
    assert check_model(INT8, "stm32h743").time_basis.startswith("a guess")
    assert "guess" not in check_model(INT8, "nrf52840").time_basis
