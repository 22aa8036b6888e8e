"""How far an inexact repair moves a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, ExecutionError, Tensor, squeezed
from microtwin.tools.common.comparison import real_error
from microtwin.tools.inputs import dequantize


@dataclass(frozen=True, slots=True)
class OutputError:
    """One output of the repaired model against the original's, in real units."""

    name: str
    largest: float
    rms: float
    magnitude: float
    """The original's largest."""
    steps: int | None
    """The largest error in the stored integers; None for floats."""
    same_class: float | None
    """For a row of scores: the share of runs in which the same one is highest."""


def measure_errors(
    old: Interpreter, new: Interpreter, runs: Sequence[Sequence[Array]]
) -> tuple[tuple[OutputError, ...], int]:
    """And how many of the runs the original could compute."""
    before, after = [], []
    for inputs in runs:
        try:
            before.append(old.run(*inputs))
        except ExecutionError:  # Such as a random index that is out of range.
            old.reset()
            new.reset()
            continue
        pairs = zip(inputs, new.inputs, strict=True)  # A repair may have narrowed int64 inputs.
        after.append(new.run(*(np.asarray(values, tensor.dtype) for values, tensor in pairs)))
    errors = tuple(
        _error(tensor, *(np.stack([run[position].ravel() for run in r]) for r in (before, after)))
        for position, tensor in enumerate(old.outputs)
        if tensor.size and before
    )
    return errors, len(before)


def _error(tensor: Tensor, expected: Array, found: Array) -> OutputError:
    reals, others = (np.asarray(dequantize(s, tensor), np.float64) for s in (expected, found))
    error, is_row = real_error(reals, others), len(squeezed(tensor.shape)) == 1
    steps = None if tensor.dtype.kind == "f" else np.abs(expected.astype(np.int64) - found).max()
    return OutputError(
        name=tensor.signature_name or tensor.name,
        largest=float(error.max()),
        rms=float(np.sqrt(np.square(error).mean())),
        magnitude=float(np.abs(reals[np.isfinite(reals)]).max(initial=0)),
        steps=None if steps is None else int(steps),
        same_class=float((expected.argmax(1) == found.argmax(1)).mean()) if is_row else None,
    )
