"""A dataset of any kind as a stream of shards, whose size never depends on the workers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, InputError, Location, Tensor, UsageError, split_choice
from microtwin.tools.evaluation import truth_tables
from microtwin.tools.evaluation.truth import (
    TruthBatches,
    TruthSpec,
    held_truth,
    resolve_255,
    truth_from_array,
)
from microtwin.tools.inputs.arrays import array_samples, input_names, truth_name
from microtwin.tools.inputs.reading import batch_length, common_count, open_samples
from microtwin.tools.inputs.samples import SampleFile, Samples
from microtwin.tools.inputs.tables import as_table, open_table
from microtwin.tools.io.arrays import LazyArray, array_names, held_array, open_array
from microtwin.tools.io.files import PathLike, read_file, read_json
from microtwin.tools.io.sources import IMAGES, HeldFile, kind_of, list_data, list_files, rereadable

Data = PathLike | ArrayLike | Mapping[str, ArrayLike]

_MOST_SAMPLES = 256


@dataclass(frozen=True, slots=True)
class Shard:
    truth: Array | None
    """A flat row for each sample."""
    arrays: Sequence[Samples] = ()
    """The samples for each input of the model, unless there are `files`."""
    files: Sequence[HeldFile | InputError] = ()
    """A file for each sample, not yet decoded."""


@dataclass(frozen=True, slots=True)
class Dataset:
    count: int
    shards: Iterator[Shard]
    has_truth: bool


def open_dataset(data: Data, tensors: Sequence[Tensor], spec: TruthSpec, labels: object) -> Dataset:
    length, source = batch_length(tensors, _MOST_SAMPLES), describe_data(data)
    path, member = split_choice(data) if isinstance(data, str | os.PathLike) else (None, None)
    kind = path and ("folder" if path.is_dir() else kind_of(file := rereadable(path)))
    if not tensors or (len(tensors) > 1 and (kind not in (None, "npz") or member)):
        message = f"the model takes {len(tensors)} inputs, which only a .npz can hold"
        raise InputError(message, Location(source))
    if spec.column is not None and kind != "table" and spec.source is None:
        raise UsageError("is not a table, so it has no column of classes", Location(source))
    if spec.task.detector and kind != "folder":
        raise InputError("is not a folder of images, which a detector needs", Location(source))
    truth, name, ids, files, inputs = None, None, list[str](), list[str](), list[SampleFile]()
    if path and kind == "folder":
        files = list_data(path, [spec.source, labels])
        truth = _folder_truth(path, files, spec)
    elif kind == "table":
        table = open_table(file, spec.options)
        samples, truth, ids = truth_tables.labelled_samples(table, tensors[0], spec)
        inputs = [samples]
    elif kind == "npz":
        arrays = {name: partial(open_array, file, name) for name in array_names(file)}
        name, inputs, truth = _named_arrays(arrays, member, tensors, spec, str(path))
    elif kind:
        inputs = open_samples(file, member, tensors, spec.options)
    else:
        name, inputs, truth = _named_arrays(
            _held_arrays(data, tensors), None, tensors, spec, source
        )
    count = len(files) or common_count([samples.count for samples in inputs], source)
    if spec.source is not None and not files:
        truth = _given_truth(spec, count, name, ids)
    if truth and spec.task.kind == "masks":
        truth = resolve_255(truth, spec)

    def shards() -> Iterator[Shard]:
        truths, readers = truth and truth(length), [x.batches(length) for x in inputs]
        for first in range(0, count, length):
            loaded = [_load(f"{path}/{name}") for name in files[first : first + length]]
            yield Shard(next(truths) if truths else None, list(map(next, readers)), loaded)

    return Dataset(count, shards(), truth is not None)


def describe_data(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _load(path: str) -> HeldFile | InputError:
    try:
        return HeldFile(path, read_file(path))
    except InputError as error:
        return error


def _named_arrays(
    arrays: Mapping[str, Callable[[], LazyArray]],
    chosen: str | None,
    tensors: Sequence[Tensor],
    spec: TruthSpec,
    source: str,
) -> tuple[str, list[SampleFile], TruthBatches | None]:
    """Return the first input's name, the samples, and the ground truth that lies beside them."""
    if chosen is not None and chosen not in arrays:
        raise InputError(f"has no array {chosen!r}, only {list(arrays)}", Location(source))
    names = [chosen] if chosen else input_names(list(arrays), tensors, source)
    inputs = list(map(array_samples, (arrays[name]() for name in names), tensors))
    others = [name for name in arrays if name not in names[1:]]
    if spec.source is not None or not (truth := truth_name(others, names[0], source)):
        return names[0], inputs, None
    spec.notes.append(f"the samples are {', '.join(names)}, and their truth is {truth}")
    return names[0], inputs, truth_from_array(arrays[truth](), inputs[0].count, spec)


def _held_arrays(data: Any, tensors: Sequence[Tensor]) -> dict[str, Callable[[], LazyArray]]:
    """Name a stack, or a stack for each input, as a .npz would."""
    if not isinstance(data, Mapping):
        stacks = data if len(tensors) > 1 and isinstance(data, Sequence) else [data]
        data = {f"input_{position}": stack for position, stack in enumerate(stacks)}
    return {name: partial(held_array, f"the data's {name}", data[name]) for name in map(str, data)}


