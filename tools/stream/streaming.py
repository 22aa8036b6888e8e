"""From a model and recordings to events."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from math import isfinite
from numbers import Integral
from pathlib import Path

import numpy as np

from microtwin.devices import DeviceSource
from microtwin.interpreter import TargetChoice
from microtwin.schema import DEFAULT_LIMITS, Limits, ModelSource, UsageError, names_wrong_arguments
from microtwin.tools.common.feeding import Feeder, Feeds
from microtwin.tools.common.on_device import Outcome, on_device
from microtwin.tools.common.setup import Setup
from microtwin.tools.common.workers import WorkerModels, map_in_order
from microtwin.tools.inputs.labels import Labels
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, InputOptions
from microtwin.tools.inputs.samples import refuse_reordered
from microtwin.tools.io.files import is_path
from microtwin.tools.io.sources import InputFile
from microtwin.tools.io.times import parse_duration
from microtwin.tools.stream.pipeline import Stepping, require_one_input
from microtwin.tools.stream.processing import (
    RecordingResult,
    RecordingTask,
    StreamJob,
    process_recording,
)
from microtwin.tools.stream.recordings import Recordings, list_recordings
from microtwin.tools.stream.report import OperatingPoint, StreamReport
from microtwin.tools.stream.scoring import choose_scoring
from microtwin.tools.stream.truth import Occurrence, TruthSource, read_truth

Progress = Callable[[int, int], object]

_MOST_RUNS = 1_000_000
_PROBABILITIES = (*(step / 10 for step in range(1, 10)), 0.95, 0.97, 0.99)
_MULTIPLES = (0.25, 0.5, 0.75, 0.9, 1.1, 1.25, 1.5, 2, 4)
_ESPHOME_REFRACTORY_FRAMES = 100
_ESPHOME_FEATURES = (
    "ESPHome computes its features with TFLM's microfrontend library and not with a front end "
    "model, so its scores can differ from these"
)


@names_wrong_arguments
def stream_recordings(
    model: ModelSource,
    recordings: Recordings,
    *,
    front_end: ModelSource | None = None,
    hop: str | int | None = None,
    stride: int | None = None,
    feeds: Feeds = (),
    reset: bool = False,
    score: str | None = None,
    labels: Labels | None = None,
    watch: str | Iterable[str | int] = (),
    smooth: int | None = None,
    threshold: float | None = None,
    refractory: str | float | None = None,
    truth: TruthSource | None = None,
    tolerance: str | float = 1.0,
    sweep: Iterable[float] | None = None,
    keep_outputs: bool = False,
    options: InputOptions = DEFAULT_OPTIONS,
    device: DeviceSource = None,
    arithmetic: str | None = None,
    target: TargetChoice = None,
    workers: int = 1,
    scheduler: str | None = None,
    plugins: Sequence[str] = (),
    progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> StreamReport:
    """Run a model along recordings, as firmware would, and find where its scores rise.

    A recording is a file, a folder of them, or an array with a row for each moment.
    `model` may be a microWakeWord manifest, whose settings are then the defaults. `hop` is a time
    such as "20ms", or a number of samples. `truth=()` says that the recordings hold no event.
    `progress(done, total)` counts the recordings' bytes.
    """
    setup, wake_word = Setup.of(device, arithmetic, target, plugins, limits), None
    if is_path(model) and Path(model).suffix.lower() == ".json":
        from microtwin.tools.io.manifest import read_manifest  # pydantic is slow to load.

        manifest = read_manifest(Path(model))
        model, wake_word, settings = manifest.model, manifest.wake_word, manifest.micro
        hop = f"{settings.feature_step_size}ms" if hop is None else hop
        smooth = settings.sliding_window_size if smooth is None else smooth
        threshold = settings.probability_cutoff if threshold is None else threshold
        if refractory is None:
            refractory = settings.feature_step_size * _ESPHOME_REFRACTORY_FRAMES / 1000
    for name, count in (("smooth", smooth), ("stride", stride)):
        if count is not None and not (isinstance(count, Integral) and 1 <= count <= _MOST_RUNS):
            raise UsageError(f"invalid {name} {count!r}", fix=f"Give 1 to {_MOST_RUNS:,}")
    if sweep is not None and truth is None:
        raise UsageError("--sweep needs --truth or --no-events")
    rows_or_time = None
    if hop is not None:
        rows_or_time = int(hop) if str(hop).isdecimal() else parse_duration("--hop", str(hop))
        if not rows_or_time:
            raise UsageError("--hop must be more than 0")

    models = list(map(setup.load, [model] if front_end is None else [model, front_end]))
    interpreters = (setup.interpreter(loaded, target="fallback") for loaded in models)
    probes = list(map(Feeder, interpreters, (feeds, ())))
    for feeder in probes:
        require_one_input(feeder)
    wanted = [part.strip() for part in watch.split(",")] if isinstance(watch, str) else watch
    scoring = choose_scoring(probes[0], score, labels, list(map(str, wanted)), wake_word)
    threshold = scoring.usual_threshold(probes[0]) if threshold is None else float(threshold)
    sources = list_recordings(recordings, [truth, labels, models[0].source, *setup.files])
    occurrences = [list[Occurrence]() for _ in sources]
    if truth is not None:
        occurrences = read_truth(truth, list(map(str, sources)), scoring)
    if sweep is None and truth is not None:
        is_probability = 0 < threshold <= 1 and not scoring.reconstructs
        sweep = _PROBABILITIES if is_probability else [threshold * m for m in _MULTIPLES]
    thresholds = list(dict.fromkeys([threshold, *map(float, () if sweep is None else sweep)]))
    if not all(map(isfinite, thresholds)):
        raise UsageError("a threshold must be finite")
    job = StreamJob(
        models=WorkerModels(models, setup),
        feeds=probes[0].feeds,
        options=options,
        stepping=Stepping(rows_or_time, stride, reset),
        scoring=scoring,
        smooth=int(smooth or 1),
        thresholds=thresholds,
        refractory=float(parse_duration("--refractory", 1 if refractory is None else refractory)),
        tolerance=float(parse_duration("--tolerance", tolerance)),
        keep_outputs=keep_outputs,
        threads=None if workers == 1 and not scheduler else 1,
    )
    results = list(_process_all(job, sources, occurrences, workers, scheduler, progress))
    refuse_reordered({result.columns: result.recording.path for result in results})
    streamed = tuple(result.recording for result in results)
    if not any(recording.runs for recording in streamed):
        message = f"is too short for one run of the model, which takes {results[0].windows}"
        raise sources[0].error(message)

    points = [] if truth is None else _operating_points(job, results, sum(map(len, occurrences)))
    notes, features = [note for result in results for note in result.notes], "the recording itself"
    if front_end is not None:
        features = f"the front end model {models[1].source or 'given as bytes'}"
        notes += [_ESPHOME_FEATURES] if wake_word else []
    curves = np.concatenate([recording.curve[:, 1:] for recording in streamed])
    peaks = np.fmax.reduce(curves).tolist() if len(curves) else []
    verdicts = [on_device(feeder.interpreter.graph, setup.device) for feeder in probes]
    return StreamReport(
        events=tuple(event for result in results for event in result.events),
        seconds=sum(recording.seconds for recording in streamed),
        runs=sum(recording.runs for recording in streamed),
        watched=scoring.watched,
        highest=dict(zip(scoring.watched, peaks, strict=False)),
        scores_from=scoring.describe(),
        threshold=threshold,
        smooth=job.smooth,
        refractory=job.refractory,
        features=features,
        windows=results[0].windows,
        at_threshold=points[0] if points else None,
        sweep=tuple(sorted(points, key=lambda point: point.threshold)),
        recordings=streamed,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(text for result in results for text in result.warnings)),
        on_device=min(verdicts, key=lambda x: (list(Outcome).index(x.outcome), not x.warning)),
    )


def _process_all(
    job: StreamJob,
    sources: Sequence[InputFile],
    truth: Sequence[Sequence[Occurrence]],
    workers: int,
    scheduler: str | None,
    progress: Progress | None,
) -> Iterator[RecordingResult]:
    sizes = [source.size() for source in sources]
    shares, total, done = [0] * len(sources), sum(sizes), 0
    turn, ended = threading.Lock(), threading.Event()

    def advance(number: int, share: float) -> None:
        nonlocal done
        if ended.is_set():  # By Ctrl-C or another recording's fault.
            raise CancelledError
        with turn:
            before, shares[number] = shares[number], int(share * sizes[number])
            done += shares[number] - before
            if progress:
                progress(done, total)

    tasks = (
        RecordingTask(source.in_memory(), truth[number])
        if scheduler
        else RecordingTask(source, truth[number], partial(advance, number))
        for number, source in enumerate(sources)
    )
    try:
        results = map_in_order(partial(process_recording, job), tasks, workers, scheduler)
        for number, result in enumerate(results):
            advance(number, 1)
            yield result
    finally:
        ended.set()


def _operating_points(
    job: StreamJob, results: Sequence[RecordingResult], expected: int
) -> list[OperatingPoint]:
    hours = sum(result.recording.seconds for result in results) / 3600
    runs = sum(max(result.recording.runs - job.smooth + 1, 0) for result in results) or 1
    counts, points = np.sum([result.counts for result in results], axis=0).tolist(), []
    for threshold, (hits, wrong, above) in zip(job.thresholds, counts, strict=True):
        misses = expected - hits
        rate = misses / expected if expected else None
        figures = hits, misses, rate, wrong, wrong / hours, above / runs
        points.append(OperatingPoint(threshold, *figures))
    return points
