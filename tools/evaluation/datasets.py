"""Opening a dataset of any kind, with its truth."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import InputError, Location, Tensor, UsageError, split_choice
from microtwin.tools.evaluation.folders import open_folder
from microtwin.tools.evaluation.labelled_tables import labelled_stack
from microtwin.tools.evaluation.shards import MOST_SAMPLES, Dataset, Shard
from microtwin.tools.evaluation.truth import Answers, Question, answers_of
from microtwin.tools.evaluation.truth_tables import truth_in_order
from microtwin.tools.inputs.array_names import input_names, truth_name
from microtwin.tools.inputs.arrays import AnyArray, HeldArray, array_names, array_stack, open_array
from microtwin.tools.inputs.kinds import kind_of
from microtwin.tools.inputs.reading import common_count, file_stacks, piece_length
from microtwin.tools.inputs.samples import Stack
from microtwin.tools.inputs.sources import InputFile, rereadable, text_lines
from microtwin.tools.inputs.text_table import open_table
from microtwin.tools.io.files import PathLike

Data = PathLike | ArrayLike | Mapping[str, ArrayLike]


def open_dataset(
    data: Data, tensors: Sequence[Tensor], question: Question, labels: object
) -> Dataset:
    length, source = piece_length(tensors, MOST_SAMPLES), describe_data(data)
    path, member = split_choice(data) if isinstance(data, str | os.PathLike) else (None, None)
    kind = (
        None if path is None else "folder" if path.is_dir() else kind_of(file := rereadable(path))
    )
    if not tensors or (len(tensors) > 1 and (kind not in (None, "npz") or member)):
        message = f"the model takes {len(tensors)} inputs, which only a .npz can hold"
        raise InputError(message, Location(source))
    if question.column is not None and kind != "table" and question.truth is None:
        raise UsageError("is no table, so it has no column of classes", Location(source))
    if path and kind == "folder":
        beside = [x for x in (question.truth, labels) if isinstance(x, str | os.PathLike)]
        return open_folder(path, question, length, beside)
    answers, ids, name = None, None, None
    if kind == "table":
        table = open_table(file, question.options.header)
        stack, answers, ids = labelled_stack(table, tensors[0], question)
        stacks = [stack]
    elif kind in ("npz", None):
        arrays = _held_arrays(data, tensors) if kind is None else _members(file)
        name, stacks, answers = _named_stacks(
            arrays, member, tensors, question, str(path or source)
        )
    else:
        stacks = file_stacks(file, member, tensors, question.options)
    count = common_count([stack.count for stack in stacks], source)
    if question.truth is not None:
        answers = _given_truth(question, count, name, ids)

    def shards() -> Iterator[Shard]:
        truths = answers(length) if answers else None
        for arrays in zip(*(stack.pieces(length) for stack in stacks), strict=True):
            yield Shard(next(truths) if truths else None, arrays)

    return Dataset(count, shards(), answers is not None)


def describe_data(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _named_stacks(
    arrays: Mapping[str, Callable[[], AnyArray]],
    chosen: str | None,
    tensors: Sequence[Tensor],
    question: Question,
    source: str,
) -> tuple[str, list[Stack], Answers | None]:
    """The first input's name, the samples, and the truth that lies beside them."""
    if chosen is not None and chosen not in arrays:
        raise InputError(f"has no array {chosen!r}, only {list(arrays)}", Location(source))
    names = [chosen] if chosen else input_names(list(arrays), tensors, source)
    pairs = zip(names, tensors, strict=True)
    stacks = [array_stack(arrays[name](), tensor, question.options) for name, tensor in pairs]
    others = [name for name in arrays if name not in names[1:]]
    if question.truth is not None or not (truth := truth_name(others, names[0], source)):
        return names[0], stacks, None
    question.notes.append(f"the samples are {', '.join(names)}, and their truth is {truth}")
    return names[0], stacks, answers_of(arrays[truth](), stacks[0].count, question)


def _members(file: InputFile) -> dict[str, Callable[[], AnyArray]]:
    return {name: partial(open_array, file, name) for name in array_names(file)}


def _held_arrays(data: Any, tensors: Sequence[Tensor]) -> dict[str, Callable[[], AnyArray]]:
    """A stack, a stack for each input, or stacks by name as in a .npz."""
    if not isinstance(data, Mapping):
        stacks = data if len(tensors) > 1 and isinstance(data, Sequence) else [data]
        data = {f"input_{position}": stack for position, stack in enumerate(stacks)}
    return {name: partial(_held, f"the data's {name}", data[name]) for name in map(str, data)}


def _held(source: str, values: ArrayLike) -> HeldArray:
    try:
        return HeldArray(source, np.asarray(values))
    except ValueError as error:
        raise InputError(f"is no array: {error}", Location(source)) from None


def _given_truth(
    question: Question, count: int, input_name: str | None, ids: Sequence[str] | None
) -> Answers:
    assert question.truth is not None
    if not isinstance(question.truth, str | os.PathLike):
        return answers_of(_held("the truth", question.truth), count, question)
    path, member = split_choice(question.truth)
    file = rereadable(path)
    if path.suffix.lower() == ".json":
        try:
            listed = json.loads("".join(text_lines(file)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"is no JSON: {error}", Location(str(path))) from None
        return answers_of(_held(str(path), listed), count, question)
    kind = kind_of(file) if path.suffix.lower() in (".npy", ".npz", "") else "table"
    if kind not in ("npy", "npz"):
        return truth_in_order(file, count, question, ids)
    if kind == "npz" and member is None:
        names = array_names(file)
        member = names[0] if len(names) == 1 else truth_name(names, input_name, str(path))
        if member is None:
            fix = f"Choose one as --truth {path}:NAME"
            raise InputError(f"holds the arrays {names}", Location(str(path)), fix)
    return answers_of(open_array(file, member), count, question)
