"""Finding recordings, and reading each as blocks of rows at a known rate."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from math import nan, prod
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from microtwin.schema import Array, InputError, Location, Tensor, UsageError, split_choice, squeezed
from microtwin.tools.inputs.arrays import array_samples, input_names
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.tables import input_columns, open_table, table_samples
from microtwin.tools.io.arrays import array_names, open_array
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.sources import (
    HeldFile,
    InputFile,
    kind_of,
    list_data,
    open_file,
    rereadable,
    text_lines,
)
from microtwin.tools.io.tables import Table, parse_numbers
from microtwin.tools.io.times import parse_time, split_unit

Recordings = PathLike | Array | Iterable[PathLike | Array]

_MOST_BLOCK_ROWS = 4096


class RecordingFile(NamedTuple):
    file: InputFile
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.member}" if self.member else str(self.file)

    @property
    def size(self) -> int:
        return self.file.stat().st_size if isinstance(self.file, Path) else len(self.file.content)


@dataclass(frozen=True, slots=True)
class Recording:
    width: int
    rows: int
    rate: Fraction
    """The number of rows in a second."""
    blocks: Iterator[Samples]
    is_sound: bool = False


def list_recordings(recordings: Recordings, others: Iterable[object] = ()) -> list[RecordingFile]:
    """Return the recordings. A folder stands for its files, but for `others` and saved scores."""
    found: list[RecordingFile] = []
    is_one = isinstance(recordings, str | os.PathLike | np.ndarray)
    for given in cast("Iterable[PathLike | Array]", [recordings] if is_one else recordings):
        if isinstance(given, np.ndarray):
            np.save(content := io.BytesIO(), given)
            found.append(RecordingFile(HeldFile(f"array {len(found)}", content.getvalue())))
            continue
        path, member = split_choice(given)
        if path.is_dir():
            files = (path / name for name in list_data(path, others))
            found += (RecordingFile(file) for file in files if not _holds_scores(file))
        else:
            found.append(RecordingFile(rereadable(path), member))
    for recording in found:
        open_file(recording.file).close()
    if not found:
        raise UsageError("there are no recordings")
    return found


def _holds_scores(file: Path) -> bool:
    """Return whether `stream -o` wrote the file."""
    if file.suffix.lower() == ".npz":
        return array_names(file)[:3] == ["recording", "seconds", "scores"]
    is_table = file.suffix.lower() == ".csv"
    return is_table and next(text_lines(file), "").startswith("recording,seconds,")


def open_recording(source: RecordingFile, tensor: Tensor, options: InputOptions) -> Recording:
    (file, member), where, stated = source, Location(str(source)), None
    kind = "sound" if file.suffix.lower() == ".pcm" else kind_of(file)
    if kind == "sound":
        from microtwin.tools.inputs.sounds import sound_samples  # Its libraries are slow to load.

        channels, length, rate, blocks = sound_samples(file, tensor, options)
        return Recording(channels, length, Fraction(str(rate)), blocks, is_sound=True)
    if kind == "table":
        table = open_table(file, options)
        columns = input_columns(table, options)
        row = replace(tensor, shape=(len(columns) or 1,))
        if (
            len(rising := [c for c in columns if _only_rises(table, c)]) == 1 < len(columns)
            and not options.columns
        ):
            message = f"has the column {table.describe(rising)}, which only rises, as a clock does"
            raise table.error(message, "Name the model's inputs with --columns")
        samples, stated = table_samples(table, row, options), _stated_rate(table, options)
    elif kind in ("npy", "npz"):
        if kind == "npz" and not member:
            (member,) = input_names(array_names(file), [tensor], str(file))
        array = open_array(file, member)
        row = replace(tensor, shape=(prod(squeezed(array.shape)[1:]),))
        samples = array_samples(array, row)
    else:
        fix = "Give sound, a table, a .npy or a .npz. In a folder, move other files away"
        raise InputError("is not a known kind of recording", where, fix)
    if not (given := options.sample_rate or stated):
        message = "does not state the time between its rows"
        raise InputError(message, where, "Pass --sample-rate with the number of rows in a second")
    blocks = samples.batches(batch_length([row], _MOST_BLOCK_ROWS))
    return Recording(row.size, samples.count, Fraction(f"{given:.9g}"), blocks)


def _only_rises(table: Table, column: int) -> bool:
    steps = np.diff(parse_numbers([cell.replace(",", ".") for cell in table.first_cells(column)]))
    return len(steps) >= 50 and bool(np.all(steps > 0))


def _stated_rate(table: Table, options: InputOptions) -> float | None:
    """Return the rows in a second, by the first column of times whose unit is known."""
    for column in table.with_role("time"):
        unit = split_unit(table.headers[column])[1] or nan
        cells = ("".join(row.cells[column : column + 1]) for row in table.rows())
        if np.isnan(parse_time("".join(table.first_cells(column)[:1]), unit)):
            continue
        times = np.fromiter((parse_time(cell, unit) for cell in cells), float)
        period = (times[-1] - times[0]) / max(len(times) - 1, 1)
        error = np.abs(times - times[0] - period * np.arange(len(times))).max()
        is_even = period > 0 and error <= max(period, 0.05)
        if not is_even and not options.sample_rate:
            fix = "Split it at its gaps, or pass --sample-rate to take the rows as evenly spaced"
            raise table.error(f"has uneven times in {table.describe([column])}", fix)
        # Rounded times give the rate only to within their rounding.
        slack = 0.02 + (np.diff(times).max(initial=0) - period) / (period * len(times) or 1)
        if is_even and options.sample_rate and abs(options.sample_rate * period - 1) > 2 * slack:
            message = (
                f"has {1 / period:.6g} rows a second by its times, not {options.sample_rate:g}"
            )
            raise table.error(message, "Resample it, or leave out --sample-rate")
        if is_even:
            return float(1 / period)
    return None
