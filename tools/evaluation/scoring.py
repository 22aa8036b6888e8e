"""What a worker does with a shard, on a thread or on a cluster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, InputError, Model, Tensor, UsageError, dequantize
from microtwin.tools.common.encoding import same_encoding
from microtwin.tools.common.workers import WorkerModels
from microtwin.tools.detection.detector import Detector
from microtwin.tools.detection.metrics import ImageBoxes
from microtwin.tools.evaluation.datasets import Shard
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, UNKNOWN, MetricSums, are_probabilities
from microtwin.tools.evaluation.task import Task
from microtwin.tools.inputs.conversion import Converted, convert
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.reading import open_samples
from microtwin.tools.inputs.samples import ImageRegion, Samples, refuse_reordered
from microtwin.tools.inputs.scores import with_both_classes
from microtwin.tools.io.sources import InputFile


@dataclass(frozen=True, slots=True)
class EvaluationJob:
    """All that is the same for every shard."""

    models: WorkerModels
    tasks: Sequence[Task]
    options: InputOptions
    skip_unreadable: bool
    metric_kinds: set[str]


@dataclass(slots=True)
class Scored:
    """The results of a shard, or of all shards so far."""

    sums: list[MetricSums]
    """One for each model."""
    counts: Counter[str] = field(default_factory=Counter)
    """The samples, the clipped values, the choices of a class, and the agreeing ones among them."""
    largest_difference: float = 0.0
    notes: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    """Each note and warning has the number of samples that it is about."""
    unreadable: list[str] = field(default_factory=list)
    orders: dict[tuple[str, ...], str] = field(default_factory=dict)
    """A table for each order of columns."""

    def add(self, other: "Scored") -> None:
        for ours, theirs in zip(self.sums, other.sums, strict=True):
            ours.add(theirs)
        self.counts += other.counts
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.notes += other.notes
        self.warnings += other.warnings
        self.unreadable += other.unreadable
        self.orders = other.orders | self.orders
        refuse_reordered(self.orders)


def score_shard(job: EvaluationJob, shard: Shard) -> Scored:
    interpreters, scored = job.models.interpreters(), Scored([MetricSums() for _ in job.tasks])
    tensors = interpreters[0].inputs
    groups, places = _convert_shard(job, shard, interpreters[0].model, tensors, scored)
    if not groups:
        return scored
    samples = len(places) // len(groups)
    for part in (part for parts in groups for part in parts):
        scored.counts["clipped"] += part.clipped
        scored.notes.update(dict.fromkeys(part.notes, samples))
        scored.warnings.update({part.coarseness: samples} if part.coarseness else {})
    by_input, all_scores, choices = list(zip(*groups, strict=True)), [], []
    truth = None if shard.truth is None else shard.truth[places]
    for interpreter, task, sums in zip(interpreters, job.tasks, scored.sums, strict=True):
        stacks = list(map(_stack, by_input, tensors, interpreter.inputs))
        outputs = _real_outputs(interpreter, task, stacks)
        if task.detector and truth is not None:
            sums.images += _detect(task.detector, outputs, by_input[0], truth[:, 0])
            continue
        scores = outputs[task.position].reshape(len(stacks[0]), -1)
        if task.kind == "reconstruction":
            scores = _reconstruction_errors(scores, by_input[0], bool(shard.files), sums)
        if task.classes:
            scores = _by_class(scores, task)
            choices.append(_classify(scores, truth, task, job.metric_kinds, sums))
        elif truth is not None:
            sums.add_errors(scores - truth)
        all_scores.append(scores)
    scored.counts["samples"] = len(places)
    if choices and choices[0] is not None and choices[-1] is not None:
        agreeing = np.count_nonzero(choices[0] == choices[-1])
        scored.counts.update(choices=len(choices[0]), agreeing=int(agreeing))
    if len(all_scores) > 1:
        scored.largest_difference = float(np.abs(all_scores[0] - all_scores[1]).max())
    return scored


def _convert_shard(
    job: EvaluationJob, shard: Shard, model: Model, tensors: Sequence[Tensor], scored: Scored
) -> tuple[list[list[Converted]], list[int]]:
    """Return groups of readable samples, with a part for each input, and the samples' places."""

    def converted(samples: Samples, tensor: Tensor) -> Converted:
        scored.orders.setdefault(samples.columns, samples.source)
        part = convert(samples, tensor, job.options, model)
        if (odd := ~np.isfinite(part.stored).reshape(len(part.stored), -1).all(axis=1)).any():
            raise samples.error("holds a value that is not finite", sample=int(odd.argmax()))
        return part

    def decoded(file: InputFile | InputError) -> Samples:
        if isinstance(file, InputError):
            raise file
        (found,) = open_samples(file, tensors, job.options)
        if found.count > 1 and job.tasks[0].kind != "reconstruction":
            fix = "For long recordings, use microtwin stream"
            raise file.error(f"holds {found.count:,} samples, not one", fix)
        return next(found.batches(found.count))

    count, groups, places = len(shard.files or shard.arrays[0].values), [], []
    try:
        if shard.arrays:
            return [list(map(converted, shard.arrays, tensors))], list(range(count))
    except InputError:
        if not job.skip_unreadable:
            raise
    for place in range(count):
        try:
            one = [samples.one(place) for samples in shard.arrays] or [decoded(shard.files[place])]
            groups.append(list(map(converted, one, tensors)))
            places.append(place)
        except InputError as error:
            if not job.skip_unreadable:
                raise
            scored.unreadable.append(str(error))
    return groups, places


