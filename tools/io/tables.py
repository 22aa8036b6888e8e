"""The one reader of text tables. It finds the separator, the decimal mark and the header."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from microtwin.schema import Array, InputError
from microtwin.tools.io.sources import InputFile

IsValue = Callable[[str], bool]
"""Tells a cell of data, such as a number or a class's name, from one of a title or a header."""

NO_SEPARATOR = "\x1f"
_END = "\0"
_HEAD_ROWS, _MOST_COMMENTS, _CELLS_FOR_DECIMAL_MARK = 100, 2000, 100_000
_NUMBER = re.compile(r"[-+\u2212]?(?:[0-9]++(?:[.,][0-9]*+)?|[.,][0-9]++)(?:[eE][-+]?[0-9]++)?")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|#?n/?a|#n/?\w|#\S+[!?#]|##|null|none|", re.I)
_GROUPED = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_UNIT = re.compile(r"[(\[].*")
_ROLES = {
    "id": re.compile(r"(|(sample|image|row) ?)(id|index|idx)|unnamed: 0"),
    "time": re.compile(
        r"((elapsed )?time|time ?stamps?|date ?(time)?)( ?([mnu\u03bc]s|sec|seconds|min)| s)?"
        r"|t [mnu\u03bc]?s|elapsed|seconds|ms|millis|micros"
    ),
    "label": re.compile(
        r"(true |class )?labels?|(class|label)( id| name)?|category|target|(ground )?truth|y true"
    ),
}
# These name a feature as often, except in the first column.
_FIRST_COLUMN_ROLES = {"": "id", "t": "time"}


class Row(NamedTuple):
    line: int
    cells: list[str]
    """The cells without padding, quotes or the empty ones at the end."""
    room: int
    """The number of cells, with the empty ones."""


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_text(cell: str, is_value: IsValue = is_number) -> bool:
    """Return whether a cell is neither a value nor a mark for a missing one, such as #N/A."""
    return not is_value(cell) and not _MISSING.fullmatch(cell)


def parse_numbers(cells: Sequence[str]) -> Array:
    """Return each cell's number, or NaN where it is not a finite one with a decimal point."""
    numbers = None
    if "_" not in (joined := "".join(cells)) and joined.isascii():  # Python would read 1_0 as 10.
        with suppress(ValueError):
            numbers = np.array(cells, np.float64)
    if numbers is None:
        plain = [c if is_number(c) and "," not in c else "nan" for c in cells]
        numbers = np.array([cell.replace("\u2212", "-") for cell in plain], np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)


@dataclass(frozen=True, slots=True)
class Table:
    """A table of any length. Only its first rows are held."""

    file: InputFile
    separator: str
    has_decimal_commas: bool
    head: Sequence[Row]
    """The first rows of data."""
    headers: Sequence[tuple[str, ...]]
    """Each column's cells in the header rows, such as its name and its unit."""

    @property
    def width(self) -> int:
        return len(self.headers)

    def rows(self) -> Iterator[Row]:
        """Yield the rows of data, with decimal points in their numbers."""
        first = self.head[0].line
        for row in split_rows(self.file, self.separator):
            if row.line == first or (row.line > first and not _is_comment(row, self.width)):
                yield self._with_decimal_points(row) if self.has_decimal_commas else row

    def cells(self, row: Row, columns: Iterable[int]) -> list[str]:
        """Return some cells of a row. One of another width is an error, as its cells may slip."""
        if not len(row.cells) <= self.width <= row.room:
            count = f"{len(row.cells):,} values, but the table has {self.width:,}"
            raise self.file.error(f"line {row.line} has {count}")
        padded = row.cells + [""] * (self.width - len(row.cells))
        return [padded[column] for column in columns]

    def first_cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.head if row.cells[column : column + 1] > [""]]

    def holds_text(self, column: int) -> bool:
        """Return whether a column is empty, or has more words than numbers."""
        cells = self.first_cells(column)
        return not cells or sum(map(is_text, cells)) > sum(map(is_number, cells))

    def names(self, column: int) -> set[str]:
        """Return a column's headers without case, underscores or a unit in brackets."""
        return set(map(_plain, self.headers[column])) - {""}

    def role(self, column: int) -> str | None:
        """Return "id", "time" or "label" for a column whose header says so."""
        names = sorted(self.names(column))
        roles = list(map(header_role, names))
        if column == 0 and self.headers[0] and self.width > 1:
            roles += map(_FIRST_COLUMN_ROLES.get, names or [""])
        return next(filter(None, roles), None)

    def with_role(self, *roles: str | None) -> list[int]:
        return [column for column in range(self.width) if self.role(column) in roles]

    def describe(self, columns: Iterable[int]) -> str:
        """Return the columns' headers, or else their numbers, for a message."""
        shown = [next(map(repr, filter(None, self.headers[c])), str(c)) for c in columns]
        return ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", shown[-1]])

    def choose(self, choices: Sequence[str | int], flag: str) -> list[int]:
        """Return the columns that are given by header, by number or as FIRST:LAST."""
        columns: list[int] = []
        for choice in map(str, choices):
            whole = self._find(choice)
            ends = [whole] if whole is not None else list(map(self._find, choice.split(":", 1)))
            if (first := ends[0]) is None or (last := ends[-1]) is None:
                fix = f"Give {flag} a header, a number from 0 to {self.width - 1}, or FIRST:LAST"
                known = self.describe(range(self.width))
                raise self.file.error(f"has no column {choice!r}, only {known}", fix)
            columns += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        return columns

    def _find(self, choice: str) -> int | None:
        for fold in (str, _plain):
            named = [c for c, names in enumerate(self.headers) if fold(choice) in map(fold, names)]
            if len(named) == 1 and choice:
                return named[0]
        if re.fullmatch(r"-?[0-9]{1,9}", choice) and -self.width <= int(choice) < self.width:
            return int(choice) % self.width
        return None

    def _with_decimal_points(self, row: Row) -> Row:
        if odd := next((cell for cell in row.cells if "." in cell and is_number(cell)), None):
            fix = "Save the numbers with one decimal mark, and without thousands separators"
            raise self.file.error(f"line {row.line} has {odd!r} among decimal commas", fix)
        return row._replace(cells=[c.replace(",", ".") if is_number(c) else c for c in row.cells])


