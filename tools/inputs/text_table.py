"""Where a table's data start, and what its headings call each column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from microtwin.schema import InputError, Location
from microtwin.tools.inputs.delimited import (
    LINES_TO_JUDGE,
    Row,
    find_separator,
    is_number,
    is_text,
    read_rows,
)
from microtwin.tools.inputs.sources import InputFile

Role = Literal["id", "time", "label"]

_ROLES: dict[Role, re.Pattern[str]] = {
    "id": re.compile(r"(|(sample|image|row) ?)(id|index|idx)|unnamed: 0"),
    "time": re.compile(
        r"((elapsed )?time|time ?stamps?|date ?(time)?)( ?([mnu\u03bc]s|sec|seconds)| s)?"
        r"|elapsed|seconds|ms|millis|micros"
    ),
    "label": re.compile(
        r"(true |class )?labels?|(class|label)( id| name)?|category|target|(ground )?truth|y true"
    ),
}
# These name a feature as often, except in the first column.
_FIRST_COLUMN_ROLES: dict[str, Role] = {"": "id", "t": "time"}
_UNIT = re.compile(r"[(\[].*")


@dataclass(frozen=True, slots=True)
class TextTable:
    file: InputFile
    separator: str
    width: int
    above: Sequence[Row]
    """Titles and headings."""
    head: Sequence[Row]
    """The first rows of data."""
    names: Sequence[tuple[str, ...]]
    """For each column, its cell in every row above that is as wide as the table."""

    @property
    def where(self) -> Location:
        return Location(str(self.file))

    def rows(self) -> Iterator[Row]:
        rows = read_rows(self.file, self.separator)
        return (row for row in rows if row.line >= self.head[0].line and not row.is_comment)

    def cells(self, row: Row, columns: Sequence[int]) -> list[str] | None:
        """None if the row has another width, so that its cells may have slipped."""
        if not len(row.cells) <= self.width <= row.room:
            return None
        padded = row.cells + [""] * (self.width - len(row.cells))
        return [padded[column] for column in columns]

    def misfit(self, row: Row) -> str:
        return f"line {row.line} has {len(row.cells):,} values, but the table has {self.width:,}"

    def first_cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.head if row.cells[column : column + 1] > [""]]

    def holds_text(self, column: int) -> bool:
        """Or nothing at all. Numbers with a typo among them are no text."""
        cells = self.first_cells(column)
        return not cells or sum(map(is_text, cells)) > sum(map(is_number, cells))

    def plain_names(self, column: int) -> set[str]:
        return set(map(_plain, self.names[column])) - {""}

    def role(self, column: int) -> Role | None:
        names = self.plain_names(column)
        roles = [_role(name) for name in sorted(names)]
        if column == 0 and self.names[0] and self.width > 1:
            roles += [_FIRST_COLUMN_ROLES.get(name) for name in sorted(names) or [""]]
        return next(filter(None, roles), None)

    def describe(self, columns: Sequence[int]) -> str:
        """By heading, or by the number that --columns takes."""
        shown = [next(map(repr, filter(None, self.names[c])), str(c)) for c in columns]
        return ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", shown[-1]])

    def choose(self, choices: Sequence[str | int], flag: str) -> list[int]:
        """Each choice is a heading, a number from 0 or -1, or FIRST:LAST with both included."""
        columns: list[int] = []
        for choice in map(str, choices):
            whole = self._find(choice)
            ends = [whole] if whole is not None else list(map(self._find, choice.split(":", 1)))
            if (first := ends[0]) is None or (last := ends[-1]) is None:
                fix = f"Give {flag} a heading, a number from 0 to {self.width - 1}, or FIRST:LAST"
                known = self.describe(range(self.width))
                raise InputError(f"has no column {choice!r}, only {known}", self.where, fix)
            columns += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        return columns

    def _find(self, choice: str) -> int | None:
        for fold in (str, _plain):
            named = [c for c, names in enumerate(self.names) if fold(choice) in map(fold, names)]
            if len(named) == 1 and choice:
                return named[0]
        if re.fullmatch(r"-?[0-9]{1,9}", choice) and -self.width <= int(choice) < self.width:
            return int(choice) % self.width
        return None


def open_table(file: InputFile, header: bool | None = None) -> TextTable:
    """The data start at the first row that has its numbers where the later rows have theirs."""
    where, separator = Location(str(file)), find_separator(file)
    rows: list[Row] = []
    for row in read_rows(file, separator):
        # Of any number of comments, only the last can be a heading.
        if row.is_comment and rows and rows[-1].is_comment:
            rows.pop()
        rows.append(row)
        if len(rows) > 2 * LINES_TO_JUDGE:
            break
    if not (body := [row for row in rows if not row.is_comment]):
        raise InputError("is empty", where)
    pattern = max(reversed(body), key=lambda row: sum(map(is_number, row.cells))).cells
    if not any(map(is_number, pattern)):
        message = f"has no rows of numbers; line {body[0].line} is {body[0].cells[:4]}"
        raise InputError(message, where)
    start = 0 if header is False else next(i for i, r in enumerate(body) if _is_data(r, pattern))
    is_headed = start and len(body[start - 1].cells) >= len(pattern)
    if header is not False and not is_headed and body[start + 1 :]:
        start += header or _is_heading_of_numbers(body[start], body[start + 1 :], where)
    return table_from(file, separator, rows, body[start].line)


def table_from(file: InputFile, separator: str, rows: Sequence[Row], first_line: int) -> TextTable:
    above = [_uncommented(row, separator) for row in rows if row.line < first_line]
    head = list(islice((r for r in rows if r.line >= first_line and not r.is_comment), 100))
    # Empty cells at a row's end are a column only if another row, or a heading, fills it.
    room = Counter(row.room for row in head).most_common(1)[0][0]
    width = max(len(row.cells) for row in (*above[-2:], *head) if len(row.cells) <= room)
    headings = [row.cells for row in above if len(row.cells) == width]
    if not headings and above:  # It may name a column that is always empty, or space off its units.
        words = [cell for cell in above[-1].cells if not _UNIT.fullmatch(cell)]
        headings = [words[:width]] if len(words) >= width else []
    names = list(zip(*headings, strict=True)) or [()] * width
    return TextTable(file, separator, width, above, head, names)


def counts_columns(cells: Sequence[str]) -> bool:
    """Whether its numbers are 0, 1, 2..., which pandas writes for columns without names."""
    numbers = list(filter(is_number, cells))
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))


def _is_data(row: Row, pattern: Sequence[str]) -> bool:
    """A row with a typo or a gap must count, or it would be dropped as a heading."""
    cells = [
        cell for cell, like in zip(row.cells, pattern, strict=False) if cell and is_number(like)
    ]
    texts = sum(map(is_text, cells))
    if len(row.cells) != len(pattern):  # Such as "Exported,2024".
        return 2 * texts < len(cells) and 2 * sum(map(is_text, row.cells)) < len(row.cells)
    if not cells:
        return not any(map(is_text, row.cells))
    return 2 * texts < len(cells) or texts == 1 < len(cells)


def _is_heading_of_numbers(row: Row, below: Sequence[Row], where: Location) -> bool:
    words = {cell for later in below for cell in later.cells}
    if any(_role(_plain(cell)) and cell not in words for cell in row.cells if is_text(cell)):
        return True
    if not counts_columns(row.cells):
        return False
    other_kinds = list(map(is_number, row.cells)) != list(map(is_number, below[0].cells))
    floats = {cell for cell in words if is_number(cell) and re.search("[.,eE]", cell)}
    # A few whole numbers may well stand above fractions, unless every other one has its point.
    if other_kinds or (floats and (len(row.cells) > 4 or floats >= {*below[0].cells})):
        return True
    message = f"line {row.line} counts 0, 1, 2..., and may be a sample or the heading of pandas"
    raise InputError(message, where, "Pass --header or --no-header")


def _uncommented(row: Row, separator: str) -> Row:
    if not row.is_comment:
        return row
    first = row.cells[0].strip('# "')
    return row._replace(cells=[first] * bool(first or separator != " ") + row.cells[1:])


def _plain(name: str) -> str:
    """Without its unit, case or underscores."""
    bare = _UNIT.sub("", unicodedata.normalize("NFKC", name))
    return " ".join(bare.casefold().replace("_", " ").split())


def _role(name: str) -> Role | None:
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(name)), None)
