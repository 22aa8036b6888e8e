"""With default settings, stream gives the right times and counts, or names what it needs."""

import json

import numpy as np
import pytest

from microtwin.tools.stream.truth import Occurrence, Scorecard
from support.builder import Builder
from support.cli import microtwin
from support.programs import needs_posix

ROWS = np.tile([9.0, 0.5, 0.5], (1000, 1))
ROWS[150], ROWS[700] = [0, 9, 0], [0, 0, 9]
"""Ten seconds at 100 Hz: idle, but for a shake that ends at 1.51 s and a tap at 7.01 s."""
WATCH, RATE = ("--watch", "shake,tap"), ("--sample-rate", 100)


@pytest.fixture
def stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    b.op("SOFTMAX", [b.input((1, 3))], [b.output((1, 3))], beta=1.0)
    (tmp_path / "m.tflite").write_bytes(b.build())
    (tmp_path / "labels.txt").write_text("idle\nshake\ntap\n")
    np.save("x.npy", ROWS)
    return lambda *words: microtwin(
        "stream", "m.tflite", "--labels", "labels.txt", "--json", *words
    )


def timed(folder, header, time):
    rows = "".join(f"{time(n)},{a},{b},{c}\n" for n, (a, b, c) in enumerate(ROWS))
    (folder / "x.csv").write_text(f"{header},a,b,c\n{rows}")
    return "x.csv"


def event_times(result):
    assert result.status == 0, result.err
    return [round(event["seconds"], 3) for event in result.json["events"]]


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ("Time (s)", lambda n: n / 100),
        ("timestamp_ms", lambda n: 5000 + 10 * n + n % 3 // 2),
        ("micros", lambda n: 10_000 * n),
        ("time", lambda n: f"12:00:{n / 100:05.2f}"),
        ("timestamp", lambda n: f"2026-01-05T12:00:{n / 100:05.2f}Z"),
    ],
)
def test_times_with_a_unit_give_the_rate(stream, tmp_path, header, time):
    assert event_times(stream(timed(tmp_path, header, time), *WATCH)) == [1.51, 7.01]