def read_table(file: InputFile, header: bool | None = None, is_value: IsValue = is_number) -> Table:
    """Open a table. Its data start at the first row that has values where the later rows do."""
    lines = _first_lines(file)
    separator = _find_separator([line for line in lines if line[0] != "#"] or lines, is_value)
    rows = list(islice(split_rows(file, separator), len(lines)))
    counts = [sum(map(is_value, row.cells)) for row in rows]
    if not any(counts):
        raise file.error(f"has no data, only {rows[-1].cells[:4]}" if rows else "is empty")
    # The last row with the most values, if possible not a comment, shows what data look like.
    ranks = [(n and row.cells[0][:1] != "#", n) for n, row in zip(counts, rows, strict=True)]
    pattern = rows[max(reversed(range(len(rows))), key=ranks.__getitem__)]
    body = [row for row in rows if row is pattern or not _is_comment(row, len(pattern.cells))]
    start = next(i for i, row in enumerate(body) if _is_data(row, pattern.cells, is_value))
    is_headed = start and len(body[start - 1].cells) >= len(pattern.cells)
    if header is not False and not is_headed and body[start + 1 :]:
        start += header or _is_header_of_values(body[start], body[start + 1 :], file)
    head = body[start:]

    above = [_uncommented(row.cells, separator) for row in rows if row.line < head[0].line]
    # Empty cells at a row's end are a column only if another row, or a header, fills it.
    room = Counter(row.room for row in head).most_common(1)[0][0]
    width = max(n for n in map(len, (*above[-2:], *(row.cells for row in head))) if n <= room)
    last = " ".join(above[-1]) if above else ""
    if header is None and width == 1 and re.search(r"(^|\s)\W?\d", last):
        message = f"has {last!r} above its data, which may be a header or a mistyped value"
        raise file.error(message, "Mend it, or pass --header")
    headers = [cells for cells in above if len(cells) == width]
    if above and not headers:  # It may name a column that is always empty, or space off its units.
        words = [cell for cell in above[-1] if not _UNIT.fullmatch(cell)]
        headers = [words[:width]] if len(words) >= width else []
        is_cut = all("".join(row.cells).strip("-").isdecimal() for row in head)
        if is_cut and (separator, len(words), width) == (",", 1, 2):
            message = f"line {head[0].line} may be two values, or one with a decimal comma"
            raise file.error(message, "Give each column a header, or use decimal points")
    columns = list(zip(*headers, strict=True)) or [()] * width
    return Table(file, separator, _has_decimal_commas(file, separator), head, columns)


def split_rows(file: InputFile, mark: str, lines: Iterable[str] | None = None) -> Iterator[Row]:
    """Yield the rows that are not empty, of a file or some of its lines, split at each `mark`."""
    lines = file.lines() if lines is None else lines
    lines = ("nan" if line == '""\n' else line for line in lines)  # A gap in pandas' only column.
    if mark == " ":
        lines = (line.replace("\t", " ").strip(" \n") for line in lines)
    reader, line = csv.reader(chain(lines, [_END]), delimiter=mark, skipinitialspace=True), 1
    try:
        for record in reader:
            if record != [_END] and "".join(record[-1:]).endswith(_END):
                raise csv.Error("a quote never closes")
            cells = list(map(str.strip, record))
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells != [_END]:
                yield Row(line, cells, len(record))
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.error(f"line {line} cannot be split: {error}") from None


