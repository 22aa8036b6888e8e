"""Sound through a front end, beside the same models chained on the wheel."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from microtwin import Interpreter, quantize, stream_recordings
from microtwin.tools.inputs import InputOptions, sounds
from support.builder import Builder
from support.cli import microtwin
from support.peers import needs_tflm, run_tflm
from support.shared import model_path, needs_shared
from support.streams import features_on_the_wheel, joined_clips

SPEECH, WAKE_WORD = model_path("micro_speech_quantized"), model_path("okay_nabu_v2")
FRONT_END = "--front-end", model_path("audio_preprocessor_int8")


@pytest.fixture
def clips(tmp_path):
    samples = joined_clips("silence no silence yes silence")
    soundfile.write(tmp_path / "clips.wav", samples, 16000)
    return tmp_path / "clips.wav", samples


@needs_shared
@needs_tflm
def test_joined_clips_give_no_and_yes_with_the_wheels_scores(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(sounds, "_BLOCK_SAMPLES", 7001)
    (tmp_path / "labels.txt").write_text("silence\nunknown\nyes\nno\n")
    result = microtwin(
        *("stream", SPEECH, clips[0], *FRONT_END, "--hop", "20ms", "--watch", "yes,no"),
        *("--labels", tmp_path / "labels.txt", "--smooth", 5, "--threshold", 0.8),
        *("-o", tmp_path / "scores.npz", "--json"),
    )
    features = features_on_the_wheel("audio_preprocessor_int8", clips[1], 320)
    windows = [[features[at : at + 49].reshape(1, -1)] for at in range(len(features) - 48)]
    expected = np.array(run_tflm(SPEECH.read_bytes(), windows).outputs)[:, 0]
    with np.load(tmp_path / "scores.npz") as saved:
        np.testing.assert_array_equal(saved["output_0"], expected, strict=True)
        np.testing.assert_allclose(saved["seconds"], 0.99 + 0.02 * np.arange(len(windows)))
    no, yes = result.json["events"]
    assert (no["label"], yes["label"]) == ("no", "yes")
    assert 1.5 < no["seconds"] < 2 and 3.5 < yes["seconds"] < 4
    last = round((yes["seconds"] - 0.99) / 0.02)
    assert yes["score"] == np.mean((expected[last - 4 : last + 1, 0, 2] + 128.0) / 256)


@needs_shared
@needs_tflm
@pytest.mark.parametrize("front_end", ["audio_preprocessor_int8", "audio_preprocessor_float"])
def test_a_stateful_model_takes_its_features_in_steps(clips, front_end):
    report = stream_recordings(
        WAKE_WORD, [clips[0]] * 2, front_end=model_path(front_end), hop="10ms", keep_outputs=True
    )
    features = features_on_the_wheel(front_end, clips[1], 160)
    if features.dtype.kind == "f":
        features = quantize(features, Interpreter(WAKE_WORD).inputs[0])
    steps = [[features[None, at : at + 3]] for at in range(0, len(features) - 2, 3)]
    expected = np.array(run_tflm(WAKE_WORD.read_bytes(), steps).outputs)[:, 0]
    assert expected.any()
    for recording in report.recordings:
        np.testing.assert_array_equal(recording.outputs[0], expected, strict=True)
        assert recording.times[:2].tolist() == [0.05, 0.08]


@needs_shared
@pytest.mark.parametrize(
    ("version", "micro", "expected"),
    [
        (2, {"feature_step_size": 10, "sliding_window_size": 5}, (166, 5, 1.0)),
        (1, {"sliding_window_average_size": 10}, (83, 10, 2.0)),
    ],
)
def test_a_manifest_supplies_the_model_and_the_settings(clips, tmp_path, version, micro, expected):
    shutil.copy(WAKE_WORD, tmp_path / "word.tflite")
    manifest = {"wake_word": "Hey", "model": "./word.tflite", "version": version}
    manifest["micro"] = micro | {"probability_cutoff": 0.97}
    (tmp_path / "word.json").write_text(json.dumps(manifest), "utf-8-sig")
    command = "stream", tmp_path / "word.json", clips[0], *FRONT_END, "--json"
    result = microtwin(*command)
    found = result.json
    assert (found["runs"], found["smooth"], found["refractory"]) == expected
    assert (found["watched"], found["threshold"]) == (["Hey"], 0.97)
    assert "audio_preprocessor_int8" in found["features"] and "ESPHome" in result.err
    assert microtwin(*command, "--threshold", 0).json["events"][0]["label"] == "Hey"
    assert "is also an input" in microtwin(*command, "--html", tmp_path / "word.tflite").err


@needs_shared
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--hop", "20ms"], "--front-end"),
        (FRONT_END, "--hop is needed"),
        ([*FRONT_END, "--hop", "0.01ms"], "not a whole number"),
        ([*FRONT_END, "--hop", "0.02"], "with its unit"),
        ([*FRONT_END, "--hop", "1s"], "too short for one run"),
        ([*FRONT_END, "--hop", "20ms", "--watch", "yes"], "--labels"),
        ([*FRONT_END, "--hop", "20"], "Write --hop 20ms"),
        (["--front-end", SPEECH, "--hop", "20ms"], "suits features"),
    ],
)
def test_what_cannot_be_right_is_refused(clips, words, cause):
    result = microtwin("stream", SPEECH, clips[0], *words)
    assert (result.status, cause in result.err) == (2, True), result.err


def passing(shape, type):
    b = Builder()
    b.op("RESHAPE", [b.input(shape, type)], [b.output((np.prod(shape),), type)])
    return b.build()


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_leaves_no_seams(tmp_path, rate):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 441.3 * np.arange(5 * rate + rate // 2) / rate)

    soundfile.write(tmp_path / "tone.flac", np.column_stack([tone(rate)] * 2), rate)
    options = InputOptions(sample_rate=16000)
    model = passing((1, 100), "float32")
    report = stream_recordings(model, tmp_path, hop=100, options=options, keep_outputs=True)
    heard = report.recordings[0].outputs[0].reshape(-1)
    assert (report.seconds, len(heard)) == (5.5, 88000)
    np.testing.assert_allclose(heard[1000:-1000], tone(16000)[1000:-1000], atol=5e-4)


def test_a_front_end_that_cuts_its_own_frames_needs_no_hop(tmp_path):
    b = Builder()
    outputs = [b.output((1, 6), "int16"), b.output((), "bool")]
    b.custom(
        "SignalFramer", [b.input((2,), "int16")], outputs, frame_size=6, frame_step=2, prefill=False
    )
    np.arange(10, dtype="<i2").tofile(tmp_path / "ramp.pcm")
    model = passing((1, 6), "int16")
    report = stream_recordings(
        model,
        tmp_path,
        front_end=b.build(),
        options=InputOptions(sample_rate=16000),
        keep_outputs=True,
    )
    (recording,) = report.recordings
    assert recording.outputs[0].tolist() == [list(range(at, at + 6)) for at in (0, 2, 4)]
    assert (recording.times * 16000).tolist() == [6, 8, 10]
