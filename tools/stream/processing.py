"""All the work on one recording, as a thread or a Dask worker does it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from microtwin.schema import Array, InputError, Location, Tensor, UsageError
from microtwin.tools.common.batches import Stacks
from microtwin.tools.common.feeding import Feed, Feeder
from microtwin.tools.common.workers import WorkerModels
from microtwin.tools.inputs.conversion import convert, describe_clipping, first_quantized
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.stream.events import Curve, Smoother, Triggers
from microtwin.tools.stream.pipeline import Hop, StreamPipeline
from microtwin.tools.stream.recordings import RecordingFile, open_recording
from microtwin.tools.stream.report import Event, StreamedRecording
from microtwin.tools.stream.scoring import Scoring
from microtwin.tools.stream.truth import Occurrence, Scorecard

_LEAST_USUAL_HOP = 64
"""A hop of fewer samples of sound was more likely meant as milliseconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamJob:
    """All that is the same for every recording."""

    models: WorkerModels
    """The model, then any front end."""
    feeds: tuple[Feed, ...]
    options: InputOptions
    hop: Hop | None
    stride: int | None
    resets: bool
    scoring: Scoring
    smooth: int
    thresholds: Sequence[float]
    """The one for events, then those of the sweep."""
    refractory: float
    tolerance: float
    keep_outputs: bool
    threads: int | None


class RecordingTask(NamedTuple):
    source: RecordingFile
    truth: Sequence[Occurrence]
    progress: Callable[[float], object] | None = None
    """It is called with the share that is done."""


class RecordingResult(NamedTuple):
    recording: StreamedRecording
    events: list[Event]
    counts: Array
    """For each threshold, the hits, the false accepts and the runs at it or above."""
    windows: str
    notes: list[str]
    warnings: list[str]
    columns: tuple[str, ...]


def process_recording(job: StreamJob, task: RecordingTask) -> RecordingResult:
    main, *front = job.models.interpreters()
    model, front_end = Feeder(main, job.feeds), Feeder(front[0]) if front else None
    path, watched, first = str(task.source), job.scoring.watched, front_end or model
    recording, where = open_recording(task.source, first.inputs[0], job.options), Location(path)
    pipeline = StreamPipeline(model, front_end, recording, where, job.hop, job.stride, job.resets)
    if front_end and recording.is_sound and isinstance(job.hop, int) and job.hop < _LEAST_USUAL_HOP:
        exact = f"{float(1000 * job.hop / recording.rate):g}ms"
        fix = f"Write --hop {job.hop}ms, or --hop {exact} for {job.hop} samples"
        raise UsageError(f"--hop {job.hop} is very short as a number of samples", fix=fix)
    smoother, curve = Smoother(job.smooth), Curve(len(watched))
    triggers = Triggers(job.thresholds, len(watched), job.refractory)
    cards = [Scorecard(task.truth, job.tolerance) for _ in job.thresholds]
    columns = [Tensor(0, "", shape, "float64") for shape in ((), (len(watched),))]
    kept, row = (
        Stacks([*columns, *main.outputs]),
        replace(first.inputs[0], shape=(recording.width,)),
    )
    events, notes, runs, rows, clipped = [], dict[str, None](), 0, 0, 0

    names: tuple[str, ...] = ()

    def blocks() -> Iterator[Array]:
        nonlocal rows, clipped, names
        for samples in recording.blocks:
            converted = convert(samples, row, job.options, first.interpreter.model)
            yield converted.stored
            names = samples.columns
            notes.update(dict.fromkeys(converted.notes))
            rows, clipped = rows + len(converted.stored), clipped + converted.clipped
            if task.progress:
                task.progress(rows / max(recording.rows, rows, 1))

    for ends, inputs, outputs in pipeline.run(blocks(), job.threads):
        times = ends * float(recording.rate.denominator) / recording.rate.numerator
        scores = job.scoring.scores(model, inputs, outputs)
        runs += len(times)
        if job.keep_outputs:
            kept.add([times, scores, *outputs])
        times, scores = smoother.push(times, scores)
        curve.push(times, scores)
        for level, run, column in triggers.push(times, scores):
            cards[level].add(time := float(times[run]), column)
            if not level:
                events.append(Event(time, watched[column], float(scores[run, column]), path))

    seconds, warnings = float(rows / recording.rate), []
    if late := [x.start for x in task.truth if x.start > seconds + job.tolerance]:
        message = f"lasts {seconds:g} s, but the truth has an event at {late[0]:g} s"
        raise InputError(message, where, "Give the times in seconds from its start")
    if clipped:
        quantized = first_quantized(row, first.interpreter.model)
        warnings.append(describe_clipping(clipped, rows * row.size, quantized))
    if pipeline.clipped:
        clipping = describe_clipping(pipeline.clipped, pipeline.features, model.inputs[0])
        warnings.append(f"of the front end's features, {clipping}")
    if runs < job.smooth:
        needs = f"{job.smooth} runs to smooth" if runs else "one window"
        warnings.append(f"is too short for {needs}, so it can have no event")
    warnings = [f"{path}: {text}" for text in warnings]
    if pipeline.repeats_rows:
        warnings.append(
            "the model keeps state, but --hop or --stride keeps its windows from following each "
            "other end to end. If each stands alone, pass --reset"
        )
    stacks = kept.arrays(runs if job.keep_outputs else 0)
    result = StreamedRecording(path, seconds, runs, curve.rows, stacks[0], stacks[2:], stacks[1])
    counts = np.column_stack([[(c.hits, c.false_accepts) for c in cards], triggers.runs_above])
    return RecordingResult(
        result, events, counts, pipeline.describe(), list(notes), warnings, names
    )
