"""Which columns of a table are a model's input, and how its rows make samples."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from operator import mul

import numpy as np

from microtwin.schema import Array, InputError, Tensor, squeezed
from microtwin.tools.inputs.conversion import are_real_values
from microtwin.tools.inputs.delimited import DecimalMarks, Row, parse_numbers
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import Samples, Stack, expectation
from microtwin.tools.inputs.sources import InputFile
from microtwin.tools.inputs.text_table import TextTable, open_table

_CELLS_AT_ONCE = 1 << 16
_SERIES = re.compile(r"(.*?)([0-9]{1,9}|[xyz])")


def data_width(file: InputFile, options: InputOptions) -> int:
    """How many values a row of a recording has."""
    return len(input_columns(open_table(file, options.header), options))


def label_column(table: TextTable, size: int | None = None) -> int | None:
    """The one that its heading calls so. A "y" beside an "x" is an axis, unless the input of `size`
    values is whole without it."""
    named = [column for column in range(table.width) if table.role(column) == "label"]
    others = [column for column in range(table.width) if not table.role(column)]
    names = {name: column for column in others for name in table.plain_names(column)}
    is_axis = "z" in names or ("x" in names and len(others) - 1 != size) or table.width == 1
    return named[0] if named else None if is_axis else names.get("y")


def input_columns(
    table: TextTable, options: InputOptions, size: int | None = None, truth: Sequence[int] = ()
) -> list[int]:
    """Those of --columns, or else all but indexes, times, labels and text."""
    if options.columns:
        return table.choose(options.columns, "--columns")
    left_out = {*truth, label_column(table, size)}
    columns = [c for c in range(table.width) if c not in left_out and not table.role(c)]
    numeric = [column for column in columns if not table.holds_text(column)]
    texts = (cell for c in set(columns) - set(numeric) for cell in table.first_cells(c))
    # Text with digits may be numbers in a strange form, so it goes only if nothing is missed.
    if len(numeric) == size or not any(re.search(r"\d", cell) for cell in texts):
        columns = numeric
    _refuse_disorder(table, columns)
    return columns


def table_stack(
    table: TextTable, tensor: Tensor, options: InputOptions, truth: Sequence[int] = ()
) -> Stack:
    source, columns = str(table.file), input_columns(table, options, tensor.size, truth)
    height, largest, extremes = _survey(table, columns)
    left_out = sorted(set(range(table.width)) - set(columns))
    without = f", without the columns {table.describe(left_out)}" if left_out else ""
    if not _fits(table, columns, height, tensor, bool(options.columns)):
        if misfit := next((row for row in table.rows() if table.cells(row, ()) is None), None):
            raise InputError(table.misfit(misfit), table.where)
        raise InputError(
            f"has {height:,} rows of {len(columns):,} values{without}, but {expectation(tensor)}",
            table.where,
            f"Put each sample's {tensor.size:,} values in one row, or choose them with --columns. "
            "--header drops a first row of numbers. Decimal commas need semicolons between values",
        )
    rows_per_sample = tensor.size // len(columns)
    count = height // rows_per_sample
    as_floats = bool(re.search("[.,eE]", "".join(table.cells(table.head[0], columns) or ())))
    is_real = largest > 2**53 or are_real_values(extremes, as_floats, tensor, options, source)
    notes = {
        f"the numbers start on line {table.head[0].line}; lines above are headings": table.above,
        f"the input is the columns {table.describe(columns)}, in that order{without}; "
        "--columns chooses others": (set(left_out) - set(truth) or table.names[0])
        and not options.columns,
        f"each sample is {rows_per_sample:,} rows": rows_per_sample > 1,
    }

    def pieces(step: int) -> Iterator[Samples]:
        rows = table.rows()
        for first in range(0, count, step):
            taken = list(islice(rows, step * rows_per_sample))
            numbers = parse_numbers(_cells(table, taken, columns)).reshape(len(taken), -1)
            faults = {
                int(index) // rows_per_sample: row_fault(table, taken[index], columns)
                for index in reversed(np.flatnonzero(np.isnan(numbers).any(axis=1)))
            }
            values = np.nan_to_num(numbers).astype(np.float64 if is_real else np.int64)
            yield Samples(
                source,
                values.reshape(-1, *tensor.shape),
                notes=tuple(filter(notes.get, notes)),
                first=first if count > 1 else None,
                faults=faults,
            )

    return Stack(count, pieces)


def row_fault(table: TextTable, row: Row, columns: Sequence[int]) -> str:
    if (cells := table.cells(row, columns)) is None:
        return table.misfit(row)
    position = int(np.isnan(parse_numbers(cells)).argmax())
    return f"line {row.line}, column {columns[position] + 1} is {cells[position]!r}, not a number"


def _cells(table: TextTable, rows: Sequence[Row], columns: Sequence[int]) -> list[str]:
    return [cell for row in rows for cell in table.cells(row, columns) or ["nan"] * len(columns)]


def _survey(table: TextTable, columns: Sequence[int]) -> tuple[int, float, Array | None]:
    """The number of rows, the largest magnitude, and the extremes if all numbers are whole."""
    height, ends, are_whole, marks, rows = 0, [], True, DecimalMarks(), table.rows()
    while taken := list(islice(rows, _CELLS_AT_ONCE // table.width + 1)):
        marks.see(cells := _cells(table, taken, columns), taken)
        numbers = parse_numbers(cells)
        numbers = numbers[~np.isnan(numbers)]
        are_whole = are_whole and not np.any(numbers % 1)
        ends += [numbers.min(), numbers.max()] if numbers.size else []
        height += len(taken)
    marks.refuse_doubt(table.separator, table.where)
    extremes = np.array([min(ends), max(ends)]) if ends and are_whole else None
    return height, max(map(abs, ends), default=0), extremes


def _fits(
    table: TextTable, columns: Sequence[int], height: int, tensor: Tensor, is_chosen: bool
) -> bool:
    """A row is a sample, one value of it, or a slice along its last axes."""
    width = len(columns)
    if not width or not tensor.size or tensor.size % width or height * width % tensor.size:
        return False
    if width == tensor.size or is_chosen:
        return True
    slices = {1, *accumulate(reversed(tensor.shape), mul)}
    if width < table.width and table.width in slices and (width == 1 or width not in slices):
        return False  # A column that was left out may be meant after all.
    is_timed = any(table.role(column) == "time" for column in range(table.width))
    are_axes = all(any(name[-1] in "xyz" for name in table.plain_names(c)) for c in columns)
    is_flat = len(squeezed(tensor.shape)) == 1
    return width in slices or (is_flat and (is_timed or are_axes or height * width == tensor.size))


def _refuse_disorder(table: TextTable, columns: Sequence[int]) -> None:
    """A model does not name its features, but p0, p1, p10, p2 or z, y, x are hardly meant so."""
    series: dict[str, dict[str, int]] = {}
    for column in (column for column in columns if table.plain_names(column)):
        # A minus makes t-2, t-1 count upwards.
        match = _SERIES.fullmatch(min(table.plain_names(column))[-100:])
        if match and not match[1].endswith("-"):
            series.setdefault(match[1], {}).setdefault(match[2].zfill(9), column)
    for members in (members for members in series.values() if len(members) > 2):
        if pair := next((pair for pair in pairwise(members) if pair[0] > pair[1]), None):
            message = f"has the columns {table.describe([members[p] for p in pair])} in that order"
            fix = "Give --columns in the model's order; FIRST:LAST takes them as they stand"
            raise InputError(message, table.where, fix)
