"""Windows, events and their scoring, on tables and models that pass their input on."""

import numpy as np
import pytest
from distributed import LocalCluster

from microtwin import stream_recordings
from microtwin.tools.inputs import InputOptions
from microtwin.tools.stream import recordings
from microtwin.tools.stream.events import Curve
from microtwin.tools.stream.pipeline import WindowCutter
from support.builder import Builder
from support.cli import microtwin
from support.networks import HOSTILE_NAMES, chain
from support.streams import accumulator

TEN_HERTZ = InputOptions(sample_rate=10)


@pytest.mark.parametrize("seed", range(20))
def test_windows_do_not_depend_on_the_blocks(seed):
    rng = np.random.default_rng(seed)
    length, step = rng.integers(1, 12, 2)
    windows = WindowCutter(length, step)
    blocks = np.split(np.arange(100), np.sort(rng.integers(0, 100, 25)))
    found = np.concatenate([windows.push(block) for block in blocks])
    assert found.tolist() == [list(range(at, at + length)) for at in range(0, 101 - length, step)]


def test_the_curve_stays_small_and_keeps_each_peak():
    scores, curve = np.random.default_rng(0).random((20_000, 1)), Curve(1)
    for runs in np.array_split(np.arange(20_000), 37):
        curve.push(runs, scores[runs])
    assert curve.rows[:, 0].tolist() == list(range(15, 20_000, 16))
    assert curve.rows[:, 1].tolist() == scores.reshape(-1, 16).max(axis=1).tolist()


@pytest.mark.parametrize("shape", [(1, 12), (1, 4, 3, 1), (1, 3, 4)])
def test_sensor_rows_fill_each_layout(tmp_path, shape):
    b = Builder()
    b.op("RESHAPE", [b.input(shape)], [b.output((12,))])
    rows = np.arange(30.0).reshape(10, 3) / 2
    table = np.column_stack([1000 + np.arange(10), rows])
    np.savetxt(tmp_path / "imu.csv", table, "%g", ",", header="timestamp,x,y,z", comments="")
    report = stream_recordings(
        b.build(), tmp_path, hop="200ms", options=TEN_HERTZ, keep_outputs=True
    )
    windows = [rows[at : at + 4].T if shape[1] == 3 else rows[at : at + 4] for at in (0, 2, 4, 6)]
    assert report.recordings[0].outputs[0].tolist() == np.reshape(windows, (4, 12)).tolist()
    assert report.recordings[0].times.tolist() == [0.4, 0.6, 0.8, 1.0]