def header_role(cell: str) -> str | None:
    return next((role for role, form in _ROLES.items() if form.fullmatch(_plain(cell))), None)


def _first_lines(file: InputFile) -> list[str]:
    """Return enough lines to judge a table by, even below a long comment."""
    lines, plain_lines = [], 0
    for line in islice(filter(str.strip, file.lines()), _MOST_COMMENTS):
        lines.append(line[:4000])
        if (plain_lines := plain_lines + (line[0] != "#")) > _HEAD_ROWS:
            break
    return lines


def _find_separator(lines: Sequence[str], is_value: IsValue) -> str:
    """Return the separator that splits the last lines into values only, or else into the most."""

    def merit(separator: str) -> tuple[int, int]:
        whole = values = 0
        for line in lines[-10:]:
            with suppress(InputError):
                for row in split_rows(InputFile(""), separator, [line]):
                    whole += not any(is_text(cell, is_value) for cell in row.cells)
                    values += sum(map(is_value, row.cells))
        # A space is as often part of a name or a date.
        return whole, min(values, 1) if separator == " " else values

    text = "".join(lines[-10:])
    return max([*([mark for mark in ";\t|, " if mark in text] or ","), NO_SEPARATOR], key=merit)


def _has_decimal_commas(file: InputFile, separator: str) -> bool:
    """Return whether most numbers have a decimal comma. Where each mark has three digits after it
    and may group thousands, only semicolons between the values speak for decimal commas."""
    rows = split_rows(file, separator)
    cells = list(islice((cell for row in rows for cell in row.cells), _CELLS_FOR_DECIMAL_MARK))
    marked = list(islice((c for c in cells if ("," in c or "." in c) and is_number(c)), 100))
    clear = [number for number in marked if not _GROUPED.fullmatch(number)]
    if clear:
        return 2 * sum("," in number for number in clear) > len(clear)
    has_whole_or_comma = any(cell.isdecimal() or "," in cell for cell in cells)
    return separator == ";" and has_whole_or_comma and bool(marked)


def _is_comment(row: Row, width: int) -> bool:
    """Return whether a row starts with #, and is prose or lacks the table's width."""
    if not (first := row.cells[0]).startswith("#"):
        return False
    is_prose = first[1:2] in ("", " ") and not any(map(is_number, row.cells))
    return is_prose or not len(row.cells) <= width <= row.room


def _is_data(row: Row, pattern: Sequence[str], is_value: IsValue) -> bool:
    """Return whether a row has values where `pattern` does, allowing for a typo or a gap."""
    cells = [c for c, like in zip(row.cells, pattern, strict=False) if c and is_value(like)]
    texts = sum(is_text(cell, is_value) for cell in cells)
    words = sum(is_text(cell, is_value) for cell in row.cells)
    if len(row.cells) != len(pattern):  # Such as "Exported,2024".
        return 2 * texts < len(cells) and 2 * words < len(row.cells)
    if not cells or row.cells[0][:2] in ("#", "# "):
        return not texts if cells else not words
    return 2 * texts < len(cells) or texts == 1 < len(cells)


def _is_header_of_values(row: Row, below: Sequence[Row], file: InputFile) -> bool:
    """Return whether a row that looks like data is a header, such as 400,410,label or 0,1,2."""
    later = {cell for other in below for cell in other.cells}
    if any(header_role(cell) and cell not in later for cell in row.cells if is_text(cell)):
        return True
    numbers = list(filter(is_number, row.cells))
    if len(numbers) < 2 or numbers != list(map(str, range(len(numbers)))):
        return False
    other_kinds = list(map(is_number, row.cells)) != list(map(is_number, below[0].cells))
    floats = {cell for cell in later if is_number(cell) and re.search("[.,eE]", cell)}
    # A few whole numbers may well stand above fractions, unless every other one has its point.
    if other_kinds or (floats and (len(row.cells) > 4 or floats >= {*below[0].cells})):
        return True
    message = f"line {row.line} counts 0, 1, 2..., and may be data or the header of pandas"
    raise file.error(message, "Pass --header or --no-header")


def _uncommented(cells: list[str], separator: str) -> list[str]:
    """Return a header's cells without the # that np.savetxt puts before them."""
    first = cells[0].strip('# "') if cells[0].startswith("#") else cells[0]
    return [first] * bool(first or separator != " ") + cells[1:]


def _plain(name: str) -> str:
    bare = _UNIT.sub("", unicodedata.normalize("NFKC", name))
    return " ".join(bare.casefold().replace("_", " ").split())