@pytest.mark.parametrize(
    ("header", "time"),
    [("timestamp", lambda n: n / 100), ("seconds", lambda n: n / 100 + n // 500)],
)
def test_times_without_a_unit_or_with_gaps_need_the_rate(stream, tmp_path, header, time):
    result = stream(path := timed(tmp_path, header, time), *WATCH)
    assert (result.status, "--sample-rate" in result.err) == (2, True)
    assert event_times(stream(path, *WATCH, *RATE)) == [1.51, 7.01]


def test_rows_have_no_rate_of_their_own_and_times_may_not_contradict_it(stream, tmp_path):
    for words in (["x.npy"], ["x.npy", "--hop", "1s"]):
        assert "Pass --sample-rate" in stream(*words).err
    result = stream(timed(tmp_path, "ms", lambda n: 20 * n), *RATE)
    assert (result.status, "50 rows a second" in result.err) == (2, True)


def test_a_clock_under_an_unknown_header_is_not_fed_to_a_flat_input(stream, tmp_path):
    b = Builder()
    b.op("MEAN", [b.input((1, 12)), b.constant([1], "int32")], [mean := b.tensor((1,))])
    b.op("MUL", [mean, b.constant([1, 1, 1], "float32")], [b.output((3,))])
    (tmp_path / "m.tflite").write_bytes(b.build())
    result = stream(path := timed(tmp_path, "Zeit", lambda n: n / 100), *RATE)
    assert result.status == 2 and "'Zeit', which only rises" in result.err
    assert stream(path, *RATE, "--columns", "a:c").json["runs"] == 997


def test_an_edge_impulse_recording_with_its_label(stream, tmp_path):
    sensors = [{"name": name} for name in ("accX", "accY", "accZ")]
    payload = {"interval_ms": 16, "sensors": sensors, "values": ROWS.tolist()}
    (tmp_path / "x.json").write_text(json.dumps({"signature": "0", "payload": payload}))
    files = [{"path": "x.json", "label": {"type": "label", "label": "tap"}}]
    (tmp_path / "info.labels").write_text(json.dumps({"version": 1, "files": files}))
    result = stream("x.json", *WATCH, "--truth", "info.labels")
    assert event_times(result) == [2.416, 11.216]
    assert [result.json["at_threshold"][key] for key in ("hits", "false_accepts")] == [1, 1]


@pytest.mark.parametrize("truth", [["--truth", "3,5"], ["--no-events"]])
def test_the_idle_class_is_never_scored_by_default(stream, truth):
    result = stream("x.npy", *RATE, *truth)
    assert (result.status, "--watch" in result.err) == (2, True)
    found = stream("x.npy", *RATE, *WATCH, *truth).json["at_threshold"]
    assert (found["hits"], found["false_accepts_per_hour"]) == (0, 720)


@pytest.mark.parametrize(
    ("text", "hits", "misses"),
    [
        ("seconds,keyword\n1.5,tap\n7,shake\n", 0, 2),
        ("start,duration,label\n1,0.5,shake\n6,0.5,tap\n", 1, 1),
        ("start (ms),end (ms),label\n1000,1500,shake\n6000,6500,tap\n", 1, 1),
        ("startMs,Label,note\n1500,Shake,ok\n", 1, 0),
        ("time [min];label\n0,025;shake\n0,1;tap\n", 1, 1),
        ("My run\n\nstart,label\ns,\n1.5,shake\n", 1, 0),
        ("0:01.5,shake\n", 1, 0),
        ("note,start\n#2 retry,7\n", 1, 0),
    ],
)
def test_the_truths_headers_and_units_count(stream, tmp_path, text, hits, misses):
    (tmp_path / "t.csv").write_text(text, "utf-16")
    result = stream("x.npy", *RATE, *WATCH, "--tolerance", "100ms", "--truth", "t.csv")
    assert result.status == 0, result.err
    assert [result.json["at_threshold"][key] for key in ("hits", "misses")] == [hits, misses]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "--no-events"),
        ("start,label\n", "--no-events"),
        ("start,phrase\n1.5,tap\n", "'phrase'"),
        ("start (frames),label\n5,tap\n", "'start (frames)'"),
        ("start (ms),end\n1000,1500\n", "only some times"),
        ("start,label\n#NV,tap\n7,tap\n", "line 2 needs a start"),
    ],
)
def test_a_truth_that_is_not_understood_is_refused(stream, tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    result = stream("x.npy", *RATE, *WATCH, "--truth", "t.csv")
    assert (result.status, cause in result.err) == (2, True), result.err


@needs_posix
def test_a_folder_stands_for_its_visible_and_linked_recordings(stream, tmp_path):
    for folder in ("set", "set/.trash", "elsewhere"):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", ROWS)
    (tmp_path / "set" / "linked").symlink_to("../elsewhere")
    (tmp_path / "set" / "loop").symlink_to(".")
    for output in ("set/s.csv", "set/s.npz", "set/s.csv"):
        found = stream("set", *RATE, "-o", output).json["recordings"]
        assert [one["path"] for one in found] == ["set/linked/x.npy", "set/x.npy"]
    (tmp_path / "set" / "y.m4a").write_bytes(bytes(9))
    result = stream("set", *RATE)
    assert (result.status, "y.m4a" in result.err) == (2, True)


def test_a_single_logit_has_no_default_threshold(stream, tmp_path):
    b = Builder()
    weights = b.constant([[-1, 0.05, 0]], "float32")
    b.op("FULLY_CONNECTED", [b.input((1, 3)), weights, None], [b.output((1, 1))])
    (tmp_path / "m.tflite").write_bytes(b.build())
    (tmp_path / "labels.txt").write_text("shake\n")
    assert "--threshold 0 for a logit" in stream("x.npy", *RATE).err
    assert event_times(stream("x.npy", *RATE, "--threshold", 0.1)) == [1.51]


def test_control_characters_stay_text_in_the_table_and_the_page(stream, tmp_path):
    (tmp_path / "labels.txt").write_text("idle\nsha\x1b[2Jke\nt\x07ap\n")
    assert stream("x.npy", *RATE, "-o", "s.csv", "--html", "p.html").status == 0
    for text in ((tmp_path / name).read_text() for name in ("s.csv", "p.html")):
        assert "\x1b" not in text and "\x07" not in text and r"sha\x1b[2Jke" in text


@pytest.mark.parametrize("seed", range(10))
def test_the_scorecard_equals_a_search_through_all_occurrences(seed):
    rng = np.random.default_rng(seed)
    truth = [
        Occurrence(start, [None, start + rng.uniform(0, 9)][n % 2], [0, 1, None][n % 3])
        for n, start in enumerate(rng.uniform(0, 100, 30))
    ]
    card, unhit, wrong = Scorecard(truth, 1), set(truth), 0
    for time, column in zip(np.sort(rng.uniform(0, 100, 60)), rng.integers(0, 2, 60), strict=True):
        card.add(time, column)
        fitting = {
            x
            for x in truth
            if x.start - (x.end is None) <= time <= (x.end or x.start) + 1
            and x.column in (None, column)
        }
        wrong += not fitting
        unhit -= {min(fitting & unhit, key=lambda x: x.end or x.start, default=None)}
    assert (card.hits, card.false_accepts) == (30 - len(unhit), wrong)
