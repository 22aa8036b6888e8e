"""Edge Impulse's JSON recordings and `info.labels`, as the CSV files that say the same."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, Field

from microtwin.tools.io.records import read_record
from microtwin.tools.io.sources import InputFile


class _Payload(BaseModel):
    interval_ms: float = Field(gt=0)
    sensors: list[dict[str, Any]]
    values: list[list[float] | float]


class _Acquisition(BaseModel):
    payload: _Payload


class _LabelledFile(BaseModel):
    path: str
    label: dict[str, Any] = {}


class _InfoLabels(BaseModel):
    files: list[_LabelledFile]


def recording_table(file: InputFile) -> InputFile:
    payload = read_record(file, _Acquisition, "an Edge Impulse recording").payload
    rows = (row if isinstance(row, list) else [row] for row in payload.values)
    timed = ([number * payload.interval_ms, *row] for number, row in enumerate(rows))
    return _table(file, ["time (ms)", *(sensor.get("name") for sensor in payload.sensors)], timed)


def labels_table(file: InputFile) -> InputFile:
    files = read_record(file, _InfoLabels, "Edge Impulse's info.labels").files
    if odd := next((entry for entry in files if entry.label.get("type") != "label"), None):
        message = f"has {odd.path} as {odd.label.get('type', 'unlabeled')}, not with one label"
        raise file.error(message, "Write the ground truth as a table")
    return _table(file, ["file", "label"], ([e.path, e.label.get("label")] for e in files))


def _table(file: InputFile, header: list[Any], rows: Iterable[list[Any]]) -> InputFile:
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    return InputFile(file.path, content=text.getvalue().encode())
