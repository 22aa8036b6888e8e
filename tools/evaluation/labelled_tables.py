"""A table of samples that may hold their truth too."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from microtwin.schema import InputError, Tensor
from microtwin.tools.evaluation.truth import Answers, Question, answers_of, held_answers
from microtwin.tools.inputs.arrays import HeldArray
from microtwin.tools.inputs.delimited import Row, is_number, is_text, parse_numbers
from microtwin.tools.inputs.samples import Samples, Stack
from microtwin.tools.inputs.tables import input_columns, label_column, table_stack
from microtwin.tools.inputs.text_table import TextTable

_ROWS_TO_JUDGE = 20_000


def labelled_stack(
    table: TextTable, tensor: Tensor, question: Question
) -> tuple[Stack, Answers | None, list[str] | None]:
    """The samples, their truth unless a file gives it, and their ids."""
    columns = _truth_columns(table, tensor, question)
    inputs = input_columns(table, question.options, tensor.size, columns)
    if question.truth is None and (both := sorted({*inputs} & {*columns})):
        message = f"has the column {table.describe(both)} both as an input and as the truth"
        raise InputError(message, table.where, "Change --columns or --truth-column")
    stack = table_stack(table, tensor, question.options, columns)
    rows_each = tensor.size // len(inputs)

    def samples() -> Iterator[list[Row]]:
        rows = table.rows()
        return (list(islice(rows, rows_each)) for _ in range(stack.count))

    if question.truth is not None:
        keys = [column for column in range(table.width) if table.role(column) == "id"][-1:]
        ids = ["".join(rows[0].cells[key : key + 1]) for key in keys for rows in samples()]
        return stack, None, ids if ids and rows_each == 1 else None
    if not columns:
        return stack, None, None
    question.notes.append(f"the truth is the column {table.describe(columns)}")
    distinct: dict[tuple[str, ...], int] = {}
    faults: dict[int, str] = {}
    places = np.zeros(stack.count, np.int32)
    for index, rows in enumerate(samples()):
        if isinstance(truth := _truth_of(table, rows, columns), str):
            faults[index] = truth
        else:
            places[index] = distinct.setdefault(tuple(truth), len(distinct))
    if not distinct:
        raise InputError(faults[0], table.where)
    cells = HeldArray(str(table.file), np.array(list(distinct), object))
    answers = next(answers_of(cells, len(distinct), question)(len(distinct)))[places]

    def pieces(step: int) -> Iterator[Samples]:
        for first, piece in zip(range(0, stack.count, step), stack.pieces(step), strict=True):
            own = {i: faults[first + i] for i in range(step) if first + i in faults}
            yield replace(piece, faults={**own, **piece.faults})

    return Stack(stack.count, pieces), held_answers(answers), None


def _truth_of(table: TextTable, rows: Sequence[Row], columns: Sequence[int]) -> list[str] | str:
    """A sample's cells of truth, or why it has none."""
    first = table.cells(rows[0], columns) or []
    for row in rows:
        if (cells := table.cells(row, columns)) is None:
            return table.misfit(row)
        # "None" and "null" are common names of a class.
        if any(cell.lower() in ("", "nan") or cell.startswith("#") for cell in cells):
            return f"line {row.line} has no truth, but {cells}"
        if cells != first:
            return f"line {row.line} has {cells}, but its sample starts with {first}"
    return first


def _truth_columns(table: TextTable, tensor: Tensor, question: Question) -> list[int]:
    """Those of --truth-column, the one headed as a label, or else the only one to spare."""
    if question.column is not None and question.truth is None:
        return table.choose([question.column], "--truth-column")
    if (headed := label_column(table, tensor.size)) is not None:
        return [headed]
    inputs = input_columns(table, question.options, tensor.size)
    free = [column for column in range(table.width) if not table.role(column)]
    if len(inputs) == tensor.size + 1 and not question.options.columns:
        ends = [inputs[0], inputs[-1]]
        found = _class_columns(table, ends, inputs, question)
        if len(found) != 1:
            message = f"has a column more than the input needs: is it {table.describe(ends)}?"
            fix = "Pass --truth-column with its heading, 0 or -1, or the inputs as --columns"
            raise InputError(message, table.where, fix)
        return found
    texts = [column for column in free if column not in inputs and table.holds_text(column)]
    named = [c for c in texts if any(_is_class(cell, question) for cell in table.first_cells(c))]
    return named if len(named) == 1 and question.truth is None else []


def _is_class(cell: str, question: Question) -> bool:
    return bool(question.classes.count) and question.classes.find(cell) is not None


def _class_columns(
    table: TextTable, ends: Sequence[int], inputs: Sequence[int], question: Question
) -> list[int]:
    """Those of the two ends that cannot be ruled out."""

    def stem(column: int) -> set[str]:
        return {re.sub(r"\d+", "", name) for name in table.plain_names(column)}

    # The heading p63 belongs with p62, and "digit" does not.
    if (
        len(inputs) > 2
        and len(odd := [c for c in ends if stem(c) != stem(inputs[len(inputs) // 2])]) == 1
    ):
        return odd
    if question.task.kind not in ("classes", "reconstruction"):
        return []
    seen: dict[int, set[str]] = {column: set() for column in ends}
    height = 0
    for row in islice(table.rows(), _ROWS_TO_JUDGE):
        height += 1
        for column, cell in zip(ends, table.cells(row, ends) or (), strict=False):
            seen[column] |= {cell} if is_number(cell) or is_text(cell) else set()

    def may_be_classes(column: int) -> bool:
        """Also those counted from 1 or written as -1 and 1, and ids: none of them is a feature."""
        if all(_is_class(cell, question) for cell in seen[column]):
            return True
        numbers = parse_numbers(list(seen[column]))
        are_small = numbers.min() >= -1 and numbers.max() <= question.classes.count
        return not np.any(numbers % 1) and (
            are_small or 2 < len(numbers) == height == np.ptp(numbers) + 1
        )

    found = list(filter(may_be_classes, ends))
    # A corner pixel is often the same in every sample, and a class is not.
    varied = [column for column in found if len(seen[column]) > 1]
    if len(found) == 1 and height > 1 and not np.any(parse_numbers(list(seen[found[0]]))):
        both = parse_numbers([cell for column in ends for cell in seen[column]])
        return found if np.any(both % 1) else []
    return varied or found
