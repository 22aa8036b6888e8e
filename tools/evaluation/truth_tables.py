"""Truth in a text file of its own: which row belongs to which sample, and which column counts."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.tools.evaluation.classes import BOOLEANS
from microtwin.tools.evaluation.truth import Answers, Question, answers_of
from microtwin.tools.inputs.arrays import HeldArray
from microtwin.tools.inputs.delimited import (
    NO_SEPARATOR,
    Row,
    find_separator,
    is_number,
    parse_numbers,
    read_rows,
)
from microtwin.tools.inputs.sources import InputFile
from microtwin.tools.inputs.tables import label_column
from microtwin.tools.inputs.text_table import TextTable, counts_columns, table_from

_SAY_ORDER = "Pass --truth-order rows if the rows are in the samples' order, or ids to sort them"


def truth_in_order(
    file: InputFile, count: int, question: Question, sample_ids: Sequence[str] | None = None
) -> Answers:
    """The last rows are the samples', and any above them must be headings."""
    separator, rows = _rows(file, question)
    body = [row for row in rows if not row.is_comment]
    if len(body) == 1 and count > 1:
        body = rows = [Row(n, [cell], 1, False) for n, cell in enumerate(body[0].cells, 1)]
    surplus = [row.cells for row in body[:-count]]
    if surplus and (question.options.header or counts_columns(surplus[-1])):
        surplus.pop()
    if len(body) < count or any(_is_like(row, body[-1].cells, question) for row in surplus):
        fix = "If the first is a heading, pass --header" if len(surplus) == 1 else None
        raise InputError(f"has {len(body):,} rows for {count:,} samples", Location(str(file)), fix)
    table, body = table_from(file, separator, rows, body[-count].line), body[-count:]
    key = _id_column(table, body, question)
    if key is not None and question.order != "rows":
        body = [
            body[i] for i in _order(table, key, _column(table, body, key), sample_ids, question)
        ]
    return _answers(table, body, key, question)


def truth_by_file(file: InputFile, files: Sequence[str], question: Question) -> Answers:
    """One column names the files, by path, or by a name or stem that no other has."""
    (separator, rows), places, where = _rows(file, question), _spellings(files), Location(str(file))
    body = [row for row in rows if not row.is_comment]

    def place(row: Row, column: int) -> int | None:
        cell = "".join(row.cells[column : column + 1]).replace("\\", "/")
        ends = (cell[cut.end() :] for cut in re.finditer("^|/", cell[:1000]))
        return next((places[end] for end in ends if end in places), None)

    def merit(column: int) -> tuple[int, bool, bool]:
        """Classes and indexes look like stems, but a class repeats and an index has no heading."""
        named = {place(row, column) for row in body} - {None}
        heading = "".join(body[0].cells[column : column + 1])
        return len(named), not is_number(body[-1].cells[column]), bool(heading)

    key = max(range(len(body[-1].cells)), key=merit) if body else 0
    start = next((i for i, row in enumerate(body) if place(row, key) is not None), None)
    if start is None:
        fix = "Write rows such as cat1.png,3"
        raise InputError("has no row with a file of the folder and a class", where, fix)
    by_place: dict[int, Row] = {}
    for row in body[start + bool(question.options.header and not start) :]:
        if (found := place(row, key)) is None:
            raise InputError(f"line {row.line} names no one file of the folder: {row.cells}", where)
        if (other := by_place.setdefault(found, row)).cells != row.cells:
            raise InputError(
                f"lines {other.line} and {row.line} are both for {files[found]}", where
            )
    if missing := [name for index, name in enumerate(files) if index not in by_place]:
        raise InputError(f"has no row for {missing[0]} and {len(missing) - 1:,} more", where)
    table = table_from(file, separator, rows, min(row.line for row in by_place.values()))
    return _answers(table, [by_place[index] for index in range(len(files))], key, question)


def _rows(file: InputFile, question: Question) -> tuple[str, list[Row]]:
    """Lines that are names of classes stay whole, whatever spaces and commas they have."""
    separator = find_separator(file)
    rows = list(read_rows(file, separator))
    if question.classes.names and any(len(row.cells) > 1 for row in rows):
        with suppress(InputError):
            lines = list(read_rows(file, NO_SEPARATOR))
            if not is_number(last := lines[-1].cells[0]) and _may_be_truth(last, question):
                return NO_SEPARATOR, lines
    return separator, rows


def _may_be_truth(cell: str, question: Question) -> bool:
    return is_number(cell) or question.classes.find(cell) is not None


