"""Finding recordings, and reading each as blocks of rows at a known rate."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import nan, prod
from pathlib import Path
from typing import cast

import numpy as np

from microtwin.schema import Array, Tensor, UsageError, squeezed
from microtwin.tools.inputs.arrays import array_samples, input_arrays
from microtwin.tools.inputs.conversion import FileConverter
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.tables import input_columns, open_table, table_samples
from microtwin.tools.io.arrays import array_names
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.sources import InputFile, input_file, list_data
from microtwin.tools.io.tables import Table, parse_numbers
from microtwin.tools.io.times import parse_time, split_unit

Recordings = PathLike | Array | Iterable[PathLike | Array]

_MOST_BLOCK_ROWS = 4096


@dataclass(slots=True)
class Recording:
    """A recording's rows, and what reading them has shown so far."""

    file: InputFile
    row: Tensor
    """The model's input, in the shape of one row."""
    length: int
    rate: Fraction
    """The number of rows in a second."""
    blocks: Iterator[Samples]
    is_sound: bool = False
    rows_read: int = 0
    notes: dict[str, None] = field(default_factory=dict)
    columns: tuple[str, ...] = ()

    def read(
        self, converter: FileConverter, progress: Callable[[float], object] | None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield how many rows have arrived at each row of a block, and the block as stored."""
        for samples in self.blocks:
            converted = converter.convert(samples)
            yield self.rows_read + 1 + np.arange(len(converted.stored)), converted.stored
            self.rows_read += len(converted.stored)
            self.notes |= dict.fromkeys(converted.notes)
            self.columns = samples.columns
            if progress:
                progress(self.rows_read / max(self.length, self.rows_read, 1))


def list_recordings(recordings: Recordings, others: Iterable[object] = ()) -> list[InputFile]:
    """Return the recordings. A folder stands for its files, but for `others` and saved scores."""
    found: list[InputFile] = []
    is_one = isinstance(recordings, str | os.PathLike | np.ndarray)
    for given in cast("Iterable[PathLike | Array]", [recordings] if is_one else recordings):
        if isinstance(given, np.ndarray):
            np.save(content := io.BytesIO(), given)
            found.append(InputFile(f"array {len(found)}", content=content.getvalue()))
        elif Path(given).is_dir():
            files = (InputFile(str(Path(given, name))) for name in list_data(Path(given), others))
            found += (file for file in files if not _holds_scores(file))
        else:
            found.append(input_file(given))
    for file in found:
        file.open().close()
    if not found:
        raise UsageError("there are no recordings")
    return found


def _holds_scores(file: InputFile) -> bool:
    """Return whether `stream -o` wrote the file."""
    if file.suffix == ".npz":
        return array_names(file)[:3] == ["recording", "seconds", "scores"]
    return file.suffix == ".csv" and next(file.lines(), "").startswith("recording,seconds,")


def open_recording(file: InputFile, tensor: Tensor, options: InputOptions) -> Recording:
    kind, stated = "sound" if file.suffix == ".pcm" else file.kind(), None
    if kind == "sound":
        from microtwin.tools.inputs.sounds import sound_samples  # Its libraries are slow to load.

        channels, length, rate, blocks = sound_samples(file, tensor, options)
        row = replace(tensor, shape=(channels,))
        return Recording(file, row, length, Fraction(str(rate)), blocks, is_sound=True)
    if kind == "table":
        table = open_table(file, options)
        columns = input_columns(table, options)
        row = replace(tensor, shape=(len(columns) or 1,))
        rising = [column for column in columns if _only_rises(table, column)]
        if len(rising) == 1 < len(columns) and not options.columns:
            message = f"has the column {table.describe(rising)}, which only rises, as a clock does"
            raise table.file.error(message, "Name the model's inputs with --columns")
        samples, stated = (
            table_samples(table, row, options),
            _stated_rate(table, options.sample_rate),
        )
    elif kind in ("npy", "npz"):
        (array,) = input_arrays(file, [tensor])
        row = replace(tensor, shape=(prod(squeezed(array.shape)[1:]),))
        samples = array_samples(array, row)
    else:
        fix = "Give sound, a table, a .npy or a .npz. In a folder, move other files away"
        raise file.error("is not a known kind of recording", fix)
    if not (given := options.sample_rate or stated):
        message = "does not state the time between its rows"
        raise file.error(message, "Pass --sample-rate with the number of rows in a second")
    blocks = samples.batches(batch_length([row], _MOST_BLOCK_ROWS))
    return Recording(file, row, samples.count, Fraction(f"{given:.9g}"), blocks)


def _only_rises(table: Table, column: int) -> bool:
    steps = np.diff(parse_numbers([cell.replace(",", ".") for cell in table.first_cells(column)]))
    return len(steps) >= 50 and bool(np.all(steps > 0))


def _stated_rate(table: Table, given: float | None) -> float | None:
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
        if not is_even and not given:
            fix = "Split it at its gaps, or pass --sample-rate to take the rows as evenly spaced"
            raise table.file.error(f"has uneven times in {table.describe([column])}", fix)
        # Rounded times give the rate only to within their rounding.
        slack = 0.02 + (np.diff(times).max(initial=0) - period) / (period * len(times) or 1)
        if is_even and given and abs(given * period - 1) > 2 * slack:
            message = f"has {1 / period:.6g} rows a second by its times, not {given:g}"
            raise table.file.error(message, "Resample it, or leave out --sample-rate")
        if is_even:
            return float(1 / period)
    return None