@pytest.mark.parametrize("seed", range(8))
def test_events_equal_those_of_a_plain_loop(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(recordings, "_MOST_BLOCK_ROWS", 7)
    rng = np.random.default_rng(seed)
    scores, smooth, gap = rng.integers(0, 5, (200, 2)) / 4, 1 + seed % 4, seed
    np.save(tmp_path / "scores.npy", scores)
    expected, fired, high = [], [-gap] * 2, [False] * 2
    for run in range(smooth, 201):
        for column, mean in enumerate(scores[run - smooth : run].mean(axis=0)):
            if mean >= 0.5 and not high[column] and run - fired[column] >= gap:
                expected.append((run / 10, str(column), mean))
                fired[column] = run
            high[column] = mean >= 0.5
    model = chain(["in", "out"], 2)
    report = stream_recordings(
        model, tmp_path, options=TEN_HERTZ, smooth=smooth, refractory=gap / 10
    )
    assert [(event.seconds, event.label, event.score) for event in report.events] == expected


@pytest.mark.parametrize(("reset", "expected"), [(False, [1, 3, 6]), (True, [1, 2, 3])])
def test_feeds_carry_state_along_a_recording(tmp_path, reset, expected):
    np.savez(tmp_path / "x.npz", [[1.0, 0], [2, 0], [3, 0]])
    options = {"feeds": "output_0=state", "reset": reset, "watch": [0], "keep_outputs": True}
    report = stream_recordings(accumulator(), tmp_path, options=TEN_HERTZ, **options)
    assert report.recordings[0].scores[:, 0].tolist() == expected


def test_an_autoencoder_is_scored_by_its_error():
    rows = np.array([[1.0, 2], [-3, 1], [1, 1]])
    (event,) = stream_recordings(
        chain(["in", "out"], 2), rows, score="reconstruction", threshold=0.5, options=TEN_HERTZ
    ).events
    assert (event.seconds, event.label, event.score) == (0.2, "reconstruction", 4.5)


@pytest.fixture
def bursts(tmp_path, monkeypatch):
    """In a.npy, of 36 s, "up" scores 0.9 at 5 s and 0.4 at 10 s, and "down" 0.9 at 20 s."""
    monkeypatch.chdir(tmp_path)
    scores = np.zeros((360, 2))
    scores[49, 0], scores[99, 0], scores[199, 1] = 0.9, 0.4, 0.9
    np.save("a.npy", scores)
    np.save("b.npy", scores[::-1])
    (tmp_path / "m.tflite").write_bytes(chain(["in", "out"], 2))
    (tmp_path / "labels.txt").write_text("up\ndown\n")
    return (
        "stream",
        "m.tflite",
        "--labels",
        "labels.txt",
        "--sample-rate",
        10,
        "--watch",
        "0,1",
        "a.npy",
    )


@pytest.mark.parametrize(
    "text",
    [
        "4.5,up\n10.5,up\n30,down\n",
        "\ufeffLabel;Start (s);End (s)\r\nup;3;4,2\r\nup;9;11\r\ndown;20,5;21\r\n",
        "4.0\t5.0\tup\n\\\t100\t4000\n10.0\t10.0\tup\n2\t3\tdown\n",
        "a.npy 5 up\na.npy 10 up\na.npy 20 up\n",
    ],
)
def test_misses_and_false_accepts_for_each_threshold(bursts, tmp_path, text):
    (tmp_path / "truth.csv").write_text(text, "utf-8")
    found = microtwin(*bursts, "--truth", "truth.csv", "--sweep", "0.3,0.95", "--json").json
    names = "threshold", "hits", "misses", "false_accepts", "false_accepts_per_hour"
    rows = [tuple(point[name] for name in names) for point in found["sweep"]]
    assert rows == [(0.3, 2, 1, 1, 100), (0.5, 1, 2, 1, 100), (0.95, 0, 3, 0, 0)]
    assert [point["share_above"] for point in found["sweep"]] == [3 / 360, 2 / 360, 0]
    assert found["at_threshold"] == found["sweep"][1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5000,up", "lasts 36 s"),
        ("5,upp", "'upp'"),
        ("c.npy,5,up", "none of the recordings"),
        ("5,4,up", "no earlier end"),
        ("end,label\n5,up", "a start in seconds"),
    ],
)
def test_a_doubtful_truth_is_refused(bursts, tmp_path, text, cause):
    (tmp_path / "truth.csv").write_text(text)
    result = microtwin(*bursts, "--truth", "truth.csv")
    assert (result.status, cause in result.err) == (2, True), result.err


def test_threads_and_dask_agree_with_one_worker(bursts):
    settings = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        ways = [], ["--workers", 2], ["--scheduler", cluster.scheduler_address]
        one, *others = (microtwin(*bursts, "b.npy", "--no-events", "--json", *x).json for x in ways)
    assert others == [one, one]
    assert [event["recording"] for event in one["events"]] == ["a.npy"] * 2 + ["b.npy"] * 2
    assert one["at_threshold"]["false_accepts_per_hour"] == 200


def test_progress_rises_to_the_whole(bursts, monkeypatch):
    monkeypatch.setattr(recordings, "_MOST_BLOCK_ROWS", 100)
    seen = []
    stream_recordings(
        "m.tflite", ["a.npy", "b.npy"], options=TEN_HERTZ, progress=lambda a, b: seen.append(a / b)
    )
    assert seen == sorted(seen) and len(set(seen)) == 8 and seen[-1] == 1


def test_labels_stay_text_in_the_page_and_the_table(bursts, tmp_path):
    (tmp_path / "labels.txt").write_text(f"{HOSTILE_NAMES[0]}\n{HOSTILE_NAMES[2]}\n")
    assert microtwin(*bursts, "--truth", "5,10", "--html", "p.html", "-o", "s.csv").status == 0
    page, table = ((tmp_path / name).read_text() for name in ("p.html", "s.csv"))
    assert "<b id" not in page and "&lt;b id" in page and page.count("<polyline") == 3
    assert table.splitlines()[:2] == [
        f"recording,seconds,{HOSTILE_NAMES[0]},'=1+1",
        "a.npy,0.1,0.0,0.0",
    ]


@pytest.mark.parametrize(("amplitude", "warnings"), [(0.5, 1), (50, 0)])
def test_rows_that_quantising_flattens_are_reported(amplitude, warnings):
    b = Builder()
    b.op("RESHAPE", [b.input((1, 4), "int8", 1.0, 0)], [b.output((4,), "int8", 1.0, 0)])
    report = stream_recordings(b.build(), amplitude * np.sin(np.arange(40.0)), options=TEN_HERTZ)
    assert sum("at most 3 levels" in text for text in report.warnings) == warnings
