"""One recording's whole work, as a thread or a Dask worker does it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, InputError, Location, Model, Tensor
from microtwin.tools.common.feeding import Feed, Feeder
from microtwin.tools.common.pieces import Stacks
from microtwin.tools.common.workers import once_per_thread
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.conversion import describe_clipping
from microtwin.tools.stream.durations import Hop
from microtwin.tools.stream.events import Curve, Smoother, Triggers
from microtwin.tools.stream.pipeline import Pipeline
from microtwin.tools.stream.recordings import Source, open_recording
from microtwin.tools.stream.report import Event, StreamedRecording
from microtwin.tools.stream.scoring import Scoring
from microtwin.tools.stream.truth import Occurrence, Scorecard

_LEAST_USUAL_HOP = 64
"""In samples of sound. A smaller number was more likely meant as milliseconds."""


@dataclass(frozen=True, slots=True)
class Job:
    key: str
    model: Model
    front_end: Model | None
    settings: dict[str, Any]
    plugins: Sequence[str]
    feeds: tuple[Feed, ...]
    options: InputOptions
    hop: Hop | None
    stride: int | None
    resets: bool
    scoring: Scoring
    smooth: int
    thresholds: Sequence[float]
    """The first is the one for events."""
    refractory: float
    tolerance: float
    keep_outputs: bool
    threads: int | None


@dataclass(frozen=True, slots=True)
class Task:
    source: Source
    truth: Sequence[Occurrence]
    progress: Callable[[float], object] | None = None
    """Hears the share that is done."""


@dataclass(slots=True)
class Heard:
    recording: StreamedRecording
    events: list[Event]
    hits: Array
    false_accepts: Array
    runs_above: Array
    """These three are by threshold."""
    windows: str
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _models(job: Job) -> tuple[Feeder, Feeder | None]:
    front_end = Feeder(Interpreter(job.front_end, **job.settings)) if job.front_end else None
    return Feeder(Interpreter(job.model, **job.settings), job.feeds), front_end


def listen(job: Job, task: Task) -> Heard:
    with ExitStack() as files:
        return _listen(job, task, files)


def _listen(job: Job, task: Task, files: ExitStack) -> Heard:
    model, front_end = once_per_thread(job.key, job.plugins, lambda: _models(job))
    path, watched = str(task.source), job.scoring.watched
    tensor, where = (front_end or model).inputs[0], Location(path)
    recording = open_recording(task.source, tensor, job.options, files)
    pipeline = Pipeline(model, front_end, recording, where, job.hop, job.stride, job.resets)
    smoother, curve = Smoother(job.smooth), Curve(len(watched))
    triggers = Triggers(job.thresholds, len(watched), job.refractory)
    scorecard = Scorecard(task.truth, len(job.thresholds), job.tolerance)
    columns = [Tensor(0, "", shape, "float64") for shape in ((), (len(watched),))]
    kept = Stacks([*columns, *model.interpreter.outputs])
    events, runs, rows = [], 0, 0

    def counted() -> Iterator[Array]:
        nonlocal rows
        for block in recording.blocks(tensor, job.options):
            yield block
            rows += len(block)
            if task.progress:
                task.progress(rows / max(recording.rows, rows, 1))

    for ends, inputs, outputs in pipeline.run(counted(), job.threads):
        times = ends * pipeline.rate.denominator / pipeline.rate.numerator
        scores = job.scoring.scores(model, inputs, outputs)
        runs += len(times)
        if job.keep_outputs:
            kept.add([times, scores, *outputs])
        times, scores = smoother.push(times, scores)
        curve.push(times, scores)
        for level, run, column in triggers.push(times, scores):
            scorecard.add(level, times[run], column)
            if not level:
                events.append(
                    Event(float(times[run]), watched[column], float(scores[run, column]), path)
                )

    seconds = float(rows / pipeline.rate)
    if late := [x.start for x in task.truth if x.start > seconds + job.tolerance]:
        message = f"lasts {seconds:g} s, but the truth has an event at {late[0]:g} s"
        raise InputError(message, where, "Give the times in seconds from its start")
    stacks = kept.arrays(runs if job.keep_outputs else 0)
    result = StreamedRecording(path, seconds, runs, curve.rows, stacks[0], stacks[2:], stacks[1])
    heard = Heard(
        result,
        events,
        scorecard.hit.sum(axis=1),
        scorecard.false_accepts,
        triggers.runs_above,
        pipeline.describe(),
    )
    heard.notes += (*recording.notes, *pipeline.notes)
    heard.warnings += (f"{path}: {text}" for text in recording.warnings)
    heard.warnings += _doubts(job, path, pipeline, runs, recording.is_sound)
    return heard


def _doubts(job: Job, path: str, pipeline: Pipeline, runs: int, is_sound: bool) -> Iterator[str]:
    if runs < job.smooth:
        needs = f"{job.smooth} runs to smooth" if runs else "one window"
        yield f"{path}: is too short for {needs}, so it can have no event"
    if is_sound and pipeline.front and isinstance(job.hop, int) and job.hop < _LEAST_USUAL_HOP:
        yield f"--hop {job.hop} counts samples. For milliseconds, write --hop {job.hop}ms"
    if pipeline.clipped:
        clipping = describe_clipping(
            pipeline.clipped, pipeline.features, pipeline.main.framing.tensor
        )
        yield f"{path}: of the front end's features, {clipping}"
    if pipeline.repeats_rows:
        yield (
            "the model keeps state, but its windows do not follow each other end to end. "
            "If each stands alone, pass --reset"
        )
