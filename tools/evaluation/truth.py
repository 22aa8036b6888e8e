"""Each sample's ground truth as the task needs it: a class, a mask or values."""

import sys
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, InputError, Location, is_quantized
from microtwin.tools.evaluation.metrics import UNKNOWN
from microtwin.tools.evaluation.task import Task
from microtwin.tools.inputs.labels import BOOLEANS, Classes
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import count_samples
from microtwin.tools.io.arrays import LazyArray, held_array
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.tables import parse_numbers

TruthBatches = Callable[[int], Iterator[Array]]
"""It takes a batch's length, and yields the ground truth as a flat row for each sample."""
TruthOrder = Literal["auto", "ids", "rows"]
TruthAs = Literal["auto", "numbers", "names"]
Mask255 = Literal["auto", "class", "void"]
Unlabeled = Literal["error", "background"]


@dataclass(slots=True)
class TruthSpec:
    """What ground truth the task needs, and what the user has said about it."""

    task: Task
    classes: Classes
    options: InputOptions
    source: PathLike | ArrayLike | None = None
    column: str | int | None = None
    order: TruthOrder = "auto"
    numbers_as: TruthAs = "auto"
    mask_255: Mask255 = "auto"
    unlabeled: Unlabeled = "error"
    is_alphabetical: bool = False
    """Whether the classes are the ground truth's own names, sorted as Keras sorts folders."""
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return prod(self.task.truth_shape)

    def class_indices(self, texts: list[str], where: Location) -> Array:
        """Return the class that each text means."""
        if self.is_alphabetical:
            texts = [unicodedata.normalize("NFC", text) for text in texts]
            names, count = sorted(set(texts)), self.classes.count
            if len(names) != count:
                message = f"names {len(names):,} classes, but the model has {count:,}"
                raise InputError(message, where, "List them all in a file for --labels")
            self.classes, self.numbers_as = Classes(count, names), "names"
        return self.classes.indices(texts, self.numbers_as, where)


def truth_from_array(array: LazyArray, count: int, spec: TruthSpec) -> TruthBatches:
    task, where = spec.task, Location(array.source)

    def has(*shape: int) -> bool:
        if prod(shape) == 1:  # As a row or as a column.
            return prod(array.shape) == count == max(array.shape, default=1)
        return count_samples(array.shape, shape) == count

    is_plain = has(*task.truth_shape)
    if not is_plain and (task.kind == "values" or not has(*task.truth_shape, task.classes)):
        raise _misfit(array, count, task)
    if task.kind == "values":
        if is_quantized(task.output) and array.dtype == task.output.dtype:
            message = f"holds {array.dtype}, as the output stores, and may not be real values"
            raise InputError(message, where, "Save the real values as floats")
        return lambda step: (_numbers(rows, where) for rows in array.batches(count, step))

    def batches(step: int) -> Iterator[Array]:
        for rows in array.batches(count, step):
            rows = rows if is_plain else _from_one_hot(_numbers(rows, where), task.classes, where)
            yield _mask(rows, task.classes, where) if task.kind == "masks" else rows

    if task.kind == "masks":
        return batches
    found = np.concatenate(list(batches((1 << 20) // task.classes + 1)))
    if is_plain:
        found = found.astype(str) if found.dtype == object else found
        distinct, places = np.unique(found, return_inverse=True)
        found = spec.class_indices(_texts(distinct, where), where)[places]
    return held_truth(found)


def held_truth(rows: Array) -> TruthBatches:
    return lambda step: held_array("", rows).batches(len(rows), step)


def resolve_255(masks: TruthBatches, spec: TruthSpec) -> TruthBatches:
    """Return the masks with 255 as class 1 or as void, decided once for the whole set."""
    meaning = "void" if spec.classes.count > 2 else spec.mask_255
    if meaning == "auto":
        kinds = {(1 in mask, 255 in mask) for batch in masks(16) for mask in batch}
        meaning = "void" if (True, True) in kinds else "class"
        if meaning == "class" and kinds >= {(True, False), (False, True)}:
            message = "some masks hold 1 and others 255, which may be class 1 or void"
            raise InputError(message, fix="Pass --mask-255 class or --mask-255 void")
    value = 255 if spec.classes.count > 255 else UNKNOWN if meaning == "void" else 1
    return lambda step: (np.where(batch == 255, value, batch) for batch in masks(step))


def _mask(rows: Array, classes: int, where: Location) -> Array:
    pixels = _numbers(rows, where)
    if (odd := (pixels != 255) & ((pixels < 0) | (pixels >= classes) | (pixels % 1 != 0))).any():
        message = f"has a pixel of {pixels[odd][0]:g}, but the classes are 0 to {classes - 1}"
        raise InputError(message, where, "If they are values to predict, pass --metric mae")
    return pixels.astype(np.int32)


def _from_one_hot(rows: Array, classes: int, where: Location) -> Array:
    scores = rows.reshape(len(rows), -1, classes)
    if (unclear := (scores == scores.max(axis=2, keepdims=True)).sum(axis=2) > 1).any():
        row = scores[unclear][0][:20].tolist()
        message = f"has the one-hot row {row}, which marks no single class"
        raise InputError(message, where, "For several labels or none, pass --metric mae")
    return np.asarray(scores.argmax(axis=2))


def _texts(values: Array, where: Location) -> list[str]:
    texts = values.reshape(-1)
    texts = np.strings.decode(texts, errors="replace") if texts.dtype.kind == "S" else texts
    texts = texts.astype(str)
    if np.frombuffer(texts.tobytes(), texts.dtype.byteorder + "u4").max(initial=0) > sys.maxunicode:
        raise InputError("holds damaged text", where)
    return [text.strip() for text in texts.tolist()]


def _numbers(rows: Array, where: Location) -> Array:
    if rows.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            numbers = rows.astype(np.float64)
    else:
        numbers = parse_numbers([str(BOOLEANS.get(t.lower(), t)) for t in _texts(rows, where)])
    if (odd := ~np.isfinite(numbers.reshape(-1))).any():
        message = f"has {_texts(rows, where)[odd.argmax()]!r} where a number must be"
        raise InputError(message, where, "If they are classes, pass --metric accuracy")
    return numbers.reshape(rows.shape)


def _misfit(array: LazyArray, count: int, task: Task) -> InputError:
    needed, fix = "a class or a one-hot row", "If they are values to predict, pass --metric mae"
    if task.kind == "values":
        needed = f"{task.output.size:,} values"
        fix = "For classes pass --metric accuracy, or --score reconstruction for an autoencoder"
    elif task.kind == "masks":
        needed = f"a mask of {list(task.truth_shape)}"
        fix = "For an autoencoder, pass --score reconstruction"
    message = f"is {list(array.shape)}, but {count:,} samples need {needed} each"
    return InputError(message, Location(array.source), fix if array.shape[:1] == (count,) else None)
