"""Audio front ends and `stream` beside the wheel, and long jobs' memory beside short ones'."""

import numpy as np
import pytest
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

from measuring import interleaved, peak_mebibytes, seconds
from microtwin import Interpreter, stream_recordings
from support.digits import INT8, TEST_SET
from support.peers import needs_tflm
from support.shared import model_path, needs_shared
from support.streams import joined_clips

pytestmark = [needs_shared, needs_tflm]

CLIPS = "silence no noise yes"
FRONT_END, WAKE_WORD = model_path("audio_preprocessor_int8"), model_path("okay_nabu_v2")


def on_the_wheel(path):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path))

    def run(values):
        interpreter.set_input(values, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return run


def frames_of(sound):
    return sliding_window_view(sound, 480)[::160, None]


def write_recording(path, minutes):
    minute = np.tile(joined_clips(CLIPS), 15)
    with soundfile.SoundFile(path, "w", 16000, 1) as file:
        for _ in range(minutes):
            file.write(minute)
    return path


@pytest.mark.parametrize("name", ["audio_preprocessor_int8", "audio_preprocessor_float"])
def test_a_front_end_is_as_fast_as_on_the_wheel(report, name):
    frames = frames_of(joined_clips(CLIPS)).copy()
    ours, wheel = Interpreter(model_path(name)), on_the_wheel(model_path(name))
    calls = {
        "wheel": lambda: [wheel(frame) for frame in frames],
        "run": lambda: [ours.run(frame)[0] for frame in frames],
        "run_batch": lambda: ours.run_batch(frames)[0],
    }
    np.testing.assert_array_equal(calls["run"](), calls["wheel"]())
    times = interleaved(calls)
    rows = [
        (k, f"{1e6 * t / len(frames):.2f}", f"{times['wheel'] / t:.1f}") for k, t in times.items()
    ]
    report(f"One frame of {name}", ["Runner", "µs", "Against TFLM"], rows)
    assert times["run"] <= times["wheel"]


def test_stream_is_twice_as_fast_as_the_models_chained_on_the_wheel(report, tmp_path):
    """Both read ten minutes from the file and prepare their models."""
    path = write_recording(tmp_path / "sound.wav", 10)

    def chained():
        front_end, model = on_the_wheel(FRONT_END), on_the_wheel(WAKE_WORD)
        features = np.array(
            [front_end(x) for x in frames_of(soundfile.read(path, dtype="int16")[0])]
        )
        return [model(features[None, at : at + 3]) for at in range(0, len(features) - 2, 3)]

    def streamed():
        found = stream_recordings(
            WAKE_WORD, path, front_end=FRONT_END, hop="10ms", keep_outputs=True
        )
        return found.recordings[0].outputs[0]

    np.testing.assert_array_equal(streamed(), chained())
    times = interleaved({"wheel": chained, "stream": streamed}, rounds=3)
    row = [*(f"{t:.2f}" for t in times.values()), f"{times['wheel'] / times['stream']:.1f}"]
    report("Ten minutes through okay_nabu_v2", ["Chained on TFLM, s", "stream, s", "Ratio"], [row])
    assert 2 * times["stream"] <= times["wheel"]


def test_ten_hours_take_the_memory_of_one(report, tmp_path):
    """The threshold is so low that there is an event every few seconds."""

    def peak(minutes):
        path = write_recording(tmp_path / "sound.wav", minutes)
        words = "--front-end", FRONT_END, "--hop", "10ms", "--threshold", 0.01, "--no-events"
        words += "--html", tmp_path / "x.html", "--json"
        try:
            return peak_mebibytes("stream", WAKE_WORD, path, *words)
        finally:
            path.unlink()

    _, one, ten = peak(1), peak(60), peak(600)  # Compiling raises the first peak.
    row = f"{ten:.0f}", f"{one:.0f}", f"{ten / one:.2f}"
    report("Peak memory of stream", ["Ten hours, MiB", "One hour, MiB", "Ratio"], [row])
    assert ten <= 1.1 * one


@pytest.mark.parametrize("command", ["run --json", "golden record"])
def test_many_samples_take_little_more_memory_than_few(report, tmp_path, command):
    words = command.split() + (["-o", tmp_path / "g.npz"] if "golden" in command else [])
    peaks = []

    def measure(count):
        with np.load(TEST_SET) as digits:
            np.save(tmp_path / "x.npy", np.resize(digits["x"], (count, 8, 8, 1)))
        return seconds(lambda: peaks.append(peak_mebibytes(*words, INT8, tmp_path / "x.npy")))

    *_, taken = map(measure, (1000, 20_000, 200_000))
    _, few, many = peaks
    row = f"{taken:.1f}", f"{many:.0f}", f"{few:.0f}", f"{many / few:.2f}"
    report(f"{command} on 200,000 digits", ["Seconds", "MiB", "MiB for 20,000", "Ratio"], [row])
    assert many <= 1.3 * few
