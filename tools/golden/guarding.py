"""What the pytest fixture does: record a golden on request, and otherwise check against it."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from microtwin.devices import DeviceSource
from microtwin.interpreter import Interpreter
from microtwin.schema import Array, MicrotwinError, load_model
from microtwin.tools.common.batches import Runs
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Tolerance
from microtwin.tools.common.feeding import Feeder, Feeds, find_feeds
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.golden.checking import check_golden, given_inputs
from microtwin.tools.golden.recording import portable_target, record_golden
from microtwin.tools.golden.storage import Golden, load_golden, save_golden
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.io.files import is_path, refuse_overwrite

_HOW_TO_UPDATE = "If that is intended, run pytest --microtwin-update"
_DEFAULT_RUNS = 4


def guard_model(
    model: Subject,
    path: Path,
    inputs: Any,
    folder: Path,
    *,
    update: bool,
    layers: bool = True,
    device: DeviceSource = None,
    feeds: Feeds | None = None,
    reset_every: int | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    steps: int = DEFAULT_TOLERANCE.steps,
    rtol: float = DEFAULT_TOLERANCE.rtol,
    atol: float = DEFAULT_TOLERANCE.atol,
    max_arena_growth: int | None = None,
) -> str | None:
    """Return why the test fails, if it does. What it leaves out comes from the stored golden."""
    if not (update or path.exists()):
        return f"the golden {path} is missing. Record it with pytest --microtwin-update"
    given: list[Any] = [inputs] if is_path(inputs) else [] if inputs is None else list(inputs)
    given = [folder / item if is_path(item) else item for item in given]
    device = folder / device if is_path(device) and (folder / device).is_file() else device
    try:
        old = load_golden(path) if path.exists() and not (update and given) else None
        arithmetic = Setup.of(device).arithmetic or (old.arithmetic if old else "tflm")
        if not isinstance(model, Interpreter):
            model = load_model(folder / model if is_path(model) else model)
            target, expected = portable_target(model), old.runs if old else len(given)
            model = Interpreter(model, target=target, arithmetic=arithmetic, expected_runs=expected)
        if update:
            refuse_overwrite(path, [model.model.source, *filter(is_path, given)])
            sizes = [tensor.size for tensor in model.inputs]
            if old and [layer.tensor.size for layer in old._outline.inputs] == sizes:
                feeds = old.feeds if feeds is None else feeds
                given, reset_every = _runs(old, Feeder(model, feeds)), reset_every or _period(old)
            new = record_golden(
                model,
                given,
                random=0 if given else _DEFAULT_RUNS,
                layers=layers,
                reset_every=reset_every,
                feeds=feeds or (),
                options=options,
                device=device,
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            save_golden(new, path)
            _warn(new.on_device)
            return None
        assert old is not None
        tolerance = Tolerance(steps, rtol, atol)
        report = check_golden(
            model, old, tolerance=tolerance, max_arena_growth=max_arena_growth, device=device
        )
        _warn(report.on_device)
        if not report.passed:
            return f"{path}\n{report}\n{_HOW_TO_UPDATE}"
        changed = next(_changes(old, model, given, options, feeds, reset_every), None)
    except MicrotwinError as error:
        return str(error)
    return changed and f"{path} was recorded with other {changed}. {_HOW_TO_UPDATE}"


def _warn(result: OnDevice | None) -> None:
    if result and result.warning:
        warnings.warn(result.warning, stacklevel=4)


def _changes(
    old: Golden,
    model: Interpreter,
    given: Sequence[Any],
    options: InputOptions,
    feeds: Feeds | None,
    reset_every: int | None,
) -> Iterator[str]:
    """Yield what the test asks for and the golden lacks."""
    if feeds is not None and find_feeds(feeds, model) != old.feeds:
        yield "feeds"
    feeder = Feeder(model, old.feeds)
    period = _period(old) or old.runs
    if reset_every and feeder.is_stateful and min(reset_every, old.runs) != period:
        yield "resets"
    if given:
        runs = Runs(given, options=options).each(feeder.inputs, model.model)
        recorded = [[array.tobytes() for array in run] for run in _runs(old, feeder)]
        if [[array.tobytes() for array in run] for run in runs] != recorded:
            yield "inputs"


def _period(golden: Golden) -> int | None:
    return int(golden.resets[1:].argmax()) + 1 if golden.resets[1:].any() else None


def _runs(golden: Golden, feeder: Feeder) -> list[list[Array]]:
    return [given_inputs(golden, run, feeder) for run in range(golden.runs)]