def _stack(parts: Sequence[Converted], read_for: Tensor, tensor: Tensor) -> Array:
    """Return one input's stack. A second model gets the real values of the first one's."""
    if same_encoding(read_for, tensor):
        return np.concatenate([part.stored for part in parts]).reshape(-1, *tensor.shape)
    real = np.concatenate([part.real for part in parts]).reshape(-1, *tensor.shape)
    samples = Samples("the second model's input", real)
    return convert(samples, tensor, InputOptions(values="real")).stored


def _real_outputs(interpreter: Interpreter, task: Task, stacks: Sequence[Array]) -> list[Array]:
    """Return a stack for each output. A stateful model starts each sample from a reset."""

    def from_reset(*sample: Array) -> list[Array]:
        interpreter.reset()
        return interpreter.run(*sample)

    if interpreter.is_stateful:
        stored = [np.stack(runs) for runs in zip(*map(from_reset, *stacks), strict=True)]
    else:
        stored = interpreter.run_batch(*stacks, workers=1)
    for position in task.detector.positions if task.detector else [task.position]:
        stored[position] = dequantize(stored[position], interpreter.outputs[position]).astype(float)
        if np.isnan(stored[position]).any():
            fix = "Check the inputs' scale; microtwin diff finds the layer"
            raise InputError("the model gives NaN for a sample, which no metric can count", fix=fix)
    return stored


def _detect(
    detector: Detector, outputs: Sequence[Array], images: Sequence[Converted], truth: Array
) -> Iterator[ImageBoxes]:
    for run, (image, (true, in_pixels)) in enumerate(zip(images, truth, strict=True)):
        place = image.region or ImageRegion(detector.size)
        found = detector.detect([stack[run, ...] for stack in outputs], place)
        yield ImageBoxes(found, true / [*place.size * 2, 1, 1] if in_pixels else true, place.span)


def _reconstruction_errors(
    outputs: Array, inputs: Sequence[Converted], are_files: bool, sums: MetricSums
) -> Array:
    """Return the mean squared error of each sample, or of all the windows in each file."""
    errors = outputs - np.concatenate([part.real for part in inputs]).reshape(outputs.shape)
    sums.add_errors(errors)
    means = np.square(errors).mean(axis=1, keepdims=True)
    ends = np.cumsum([len(part.real) for part in inputs])[:-1]
    return np.array([part.mean(axis=0) for part in np.split(means, ends)]) if are_files else means


def _by_class(outputs: Array, task: Task) -> Array:
    """Return a row of scores for each sample or pixel. A single score is the second class's."""
    if task.is_index:
        return np.asarray(outputs.reshape(-1, 1) == np.arange(task.classes), float)
    if task.has_one_score:
        return with_both_classes(outputs.reshape(-1, 1), task.threshold or 0)
    if task.channels_first:
        outputs = outputs.reshape(len(outputs), task.classes, -1).swapaxes(1, 2)
    return outputs.reshape(-1, task.classes)


def _classify(
    scores: Array, truth: Array | None, task: Task, kinds: set[str], sums: MetricSums
) -> Array | None:
    """Add what the metrics need to the sums, and return the predicted classes, if there are any."""
    truth = np.full(len(scores), UNKNOWN) if truth is None else truth.reshape(-1)
    known = truth != UNKNOWN
    if kinds & {*AREAS}:
        sums.scores.append(scores[known])
        sums.truths.append(truth[known])
    if "top" in kinds:
        sums.add_ranks(truth[known], scores[known])
    if kinds & {*ERRORS} and task.kind != "reconstruction":
        sums.add_errors(scores[known, 1] - truth[known])
    if not task.chooses:
        return None
    if task.threshold is not None and task.may_be_logits and not are_probabilities(scores):
        message = "the model gives two logits, and the second means nothing without the first"
        raise UsageError(message, fix="Leave out --threshold: the larger one is chosen")
    chosen = scores.argmax(axis=1) if task.threshold is None else scores[:, 1] > task.threshold
    sums.add_choices(truth, chosen.astype(np.int64))
    return np.asarray(chosen)
