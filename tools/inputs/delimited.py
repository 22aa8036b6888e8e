"""Cells and numbers in text, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from microtwin.schema import Array, InputError, Location
from microtwin.tools.inputs.sources import InputFile, text_lines

LINES_TO_JUDGE = 50
NO_SEPARATOR = "\x1f"

_SEPARATORS = ";\t|, "
_NUMBER = re.compile(r"[-+\u2212]?(?:[0-9]++(?:[.,][0-9]*+)?|[.,][0-9]++)(?:[eE][-+]?[0-9]++)?")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|#?n/?a|#[a-z/0]++[!?]|null|none|", re.IGNORECASE)
_GROUPED = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2},[0-9]{3}")
_END = "\0"


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without padding, quotes or the empty cells at the end."""
    room: int
    """How many cells it has with those."""
    is_comment: bool


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    """Neither a number nor what stands for a missing one."""
    return not is_number(cell) and not _MISSING.fullmatch(cell)


def parse_numbers(cells: Sequence[str]) -> Array:
    """NaN stands for a cell that is no finite number."""
    numbers = None
    if "_" not in (joined := "".join(cells)) and joined.isascii():  # Python would read 1_0 as 10.
        with suppress(ValueError):
            numbers = np.array(cells, np.float64)
    if numbers is None:
        plain = (
            c.replace(",", ".").replace("\u2212", "-") if is_number(c) else "nan" for c in cells
        )
        numbers = np.array(list(plain), np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def split_cells(line: str, separator: str) -> list[str]:
    try:
        return _trimmed(next(_records([line], separator)))
    except csv.Error:
        return [line]


def find_separator(file: InputFile) -> str:
    """The one that parts a line of data into numbers only, or else into the most numbers."""
    filled = (line for line in map(str.strip, text_lines(file)) if line[:1] not in ("", "#"))
    *_, before, line = "", "", *islice(filled, LINES_TO_JUDGE)
    if not re.search(r"\d", line) and len(re.findall(r"\d+", before)) > 2:  # A footer, or NaNs.
        line = before

    def merit(separator: str) -> tuple[bool, int]:
        cells = split_cells(line[:4000], separator)
        # A space is as often part of a name or a date.
        return not any(map(is_text, cells)), -1 if separator == " " else sum(map(is_number, cells))

    return max([mark for mark in _SEPARATORS if mark in line] or ",", key=merit)


def read_rows(file: InputFile, separator: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader, line = _records(chain(text_lines(file), [_END]), separator), 1
    try:
        for record in reader:
            if record and record[-1].endswith(_END):
                if record != [_END]:
                    raise csv.Error("a quote never closes")
            elif cells := _trimmed(record):
                # np.savetxt writes its heading as a comment, but #N/A is a missing value.
                yield Row(line, cells, len(record), cells[0].startswith("#") and is_text(cells[0]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} cannot be split: {error}", Location(str(file))) from None


def _records(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" \n") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _trimmed(record: list[str]) -> list[str]:
    cells = list(map(str.strip, record))
    while cells and not cells[-1]:
        cells.pop()
    return cells


class DecimalMarks:
    """Finds files in which a comma or point may be grouping thousands."""

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}
        self._commas_may_group = True

    def see(self, cells: Sequence[str], rows: Sequence[Row]) -> None:
        """The cells are those of the rows, as many of each."""
        joined = "".join(cells)
        for mark in ",.":
            if mark in joined and (mark not in self._examples or mark == ","):
                for i, cell in ((i, c) for i, c in enumerate(cells) if mark in c and is_number(c)):
                    line = rows[i * len(rows) // len(cells)].line
                    self._examples.setdefault(mark, f"line {line} has {cell!r}")
                    self._commas_may_group &= mark == "." or _GROUPED.fullmatch(cell) is not None

    def refuse_doubt(self, separator: str, where: Location) -> None:
        comma, point = self._examples.get(","), self._examples.get(".")
        fix = "Save the numbers without thousands separators"
        if comma and point:
            raise InputError(f"{comma} and {point}: one mark must group thousands", where, fix)
        if comma and self._commas_may_group and separator != ";":
            raise InputError(f"{comma}, whose comma may be decimal or group thousands", where, fix)
