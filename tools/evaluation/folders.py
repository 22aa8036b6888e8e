"""A folder of files, one sample each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from microtwin.schema import Array, InputError, Location, UsageError
from microtwin.tools.evaluation.shards import Dataset, Shard
from microtwin.tools.evaluation.truth import (
    Answers,
    Question,
    answers_of,
    held_answers,
)
from microtwin.tools.evaluation.truth_tables import truth_by_file
from microtwin.tools.inputs.arrays import HeldArray, open_array
from microtwin.tools.inputs.kinds import C_SOURCES, CLIPS, PICTURES, RAW, TABLES
from microtwin.tools.inputs.sources import HeldFile, open_file, rereadable
from microtwin.tools.io.files import PathLike, read_file

# The first group that a folder has is its samples. Text beside pictures is about them.
_SAMPLE_SUFFIXES = (
    (*PICTURES, *CLIPS, *RAW, ".npy"),
    (".csv", ".tsv", ".npz"),
    C_SOURCES[:3],
    C_SOURCES,
    TABLES,
    ("",),
)


def open_folder(
    folder: Path, question: Question, length: int, not_samples: Sequence[PathLike]
) -> Dataset:
    kept_out = {Path(os.path.relpath(path, folder)) for path in not_samples}
    every = [
        f for f in sorted(_walk(folder)) if kept_out.isdisjoint((Path(f), *Path(f).parents[:-1]))
    ]
    groups = ([f for f in every if Path(f).suffix.lower() in ends] for ends in _SAMPLE_SUFFIXES)
    if not (files := next(filter(None, groups), None)):
        known = " ".join(dict.fromkeys(end for ends in _SAMPLE_SUFFIXES for end in ends))
        raise InputError(f"holds no file that ends in one of: {known}", Location(str(folder)))
    if others := sorted(set(every) - set(files)):
        listed = ", ".join(others[:3])
        question.notes.append(f"files that are no samples: {len(others):,}, such as {listed}")
    answers = _truth(folder, files, question)

    def shards() -> Iterator[Shard]:
        truths = answers(length) if answers else None
        for start in range(0, len(files), length):
            loaded = [_load(f"{folder}/{file}") for file in files[start : start + length]]
            yield Shard(next(truths) if truths else None, files=loaded)

    return Dataset(len(files), shards(), answers is not None)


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


def _truth(folder: Path, files: Sequence[str], question: Question) -> Answers | None:
    if isinstance(question.truth, str | os.PathLike):
        path = Path(question.truth)
        if path.is_dir():
            return _truth_in_folder(path, files, question)
        return truth_by_file(rereadable(path), files, question)
    if question.truth is not None:
        raise UsageError("a folder's files have no order for an array of truth to follow")
    if question.task.kind in ("masks", "values") or not any("/" in file for file in files):
        return None
    if loose := next((file for file in files if "/" not in file), None):
        raise InputError("lies in no class's subfolder", Location(str(folder / loose)))
    subfolders, classes = [file.partition("/")[0] for file in files], question.classes
    names = sorted(set(subfolders))
    if classes.names is None and not all(map(str.isdecimal, names)):
        if len(names) != classes.count:
            message = f"has {len(names):,} subfolders with samples, for {classes.count:,} classes"
            fix = "Name the classes in a file for --labels"
            raise InputError(message, Location(str(folder)), fix)
        question.classes = classes = replace(classes, names=names)  # As Keras and torchvision do.
        question.notes.append(
            "the subfolders are the classes, in alphabetical order; --labels sets another"
        )
    if classes.truth_as == "auto" and set(names) <= set(classes.names or ()):
        classes = replace(classes, truth_as="names")
    return held_answers(classes.indices(subfolders, Location(str(folder))))


def _truth_in_folder(folder: Path, files: Sequence[str], question: Question) -> Answers:
    """Each sample has a .npy or a picture of a mask under its own name."""
    suffixes = (".npy", *PICTURES) if question.task.kind == "masks" else (".npy",)
    found = (Path(file) for file in sorted(_walk(folder)))
    by_stem = {f.with_suffix(""): folder / f for f in found if f.suffix.lower() in suffixes}
    if missing := [file for file in files if Path(file).with_suffix("") not in by_stem]:
        message = f"has no file named as {missing[0]} is, nor as {len(missing) - 1:,} more"
        raise InputError(message, Location(str(folder)), f"They may end in: {' '.join(suffixes)}")

    def read(file: str) -> Array:
        path = by_stem[Path(file).with_suffix("")]
        array = open_array(path) if path.suffix.lower() == ".npy" else _mask(path, question)
        return next(answers_of(array, 1, question)(1))

    return lambda step: (
        np.concatenate(list(map(read, files[start : start + step])))
        for start in range(0, len(files), step)
    )


def _mask(path: Path, question: Question) -> HeldArray:
    """A palette's indexes are the classes."""
    from microtwin.tools.inputs.pictures import decode_picture
    from microtwin.tools.inputs.resizing import resized

    where, shape = Location(str(path)), question.task.truth_shape
    with open_file(path) as file:
        picture = decode_picture(file, where, [])
    if question.options.resize != "none" and len(shape) == 2:
        pixels = resized(picture, shape[1], shape[0], replace(question.options, filter="nearest"))
    else:
        pixels = np.atleast_3d(np.asarray(picture))
    if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
        raise InputError("is in colour", where, "Save the classes as grey shades or in a palette")
    if pixels.shape[:2] != shape:
        message = f"is {list(pixels.shape[:2])} pixels, but the model's masks are {list(shape)}"
        raise InputError(message, where, "Pass --resize stretch or --resize crop")
    return HeldArray(str(path), pixels[..., 0])


def _load(path: str) -> HeldFile | InputError:
    try:
        return HeldFile(path, read_file(path))
    except InputError as error:
        return error
