"""Checking a model against a golden."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from microtwin.interpreter import Interpreter
from microtwin.schema import InputError, Limits, Location, Model
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array
from microtwin.tools.devices.arena import measure_arena
from microtwin.tools.golden.comparison import (
    DEFAULT_TOLERANCE,
    Difference,
    Ledger,
    Tolerance,
    compare,
    difference_at,
)
from microtwin.tools.golden.layers import Layer, Outline, match_layers
from microtwin.tools.golden.recording import ARENA_DEVICE
from microtwin.tools.golden.report import ArenaChange, GoldenReport
from microtwin.tools.golden.running import (
    Subject,
    convert,
    describe_encoding,
    graph_of,
    interpreter_for,
    outline_of,
    run_watched,
    same_encoding,
)
from microtwin.tools.golden.storage import Golden, GoldenSource, load_golden

NO_LAYERS = "the golden has no layers, so the cause may lie earlier: record it with --layers"


def check_golden(
    model: Subject,
    golden: GoldenSource,
    *,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    max_arena_growth: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> GoldenReport:
    """Replay the golden's inputs. A model runs with the golden's arithmetic, an interpreter with
    its own. The arena may grow by `max_arena_growth` bytes; by default, by any number."""
    golden = load_golden(golden, limits=limits)
    interpreter = interpreter_for(
        model, limits, arithmetic=golden.arithmetic, expected_runs=golden.runs
    )
    outline, graph = outline_of(interpreter), graph_of(interpreter)
    require_same_ports(golden, outline)
    matches = match_layers(golden._outline, outline)
    ledger = Ledger(golden.resets)
    for run in range(golden.runs):
        outputs, written = _replay(interpreter, golden, outline, run)
        for found in _differences(golden, run, outline, matches, outputs, written, tolerance):
            ledger.add(found)

    current = measure_arena(graph, ARENA_DEVICE).minimum
    growth = current - golden.arena_minimum
    fits = max_arena_growth is None or growth <= max_arena_growth
    notes = list(_notes(golden, outline, matches, ledger.first))
    if graph.arithmetic.name != golden.arithmetic:
        notes.append(f"recorded with {golden.arithmetic}, but run with {graph.arithmetic.name}")
    return GoldenReport(
        passed=ledger.first is None and fits,
        first_difference=ledger.first,
        differences=ledger.differences,
        runs=golden.runs,
        layers_compared=len(matches),
        tolerance=tolerance,
        model_changed=model_changed(golden, graph.model),
        arena=ArenaChange(golden.arena_minimum, current, growth, fits),
        notes=tuple(notes),
    )


def model_changed(golden: Golden, model: Model) -> bool:
    return hashlib.sha256(model.data).hexdigest() != golden.model_sha256


def require_same_ports(golden: Golden, outline: Outline) -> None:
    """Refuse a golden that belongs to some other model."""
    recorded, current = (
        f"({', '.join(layer.tensor.describe() for layer in side.inputs)}) "
        f"-> {len(side.outputs)} output{'s' * (len(side.outputs) != 1)}"
        for side in (golden._outline, outline)
    )
    if recorded != current:
        message = f"was recorded for {recorded}, but the model is {current}"
        raise InputError(message, Location(golden.source), "Record a golden for this model")


def _replay(
    interpreter: Interpreter, golden: Golden, outline: Outline, run: int
) -> tuple[list[Array], dict[int, Array]]:
    if golden.resets[run]:
        interpreter.reset()
    ports = zip(golden.inputs, golden._outline.inputs, outline.inputs, strict=True)
    inputs = [convert(values[run, ...], old.tensor, new.tensor) for values, old, new in ports]
    return run_watched(interpreter, inputs) if golden.layers else (interpreter.run(*inputs), {})


def _differences(
    golden: Golden,
    run: int,
    outline: Outline,
    matches: Mapping[int, Layer],
    outputs: Sequence[Array],
    written: Mapping[int, Array],
    tolerance: Tolerance,
) -> Iterator[Difference | None]:
    compared = set()
    ports = zip(golden._outline.outputs, golden.outputs, outline.outputs, outputs, strict=True)
    for old, expected, new, actual in ports:
        compared.add((old.tensor.index, new.tensor.index))
        yield compare(old.tensor, expected[run, ...], new, actual, run, tolerance)
    for number, new in matches.items():
        old, values = golden._outline.layers[number], written.get(new.tensor.index)
        if (values is not None) != (number < golden.layers_reached[run]):
            yield reach_difference(new, run, reached=values is not None)
        elif values is not None and (old.tensor.index, new.tensor.index) not in compared:
            yield compare(old.tensor, golden.layers[number][run, ...], new, values, run, tolerance)


def reach_difference(layer: Layer, run: int, reached: bool) -> Difference:
    early = "the recorded run ended before it" if reached else "the run ended before it"
    return difference_at(layer, run, early)


def _notes(
    golden: Golden, outline: Outline, matches: Mapping[int, Layer], first: Difference | None
) -> Iterator[str]:
    recorded = golden._outline
    for number, new in matches.items():
        changed = recorded.layers[number].constants != new.constants
        if changed and first and first.tensor == new.tensor.index:
            yield f"the weights or other constants of operator {new.operator} have changed"
    for number, (old, new) in enumerate(zip(recorded.inputs, outline.inputs, strict=True)):
        if not same_encoding(old.tensor, new.tensor):
            yield f"input {number} is now {describe_encoding(new.tensor)}, so it was requantised"
    if not recorded.layers:
        if first:
            yield NO_LAYERS
        return
    if lost := len(recorded.layers) - len(matches):
        yield f"layers of the golden that the model lacks: {lost}"
    if added := len(outline.layers) - len(matches):
        yield f"layers of the model that the golden lacks: {added}"
