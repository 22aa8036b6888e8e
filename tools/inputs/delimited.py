"""Tables of numbers in text, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.schema.tensor import Array
from microtwin.tools.inputs.samples import open_file

_DELIMITERS = ",;\t| "
_LINES_TO_JUDGE = 50
_NUMBER = re.compile(r"[-+\u2212]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|#?n/?a|#[a-z/0]+[!?]|null|none|", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass(frozen=True, slots=True)
class Table:
    path: Path
    delimiter: str
    header: tuple[str, ...]
    """A name for each column, or none at all."""
    first_line: int
    height: int
    lowest: Array
    highest: Array
    """For each column; NaN for one that holds text."""
    whole: Array
    """For each column, whether it holds whole numbers only."""
    notes: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.whole)

    def rows(self) -> Iterator[Row]:
        return (row for row in _rows(self.path, self.delimiter) if row[0] >= self.first_line)

    def refuse_text(self, columns: Iterable[int]) -> None:
        textual = [column for column in columns if np.isnan(self.lowest[column])]
        for line, cells in self.rows() if textual else ():
            for column in textual:
                if not is_number(cells[column]):
                    message = f"line {line}, column {column + 1} is {cells[column]!r}, not a number"
                    raise InputError(message, Location(str(self.path)))


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_numbers(cells: Sequence[str]) -> Array:
    """NaN stands for a cell that is no number."""
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        plain = (
            c.replace(",", ".").replace("\u2212", "-") if is_number(c) else "nan" for c in cells
        )
        numbers = np.array(list(plain), np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def text_lines(path: Path) -> Iterator[str]:
    with io.TextIOWrapper(open_file(path), "utf-8-sig") as file:
        try:
            yield from file
        except UnicodeDecodeError:
            raise InputError("is not UTF-8 text", Location(str(path)), "Save it as UTF-8") from None


def split_cells(line: str, delimiter: str) -> list[str]:
    """Without padding, quotes or the empty cells after a trailing separator."""
    if '"' in line:
        reader = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:  # A quote that never closes; the cell is then reported as text.
            cells = line.split(delimiter)
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def scan_table(path: Path) -> Table:
    """Reads the file once, to learn its form and what each column holds."""
    where, delimiter = Location(str(path)), _delimiter(path)
    header, first_line, width, notes = _find_start(
        list(islice(_rows(path, delimiter), _LINES_TO_JUDGE)), where
    )
    lowest, highest = np.full(width, np.inf), np.full(width, -np.inf)
    height, whole, marks = 0, np.ones(width, bool), _DecimalMarks()
    for line, cells in _rows(path, delimiter):
        if line < first_line:
            continue
        if len(cells) != width:
            message = f"line {line} has {len(cells)} values, but line {first_line} has {width}"
            raise InputError(message, where)
        numbers = parse_numbers(cells)
        np.minimum(lowest, numbers, out=lowest)
        np.maximum(highest, numbers, out=highest)
        whole &= numbers == np.trunc(numbers)
        marks.see(line, cells)
        height += 1
    marks.refuse_doubt(delimiter, where)
    return Table(path, delimiter, header, first_line, height, lowest, highest, whole, notes)


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    for number, line in enumerate(text_lines(path), 1):
        cells = split_cells(line, delimiter)
        # np.savetxt writes its header as a comment, but #N/A is a spreadsheet's missing value.
        if cells and (not cells[0].startswith("#") or _MISSING.fullmatch(cells[0])):
            yield number, cells


def _delimiter(path: Path) -> str:
    """The one that gives the most numbers and the least text."""
    lines = list(islice(filter(str.strip, text_lines(path)), _LINES_TO_JUDGE))
    if any("\0" in line for line in lines):
        raise InputError("is not UTF-8 text", Location(str(path)), "Save it as UTF-8")
    lines = [line for line in lines if any(map(str.isdigit, line))]

    def score(delimiter: str) -> tuple[int, int]:
        cells = [cell for line in lines for cell in split_cells(line[:2000], delimiter) if cell]
        numbers = sum(map(is_number, cells))
        return numbers, numbers - len(cells)

    present = [mark for mark in _DELIMITERS if lines and mark in lines[-1].strip("\n ")]
    # A semicolon or tab in the data is never part of a number, while a comma may be.
    return max([mark for mark in present if mark in ";\t"] or present or ",", key=score)


def _find_start(
    rows: list[Row], where: Location
) -> tuple[tuple[str, ...], int, int, tuple[str, ...]]:
    """The header, the first line of data, its width, and notes."""
    if not rows:
        raise InputError("is empty", where)
    widths = [len(cells) for _, cells in rows if _is_data(cells)]
    if not widths:
        raise InputError(f"has no rows of numbers; line {rows[0][0]} is {rows[0][1][:4]}", where)
    widest = max(widths)
    start = next(
        index
        for index, (_, cells) in enumerate(rows)
        # A title such as "Exported,2024" is short and has text. A short row of numbers is a fault.
        if _is_data(cells) and (2 * len(cells) > widest or not any(map(_is_text, cells)))
    )
    if _numbers_columns(rows[start][1], [cells for _, cells in rows[start + 1 :]]):
        start += 1
    first_line, cells = rows[start]
    above = rows[start - 1][1] if start else []
    header = tuple(above) if len(above) == len(cells) else ()
    notes = (f"the numbers start on line {first_line}; lines above are headings",) if start else ()
    return header, first_line, len(cells), notes


def _is_text(cell: str) -> bool:
    return not is_number(cell) and not _MISSING.fullmatch(cell)


def _is_data(cells: Sequence[str]) -> bool:
    """A row with a typo or a gap must count, or it would be dropped as a heading."""
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(_is_text, filled)) <= len(filled)


def _numbers_columns(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether this is the heading 0, 1, 2... that pandas writes, and cannot be data."""
    numbered = [cell for cell in cells if is_number(cell)]
    if len(numbered) < 2 or numbered != [str(index) for index in range(len(numbered))] or not below:
        return False
    if not cells[0] or sum(map(is_number, below[0])) > len(numbered):
        return True
    return any(np.any(parse_numbers(row) % 1 > 0) for row in below)


class _DecimalMarks:
    """Finds files in which a comma or point may be grouping thousands."""

    def __init__(self) -> None:
        self._comma: tuple[int, str] | None = None
        self._point: tuple[int, str] | None = None
        self._commas_may_group = True

    def see(self, line: int, cells: Sequence[str]) -> None:
        joined = "".join(cells)
        if self._point is None and "." in joined:
            self._point = next(((line, c) for c in cells if "." in c and is_number(c)), None)
        if self._commas_may_group and "," in joined:
            for cell in (cell for cell in cells if "," in cell and is_number(cell)):
                self._comma = self._comma or (line, cell)
                self._commas_may_group &= _GROUPED.fullmatch(cell) is not None

    def refuse_doubt(self, delimiter: str, where: Location) -> None:
        if self._comma is None:
            return
        message = "line {} has {!r}".format(*self._comma)
        if self._point:
            message += " and line {} has {!r}: one mark must group thousands".format(*self._point)
        elif self._commas_may_group and delimiter != ";":
            message += ", whose comma may be decimal or group thousands"
        else:
            return
        raise InputError(message, where, "Save the numbers without thousands separators")
