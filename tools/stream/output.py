"""A report as files: every run's scores, and the self-contained HTML page."""

import csv
import io

import numpy as np

from microtwin.schema import Array
from microtwin.tools.io.files import PathLike, atomic_file, write_arrays
from microtwin.tools.io.templates import render
from microtwin.tools.io.text import spreadsheet_text
from microtwin.tools.io.times import describe_seconds
from microtwin.tools.stream.report import Event, StreamReport

_MOST_RECORDINGS = 50
_MOST_EVENTS = 1000
_COLORS = ("#3b8bc9", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c", "#7a5195")


def save_scores(report: StreamReport, path: PathLike) -> None:
    """Write a .npz, or else a CSV file. The report must have kept its outputs."""
    recordings = report.recordings
    if str(path).lower().endswith(".npz"):
        arrays = {
            "recording": np.repeat(np.arange(len(recordings)), [x.runs for x in recordings]),
            "seconds": np.concatenate([recording.times for recording in recordings]),
            "scores": np.concatenate([recording.scores for recording in recordings]),
        }
        outputs = enumerate(zip(*(recording.outputs for recording in recordings), strict=True))
        write_arrays(path, arrays | {f"output_{i}": np.concatenate(x) for i, x in outputs})
        return
    with atomic_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["recording", "seconds", *map(spreadsheet_text, report.watched)])
        for one in recordings:
            name, rows = spreadsheet_text(one.path), zip(one.times, one.scores, strict=True)
            table.writerows([name, seconds, *scores.tolist()] for seconds, scores in rows)
        text.detach()


def render_page(report: StreamReport, title: str) -> str:
    """Return a page that plots the trade-off, and the most eventful recordings' scores."""
    curves = np.concatenate([recording.curve[:, 1:] for recording in report.recordings])
    curves = np.where(np.isfinite(curves), curves, report.threshold)
    peaks = curves.max(axis=0, initial=-np.inf)
    shown = sorted(np.argsort(-peaks, kind="stable")[: len(_COLORS)].tolist())
    colors = {report.watched[column]: color for column, color in zip(shown, _COLORS, strict=False)}
    low = min(float(curves.min(initial=0)), report.threshold)
    high = max(float(curves.max(initial=0)), report.threshold)
    high = 1.0 if low == 0 and high <= 1 and report.threshold >= 0.1 else high
    span = high - low or 1

    def line(curve: Array, column: int, seconds: float) -> str:
        heights = 100 * (high - np.nan_to_num(curve[:, 1 + column]).clip(low, high)) / span
        points = zip(100 * curve[:, 0] / seconds, heights, strict=True)
        return " ".join(f"{x:.3f},{y:.1f}" for x, y in points)

    events: dict[str, list[Event]] = {recording.path: [] for recording in report.recordings}
    for event in report.events:
        events[event.recording].append(event)
    busiest = sorted(report.recordings, key=lambda recording: -len(events[recording.path]))
    charts = [
        {
            "recording": recording,
            "events": events[recording.path][:_MOST_EVENTS],
            "lines": [
                (colors[report.watched[column]], line(recording.curve, column, recording.seconds))
                for column in shown
            ],
        }
        for recording in busiest[:_MOST_RECORDINGS]
        if recording.runs
    ]
    return render(
        "microtwin.tools.stream",
        "page.html",
        title=title,
        report=report,
        charts=charts,
        colors=colors,
        low=low,
        span=span,
        most_events=_MOST_EVENTS,
        most_false=max((point.false_accepts_per_hour for point in report.sweep), default=0) or 1,
        time=describe_seconds,
    )
