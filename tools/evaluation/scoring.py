"""What a worker does with a shard, on a thread or on a cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, InputError, Tensor, UsageError
from microtwin.tools.common.running import same_encoding
from microtwin.tools.common.workers import once_per_thread
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, Metric
from microtwin.tools.evaluation.readable import convert_shard
from microtwin.tools.evaluation.shards import Shard
from microtwin.tools.evaluation.sums import UNKNOWN, Sums
from microtwin.tools.evaluation.task import Score, Task, find_task
from microtwin.tools.inputs import InputOptions, dequantize
from microtwin.tools.inputs.conversion import Converted, convert, describe_coarseness
from microtwin.tools.inputs.quantization import first_quantized
from microtwin.tools.inputs.samples import Samples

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
    metrics: Sequence[Metric]
    score: Score
    output: int | None
    threshold: float | None


@dataclass(slots=True)
class Scored:
    """Of a shard, or of all so far."""

    sums: list[Sums]
    """For each model."""
    samples: int = 0
    choices: int = 0
    agreeing: int = 0
    largest_difference: float = 0.0
    clipped: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    """Like the notes, with the number of samples that each is about."""
    unreadable: list[str] = field(default_factory=list)

    def add(self, other: "Scored") -> None:
        for ours, theirs in zip(self.sums, other.sums, strict=True):
            ours.add(theirs)
        self.samples += other.samples
        self.choices += other.choices
        self.agreeing += other.agreeing
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.clipped += other.clipped
        self.notes += other.notes
        self.warnings += other.warnings
        self.unreadable += other.unreadable


def _models(job: Job) -> list[tuple[Interpreter, Task]]:
    interpreters = [Interpreter(model, **job.settings) for model in job.models]
    return [(x, find_task(x, job.metrics, job.score, job.output)) for x in interpreters]


def score_shard(job: Job, shard: Shard) -> Scored:
    models = once_per_thread(job.key, job.plugins, lambda: _models(job))
    (first, task), tensors = models[0], models[0][0].inputs
    has_windows = task.kind == "reconstruction"
    found = convert_shard(
        shard, first.model, tensors, job.options, skips=job.skip_unreadable, has_windows=has_windows
    )
    scored = Scored([Sums() for _ in models], len(found.places), unreadable=found.faults)
    if not found.groups:
        return scored
    for parts in found.groups:
        samples = len(found.places) // len(found.groups)
        scored.clipped += sum(part.clipped for part in parts)
        scored.notes.update({note: samples for part in parts for note in part.notes})
        coarse = (tensor for tensor, part in zip(tensors, parts, strict=True) if part.is_coarse)
        scored.warnings.update(
            {describe_coarseness(first_quantized(t, first.model)): samples for t in coarse}
        )
    by_input = list(zip(*found.groups, strict=True))
    truth = None if shard.truth is None else shard.truth[found.places]
    all_scores, all_choices = [], []
    for (interpreter, task), sums in zip(models, scored.sums, strict=True):
        stacks = list(map(_stack, by_input, tensors, interpreter.inputs))
        scores = _real_outputs(interpreter, task, stacks)
        if has_windows:
            scores = _reconstruction_errors(scores, by_input[0], bool(shard.files), sums)
        if task.classes:
            scores = _by_class(scores, task)
            all_choices.append(_classify(scores, truth, task, job, sums))
        elif truth is not None:
            sums.add_errors(scores - truth)
        all_scores.append(scores)
    if chosen := [choices for choices in all_choices if choices is not None]:
        scored.choices, scored.agreeing = chosen[0].size, int(np.sum(chosen[0] == chosen[-1]))
    if len(models) > 1:
        scored.largest_difference = float(np.abs(all_scores[0] - all_scores[1]).max())
    return scored


def _stack(parts: Sequence[Converted], read_for: Tensor, tensor: Tensor) -> Array:
    """A second model gets the real values that the first one's stand for."""
    if same_encoding(read_for, tensor):
        return np.concatenate([part.stored for part in parts]).reshape(-1, *tensor.shape)
    real = np.concatenate([part.real for part in parts]).reshape(-1, *tensor.shape)
    return convert(Samples("the second model's input", real), tensor, _REAL).stored


def _real_outputs(interpreter: Interpreter, task: Task, stacks: Sequence[Array]) -> Array:
    """A flat row for each sample. A stateful model starts each from a reset."""

    def from_reset(*sample: Array) -> Array:
        interpreter.reset()
        return interpreter.run(*sample)[task.position]

    if interpreter.is_stateful:
        stored = np.stack(list(map(from_reset, *stacks)))
    else:
        stored = interpreter.run_batch(*stacks, workers=1)[task.position]
    real = dequantize(stored, task.output).astype(np.float64).reshape(len(stored), -1)
    if np.isnan(real).any():
        fix = "Check the inputs' scale; microtwin diff finds the layer"
        raise InputError("the model gives NaN for a sample, which no metric can count", fix=fix)
    return real


def _reconstruction_errors(
    outputs: Array, inputs: Sequence[Converted], are_files: bool, sums: Sums
) -> Array:
    """The mean squared error of each sample, or of all the windows in each file."""
    errors = outputs - np.concatenate([part.real for part in inputs]).reshape(outputs.shape)
    sums.add_errors(errors)
    means = np.square(errors).mean(axis=1, keepdims=True)
    ends = np.cumsum([len(part.real) for part in inputs])[:-1]
    return np.array([part.mean(axis=0) for part in np.split(means, ends)]) if are_files else means


def _by_class(outputs: Array, task: Task) -> Array:
    """A row of scores for each sample or pixel. A single score is that of the second class."""
    if task.is_index:
        return np.asarray(outputs.reshape(-1, 1) == np.arange(task.classes), float)
    if task.has_one_score or task.kind == "reconstruction":
        return np.stack([1 - outputs.reshape(-1), outputs.reshape(-1)], axis=1)
    if task.channels_first:
        outputs = outputs.reshape(len(outputs), task.classes, -1).swapaxes(1, 2)
    return outputs.reshape(-1, task.classes)


def _classify(scores: Array, truth: Array | None, task: Task, job: Job, sums: Sums) -> Array | None:
    """Adds what the metrics need to the sums, and gives the chosen classes, if any are."""
    kinds = {metric.kind for metric in job.metrics}
    truth = np.full(len(scores), UNKNOWN) if truth is None else truth.reshape(-1)
    known = truth != UNKNOWN
    if kinds & {*AREAS}:
        sums.scores.append(scores[known])
        sums.truths.append(truth[known])
    if "top" in kinds:
        sums.add_ranks(truth[known], scores[known])
    if kinds & {*ERRORS} and task.kind != "reconstruction":
        sums.add_errors(scores[known, 1] - truth[known])
    if job.threshold is not None:
        chosen = (scores[:, 1] > job.threshold).astype(np.int64)
    elif task.kind == "reconstruction":
        return None
    elif task.has_one_score and (reach := np.abs(scores[:, 1] - 0.5)).max() > 1:
        if kinds <= {*AREAS, *ERRORS}:
            return None
        message = f"the model gives {scores[reach.argmax(), 1]:.6g}, which is no probability"
        fix = "Pass --threshold 0 for a logit, or --metric mae for a value to predict"
        raise UsageError(message, fix=fix)
    else:
        chosen = scores.argmax(axis=1)
    sums.add_choices(truth, chosen)
    return np.asarray(chosen)
