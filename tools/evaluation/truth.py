"""Each sample's truth as the task needs it: a class, a mask or values."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, InputError, Location
from microtwin.tools.evaluation.classes import BOOLEANS, Classes
from microtwin.tools.evaluation.sums import UNKNOWN
from microtwin.tools.evaluation.task import Task
from microtwin.tools.inputs.arrays import AnyArray, HeldArray
from microtwin.tools.inputs.delimited import parse_numbers
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import is_quantized
from microtwin.tools.inputs.samples import count_samples
from microtwin.tools.io.files import PathLike

Answers = Callable[[int], Iterator[Array]]
"""Gives the truth from the start, so many samples at a time."""
TruthOrder = Literal["auto", "ids", "rows"]

_ROWS_AT_ONCE = 4096
_WHITE = 255


@dataclass(slots=True)
class Question:
    """What truth is wanted, and what the user has said about where it is."""

    task: Task
    classes: Classes
    options: InputOptions
    truth: PathLike | ArrayLike | None = None
    column: str | int | None = None
    order: TruthOrder = "auto"
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return prod(self.task.truth_shape)


def answers_of(array: AnyArray, count: int, question: Question) -> Answers:
    task, where = question.task, Location(array.source)

    def has(*shape: int) -> bool:
        if prod(shape) == 1:  # As a row or as a column.
            return prod(array.shape) == count == max(array.shape, default=1)
        return count_samples(array.shape, replace(task.output, shape=shape)) == count

    if task.kind == "values" and has(*task.truth_shape):
        if is_quantized(task.output) and array.dtype == task.output.dtype:
            message = f"holds {array.dtype}, as the output stores, and may not be real values"
            raise InputError(message, where, "Save the real values as floats")
        return lambda step: (_numbers(rows, where) for rows in array.pieces(count, step))
    is_plain = has(*task.truth_shape)
    if task.kind == "values" or not (is_plain or has(*task.truth_shape, task.classes)):
        raise _misfit(array, count, task)

    def pieces(step: int) -> Iterator[Array]:
        for rows in array.pieces(count, step):
            yield rows if is_plain else _hot(_numbers(rows, where), task.classes, where)

    if task.kind == "masks":
        return lambda step: (mask_classes(rows, task.classes, where) for rows in pieces(step))
    found = np.concatenate(list(pieces(_ROWS_AT_ONCE)))
    if is_plain:
        distinct, places = np.unique(
            found.astype(str) if found.dtype == object else found, return_inverse=True
        )
        found = question.classes.indices(_texts(distinct, where), where)[places]
    return held_answers(found)


def held_answers(found: Array) -> Answers:
    return lambda step: HeldArray("", found).pieces(len(found), step)


def mask_classes(masks: Array, classes: int, where: Location) -> Array:
    """White is the class 1 of a mask in black and white. Elsewhere 255 leaves a pixel out."""
    masks = _numbers(masks, where)
    is_white = (masks == _WHITE) & (classes <= _WHITE)
    if (odd := ~is_white & ((masks < 0) | (masks >= classes) | (masks % 1 != 0))).any():
        message = f"has a pixel of {masks[odd][0]:g}, but the classes are 0 to {classes - 1}"
        raise InputError(message, where, "If they are values to predict, pass --metric mae")
    is_two_tone = (classes == 2) & ~(masks == 1).any(axis=1, keepdims=True)
    return np.where(is_white, np.where(is_two_tone, 1, UNKNOWN), masks).astype(np.int32)


def _hot(rows: Array, classes: int, where: Location) -> Array:
    scores = rows.reshape(len(rows), -1, classes)
    top = scores.max(axis=2, keepdims=True)
    if (unclear := (scores == top).sum(axis=2) > 1).any():
        row = scores[unclear][0]
        message = f"has the one-hot row {row[:20].tolist()}, which marks no single class"
        raise InputError(message, where, "For several labels or none, pass --metric mae")
    return np.asarray(scores.argmax(axis=2))


def _texts(values: Array, where: Location) -> list[str]:
    texts = values.reshape(-1)
    if texts.dtype.kind == "S":
        texts = np.strings.decode(texts, errors="replace")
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


def _misfit(array: AnyArray, count: int, task: Task) -> InputError:
    needed, fix = "a class or a one-hot row", "If they are values to predict, pass --metric mae"
    if task.kind == "values":
        needed = f"{task.output.size:,} values"
        fix = "For classes pass --metric accuracy, or --score reconstruction for an autoencoder"
    elif task.kind == "masks":
        needed = f"a mask of {list(task.truth_shape)}"
        fix = "For an autoencoder, pass --score reconstruction"
    message = f"is {list(array.shape)}, but {count:,} samples need {needed} each"
    return InputError(message, Location(array.source), fix if array.shape[:1] == (count,) else None)
