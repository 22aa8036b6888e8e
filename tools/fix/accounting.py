"""What each repair costs in arena and flash, and how far the inexact ones move the outputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from microtwin import schema
from microtwin.devices import Device, measure_arena
from microtwin.interpreter import Graph, Interpreter
from microtwin.passes.repair import Fidelity, Stage
from microtwin.schema import Array, ExecutionError, Location, Model, ModelError, Tensor
from microtwin.static_alloc import plan_greedy
from microtwin.tools.common.batches import Runs
from microtwin.tools.common.comparison import real_error
from microtwin.tools.inputs import dequantize

_RANDOM_RUNS = 16


@dataclass(frozen=True, slots=True)
class AppliedRepair:
    """One kind of repair, wherever it was made."""

    name: str
    """A stable identifier."""
    description: str
    fidelity: Fidelity
    """Whether it is exact, corrected or inexact."""
    operators: tuple[Location, ...]
    """The operators of the original that it changed."""
    arena_bytes: int | None
    """What it adds to the arena's minimum. None if the model cannot be planned."""
    flash_bytes: int


def account_for(stages: Sequence[Stage], device: Device) -> tuple[AppliedRepair, ...]:
    """Return each kind of repair once, with its places and costs over all rounds."""
    rounds = defaultdict(list)
    for repair in _each_round(stages, device):
        rounds[repair.name].append(repair)
    return tuple(map(_summed, rounds.values()))


def _summed(repairs: Sequence[AppliedRepair]) -> AppliedRepair:
    arenas = [repair.arena_bytes for repair in repairs if repair.arena_bytes is not None]
    return replace(
        repairs[0],
        operators=tuple(dict.fromkeys(where for repair in repairs for where in repair.operators)),
        arena_bytes=sum(arenas) if len(arenas) == len(repairs) else None,
        flash_bytes=sum(repair.flash_bytes for repair in repairs),
    )


def _each_round(stages: Sequence[Stage], device: Device) -> Iterator[AppliedRepair]:
    original = stages[0].total.model
    arena = arena_of(stages[0].graph, device)
    # Writing alone shrinks a file, which no repair should be credited with.
    size = len(schema.write_model(original)) if len(stages) > 1 else 0
    for earlier, stage in pairwise(stages):
        *others, last = {change.name: change for change in stage.step.changes}.values()
        # A round stores the shapes before its own repair, and may list that first.
        stored = [(c, Graph(earlier.graph.model, limits=stage.graph.limits)) for c in others]
        for change, graph in (*stored, (last, stage.graph)):
            places = (c.location for c in stage.step.changes if c.name == change.name)
            before, arena = arena, arena_of(graph, device)
            smaller, size = size, len(graph.model.data) if change is last else size
            yield AppliedRepair(
                change.name,
                change.description,
                stage.fidelity if change is last else Fidelity.EXACT,
                tuple(_operator(original, earlier.total.trace(where)) for where in places),
                None if before is None or arena is None else arena - before,
                size - smaller,
            )


def _operator(model: Model, where: Location) -> Location:
    return in_original(model, where if where.operator is None else replace(where, tensor=None))


def in_original(model: Model, where: Location) -> Location:
    """Return the location with the original model's names for its indices."""
    if where.subgraph is None:
        return replace(where, file=model.source)
    subgraph = model.subgraphs[where.subgraph]
    operator = None if where.operator is None else subgraph.operators[where.operator]
    tensor = None if where.tensor is None else subgraph.tensors[where.tensor]
    return model.locate(where.subgraph, operator, tensor)


def arena_of(graph: Graph, device: Device) -> int | None:
    try:
        return measure_arena(graph, device).minimum
    except ModelError:
        return None


@dataclass(frozen=True, slots=True)
class OutputError:
    """One output of the repaired model against the original's, in real units."""

    name: str
    largest: float
    rms: float
    magnitude: float
    """The largest magnitude in the original's output."""
    steps: int | None
    """The largest error in the stored integers; None for floats."""
    same_class: float | None
    """For a row of scores: the share of runs in which the same one is highest."""


def measure_errors(
    stages: Sequence[Stage], given: Iterable[Any] | None
) -> tuple[tuple[OutputError, ...], int]:
    """Return each output's error, and how many of the runs the original could compute."""
    first = next(stage for stage in stages if stage.is_supported).graph
    old, new = _interpreter(first), _interpreter(stages[-1].graph)
    before, after = [], []
    for inputs in Runs(given or (), 0 if given else _RANDOM_RUNS).each(old.inputs, old.model):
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


def _interpreter(graph: Graph) -> Interpreter:
    return Interpreter(
        graph.stored_model,
        arithmetic=graph.arithmetic.name,
        planner=plan_greedy,
        limits=graph.limits,
        expected_runs=_RANDOM_RUNS,
    )


def _error(tensor: Tensor, expected: Array, found: Array) -> OutputError:
    reals, others = (np.asarray(dequantize(s, tensor), np.float64) for s in (expected, found))
    error, is_row = real_error(reals, others), len(schema.squeezed(tensor.shape)) == 1
    steps = None if tensor.dtype.kind == "f" else np.abs(expected.astype(np.int64) - found).max()
    return OutputError(
        name=tensor.signature_name or tensor.name,
        largest=float(error.max()),
        rms=float(np.sqrt(np.square(error).mean())),
        magnitude=float(np.abs(reals[np.isfinite(reals)]).max(initial=0)),
        steps=None if steps is None else int(steps),
        same_class=float((expected.argmax(1) == found.argmax(1)).mean()) if is_row else None,
    )