def _is_like(cells: Sequence[str], data: Sequence[str], question: Question) -> bool:
    """Whether a row has its classes and numbers where a row of data has."""
    pairs = [
        (cell, like)
        for cell, like in zip(cells, data, strict=False)
        if _may_be_truth(like, question)
    ]
    return len(cells) >= len(data) and all(_may_be_truth(cell, question) for cell, _ in pairs)


def _column(table: TextTable, body: Sequence[Row], column: int) -> list[str]:
    if misfit := next((row for row in body if table.cells(row, ()) is None), None):
        raise InputError(table.misfit(misfit), table.where)
    return ["".join(row.cells[column : column + 1]) for row in body]


def _id_column(table: TextTable, body: Sequence[Row], question: Question) -> int | None:
    """One that is headed so, or one at either end that numbers the rows in any order."""
    if table.width <= question.size:
        return None
    headed = [column for column in range(table.width) if table.role(column) == "id"]
    if headed:
        return max(headed, key=lambda column: bool(table.plain_names(column)))
    if table.width == question.classes.count and len(body) <= 2:  # These may be one-hot rows.
        return None
    for end in (0, table.width - 1):
        others = body[0].cells[:end] + body[0].cells[end + 1 :]
        has_truth_beside = any(_may_be_truth(cell, question) for cell in others)
        if has_truth_beside and not table.role(end) and _are_places(_column(table, body, end)):
            return end
    return None


def _are_places(ids: Sequence[str]) -> bool:
    numbers = np.sort(parse_numbers(ids))
    return numbers[0] in (0, 1) and np.array_equal(numbers, numbers[0] + np.arange(len(ids)))


def _order(
    table: TextTable,
    key: int,
    ids: Sequence[str],
    sample_ids: Sequence[str] | None,
    question: Question,
) -> Sequence[int]:
    """For each sample, its row."""
    row_of, as_they_stand = {text: row for row, text in enumerate(ids)}, list(range(len(ids)))
    if sample_ids and len(row_of) == len(ids) and set(sample_ids) == set(row_of):
        return [row_of[text] for text in sample_ids]
    are_numbers = all(map(is_number, ids))
    order: list[int] = np.argsort(parse_numbers(ids) if are_numbers else ids, stable=True).tolist()
    # pandas keeps the old index when it shuffles samples and classes together.
    is_pandas = bool(table.names[key]) and not table.plain_names(key)
    if question.order == "ids" or (_are_places(ids) and not is_pandas and not sample_ids):
        if order != as_they_stand:
            question.notes.append("the truth is sorted by its ids; --truth-order rows would not")
        return order
    if sample_ids is None and (order == as_they_stand or (is_pandas and not _are_places(ids))):
        return as_they_stand
    if sample_ids and _are_places(ids) and order == as_they_stand:
        return as_they_stand
    why = "are not those of the samples" if sample_ids else "are out of order"
    raise InputError(f"has ids that {why}: {', '.join(ids[:4])}...", table.where, _SAY_ORDER)


def _answers(table: TextTable, body: Sequence[Row], key: int | None, question: Question) -> Answers:
    """Of the columns that could hold the truth, all that can be read must agree."""

    def read(columns: Sequence[int]) -> Answers:
        cells = np.array([_column(table, body, column) for column in columns], object).T
        return answers_of(HeldArray(str(table.file), cells), len(body), question)

    if question.column is not None:
        return read(table.choose([question.column], "--truth-column"))
    free = [c for c in range(table.width) if c != key and table.role(c) in (None, "label")]
    named = [c for c in free if table.role(c) == "label" or c == label_column(table)]
    flags = [c for c in free if {cell.lower() for cell in table.first_cells(c)} & BOOLEANS.keys()]
    numeric = [column for column in free if column in flags or not table.holds_text(column)]
    if len(numeric) > 1 and (
        question.size > 1 or (len(numeric) == question.classes.count and not named)
    ):
        return read(numeric)
    if len(candidates := named or free) == 1:
        return read(candidates)
    readings = {}
    for column in candidates:
        with suppress(InputError):
            answers = read([column])
            readings[next(answers(len(body))).tobytes()] = column, answers
    if len(readings) != 1:
        message = f"has no single column of truth among {table.describe(range(table.width))}"
        raise InputError(message, table.where, "Pass --truth-column with a heading or a number")
    ((column, answers),) = readings.values()
    question.notes.append(f"the truth is the column {table.describe([column])} of {table.file}")
    return answers


def _spellings(files: Sequence[str]) -> dict[str, int | None]:
    places: dict[str, int | None] = {}
    for index, file in enumerate(files):
        name = file.rpartition("/")[2]
        for spelling in {name, name.rpartition(".")[0], file.rpartition(".")[0]} - {""}:
            places[spelling] = None if spelling in places else index
    return places | {file: index for index, file in enumerate(files)}
