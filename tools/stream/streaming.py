"""From a model and recordings to events."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from math import isfinite
from numbers import Integral
from typing import Any

import numpy as np

from microtwin.devices import DeviceSource
from microtwin.interpreter import Interpreter, TargetChoice, load_plugin
from microtwin.schema import (
    DEFAULT_LIMITS,
    InputError,
    Limits,
    Location,
    ModelSource,
    UsageError,
    load_model,
    names_wrong_arguments,
)
from microtwin.tools.common.classes import Labels
from microtwin.tools.common.feeding import Feeder, Feeds
from microtwin.tools.common.on_device import Outcome, arithmetic_for, on_device
from microtwin.tools.common.workers import map_in_order
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.stream.durations import parse_hop, parse_seconds
from microtwin.tools.stream.listening import Heard, Job, Task, listen
from microtwin.tools.stream.manifest import ESPHOME_FEATURES, Manifest, read_manifest
from microtwin.tools.stream.pipeline import require_one_input
from microtwin.tools.stream.recordings import Recordings, Source, list_recordings
from microtwin.tools.stream.report import OperatingPoint, StreamReport
from microtwin.tools.stream.scoring import Scoring, choose_scoring
from microtwin.tools.stream.truth import Occurrence, TruthSource, read_truth

Progress = Callable[[int, int], object]

_MOST_RUNS = 1_000_000
_PROBABILITIES = (*(step / 10 for step in range(1, 10)), 0.95, 0.97, 0.99)
_MULTIPLES = (0.25, 0.5, 0.75, 0.9, 1.1, 1.25, 1.5, 2, 4)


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
    for plugin in plugins:
        load_plugin(plugin)
    manifest = read_manifest(model)
    defaults = manifest or Manifest(model)
    smooth = defaults.smooth if smooth is None else smooth
    threshold = float(defaults.threshold if threshold is None else threshold)
    hop = defaults.hop if hop is None else hop
    for name, count in (("smooth", smooth), ("stride", 1 if stride is None else stride)):
        if not isinstance(count, Integral) or not 1 <= count <= _MOST_RUNS:
            raise UsageError(
                f"{name} is {count!r}, but must be a whole number from 1 to {_MOST_RUNS:,}"
            )

    settings: dict[str, Any] = {"arithmetic": arithmetic_for(device, arithmetic), "limits": limits}
    loaded = load_model(defaults.model, limits=limits)
    front = None if front_end is None else load_model(front_end, limits=limits)
    probes = [
        Feeder(Interpreter(one, target="fallback", **settings), its_feeds)
        for one, its_feeds in ((loaded, feeds), (front, ()))
        if one
    ]
    for feeder in probes:
        require_one_input(feeder)
    wanted = [part.strip() for part in watch.split(",")] if isinstance(watch, str) else watch
    scoring = choose_scoring(probes[0], score, labels, list(map(str, wanted)), defaults.wake_word)
    sources = list_recordings(recordings)
    occurrences = read_truth(() if truth is None else truth, list(map(str, sources)), scoring)
    levels = [] if truth is None else _sweep(threshold, scoring, sweep)
    if sweep is not None and truth is None:
        raise UsageError("--sweep needs --truth or --no-events")
    if not all(map(isfinite, (threshold, *levels))):
        raise UsageError("a threshold must be finite")
    job = Job(
        key=secrets.token_hex(8),
        model=loaded,
        front_end=front,
        settings=settings | {"target": target},
        plugins=plugins,
        feeds=probes[0].feeds,
        options=options,
        hop=None if hop is None else parse_hop(hop),
        stride=stride,
        resets=reset,
        scoring=scoring,
        smooth=int(smooth),
        thresholds=[threshold, *(level for level in levels if level != threshold)],
        refractory=float(
            parse_seconds("--refractory", defaults.refractory if refractory is None else refractory)
        ),
        tolerance=float(parse_seconds("--tolerance", tolerance)),
        keep_outputs=keep_outputs,
        threads=None if workers == 1 and not scheduler else 1,
    )
    heard = list(_listen_to_all(job, sources, occurrences, workers, scheduler, progress))
    if not any(one.recording.runs for one in heard):
        message = f"is too short for one run of the model, which takes {heard[0].windows}"
        raise InputError(message, Location(str(sources[0])))

    points = [] if truth is None else _operating_points(job, heard, sum(map(len, occurrences)))
    notes = [note for one in heard for note in one.notes]
    features = "the recording itself"
    if front:
        features = f"the front end model {front.source or 'given as bytes'}"
        notes += [ESPHOME_FEATURES] if manifest else []
    verdicts = [on_device(feeder.interpreter.graph, device) for feeder in probes]
    return StreamReport(
        events=tuple(event for one in heard for event in one.events),
        seconds=sum(one.recording.seconds for one in heard),
        runs=sum(one.recording.runs for one in heard),
        watched=scoring.watched,
        highest=_highest(heard, scoring),
        scores_from=scoring.describe(),
        threshold=threshold,
        smooth=smooth,
        refractory=job.refractory,
        features=features,
        windows=heard[0].windows,
        at_threshold=points[0] if points else None,
        sweep=tuple(sorted(points, key=lambda point: point.threshold)),
        recordings=tuple(one.recording for one in heard),
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(text for one in heard for text in one.warnings)),
        on_device=min(verdicts, key=lambda x: (list(Outcome).index(x.outcome), not x.warning)),
    )


def _sweep(threshold: float, scoring: Scoring, chosen: Iterable[float] | None) -> list[float]:
    if chosen is not None:
        return list(dict.fromkeys(map(float, chosen)))
    if 0 <= threshold <= 1 and not scoring.reconstructs:
        return list(_PROBABILITIES)
    return [threshold * multiple for multiple in _MULTIPLES]


def _listen_to_all(
    job: Job,
    sources: Sequence[Source],
    truth: Sequence[Sequence[Occurrence]],
    workers: int,
    scheduler: str | None,
    progress: Progress | None,
) -> Iterator[Heard]:
    sizes = [source.size for source in sources]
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
        Task(source.held(), truth[number])
        if scheduler
        else Task(source, truth[number], partial(advance, number))
        for number, source in enumerate(sources)
    )
    try:
        for number, heard in enumerate(map_in_order(listen, job, tasks, workers, scheduler)):
            advance(number, 1)
            yield heard
    finally:
        ended.set()


def _highest(heard: Sequence[Heard], scoring: Scoring) -> dict[str, float]:
    scores = np.concatenate([one.recording.curve[:, 1:] for one in heard])
    return (
        dict(zip(scoring.watched, np.fmax.reduce(scores).tolist(), strict=True))
        if len(scores)
        else {}
    )


def _operating_points(job: Job, heard: Sequence[Heard], expected: int) -> list[OperatingPoint]:
    hours = sum(one.recording.seconds for one in heard) / 3600
    runs = sum(max(one.recording.runs - job.smooth + 1, 0) for one in heard) or 1
    points = []
    for level, threshold in enumerate(job.thresholds):
        hits = sum(int(one.hits[level]) for one in heard)
        wrong = sum(int(one.false_accepts[level]) for one in heard)
        misses = expected - hits
        miss_rate = misses / expected if expected else None
        above = sum(int(one.runs_above[level]) for one in heard) / runs
        points.append(
            OperatingPoint(threshold, hits, misses, miss_rate, wrong, wrong / hours, above)
        )
    return points
