"""The run job: feeds, the signature's names, detectors and many runs."""

import os
import tracemalloc
from contextlib import redirect_stdout

import numpy as np
import pytest

from microtwin import Interpreter, dequantize, inspect_model, quantize, run_model
from microtwin.tools.cli import main
from microtwin.tools.common.names import short_name
from support.builder import Builder, table
from support.cli import microtwin
from support.digits import INT8
from support.peers import needs_tflm, run_tflm
from support.shared import model_path, needs_shared
from support.streams import RNNOISE_FEEDS, accumulator, flags


@needs_shared
@needs_tflm
def test_rnnoise_with_its_feeds_equals_the_wheel(tmp_path):
    """The wheel is given our states, and each must be what it gave itself a step before."""
    model, x = (
        model_path("rnnoise_int8"),
        np.random.default_rng(0).integers(-9, 40, (100, 42), "i1"),
    )
    np.save(tmp_path / "x.npy", x)
    feeds = flags("--feed", RNNOISE_FEEDS)
    result = microtwin("run", model, tmp_path / "x.npy", *feeds, "-o", tmp_path / "y.npz")
    assert "state: kept" in result.out
    with np.load(tmp_path / "y.npz") as saved:
        ours = [saved[f"output_{position}"] for position in range(5)]
    states = [
        np.concatenate([np.full_like(ours[output][:1], zero), ours[output][:-1]])[:, 0]
        for output, zero in ((3, -1), (2, -128), (0, -1))
    ]
    runs = [list(run) for run in zip(x[:, None, None], *states, strict=True)]
    expected = zip(*run_tflm(model.read_bytes(), runs).outputs, strict=True)
    for found, wanted in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(found, np.array(wanted), strict=True)
    assert inspect_model(model).likely_feeds == RNNOISE_FEEDS


@pytest.mark.parametrize("feed", ["output_0=input_0", "0=state", {"t2": "state"}])
@pytest.mark.parametrize("state_scale", [0.5, 0.25])
def test_a_feed_starts_at_the_real_zero_and_is_requantised(feed, state_scale):
    report = run_model(accumulator(state_scale), [np.int8([[2, -4]])] * 3, feeds=feed)
    assert [run.real_outputs[0].tolist() for run in report.runs] == [
        [[n, -2 * n]] for n in (1, 2, 3)
    ]
    assert (report.stateful, report.feeds) == (True, ("output_0=input_0",))


def test_an_archive_numbers_its_inputs_as_the_model_does(tmp_path):
    np.savez(tmp_path / "x.npz", input_0=np.int8([[9, 9]]), input_1=np.int8([[2, 4]]))
    report = run_model(accumulator(), tmp_path / "x.npz", feeds="output_0=input_0")
    assert report.runs[0].real_outputs[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        (["output_0=input_1"], "bare positions: 0=0 or 0=1"),
        (["output_1=0"], "gives output_0 't2' int8[1, 2]"),
        (["0=0", "t2=0"], "fed twice"),
    ],
)
def test_a_doubtful_feed_is_refused(tmp_path, feeds, cause):
    (tmp_path / "m.tflite").write_bytes(accumulator(names=("input_1", "input_2")))
    result = microtwin("run", tmp_path / "m.tflite", *flags("--feed", feeds))
    assert (result.status, cause in result.err) == (2, True), result.err


@needs_shared
def test_inspect_and_run_say_when_a_model_keeps_state():
    for command in ("inspect", "run"):
        assert "state" in microtwin(command, model_path("okay_nabu_v2")).out
        assert "state" not in microtwin(command, INT8).out


def test_the_signatures_names_are_shown_and_accepted(tmp_path):
    b = Builder()
    second, first = (b.input((1,), name=f"serving_default_{name}:0") for name in "ba")
    result = b.output((1,), name="StatefulPartitionedCall:1")
    b.op("SUB", [first, second], [result], fused_activation_function=0)
    a, other, gap = (
        table("TensorMap", name=name, tensor_index=tensor.index)
        for name, tensor in (("a", first), ("b", second), ("gap", result))
    )
    b.model.signatureDefs = [
        table("SignatureDef", signature_key="k", inputs=[a, other], outputs=[gap])
    ]
    (model := tmp_path / "m.tflite").write_bytes(b.build())
    named = {"a": np.float32([5]), "b": np.float32([2])}
    np.savez(tmp_path / "x.npz", **named)
    assert Interpreter(model).run(named)[0] == 3
    assert "output_0 'gap' float32[1]: 3\n" in microtwin("run", model, tmp_path / "x.npz").out
    assert run_model(model, [{"b": named["b"]}] * 2, feeds="gap=a").stacks[0].tolist() == [
        [-2],
        [-4],
    ]
    assert "gap" in microtwin("inspect", model).out
    (output,) = microtwin("inspect", model, "--json").json["outputs"]
    assert (output["name"], output["signature_name"]) == ("StatefulPartitionedCall:1", "gap")


