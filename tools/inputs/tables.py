"""Which columns of a table are a model's inputs, and how its rows make samples."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from operator import mul

import numpy as np

from microtwin.schema import InputError, Location, Tensor
from microtwin.tools.inputs.delimited import Table, parse_numbers
from microtwin.tools.inputs.samples import Samples, Stack, expectation

LABEL_HEADINGS = frozenset({"label", "labels", "class", "category", "target", "truth", "y"})
_COUNTER_HEADINGS = frozenset({"", "id", "index", "time", "timestamp", "unnamed: 0"})


def named_label_column(table: Table) -> int | None:
    """An accelerometer's "y" is no label, so it counts only with no "z" beside it."""
    names = [name.lower() for name in table.header]
    found = [i for i, name in enumerate(names) if name in LABEL_HEADINGS]
    found = [i for i in found if names[i] != "y" or "z" not in names]
    return next((i for i in found if names[i] != "y"), found[0] if found else None)


def without_counter(table: Table, columns: Sequence[int]) -> list[int]:
    """The columns less a leading index or time stamp."""
    counts = table.header and table.header[0].lower() in _COUNTER_HEADINGS
    return [column for column in columns if column or not counts]


def fitting_columns(table: Table, tensor: Tensor, label: int | None = None) -> list[int] | None:
    """A row is a sample, or one value of it, or a slice of it along its last axes."""
    widths = {1, *accumulate(reversed(tensor.shape), mul)}
    named = named_label_column(table)
    every = [column for column in range(table.width) if column != label]
    unlabelled = [column for column in every if column != named]
    choices = [every, without_counter(table, every), unlabelled, without_counter(table, unlabelled)]
    if table.header[:1] == ("",):
        choices = choices[1::2]
    # Remarks may stand beside a whole sample.
    numeric = [
        [column for column in kept if not np.isnan(table.lowest[column])] for kept in choices
    ]
    for columns in (*choices, *(kept for kept in numeric if len(kept) == tensor.size > 1)):
        if len(columns) in widths and tensor.size and not table.height * len(columns) % tensor.size:
            return columns
    return None


def table_stack(table: Table, tensor: Tensor, columns: Sequence[int] | None = None) -> Stack:
    source = str(table.path)
    columns = columns or fitting_columns(table, tensor)
    if not columns:
        raise InputError(
            f"has {table.height:,} rows of {table.width:,} values, but {expectation(tensor)}",
            Location(source),
            f"Put each sample's {tensor.size:,} values in one row. "
            "Decimal commas need semicolons between values",
        )
    table.refuse_text(columns)
    rows_per_sample = tensor.size // len(columns)
    count = table.height // rows_per_sample
    largest = max(-table.lowest[columns].min(), table.highest[columns].max())
    dtype = np.int64 if table.whole[columns].all() and largest <= 2**53 else np.float64

    def pieces(step: int) -> Iterator[Samples]:
        rows = table.rows()
        for first in range(0, count, step):
            taken = islice(rows, step * rows_per_sample)
            numbers = np.array([parse_numbers([cells[i] for i in columns]) for _, cells in taken])
            values = numbers.astype(dtype).reshape(-1, *tensor.shape)
            yield Samples(source, values, notes=table.notes, first=first if count > 1 else None)

    return Stack(count, pieces)
