"""A recording as blocks of rows, in the type of the tensor that takes them."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import cast

import numpy as np

from microtwin.schema import Array, InputError, Location, Tensor, UsageError, split_choice, squeezed
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.array_names import input_names
from microtwin.tools.inputs.arrays import array_names, open_array
from microtwin.tools.inputs.conversion import convert, describe_clipping
from microtwin.tools.inputs.kinds import CLIPS, TABLES, kind_of
from microtwin.tools.inputs.reading import file_stacks, piece_length
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.sources import HeldFile, InputFile, open_file, rereadable
from microtwin.tools.inputs.tables import data_width
from microtwin.tools.io.files import PathLike

_SOUNDS = (*CLIPS, ".ogg", ".mp3", ".pcm")
_SUFFIXES = (*_SOUNDS, *TABLES, ".npy", ".npz")
_KNOWN_KINDS = f"Give files whose names end in one of: {' '.join(_SUFFIXES)}"
_MOST_BLOCK_ROWS = 4096

Recordings = PathLike | Array | Iterable[PathLike | Array]


@dataclass(frozen=True, slots=True)
class Source:
    file: InputFile
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.member}" if self.member else str(self.file)

    @property
    def size(self) -> int:
        return self.file.stat().st_size if isinstance(self.file, Path) else len(self.file.content)

    def held(self) -> "Source":
        """For a worker with no shared disk."""
        with open_file(self.file) as stream:
            return replace(self, file=HeldFile(str(self.file), stream.read()))


def list_recordings(recordings: Recordings) -> list[Source]:
    """A folder stands for the recordings in it and below it."""
    found: list[Source] = []
    one = isinstance(recordings, str | os.PathLike | np.ndarray)
    for given in cast("Iterable[PathLike | Array]", [recordings] if one else recordings):
        if isinstance(given, np.ndarray):
            np.save(content := io.BytesIO(), given)
            found.append(Source(HeldFile(f"array {len(found)}", content.getvalue())))
            continue
        path, member = split_choice(given)
        if not path.is_dir():
            found.append(Source(rereadable(path), member))
            open_file(found[-1].file).close()
            continue
        visible = (p for p in path.rglob("*") if not p.name.startswith("."))
        inside = sorted(p for p in visible if p.suffix.lower() in _SUFFIXES and p.is_file())
        if not inside:
            raise InputError("holds no recording", Location(str(path)), _KNOWN_KINDS)
        # Text beside sound is its labels or its transcript.
        found += map(Source, [p for p in inside if p.suffix.lower() in _SOUNDS] or inside)
    if not found:
        raise UsageError("there are no recordings")
    return found


@dataclass(slots=True)
class Recording:
    width: int
    rows: int
    rate: int | None
    """Rows a second. A table has none of its own."""
    pieces: Iterator[Samples]
    is_sound: bool = False
    notes: dict[str, None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def blocks(self, tensor: Tensor, options: InputOptions) -> Iterator[Array]:
        row, clipped = _row(tensor, self.width), 0
        for samples in self.pieces:
            converted = convert(samples, row, options)
            self.notes |= dict.fromkeys(converted.notes)
            clipped += converted.clipped
            yield converted.stored
        if clipped:
            self.warnings.append(describe_clipping(clipped, self.rows * self.width, row))


def _row(tensor: Tensor, width: int) -> Tensor:
    return replace(tensor, shape=(width,))


def open_recording(
    source: Source, tensor: Tensor, options: InputOptions, files: ExitStack
) -> Recording:
    file, member, where = source.file, source.member, Location(str(source))
    kind = "clip" if file.suffix.lower() in _SOUNDS else kind_of(file)
    if kind == "clip":
        from microtwin.tools.stream.sound import open_sound_blocks  # Its library is slow to load.

        return Recording(*open_sound_blocks(file, tensor, options, files), is_sound=True)
    if kind == "table":
        width = data_width(file, options) or 1
    elif kind in ("npy", "npz"):
        if kind == "npz" and not member:
            (member,) = input_names(array_names(file), [tensor], str(file))
        width = prod(squeezed(open_array(file, member).shape)[1:])
    else:
        raise InputError("is no known kind of recording", where, _KNOWN_KINDS)
    row = _row(tensor, width)
    (stack,) = file_stacks(file, member, [row], options)
    pieces = stack.pieces(piece_length([row], _MOST_BLOCK_ROWS))
    return Recording(width, stack.count, options.sample_rate, pieces)
