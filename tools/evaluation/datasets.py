"""Opening a dataset of any kind."""

from collections.abc import Iterator, Sequence
from math import isnan
from pathlib import Path

from microtwin.schema import InputError, Location, Tensor, UsageError
from microtwin.schema.choice import split_choice
from microtwin.schema.tensor import Array
from microtwin.tools.evaluation.folders import open_folder
from microtwin.tools.evaluation.shards import Dataset, Shard, shard_length
from microtwin.tools.evaluation.truth import Classes, array_truth, read_truth, stored_truth
from microtwin.tools.files import PathLike
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.delimited import Table, scan_table
from microtwin.tools.inputs.reading import TABLES, common_count, open_stacks
from microtwin.tools.inputs.samples import Stack
from microtwin.tools.inputs.tables import fitting_columns, named_label_column, table_stack


def open_dataset(
    source: PathLike,
    truth: PathLike | None,
    truth_column: str | int | None,
    tensors: Sequence[Tensor],
    classes: Classes,
    options: InputOptions,
) -> Dataset:
    path, length = split_choice(source)[0], shard_length(tensors)
    suffix, answers, notes = path.suffix.lower(), None, list[str]()
    if len(tensors) != 1 and (suffix != ".npz" or not tensors):
        message = f"the model takes {len(tensors)} inputs, which only a .npz can hold"
        raise InputError(message, Location(str(source)))
    if truth_column is not None and suffix not in TABLES:
        raise UsageError("is no table, so it has no column of classes", Location(str(source)))
    if path.is_dir():
        return open_folder(path, truth, classes, length)
    if suffix in TABLES:
        stack, answers = _open_table(path, tensors[0], truth_column, classes, notes)
        stacks = [stack]
    else:
        stacks = open_stacks(source, tensors, options)
    count = common_count([stack.count for stack in stacks], str(source))
    if truth is not None:
        answers = read_truth(truth, count, classes)
    elif suffix == ".npz" and (stored := stored_truth(path)):
        answers = array_truth(stored, count, classes)
        notes.append(f"the true classes are {stored.source}")

    def shards() -> Iterator[Shard]:
        for index, arrays in enumerate(zip(*(s.pieces(length) for s in stacks), strict=True)):
            yield Shard(None if answers is None else answers[index * length :][:length], arrays)

    return Dataset(count, shards(), notes, classes.names)


def _open_table(
    path: Path, tensor: Tensor, chosen: str | int | None, classes: Classes, notes: list[str]
) -> tuple[Stack, Array | None]:
    table, where = scan_table(path), Location(str(path))
    column = _truth_column(table, tensor, chosen, classes)
    if column is None:
        return table_stack(table, tensor), None
    features = fitting_columns(table, tensor, column)
    if features is None or len(features) != tensor.size:
        message = (
            f"has {table.width - 1:,} values beside each class, not the {tensor.size:,} needed"
        )
        raise InputError(message, where)
    notes.append(f"the true classes are column {column}, counted from 0")
    answers = classes.indices((cells[column] for _, cells in table.rows()), where)
    return table_stack(table, tensor, features), answers


def _truth_column(
    table: Table, tensor: Tensor, chosen: str | int | None, classes: Classes
) -> int | None:
    where, fix = Location(str(table.path)), "Pass --truth-column with a heading, 0 or -1"
    if chosen in table.header:
        return table.header.index(str(chosen))
    if chosen is not None:
        if (
            not str(chosen).removeprefix("-").isdecimal()
            or not -table.width <= int(chosen) < table.width
        ):
            raise InputError(f"has no column {chosen!r}", where, fix)
        return int(chosen) % table.width
    if table.width <= tensor.size:
        return None
    if (named := named_label_column(table)) is not None:
        return named
    if fitting_columns(table, tensor):
        return None

    def could_be(column: int) -> bool:
        low, high = table.lowest[column], table.highest[column]
        return isnan(low) or bool(table.whole[column] and low >= 0 and high < classes.count)

    ends = [column for column in (0, table.width - 1) if could_be(column)]
    if len(ends) > 1:  # A corner pixel is often the same in every sample, and a class is not.
        ends = [column for column in ends if table.lowest[column] != table.highest[column]] or ends
    if len(ends) > 1:
        raise InputError("could have its classes in the first column or in the last", where, fix)
    return ends[0] if ends else None
