"""A folder of files, one sample each."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.schema.tensor import Array
from microtwin.tools.evaluation.shards import Dataset, SampleFile, Shard
from microtwin.tools.evaluation.truth import Classes, truth_by_file
from microtwin.tools.files import PathLike, read_file
from microtwin.tools.inputs.reading import CLIPS, PICTURES, RAW

_SAMPLE_SUFFIXES = (*PICTURES, *CLIPS, *RAW, ".npy")


def open_folder(folder: Path, truth: PathLike | None, classes: Classes, length: int) -> Dataset:
    every = sorted(_walk(folder))
    files = [file for file in every if file.lower().endswith(_SAMPLE_SUFFIXES)]
    if not files:
        message = f"holds no file that ends in one of: {' '.join(_SAMPLE_SUFFIXES)}"
        raise InputError(message, Location(str(folder)))
    notes, answers = [], None
    if others := [file for file in every if not file.lower().endswith(_SAMPLE_SUFFIXES)]:
        notes.append(f"files that are no samples: {len(others):,}, such as {', '.join(others[:3])}")
    if truth is not None:
        answers = truth_by_file(truth, files, classes)
    elif any("/" in file for file in files):
        if classes.names is None and (names := _names_in_order(folder, files, classes.count)):
            classes = Classes(classes.count, names)
            notes.append(
                "the subfolders are the classes, in alphabetical order; --labels sets another"
            )
        answers = _truth_by_subfolder(folder, files, classes)

    def shards() -> Iterator[Shard]:
        for start in range(0, len(files), length):
            span = slice(start, start + length)
            loaded = [_load(f"{folder}/{file}") for file in files[span]]
            yield Shard(None if answers is None else answers[span], files=loaded)

    return Dataset(len(files), shards(), notes, classes.names)


def _walk(folder: Path, prefix: str = "") -> Iterator[str]:
    """Without what file managers and archivers leave behind."""
    try:
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                name = prefix + entry.name
                yield from _walk(folder, f"{name}/") if entry.is_dir() else [name]
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(error.filename)) from None


def _names_in_order(folder: Path, files: Sequence[str], count: int) -> list[str] | None:
    """As Keras and torchvision number them. None if the subfolders are class numbers themselves."""
    names = sorted({file.partition("/")[0] for file in files if "/" in file})
    if all(name.isdecimal() for name in names):
        return None
    if len(names) != count:
        message = f"has {len(names):,} subfolders with samples, but the model has {count:,} classes"
        raise InputError(message, Location(str(folder)), "Name the classes in a file for --labels")
    return names


def _truth_by_subfolder(folder: Path, files: Sequence[str], classes: Classes) -> Array:
    if loose := next((file for file in files if "/" not in file), None):
        raise InputError("lies in no class's subfolder", Location(str(folder / loose)))
    subfolders = (file.partition("/")[0] for file in files)
    return np.asarray(classes.indices(subfolders, Location(str(folder))))


def _load(path: str) -> SampleFile:
    try:
        return SampleFile(path, read_file(path))
    except InputError as error:
        return SampleFile(path, error)
