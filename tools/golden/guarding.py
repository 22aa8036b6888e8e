"""What the pytest fixture does: record a golden on request, and otherwise check against it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import MicrotwinError
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array
from microtwin.tools.files import refuse_overwrite
from microtwin.tools.golden.checking import check_golden
from microtwin.tools.golden.comparison import DEFAULT_TOLERANCE, Tolerance
from microtwin.tools.golden.recording import record_golden
from microtwin.tools.golden.running import Subject, convert, interpreter_for, match_runs
from microtwin.tools.golden.storage import Golden, load_golden, save_golden
from microtwin.tools.inputs import random_inputs, read_inputs

_HOW_TO_UPDATE = "If that is intended, run pytest --microtwin-update"
_DEFAULT_RUNS = 4


def guard_model(
    model: Subject,
    path: Path,
    inputs: Sequence[Any] | None,
    folder: Path,
    *,
    update: bool,
    layers: bool = True,
    steps: int = DEFAULT_TOLERANCE.steps,
    rtol: float = DEFAULT_TOLERANCE.rtol,
    atol: float = DEFAULT_TOLERANCE.atol,
    max_arena_growth: int | None = None,
) -> str | None:
    """The reason to fail, if there is one. `inputs` are files, or runs as for `record_golden`."""
    model = folder / model if isinstance(model, str | os.PathLike) else model
    files = [folder / item for item in inputs or () if isinstance(item, str | os.PathLike)]
    if not (update or path.exists()):
        return f"the golden {path} is missing. Record it with pytest --microtwin-update"
    try:
        old = load_golden(path) if path.exists() and not (update and inputs) else None
        arithmetic = old.arithmetic if old else "tflm"
        interpreter = interpreter_for(
            model, DEFAULT_LIMITS, target="fallback", arithmetic=arithmetic
        )
        runs = read_inputs(files, interpreter.inputs) if files else inputs
        if update:
            refuse_overwrite(path, [interpreter.model.source, *files])
            path.parent.mkdir(parents=True, exist_ok=True)
            _record(interpreter, path, runs, old, layers)
            return None
        assert old is not None
        tolerance = Tolerance(steps, rtol, atol)
        report = check_golden(
            interpreter, old, tolerance=tolerance, max_arena_growth=max_arena_growth
        )
        if (
            report.passed
            and runs
            and not _same(match_runs(interpreter, runs), _runs(old, interpreter))
        ):
            return f"{path} was recorded with other inputs. {_HOW_TO_UPDATE}"
    except MicrotwinError as error:
        return str(error)
    return None if report.passed else f"{path}\n{report}\n{_HOW_TO_UPDATE}"


def _record(
    interpreter: Interpreter,
    path: Path,
    runs: Sequence[Any] | None,
    old: Golden | None,
    layers: bool,
) -> None:
    """Without inputs of its own, a test keeps the old golden's, as long as they fit the model."""
    reset_every = None
    if old and [x.tensor.size for x in old._outline.inputs] == [t.size for t in interpreter.inputs]:
        runs = _runs(old, interpreter)
        reset_every = int(np.append(old.resets[1:], True).argmax()) + 1
    runs = runs or random_inputs(interpreter.inputs, _DEFAULT_RUNS)
    save_golden(record_golden(interpreter, runs, layers=layers, reset_every=reset_every), path)


def _runs(golden: Golden, interpreter: Interpreter) -> list[list[Array]]:
    ports = list(zip(golden.inputs, golden._outline.inputs, interpreter.inputs, strict=True))
    return [
        [convert(values[run, ...], old.tensor, new) for values, old, new in ports]
        for run in range(golden.runs)
    ]


def _same(a: list[list[Array]], b: list[list[Array]]) -> bool:
    return [[x.tobytes() for x in run] for run in a] == [[x.tobytes() for x in run] for run in b]
