"""Ground truth in a table: which column holds it, and which row belongs to which sample."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from microtwin.schema import Array, InputError, Tensor
from microtwin.tools.evaluation.truth import TruthBatches, TruthSpec, held_truth, truth_from_array
from microtwin.tools.inputs.samples import SampleFile, Samples
from microtwin.tools.inputs.tables import input_columns, label_column, table_samples
from microtwin.tools.io.arrays import held_array
from microtwin.tools.io.sources import InputFile, find_by_name, index_by_name
from microtwin.tools.io.tables import Row, Table, header_role, is_number, parse_numbers, read_table

_ROWS_TO_JUDGE = 20_000


def labelled_samples(
    table: Table, tensor: Tensor, spec: TruthSpec
) -> tuple[SampleFile, TruthBatches | None, list[str]]:
    """Return a table's samples, the ground truth beside them if any, and their ids if any."""
    columns = _truth_columns(table, tensor, spec)
    inputs = input_columns(table, spec.options, tensor.size, columns)
    if spec.source is None and (both := sorted({*inputs} & {*columns})):
        message = f"has the column {table.describe(both)} both as an input and as the truth"
        raise table.file.error(message, "Change --columns or --truth-column")
    samples, rows = table_samples(table, tensor, spec.options, columns), table.rows()
    if spec.source is not None or not columns:
        keys = table.with_role("id")[-1:] if len(inputs) == tensor.size else []
        return samples, None, ["".join(row.cells[k : k + 1]) for k in keys for row in rows]
    spec.notes.append(f"the truth is the column {table.describe(columns)}")
    distinct, faults = dict[tuple[str, ...], int](), dict[int, str]()
    places = np.zeros(samples.count, np.int32)
    for index in range(samples.count):
        try:
            truth = _sample_truth(table, list(islice(rows, tensor.size // len(inputs))), columns)
            places[index] = distinct.setdefault(tuple(truth), len(distinct))
        except InputError as error:
            faults[index] = error.message
    if not distinct:
        raise table.file.error(faults[0])

    def batches(step: int) -> Iterator[Samples]:
        for number, batch in enumerate(samples.batches(step)):
            own = {i: faults[at] for i in range(step) if (at := number * step + i) in faults}
            yield replace(batch, faults={**own, **batch.faults})

    found = next(_from_cells(table, list(distinct), spec)(len(distinct)))
    return SampleFile(samples.count, batches), held_truth(found[places]), []


def truth_in_order(file: InputFile, count: int, spec: TruthSpec, ids: list[str]) -> TruthBatches:
    """Return a table's ground truth, in the order of its rows or of their ids."""
    table, rows = _read(file, count, spec, {})
    if len(rows) == 1 < count:
        return _from_cells(table, [[cell] for cell in rows[0].cells], spec, count)
    if len(rows) != count:
        fix = "If the first is a header, pass --header" if len(rows) == count + 1 else None
        raise table.file.error(f"has {len(rows):,} rows for {count:,} samples", fix)
    key = _id_column(table, rows, spec)
    if key is not None and spec.order != "rows":
        rows = [rows[index] for index in _order(table, key, rows, ids, spec)]
    return _from_rows(table, rows, key, spec)


def truth_by_file(file: InputFile, files: Sequence[str], spec: TruthSpec) -> TruthBatches:
    """Return a table's ground truth for a folder, whose files one of its columns names."""
    index = index_by_name(list(map(Path, files)))
    table, rows = _read(file, len(files), spec, index)

    def merit(column: int) -> tuple[int, bool, bool]:
        """Rate a column as the files' names: a class repeats, and an index has no header."""
        cells = [table.cells(row, [column])[0] for row in rows]
        named = {find_by_name(cell, index) for cell in cells} - {None}
        return len(named), not is_number(cells[-1]), bool(table.names(column))

    key, by_place = max(range(table.width), key=merit), dict[int, Row]()
    for row in rows:
        if (place := find_by_name(table.cells(row, [key])[0], index)) is None:
            message = f"line {row.line} names no one file of the folder: {row.cells}"
            raise table.file.error(message, "Write rows such as cat1.png,3")
        if (other := by_place.setdefault(place, row)).cells != row.cells:
            raise table.file.error(f"lines {other.line} and {row.line} are both for {files[place]}")
    if missing := [name for place, name in enumerate(files) if place not in by_place]:
        raise table.file.error(f"has no row for {missing[0]} and {len(missing) - 1:,} more")
    return _from_rows(table, [by_place[place] for place in range(len(files))], key, spec)


def _read(
    file: InputFile, count: int, spec: TruthSpec, files: dict[str, int | None]
) -> tuple[Table, list[Row]]:
    def is_value(cell: str) -> bool:
        return _may_be_truth(cell, spec) or bool(files and find_by_name(cell, files) is not None)

    def read(header: bool | None) -> tuple[Table, list[Row]]:
        try:
            table = read_table(file, header, is_value)
        except InputError:  # It may hold only names, and none that is known.
            table = read_table(file, header, lambda cell: bool(cell) and not header_role(cell))
        return table, list(table.rows())

    table, rows = read(bool(spec.options.header))  # The count shows if 0,1 is a header.
    return read(spec.options.header) if len(rows) == count + 1 else (table, rows)


def _may_be_truth(cell: str, spec: TruthSpec) -> bool:
    return is_number(cell) or spec.classes.find(cell) is not None


def _are_positions(ids: Sequence[str]) -> bool:
    """Return whether the ids are the positions from 0 or from 1, in any order."""
    numbers = np.sort(parse_numbers(ids))
    return numbers[0] in (0, 1) and np.array_equal(numbers, numbers[0] + np.arange(len(ids)))


def _id_column(table: Table, rows: Sequence[Row], spec: TruthSpec) -> int | None:
    """Return the column that is headed as ids, or one at either end that numbers the rows."""
    if table.width <= spec.size:
        return None
    if headed := table.with_role("id"):
        return max(headed, key=lambda column: bool(table.names(column)))
    if table.width == spec.classes.count and len(rows) <= 2:  # These may be one-hot rows.
        return None
    for end in {0, table.width - 1} & {*table.with_role(None)}:
        others = rows[0].cells[:end] + rows[0].cells[end + 1 :]
        has_truth_beside = spec.is_alphabetical or any(_may_be_truth(c, spec) for c in others)
        if has_truth_beside and _are_positions([table.cells(row, [end])[0] for row in rows]):
            return end
    return None


def _order(
    table: Table, key: int, rows: Sequence[Row], sample_ids: Sequence[str], spec: TruthSpec
) -> Sequence[int]:
    """Return each sample's row."""
    ids = [table.cells(row, [key])[0] for row in rows]
    row_of, as_they_stand = {text: row for row, text in enumerate(ids)}, list(range(len(ids)))
    if sample_ids and len(row_of) == len(ids) and set(sample_ids) == set(row_of):
        return [row_of[text] for text in sample_ids]
    keys = parse_numbers(ids) if all(map(is_number, ids)) else ids
    order: list[int] = np.argsort(keys, stable=True).tolist()
    # pandas keeps the old index when it shuffles samples and classes together.
    is_pandas, are_positions = (
        bool(table.headers[key]) and not table.names(key),
        _are_positions(ids),
    )
    if spec.order == "ids" or (are_positions and not is_pandas and not sample_ids):
        spec.notes += ["the truth is sorted by its ids"] * (order != as_they_stand)
        return order
    if order == as_they_stand and (are_positions or not sample_ids):
        return order
    if is_pandas and not are_positions and not sample_ids:
        return as_they_stand
    why = "are not those of the samples" if sample_ids else "are out of order"
    fix = "Pass --truth-order rows if the rows are in the samples' order, or ids to sort them"
    raise table.file.error(f"has ids that {why}: {', '.join(ids[:4])}...", fix)


def _from_rows(table: Table, rows: Sequence[Row], key: int | None, spec: TruthSpec) -> TruthBatches:
    free = [column for column in table.with_role(None, "label") if column != key]
    named = [c for c in free if table.role(c) or c == label_column(table)]
    usable = [c for c in free if any(_may_be_truth(cell, spec) for cell in table.first_cells(c))]
    if spec.column is not None:
        columns = table.choose([spec.column], "--truth-column")
    elif len(usable) > 1 and (spec.size > 1 or (len(usable) == spec.classes.count and not named)):
        columns = usable
    else:  # A class's number and its name may stand side by side.
        columns = named or usable or free
        cells = zip(*(table.cells(row, columns) for row in rows), strict=True)
        if len({tuple(map(spec.classes.find, column)) for column in cells}) != 1 or (
            len(columns) > 1 and not spec.classes.count
        ):
            message = f"has no single column of truth among {table.describe(range(table.width))}"
            raise table.file.error(message, "Pass --truth-column with a header or a number")
        columns = columns[:1]
    return _from_cells(table, [table.cells(row, columns) for row in rows], spec)


def _from_cells(
    table: Table, cells: Sequence[Sequence[str]], spec: TruthSpec, count: int | None = None
) -> TruthBatches:
    array = held_array(str(table.file), np.array(cells, object))
    return truth_from_array(array, count or len(cells), spec)


def _sample_truth(table: Table, rows: Sequence[Row], columns: Sequence[int]) -> list[str]:
    first = table.cells(rows[0], columns)
    # "None" and "null" are common names of a class.
    if any(cell.lower() in ("", "nan") or cell.startswith("#") for cell in first):
        raise table.file.error(f"line {rows[0].line} has no truth, but {first}")
    for row in rows[1:]:
        if (cells := table.cells(row, columns)) != first:
            raise table.file.error(
                f"line {row.line} has {cells}, but its sample starts with {first}"
            )
    return first


def _truth_columns(table: Table, tensor: Tensor, spec: TruthSpec) -> list[int]:
    """Return the columns of --truth-column, the one headed as a label, or the only one to spare."""
    if spec.column is not None and spec.source is None:
        return table.choose([spec.column], "--truth-column")
    if (headed := label_column(table, tensor.size)) is not None:
        return [headed]
    inputs = input_columns(table, spec.options, tensor.size)
    if len(inputs) == tensor.size + 1 and not spec.options.columns:
        if len(found := _class_ends(table, inputs, spec)) != 1:
            ends = table.describe([inputs[0], inputs[-1]])
            fix = "Pass --truth-column with its header, 0 or -1, or the inputs as --columns"
            raise table.file.error(f"has a column more than the input needs: is it {ends}?", fix)
        return found
    texts = [c for c in table.with_role(None) if c not in inputs and table.holds_text(c)]
    named = [c for c in texts if any(_may_be_truth(cell, spec) for cell in table.first_cells(c))]
    named = texts if spec.is_alphabetical else named
    return named if len(named) == 1 and spec.source is None else []


def _class_ends(table: Table, inputs: Sequence[int], spec: TruthSpec) -> list[int]:
    """Return those of the first and the last column that cannot be ruled out as the truth."""
    ends = [inputs[0], inputs[-1]]
    # The header p63 belongs with p62, and "digit" does not.
    stems = {c: {re.sub(r"\d+", "", name) for name in table.names(c)} for c in inputs}
    odd = [end for end in ends if stems[end] != stems[inputs[len(inputs) // 2]]]
    if len(inputs) > 2 and len(odd) == 1:
        return odd
    if spec.task.kind not in ("classes", "reconstruction"):
        return []
    rows = [row for row in islice(table.rows(), _ROWS_TO_JUDGE) if len(row.cells) > ends[1]]
    columns = (np.unique(parse_numbers([row.cells[end] for row in rows])) for end in ends)
    seen = {end: values[~np.isnan(values)] for end, values in zip(ends, columns, strict=True)}

    def may_be_classes(values: Array) -> bool:
        """Classes from 1, or as -1 and 1, count too, and so do ids: none of them is a feature."""
        are_small = np.all((values >= -1) & (values <= spec.classes.count))
        are_ids = 2 < len(values) == len(rows) == np.ptp(values) + 1
        are_names = all(spec.classes.find(str(value)) is not None for value in values)
        return not np.any(values % 1) and bool(are_small or are_ids or are_names)

    found = [end for end in ends if may_be_classes(seen[end])]
    # A corner pixel is often 0 in every sample, and a class is not.
    varied = [end for end in found if len(seen[end]) > 1]
    if len(found) == 1 and len(rows) > 1 and not np.any(seen[found[0]]):
        return found if any(np.any(values % 1) for values in seen.values()) else []
    return varied or found