@pytest.mark.parametrize("labels", [["cat", "dog", "fox"], ["???", "cat", "dog", "fox"]])
def test_a_detector_gives_a_row_for_each_box(labels):
    b = Builder()
    anchors = b.constant([[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.25, 0.5]], "float32")
    inputs = [b.input((1, 2, 4)), b.input((1, 2, 4)), anchors]
    outputs = [b.output(shape) for shape in ((1, 3, 4), (1, 3), (1, 3), (1,))]
    settings = {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5}
    b.custom(
        "TFLite_Detection_PostProcess", inputs, outputs, num_classes=3, max_detections=3, **settings
    )
    b.graph.outputs = [
        outputs[position].index for position in (2, 0, 3, 1)
    ]  # As TensorFlow 2 does.
    scores = np.float32([[[1, 0, 0, 0.5], [0, 0, 0.75, 0]]])
    (run,) = run_model(b.build(), [[np.zeros((1, 2, 4), "f4"), scores]], labels=labels).runs
    assert run.top is None
    assert run.detections == [
        {"class": 1, "label": "dog", "score": 0.75, "box": [0.625, 0.5, 0.875, 1]},
        {"class": 2, "label": "fox", "score": 0.5, "box": [0, 0, 0.5, 0.5]},
    ]


def test_the_report_gives_the_whole_arena_and_only_a_time_that_means_something():
    minimum = microtwin("memory", INT8, "--json").json["arena"]["minimum"]
    slow, fast = (microtwin("run", INT8, "--target", name).out for name in ("fallback", "native"))
    assert f"arena: {minimum:,} bytes on cortex-m4, of which 2,048 are tensors" in slow
    assert "time:" not in slow and "time:" in fast


def test_the_arena_of_a_version_that_was_not_measured_is_marked():
    command = "run", INT8, "--device", "esp32-s3@1.4.1+1.3.0"
    assert "arena: about " in microtwin(*command).out
    assert "not measured" in microtwin(*command, "--json").json["arena_estimates"][0]


def test_a_device_sets_the_arithmetic():
    chosen, named = (
        microtwin("run", INT8, "--json", "--device", "cortex-m4", *words).json["on_device"]
        for words in ([], ["--arithmetic", "single-rounding"])
    )
    assert (chosen["device"], chosen["outcome"], named["outcome"]) == (
        "cortex-m4",
        "same",
        "may-differ",
    )


@pytest.mark.parametrize("command", [["run", "--json"], ["golden", "record", "-o", "g.npz"]])
def test_memory_grows_by_little_more_than_the_values(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)

    def peak(runs):
        np.save("x.npy", np.zeros((runs, 8, 8, 1), np.float32))
        with (tmp_path / "out").open("w") as file, redirect_stdout(file):
            tracemalloc.start()
            assert main([*command, str(INT8), "x.npy", "--target", "native"]) == 0
            found = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return found

    peak(1)
    assert peak(12_288) - peak(4096) < 8192 * 250


def test_real_values_and_stacks_without_the_batch_axis():
    interpreter = Interpreter(INT8)
    (tensor,), real = interpreter.inputs, np.random.default_rng(0).random((5, 8, 8, 1))
    stored = quantize(real, tensor)
    assert np.abs(dequantize(stored, tensor) - real).max() <= tensor.quantization.scale * 0.501
    (expected,) = interpreter.run_batch(stored[:, None])
    for given in (stored, [stored], {tensor.signature_name: stored}):
        np.testing.assert_array_equal(interpreter.run_batch(given)[0], expected, strict=True)


def test_the_job_takes_a_stack_or_a_dict_of_them():
    x = np.int8([[2, 4], [2, 4]])
    for given in (x, {"x": x}):
        assert run_model(accumulator(), given, feeds="0=0").runs[-1].real_outputs[0].tolist() == [
            [2, 4]
        ]


def test_long_names_are_shortened_to_what_tells_them_apart():
    fused = "digits/conv/Relu;digits/conv/BiasAdd;digits/conv/convolution"
    assert short_name(fused) == "digits/conv/Relu;..."
    assert short_name("a/" * 40 + "block_7/Relu") == "..." + ("a/" * 40 + "block_7/Relu")[-45:]
    assert short_name("a;b") == "a;b"


def test_labels_from_a_pipe_are_tried_on_each_output():
    b = Builder()
    for size in (3, 2):
        b.op("RESHAPE", [b.input((1, size))], [b.output((1, size))])
    reader, writer = os.pipe()
    os.write(writer, b"no\nyes\n")
    os.close(writer)
    inputs = [[np.float32([[1, 0, 0]]), np.float32([[0, 1]])]]
    report = run_model(b.build(), inputs, labels=f"/dev/fd/{reader}")
    os.close(reader)
    assert report.runs[0].top[0]["label"] == "yes"
