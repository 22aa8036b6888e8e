"""Which columns of a table are a model's input, and how its rows make samples."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from operator import mul

import numpy as np

from microtwin.schema import Array, InputError, Tensor, is_quantized, squeezed, stored_range
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import SampleFile, Samples, expectation
from microtwin.tools.io.sources import InputFile
from microtwin.tools.io.tables import Row, Table, parse_numbers, read_table

_SERIES = re.compile(r"(.*?)([0-9]{1,9}|[xyz])")


def as_table(file: InputFile) -> InputFile:
    """Return Edge Impulse's JSON recordings and `info.labels` as CSV, and any other file as is."""
    if file.suffix not in (".json", ".labels"):
        return file
    from microtwin.tools.io.edge_impulse import labels_table, recording_table  # It loads pydantic.

    return recording_table(file) if file.suffix == ".json" else labels_table(file)


def open_table(file: InputFile, options: InputOptions) -> Table:
    return read_table(as_table(file), options.header)


def label_column(table: Table, size: int | None = None) -> int | None:
    """Return the column that is headed as a label. A "y" beside an "x" is an axis, unless an input
    of `size` values is complete without it."""
    others = table.with_role(None)
    names = {name: column for column in others for name in table.names(column)}
    is_axis = "z" in names or ("x" in names and len(others) - 1 != size) or table.width == 1
    return next(iter(table.with_role("label")), None if is_axis else names.get("y"))


def input_columns(
    table: Table, options: InputOptions, size: int | None = None, truth: Sequence[int] = ()
) -> list[int]:
    """Return the columns of --columns, or else all but ids, times, labels and text."""
    if options.columns:
        return table.choose(options.columns, "--columns")
    left_out = {*truth, label_column(table, size)}
    columns = [column for column in table.with_role(None) if column not in left_out]
    numeric = [column for column in columns if not table.holds_text(column)]
    texts = (cell for c in set(columns) - set(numeric) for cell in table.first_cells(c))
    # Text with digits may be numbers in a strange form, so it goes only if nothing is missed.
    if len(numeric) == size or not any(re.search(r"\d", cell) for cell in texts):
        columns = numeric
    _refuse_disorder(table, columns)
    return columns


def table_samples(
    table: Table, tensor: Tensor, options: InputOptions, truth: Sequence[int] = ()
) -> SampleFile:
    columns = input_columns(table, options, tensor.size, truth)
    height = sum(1 for _ in table.rows())
    left_out = sorted(set(range(table.width)) - set(columns))
    without = f", without the columns {table.describe(left_out)}" if left_out else ""
    if not _fits(table, columns, height, tensor, bool(options.columns)):
        for row in table.rows():
            table.cells(row, ())
        raise table.file.error(
            f"has {height:,} rows of {len(columns):,} values{without}, but {expectation(tensor)}",
            f"Put each sample's {tensor.size:,} values in one row, or choose them with --columns. "
            "--header drops a first row of numbers. Decimal commas need semicolons between values",
        )
    rows_each = tensor.size // len(columns)
    count, dtype = height // rows_each, _value_type(table, columns, tensor)
    notes = (f"each sample is {rows_each:,} rows",) * (rows_each > 1)
    if not options.columns and (set(left_out) - set(truth) or table.headers[0]):
        notes += (f"the input is the columns {table.describe(columns)}, in that order{without}",)

    names = () if options.columns else tuple(min(table.names(c), default="") for c in columns)

    def batches(step: int) -> Iterator[Samples]:
        rows = table.rows()
        for first in range(0, count, step):
            numbers, faults = _numbers(table, list(islice(rows, step * rows_each)), columns)
            yield Samples(
                str(table.file),
                np.nan_to_num(numbers).astype(dtype).reshape(-1, *tensor.shape),
                notes=notes,
                channels=(len(columns), 1),
                columns=names,
                first=first if count > 1 else None,
                faults={row // rows_each: faults[row] for row in sorted(faults, reverse=True)},
            )

    return SampleFile(count, batches)


def _numbers(
    table: Table, rows: Sequence[Row], columns: Sequence[int]
) -> tuple[Array, dict[int, str]]:
    """Return the rows' numbers, and by index why some rows have none."""
    cells, faults = list[str](), dict[int, str]()
    for index, row in enumerate(rows):
        try:
            cells += table.cells(row, columns)
        except InputError as error:
            cells += ["nan"] * len(columns)
            faults[index] = error.message
    numbers = parse_numbers(cells).reshape(len(rows), -1)
    for index, position in np.argwhere(np.isnan(numbers)).tolist():
        place = f"line {rows[index].line}, column {columns[position] + 1}"
        cell = cells[index * len(columns) + position]
        hint = ". Save it without thousands separators" * ("," in cell)
        faults.setdefault(index, f"{place} is {cell!r}, not a number{hint}")
    return numbers, faults


def _value_type(table: Table, columns: Sequence[int], tensor: Tensor) -> type:
    """Return int64 if the numbers may be the integers that a quantised tensor stores."""
    if not is_quantized(tensor):
        return np.float64
    ends, rows = [0.0], table.rows()
    while taken := list(islice(rows, (1 << 16) // table.width + 1)):
        numbers = np.nan_to_num(_numbers(table, taken, columns)[0])
        ends += [numbers.min(), numbers.max()]
        if np.any(numbers % 1) or max(map(abs, ends[-2:])) > 2**53:
            return np.float64
    # np.savetxt writes integers as floats too, but stored ones would hardly keep to -1, 0 and 1.
    as_floats = any(re.search("[.,eE]", "".join(table.first_cells(c)[:1])) for c in columns)
    (lowest, highest), are_flags = stored_range(tensor), max(map(abs, ends)) <= 1
    may_be_stored = lowest <= min(ends) and max(ends) <= highest and not are_flags
    return np.float64 if as_floats and not may_be_stored else np.int64


def _fits(
    table: Table, columns: Sequence[int], height: int, tensor: Tensor, is_chosen: bool
) -> bool:
    """Return whether a row is a sample, one value of it, or a slice along its last axes."""
    width = len(columns)
    if not width or not tensor.size or tensor.size % width or height * width % tensor.size:
        return False
    if width == tensor.size or is_chosen:
        return True
    slices = {1, *accumulate(reversed(tensor.shape), mul)}
    if width < table.width and table.width in slices and (width == 1 or width not in slices):
        return False  # A column that was left out may be meant after all.
    are_axes = all(any(name[-1] in "xyz" for name in table.names(c)) for c in columns)
    are_moments = table.with_role("time") or are_axes or height * width == tensor.size
    return width in slices or (len(squeezed(tensor.shape)) == 1 and bool(are_moments))


def _refuse_disorder(table: Table, columns: Sequence[int]) -> None:
    """Refuse headers out of their own order, such as p0, p1, p10, p2 or z, y, x."""
    series: dict[str, dict[str, int]] = {}
    for column in (column for column in columns if table.names(column)):
        match = _SERIES.fullmatch(min(table.names(column))[-100:])
        if match and not match[1].endswith("-"):  # A minus makes t-2, t-1 count upwards.
            series.setdefault(match[1], {}).setdefault(match[2].zfill(9), column)
    for members in (members for members in series.values() if len(members) > 2):
        if pair := next((pair for pair in pairwise(members) if pair[0] > pair[1]), None):
            message = f"has the columns {table.describe(members[p] for p in pair)} in that order"
            fix = "Give --columns in the model's order; FIRST:LAST takes them as they stand"
            raise table.file.error(message, fix)