def _given_truth(
    spec: TruthSpec, count: int, input_name: str | None, ids: list[str]
) -> TruthBatches:
    if not isinstance(spec.source, str | os.PathLike):
        return truth_from_array(held_array("the truth", spec.source), count, spec)
    path, member = split_choice(spec.source)
    if path.suffix.lower() == ".json":
        return truth_from_array(held_array(str(path), read_json(path)), count, spec)
    file = rereadable(path)
    kind = kind_of(file) if path.suffix.lower() in (".npy", ".npz", "") else "table"
    if kind not in ("npy", "npz"):
        return truth_tables.truth_in_order(file, count, spec, ids)
    if kind == "npz" and member is None:
        names = array_names(file)
        member = names[0] if len(names) == 1 else truth_name(names, input_name, str(path))
        if member is None:
            fix = f"Choose one as --truth {path}:NAME"
            raise InputError(f"holds the arrays {names}", Location(str(path)), fix)
    return truth_from_array(open_array(file, member), count, spec)


def _folder_truth(folder: Path, files: Sequence[str], spec: TruthSpec) -> TruthBatches | None:
    source, where = spec.source, Location(str(folder))
    if source is None and (folder / "info.labels").exists():
        source = folder / "info.labels"
    if spec.task.detector:
        return _true_boxes(source, files, spec)
    if isinstance(source, str | os.PathLike):
        if (path := Path(source)).is_dir():
            return _truth_in_folder(path, files, spec)
        return truth_tables.truth_by_file(as_table(rereadable(path)), files, spec)
    if source is not None:
        raise UsageError("a folder's files have no order for an array of truth to follow")
    if spec.task.kind in ("masks", "values") or not any("/" in file for file in files):
        return None
    if loose := next((file for file in files if "/" not in file), None):
        raise InputError("is not in a class's subfolder", Location(str(folder / loose)))
    subfolders, classes = [file.partition("/")[0] for file in files], spec.classes
    if spec.numbers_as == "auto" and not spec.is_alphabetical:
        if set(subfolders) <= set(classes.names or ()):
            spec.numbers_as = "names"
        elif classes.count > 10 and set(subfolders) & set("23456789"):
            message = "has numbered subfolders, and Keras and torchvision put 10 before 2"
            fix = "Pass --labels alphabetical for their order, or --truth-as numbers for 0, 1, 2..."
            raise InputError(message, where, fix)
    return held_truth(spec.class_indices(subfolders, where))


def _true_boxes(source: object, files: Sequence[str], spec: TruthSpec) -> TruthBatches:
    from microtwin.tools.detection.annotations import read_annotations  # pydantic is slow to load.

    if not isinstance(source, str | os.PathLike):
        fix = "Give --truth a folder of YOLO label files, or a COCO JSON"
        raise UsageError("a detector is measured against true boxes", fix=fix)
    found = read_annotations(Path(source), files, spec.classes, spec.unlabeled == "background")
    return held_truth(np.fromiter(found, object))


def _truth_in_folder(folder: Path, files: Sequence[str], spec: TruthSpec) -> TruthBatches:
    """Read each sample's ground truth from the .npy, or the image of a mask, that has its name."""
    suffixes = (".npy", *IMAGES) if spec.task.kind == "masks" else (".npy",)
    found = (
        file for file in map(Path, sorted(list_files(folder))) if file.suffix.lower() in suffixes
    )
    by_stem = {file.with_suffix(""): folder / file for file in found}
    if missing := [file for file in files if Path(file).with_suffix("") not in by_stem]:
        message = f"has no file named as {missing[0]} is, nor as {len(missing) - 1:,} more"
        raise InputError(message, Location(str(folder)), f"They may end in: {' '.join(suffixes)}")

    def read(file: str) -> Array:
        path = by_stem[Path(file).with_suffix("")]
        array = open_array(path) if path.suffix.lower() == ".npy" else _read_mask(path, spec)
        return next(truth_from_array(array, 1, spec)(1))

    return lambda step: (
        np.concatenate(list(map(read, files[first : first + step])))
        for first in range(0, len(files), step)
    )


def _read_mask(path: Path, spec: TruthSpec) -> LazyArray:
    """Return an image's grey levels or palette indexes, which are the classes."""
    from microtwin.tools.io.images import read_image, resize_image

    image, where, shape = read_image(path), Location(str(path)), spec.task.truth_shape
    pixels = np.atleast_3d(np.asarray(image))
    if spec.options.resize in ("stretch", "crop") and len(shape) == 2:
        pixels = resize_image(image, shape[1], shape[0], spec.options.resize, "nearest")
    if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
        raise InputError("is in colour", where, "Save the classes as grey levels or in a palette")
    if pixels.shape[:2] != shape or spec.options.resize == "letterbox":
        message = f"is {list(pixels.shape[:2])} pixels, but the model's masks are {list(shape)}"
        raise InputError(message, where, "Pass --resize stretch or --resize crop")
    return held_array(str(path), pixels[..., 0])
