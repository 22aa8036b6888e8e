"""All the work on one recording, as a thread or a Dask worker does it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from microtwin.schema import Array, Tensor
from microtwin.tools.common.batches import Stacks
from microtwin.tools.common.feeding import Feed, Feeder
from microtwin.tools.common.workers import WorkerModels
from microtwin.tools.inputs.conversion import FileConverter, describe_clipping
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.io.sources import InputFile
from microtwin.tools.stream.events import Curve, Triggers
from microtwin.tools.stream.pipeline import Stepping, StreamPipeline, WindowCutter
from microtwin.tools.stream.recordings import open_recording
from microtwin.tools.stream.report import Event, StreamedRecording
from microtwin.tools.stream.scoring import Scoring
from microtwin.tools.stream.truth import Occurrence, Scorecard


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamJob:
    """All that is the same for every recording."""

    models: WorkerModels
    """The model, then any front end."""
    feeds: tuple[Feed, ...]
    options: InputOptions
    stepping: Stepping
    scoring: Scoring
    smooth: int
    thresholds: Sequence[float]
    """The threshold for events, then those of the sweep."""
    refractory: float
    tolerance: float
    keep_outputs: bool
    threads: int | None


class RecordingTask(NamedTuple):
    file: InputFile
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
    path, watched, first = str(task.file), job.scoring.watched, front_end or model
    recording = open_recording(task.file, first.inputs[0], job.options)
    pipeline = StreamPipeline(model, front_end, recording, job.stepping)
    smoother, curve = WindowCutter(job.smooth, 1), Curve(len(watched))
    triggers = Triggers(job.thresholds, len(watched), job.refractory)
    cards = [Scorecard(task.truth, job.tolerance) for _ in job.thresholds]
    times_and_scores = (Tensor(0, "", shape, "float64") for shape in ((), (len(watched),)))
    kept, events, runs = Stacks([*times_and_scores, *main.outputs]), [], 0
    converter = FileConverter(recording.row, job.options, first.interpreter.model)
    blocks = recording.read(converter, task.progress)
    for ends, inputs, outputs in pipeline.run(blocks, job.threads):
        times = ends * float(recording.rate.denominator) / recording.rate.numerator
        scores = job.scoring.scores(model, inputs, outputs)
        runs += len(times)
        if job.keep_outputs:
            kept.add([times, scores, *outputs])
        scores = smoother.push(scores).mean(axis=-1)  # The first needs `smooth` runs.
        times = times[len(times) - len(scores) :]
        curve.push(times, scores)
        for level, run, column in triggers.push(times, scores):
            cards[level].add(time := float(times[run]), column)
            if not level:
                events.append(Event(time, watched[column], float(scores[run, column]), path))

    seconds, warnings = float(recording.rows_read / recording.rate), list(converter.warnings())
    if late := [x.start for x in task.truth if x.start > seconds + job.tolerance]:
        message = f"lasts {seconds:g} s, but the truth has an event at {late[0]:g} s"
        raise task.file.error(message, "Give the times in seconds from its start")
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
    windows, notes = pipeline.describe(), list(recording.notes)
    return RecordingResult(result, events, counts, windows, notes, warnings, recording.columns)
