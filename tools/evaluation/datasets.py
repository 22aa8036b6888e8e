"""A dataset of any kind as a stream of shards, whose size never depends on the workers."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, InputError, Location, Tensor, UsageError
from microtwin.tools.evaluation.truth import (
    TruthBatches,
    TruthSpec,
    held_truth,
    resolve_255,
    truth_from_array,
)
from microtwin.tools.evaluation.truth_tables import labelled_samples, truth_by_file, truth_in_order
from microtwin.tools.inputs.arrays import array_samples, input_names, truth_name
from microtwin.tools.inputs.reading import batch_length, common_count, open_samples
from microtwin.tools.inputs.samples import SampleFile, Samples
from microtwin.tools.inputs.tables import as_table, open_table
from microtwin.tools.io.arrays import LazyArray, array_names, held_array, open_array
from microtwin.tools.io.files import PathLike, is_path, read_file
from microtwin.tools.io.sources import IMAGES, InputFile, input_file, list_data, list_files

Data = PathLike | ArrayLike | Mapping[str, ArrayLike]

_MOST_SAMPLES = 256


@dataclass(frozen=True, slots=True)
class Shard:
    truth: Array | None
    """A flat row for each sample."""
    arrays: Sequence[Samples] = ()
    """The samples for each input of the model, unless there are `files`."""
    files: Sequence[InputFile | InputError] = ()
    """A file for each sample, not yet decoded."""


@dataclass(frozen=True, slots=True)
class Dataset:
    count: int
    shards: Iterator[Shard]
    has_truth: bool


def open_dataset(data: Data, tensors: Sequence[Tensor], spec: TruthSpec, labels: object) -> Dataset:
    length, source = batch_length(tensors, _MOST_SAMPLES), describe_data(data)
    file = input_file(data) if is_path(data) else None
    kind = file and ("folder" if Path(file.path).is_dir() else file.kind())
    if not tensors or (len(tensors) > 1 and file and (kind != "npz" or file.member)):
        message = f"the model takes {len(tensors)} inputs, which only a .npz can hold"
        raise InputError(message, Location(source))
    if spec.column is not None and kind != "table" and spec.source is None:
        raise UsageError("is not a table, so it has no column of classes", Location(source))
    if spec.task.detector and kind != "folder":
        raise InputError("is not a folder of images, which a detector needs", Location(source))
    truth, name, ids, files, inputs = None, None, list[str](), list[str](), list[SampleFile]()
    if file is None:
        stacks = _stacks_by_name(data, tensors)
        name, inputs, truth = _named_arrays(stacks, None, tensors, spec, source)
    elif kind == "folder":
        files = list_data(Path(file.path), [spec.source, labels])
        truth = _folder_truth(Path(file.path), files, spec)
    elif kind == "table":
        samples, truth, ids = labelled_samples(open_table(file, spec.options), tensors[0], spec)
        inputs = [samples]
    elif kind == "npz":
        arrays = {name: partial(open_array, file, name) for name in array_names(file)}
        name, inputs, truth = _named_arrays(arrays, file.member, tensors, spec, file.path)
    else:
        inputs = open_samples(file, tensors, spec.options)
    count = len(files) or common_count([samples.count for samples in inputs], source)
    if spec.source is not None and not files:
        truth = _given_truth(spec, count, name, ids)
    if truth and spec.task.kind == "masks":
        truth = resolve_255(truth, spec)

    def shards() -> Iterator[Shard]:
        truths, readers = truth and truth(length), [x.batches(length) for x in inputs]
        for first in range(0, count, length):
            loaded = [_load(f"{file}/{name}") for name in files[first : first + length]]
            yield Shard(next(truths) if truths else None, list(map(next, readers)), loaded)

    return Dataset(count, shards(), truth is not None)


def describe_data(data: Data) -> str:
    return os.fspath(data) if is_path(data) else "the data"


def _load(path: str) -> InputFile | InputError:
    try:
        return InputFile(path, content=read_file(path))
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


def _stacks_by_name(data: Any, tensors: Sequence[Tensor]) -> dict[str, Callable[[], LazyArray]]:
    """Name a stack, or a stack for each input, as a .npz would."""
    if not isinstance(data, Mapping):
        stacks = data if len(tensors) > 1 and isinstance(data, Sequence) else [data]
        data = {f"input_{position}": stack for position, stack in enumerate(stacks)}
    return {name: partial(held_array, f"the data's {name}", data[name]) for name in map(str, data)}


def _given_truth(
    spec: TruthSpec, count: int, input_name: str | None, ids: list[str]
) -> TruthBatches:
    if not is_path(spec.source):
        return truth_from_array(held_array("the truth", spec.source), count, spec)
    file = input_file(spec.source)
    if file.suffix == ".json":
        try:
            values = json.loads("".join(file.lines()))
        except (ValueError, RecursionError) as error:
            raise file.error(f"is not valid JSON: {error}") from None
        return truth_from_array(held_array(file.path, values), count, spec)
    kind, member = file.kind() if file.suffix in (".npy", ".npz", "") else "table", file.member
    if kind not in ("npy", "npz"):
        return truth_in_order(file, count, spec, ids)
    if kind == "npz" and member is None:
        names = array_names(file)
        member = names[0] if len(names) == 1 else truth_name(names, input_name, file.path)
        if member is None:
            raise file.error(f"holds the arrays {names}", f"Choose one as --truth {file}:NAME")
    return truth_from_array(open_array(file, member), count, spec)


def _folder_truth(folder: Path, files: Sequence[str], spec: TruthSpec) -> TruthBatches | None:
    source, where = spec.source, Location(str(folder))
    if source is None and (folder / "info.labels").exists():
        source = folder / "info.labels"
    if spec.task.detector:
        return _true_boxes(source, files, spec)
    if is_path(source):
        if (path := Path(source)).is_dir():
            return _truth_in_folder(path, files, spec)
        return truth_by_file(as_table(input_file(path)), files, spec)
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

    if not is_path(source):
        fix = "Give --truth a folder of YOLO label files, or a COCO JSON"
        raise UsageError("a detector is measured against true boxes", fix=fix)
    are_backgrounds = spec.unlabeled == "background"
    found = read_annotations(input_file(source), files, spec.classes, are_backgrounds)
    return held_truth(np.fromiter(found, object))


def _truth_in_folder(folder: Path, files: Sequence[str], spec: TruthSpec) -> TruthBatches:
    """Read each sample's ground truth from the .npy, or the image of a mask, that has its name."""
    suffixes = (".npy", *IMAGES) if spec.task.kind == "masks" else (".npy",)
    found = map(Path, sorted(list_files(folder)))
    by_stem = {x.with_suffix(""): folder / x for x in found if x.suffix.lower() in suffixes}
    if missing := [file for file in files if Path(file).with_suffix("") not in by_stem]:
        message = f"has no file named as {missing[0]} is, nor as {len(missing) - 1:,} more"
        raise InputError(message, Location(str(folder)), f"They may end in: {' '.join(suffixes)}")

    def read(sample: str) -> Array:
        file = InputFile(str(by_stem[Path(sample).with_suffix("")]))
        array = open_array(file) if file.suffix == ".npy" else _read_mask(file, spec)
        return next(truth_from_array(array, 1, spec)(1))

    return lambda step: (
        np.concatenate(list(map(read, files[first : first + step])))
        for first in range(0, len(files), step)
    )


def _read_mask(file: InputFile, spec: TruthSpec) -> LazyArray:
    """Return an image's grey levels or palette indexes, which are the classes."""
    from microtwin.tools.inputs.images import read_image, resize_image

    image, shape = read_image(file), spec.task.truth_shape
    pixels = np.atleast_3d(np.asarray(image))
    if spec.options.resize in ("stretch", "crop") and len(shape) == 2:
        pixels = resize_image(image, shape[1], shape[0], spec.options.resize, "nearest")
    if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
        raise file.error("is in colour", "Save the classes as grey levels or in a palette")
    if pixels.shape[:2] != shape or spec.options.resize == "letterbox":
        message = f"is {list(pixels.shape[:2])} pixels, but the model's masks are {list(shape)}"
        raise file.error(message, "Pass --resize stretch or --resize crop")
    return held_array(file.path, pixels[..., 0])
