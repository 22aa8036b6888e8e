"""When events really happen, and counting hits and false accepts against that."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from math import inf, isnan
from pathlib import Path
from typing import NamedTuple

import numpy as np

from microtwin.schema import InputError, Location, UsageError
from microtwin.tools.inputs.labels import Classes
from microtwin.tools.inputs.tables import as_table
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.sources import index_by_name, input_file
from microtwin.tools.io.tables import Table, read_table
from microtwin.tools.io.times import parse_time, split_unit
from microtwin.tools.stream.scoring import Scoring

TruthSource = PathLike | Iterable[float | Sequence[float | str]]
"""A file, or its rows."""

_HEADERS = {
    name: role
    for role, names in {
        "start": "start,start time,time,timestamp,t,onset,begin,begin time",
        "end": "end,end time,stop,offset",
        "duration": "duration,length",
        "label": "label,class,event,event label,word,keyword,gesture,activity",
        "recording": "recording,file,filename,file name,path",
        "": ",id,index,note,notes,comment,comments,remark,remarks,description",
    }.items()
    for name in names.split(",")
}
_FORM = (
    "Give a row for each event, under the header recording,start,end,label, or pass --no-events. "
    "Only start is needed"
)


class Occurrence(NamedTuple):
    start: float
    end: float | None
    column: int | None
    """The class's position among the watched ones. None stands for any."""


def read_truth(
    source: TruthSource, recordings: Sequence[str], scoring: Scoring
) -> list[list[Occurrence]]:
    """Return the occurrences of watched classes in each recording."""
    index = index_by_name([Path(path).absolute() for path in recordings])
    classes, where, header = Classes(0, scoring.names), "truth", None

    def role_of(cell: str) -> str | None:
        if not isnan(parse_time(cell, 1)):
            return "start"
        return "recording" if _file_name(cell) in index and classes.find(cell) is None else None

    def is_value(cell: str) -> bool:
        return bool(role_of(cell)) or classes.find(cell) is not None

    if isinstance(source, str | os.PathLike):
        where, file = str(source), as_table(input_file(source))
        try:
            table = read_table(file, False, is_value)
        except InputError as error:
            raise InputError(error.message, error.location, error.fix or _FORM) from None
        # Audacity puts a label's frequencies on a line that starts with a backslash.
        events = (row for row in table.rows() if row.cells[0] != "\\")
        rows = [(row.line, table.cells(row, range(table.width))) for row in events]
        header = _header(table) if table.headers[0] else None
    else:
        rows = list(enumerate((list(map(str, np.ravel(np.array(x, object)))) for x in source), 1))
    found, named = [list[Occurrence]() for _ in recordings], set[int | None]()
    watched: dict[int | None, int] = {n: column for column, n in enumerate(scoring.columns)}
    for line, cells in rows:
        try:
            roles = header or _roles(cells, list(map(role_of, cells)), classes)
            by_role = zip(roles, cells, strict=True)
            row = {role: (cell, unit) for (role, unit), cell in by_role if cell}
            start, end = (0, inf) if where.endswith(".labels") else _times(row)
            label, name = (row.get(role, ("", 1))[0] for role in ("label", "recording"))
            if (number := classes.find(label) if label else None) is None and label:
                raise ValueError(f"has the label {label!r}, which is none of {scoring.names[:20]}")
            recording = index.get(_file_name(name)) if name or recordings[1:] else 0
            if recording is None:
                raise ValueError(f"names {name!r}, which is none of the recordings, or several")
        except ValueError as fault:
            raise InputError(f"line {line} {fault}", Location(where), _FORM) from None
        named.add(number)
        if number is None or number in watched:
            found[recording].append(Occurrence(start, end, watched.get(number)))
    if not scoring.is_chosen and (None in named or len(named) < len(scoring.names)):
        message = "every class is watched, so that one such as silence would count as an event"
        raise UsageError(message, fix="Name the classes of events with --watch")
    return found


def _file_name(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _header(table: Table) -> list[tuple[str, float]]:
    """Return each column's role, and the seconds in its unit."""
    names, units = zip(*map(split_unit, table.headers), strict=True)
    roles = [_HEADERS.get(n or "start" * bool(unit)) for n, unit in zip(names, units, strict=True)]
    repeated = {role for role in roles if role and roles.count(role) > 1}
    if odd := [column for column, role in enumerate(roles) if role is None or role in repeated]:
        message = f"has the unknown or repeated header {table.describe(odd)}"
        raise table.file.error(message, f"{_FORM}. Head any other column note")
    times = {units[c] for c, role in enumerate(roles) if role in ("start", "end", "duration")}
    if None in times and times - {None, 1}:
        raise table.file.error(
            "gives the unit of only some times", "Give each its own, as end (ms)"
        )
    return [(role or "", unit or 1) for role, unit in zip(roles, units, strict=True)]


def _roles(
    cells: list[str], kinds: Sequence[str | None], classes: Classes
) -> list[tuple[str, float]]:
    """Return the roles in a row that has no header: its times in order, and its names."""
    times = iter(("start", "end", "label"))
    roles = [
        "" if not cell else next(times, "start") if kind == "start" else kind or "label"
        for cell, kind in zip(cells, kinds, strict=True)
    ]
    end = cells[roles.index("end")] if "end" in roles else None
    if "label" not in roles and end in (classes.names or ()):
        raise ValueError("has a number that may be an end or a class")
    if any(role and roles.count(role) > 1 for role in roles):
        raise ValueError(f"has the cells {cells}, which are none of the recordings or unclear")
    return [(role, 1) for role in roles]


def _times(row: dict[str, tuple[str, float]]) -> tuple[float, float | None]:
    start = parse_time(*row.get("start", ("", 1)))
    duration = parse_time(*row.get("duration", ("0", 1)))
    end = parse_time(*row["end"]) if "end" in row else start + duration
    if not 0 <= start <= end:
        raise ValueError("needs a start in seconds, and no earlier end")
    return start, end if end > start else None


class Scorecard:
    """One recording's hits and false accepts at one threshold. Events must come in order.

    An event hits from an occurrence's start until `tolerance` after its end. A single time may mark
    either, so it has the tolerance on both sides. A repeated hit counts as nothing.
    """

    def __init__(self, truth: Sequence[Occurrence], tolerance: float) -> None:
        spans = (
            (start - tolerance if end is None else start, (end or start) + tolerance, column)
            for start, end, column in truth
        )
        self._ahead = sorted(spans, key=lambda span: -span[0])
        self._unhit: dict[int | None, list[float]] = defaultdict(list)
        """For each class, a heap of the times at which its begun occurrences end."""
        self._open_until: dict[int | None, float] = defaultdict(lambda: -inf)
        self.hits = self.false_accepts = 0

    def add(self, seconds: float, column: int) -> None:
        while self._ahead and self._ahead[-1][0] <= seconds:
            _, last, key = self._ahead.pop()
            heappush(self._unhit[key], last)
            self._open_until[key] = max(self._open_until[key], last)
        heaps = self._unhit[column], self._unhit[None]
        for heap in heaps:
            while heap and heap[0] < seconds:
                heappop(heap)
        if any(heaps):
            heappop(min(filter(None, heaps), key=lambda heap: heap[0]))
            self.hits += 1
        self.false_accepts += max(self._open_until[column], self._open_until[None]) < seconds
