"""When events really happen, and counting hits and false accepts against that."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.tools.inputs.delimited import is_number, parse_numbers, split_cells
from microtwin.tools.inputs.sources import text_lines
from microtwin.tools.io.files import PathLike
from microtwin.tools.stream.scoring import Scoring

TruthSource = PathLike | Iterable[float | Sequence[float | str]]
"""A file, or its rows."""

_HEADINGS = {
    "start": ("seconds", "time", "start", "onset"),
    "end": ("end", "stop", "offset"),
    "label": ("label", "class", "event", "word"),
    "recording": ("recording", "file", "filename", "path"),
}
_FORM = (
    "Give a row for each event, under the heading recording,start,end,label. Only start is needed"
)


@dataclass(frozen=True, slots=True)
class Occurrence:
    start: float
    end: float | None
    column: int | None
    """Among the watched classes. None stands for any."""


def read_truth(
    source: TruthSource, recordings: Sequence[str], scoring: Scoring
) -> list[list[Occurrence]]:
    """The occurrences of watched classes in each recording."""
    if isinstance(source, str | os.PathLike):
        where, rows = str(source), [_cells(line) for line in text_lines(Path(source))]
    else:
        where, rows = "truth", [list(map(str, np.ravel(np.array(x, object)))) for x in source]
    numbered = [(line, cells) for line, cells in enumerate(rows, 1) if cells]
    heading = None
    if numbered and not any(map(is_number, numbered[0][1])):
        heading = [_role(cell) for cell in numbered.pop(0)[1]]
    found: list[list[Occurrence]] = [[] for _ in recordings]
    for line, cells in numbered:
        try:
            roles = heading or _guess_roles(cells, recordings, scoring)
            row = {role: cell for role, cell in zip(roles, cells, strict=False) if cell}
            recording, label = _recording(row.get("recording"), recordings), row.get("label")
            times = _times(row)
            if label is None or label in scoring.watched:
                column = None if label is None else scoring.watched.index(label)
                found[recording].append(Occurrence(*times, column))
            elif label not in scoring.names:
                raise ValueError(f"has the label {label!r}, which is none of {scoring.names[:20]}")
        except ValueError as fault:
            raise InputError(f"line {line} {fault}", Location(where), _FORM) from None
    return found


def _cells(line: str) -> list[str]:
    """Audacity puts a label's frequencies on a line that starts with a backslash."""
    delimiter = next((mark for mark in "\t;," if mark in line), " ")
    return [] if line.startswith(("#", "\\")) else split_cells(line, delimiter)


def _role(heading: str) -> str:
    word = heading.lower().replace("_", " ").replace("(", " ").partition(" ")[0]
    in_seconds = not heading.lower().rstrip(")]").endswith("ms")
    return next((role for role, words in _HEADINGS.items() if word in words and in_seconds), "")


def _guess_roles(cells: Sequence[str], recordings: Sequence[str], scoring: Scoring) -> list[str]:
    numbers = iter(("start", "end", "label"))
    suffixes = tuple({Path(path).suffix.lower() or "/" for path in recordings})
    roles = [
        next(numbers, "")
        if is_number(cell)
        else ("recording" if cell.lower().endswith(suffixes) else "label")
        for cell in cells
    ]
    if "end" in roles and "label" not in roles and cells[roles.index("end")] in scoring.names:
        raise ValueError("has a number that may be an end or a class")
    if len(set(roles)) < len(roles) or "" in roles:
        raise ValueError(f"has the cells {list(cells)}, whose meaning is not clear")
    return roles


def _times(row: dict[str, str]) -> tuple[float, float | None]:
    start, end = parse_numbers(
        [row.get("start", ""), row.get("end", row.get("start", ""))]
    ).tolist()
    if not (isfinite(end) and 0 <= start <= end):
        raise ValueError("needs a start in seconds, and no earlier end")
    return start, end if end > start else None


def _recording(name: str | None, recordings: Sequence[str]) -> int:
    if name is None:
        if len(recordings) > 1:
            raise ValueError("does not say which of the recordings it is about")
        return 0
    parts = Path(name.replace("\\", "/")).parts
    found = [
        number
        for number, path in enumerate(map(Path, recordings))
        if path.absolute().parts[-len(parts) :] == parts or path.stem == name
    ]
    if len(found) != 1:
        raise ValueError(
            f"names {name!r}, which is {'several' if found else 'none'} of the recordings"
        )
    return found[0]


class Scorecard:
    """One recording's hits and false accepts, for each threshold.

    An event hits from an occurrence's start until `tolerance` after its end. A single time may mark
    either, so it has the tolerance on both sides. A repeated hit counts as nothing.
    """

    def __init__(self, truth: Sequence[Occurrence], thresholds: int, tolerance: float) -> None:
        self._first = np.array([x.start - (tolerance if x.end is None else 0) for x in truth])
        self._last = np.array([(x.end or x.start) + tolerance for x in truth])
        self._columns = np.array([-1 if x.column is None else x.column for x in truth])
        self.hit = np.zeros((thresholds, len(truth)), bool)
        self.false_accepts = np.zeros(thresholds, int)

    def add(self, level: int, seconds: float, column: int) -> None:
        fits = (self._first <= seconds) & (seconds <= self._last)
        fits &= (self._columns == column) | (self._columns < 0)
        self.false_accepts[level] += not fits.any()
        if (waiting := fits & ~self.hit[level]).any():
            self.hit[level, np.where(waiting, self._last, np.inf).argmin()] = True
