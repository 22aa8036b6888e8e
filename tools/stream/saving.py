"""Every run's scores as a file."""

import csv
import io
from pathlib import Path

import numpy as np

from microtwin.schema import Location, UsageError
from microtwin.tools.io.files import PathLike, atomic_file, write_arrays
from microtwin.tools.io.text import spreadsheet_text
from microtwin.tools.stream.report import StreamReport


def is_table(path: PathLike) -> bool:
    """Ask before the work, to fail early."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".npz"):
        raise UsageError("cannot hold scores", Location(str(path)), "End the name in .csv or .npz")
    return suffix == ".csv"


def save_scores(report: StreamReport, path: PathLike) -> None:
    """The report must have kept its outputs."""
    recordings = report.recordings
    if is_table(path):
        with atomic_file(path) as file:
            text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
            table = csv.writer(text, lineterminator="\n")
            table.writerow(["recording", "seconds", *map(spreadsheet_text, report.watched)])
            for recording in recordings:
                name, rows = (
                    spreadsheet_text(recording.path),
                    zip(recording.times, recording.scores, strict=True),
                )
                table.writerows([name, seconds, *scores.tolist()] for seconds, scores in rows)
            text.detach()
        return
    outputs = zip(*(recording.outputs for recording in recordings), strict=True)
    arrays = {
        "recording": np.repeat(np.arange(len(recordings)), [x.runs for x in recordings]),
        "seconds": np.concatenate([recording.times for recording in recordings]),
        "scores": np.concatenate([recording.scores for recording in recordings]),
    }
    write_arrays(path, arrays | {f"output_{i}": np.concatenate(x) for i, x in enumerate(outputs)})
