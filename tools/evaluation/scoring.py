"""What a worker does with a shard, on a thread or on a cluster."""

import io
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter, load_plugin
from microtwin.schema import InputError, Location, Op, Tensor, UsageError
from microtwin.schema.tensor import Array
from microtwin.tools.evaluation.shards import SampleFile, Shard
from microtwin.tools.golden.running import same_encoding
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.arrays import read_one_array
from microtwin.tools.inputs.conversion import Converted, convert
from microtwin.tools.inputs.reading import CLIPS, PICTURES, read_media
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.scores import class_count, class_scores

_REAL = InputOptions(values="real")


@dataclass(frozen=True, slots=True)
class Job:
    """All that is the same for every shard."""

    key: str
    models: Sequence[bytes]
    settings: Mapping[str, Any]
    """Of each Interpreter."""
    plugins: Sequence[str]
    options: InputOptions
    skip_unreadable: bool


@dataclass(slots=True)
class Scored:
    truth: Array | None
    predictions: list[Array] = field(default_factory=list)
    """For each model, the class of each sample that could be read."""
    largest_difference: float = 0.0
    clipped: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


class Classifier:
    """Reads classes off the first output that is a vector of scores, or an ARG_MAX."""

    def __init__(self, interpreter: Interpreter) -> None:
        interpreter.prepare()
        self.interpreter, main = interpreter, interpreter.model.main
        searched = {op.outputs[0]: op.inputs[0] for op in main.operators if op.opcode == Op.ARG_MAX}
        for position, output in enumerate(interpreter.outputs):
            self._is_class = output.index in searched and output.size == 1
            scores = main.tensors[searched[output.index]] if self._is_class else output
            if count := class_count(scores):
                self.classes, self._position, self._output = count, position, output
                return
        found = ", ".join(tensor.describe() for tensor in interpreter.outputs)
        message = f"gives {found or 'nothing'}, but eval needs a score for each class"
        raise UsageError(message, Location(interpreter.model.source), "Use microtwin run or diff")

    def scores(self, stacks: Sequence[Array]) -> Array:
        """A stateful model starts each sample from a reset."""
        if self.interpreter.is_stateful:
            found = np.stack([self._from_reset(sample) for sample in zip(*stacks, strict=True)])
        else:
            found = self.interpreter.run_batch(*stacks, workers=1)[self._position]
        if self._is_class:
            return np.asarray(found.reshape(-1, 1) == np.arange(self.classes), float)
        return class_scores(found, self._output)

    def _from_reset(self, sample: Sequence[Array]) -> Array:
        self.interpreter.reset()
        return self.interpreter.run(*sample)[self._position]


_kept = threading.local()


def _classifiers(job: Job) -> list[Classifier]:
    if getattr(_kept, "key", None) != job.key:
        for plugin in job.plugins:
            load_plugin(plugin)
        _kept.classifiers = [Classifier(Interpreter(model, **job.settings)) for model in job.models]
        _kept.key = job.key
    return list(_kept.classifiers)


def score_shard(job: Job, shard: Shard) -> Scored:
    classifiers, scored = _classifiers(job), Scored(shard.truth)
    tensors = classifiers[0].interpreter.inputs
    samples = _convert_shard(job, shard, tensors, scored)
    for parts in samples:
        scored.clipped += sum(part.clipped for part in parts)
        notes = dict.fromkeys(note for part in parts for note in part.notes)
        scored.notes.update(dict.fromkeys(notes, len(parts[0].stored)))
    if not samples:
        return scored
    by_input = list(zip(*samples, strict=True))
    scores = [
        classifier.scores(list(map(_stack, by_input, tensors, classifier.interpreter.inputs)))
        for classifier in classifiers
    ]
    scored.predictions = [found.argmax(axis=1) for found in scores]
    scored.largest_difference = float(np.nan_to_num(np.abs(scores[0] - scores[-1])).max())
    return scored


def _stack(parts: Sequence[Converted], read_for: Tensor, tensor: Tensor) -> Array:
    """A second model gets the real values that the first one's stand for."""
    if same_encoding(read_for, tensor):
        return np.concatenate([part.stored for part in parts]).reshape(-1, *tensor.shape)
    real = np.concatenate([part.real for part in parts]).reshape(-1, *tensor.shape)
    return convert(Samples("the second model's input", real), tensor, _REAL).stored


def _convert_shard(
    job: Job, shard: Shard, tensors: Sequence[Tensor], scored: Scored
) -> list[list[Converted]]:
    """Groups of samples, each with a part for every input."""

    def converted(arrays: Sequence[Samples]) -> list[Converted]:
        return [convert(*pair, job.options) for pair in zip(arrays, tensors, strict=True)]

    if shard.arrays:
        try:
            return [converted(shard.arrays)]
        except InputError:
            if not job.skip_unreadable:
                raise
    groups, readable = [], []
    for index in range(len(shard.files or shard.arrays[0].values)):
        try:
            if shard.files:
                groups.append(converted([_decode(shard.files[index], tensors[0], job.options)]))
            else:
                groups.append(converted([_one_of(samples, index) for samples in shard.arrays]))
            readable.append(index)
        except InputError as error:
            if not job.skip_unreadable:
                raise
            scored.unreadable.append(str(error))
    scored.truth = None if shard.truth is None else shard.truth[readable]
    return groups


def _one_of(samples: Samples, index: int) -> Samples:
    first = (samples.first or 0) + index
    return replace(samples, values=samples.values[index : index + 1], first=first)


def _decode(file: SampleFile, tensor: Tensor, options: InputOptions) -> Samples:
    if isinstance(file.content, InputError):
        raise file.content
    if file.path.lower().endswith((*PICTURES, *CLIPS)):
        return read_media(io.BytesIO(file.content), Path(file.path), tensor, options)
    return read_one_array(file.content, Path(file.path), tensor, options)
