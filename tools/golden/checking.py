"""Checking a model against a golden, and the report for the terminal and for pytest."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from microtwin import schema
from microtwin.devices import DeviceSource, measure_arena
from microtwin.schema import DEFAULT_LIMITS, Array, InputError, Limits, Location, Model
from microtwin.tools.common import comparison
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Difference, Tolerance
from microtwin.tools.common.encoding import describe_encoding, requantize, same_encoding
from microtwin.tools.common.feeding import Feeder, Values
from microtwin.tools.common.layers import LayerTensor, Outline, match_layers, outline_of
from microtwin.tools.common.on_device import OnDevice, on_device
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.golden.recording import ARENA_DEVICE
from microtwin.tools.golden.storage import Golden, GoldenSource, load_golden

NO_LAYERS = "the golden has no layers, so the cause may lie earlier: record it with --layers"


@dataclass(frozen=True, slots=True)
class ArenaChange:
    """The smallest arena on the cortex-m4 profile, in bytes."""

    recorded: int
    current: int
    growth: int
    passed: bool

    def __str__(self) -> str:
        if not self.growth:
            return f"unchanged at {self.current:,} bytes"
        return (
            f"{'grew' if self.growth > 0 else 'shrank'} by {abs(self.growth):,} bytes, "
            f"from {self.recorded:,} to {self.current:,}"
            + ("" if self.passed else ", which is more than allowed")
        )


@dataclass(frozen=True, slots=True)
class GoldenReport(Report):
    """How a model or a device's log compares with a golden. `str` gives it as text."""

    passed: bool
    first_difference: Difference | None
    differences: tuple[Difference, ...]
    """Every tensor that differs, in the operators' order."""
    runs: int
    layers_compared: int
    tolerance: Tolerance
    model_changed: bool | None
    """Whether the file differs from the recorded one; None for a log checked without a model."""
    arena: ArenaChange | None
    notes: tuple[str, ...]
    on_device: OnDevice | None = None
    """Whether the device computes these numbers; None for a log, which holds the device's own."""

    def __str__(self) -> str:
        layers = f"{self.layers_compared} layer{'s' * (self.layers_compared != 1)}"
        lines = [
            f"{'PASS' if self.passed else 'FAIL'}: compared the outputs"
            + (f" and {layers}" if self.layers_compared else "")
            + f" of {self.runs:,} run{'s' * (self.runs != 1)}"
        ]
        if self.first_difference:
            lines.append(f"first difference: {self.first_difference}")
        if others := len(self.differences[1:]):
            lines.append(f"other tensors that differ: {others}")
        lines.append(
            f"tolerance: {self.tolerance.steps} steps for integers; "
            f"rtol {self.tolerance.rtol:g} and atol {self.tolerance.atol:g} for floats"
        )
        if self.model_changed is not None:
            lines.append(f"model: {'changed' if self.model_changed else 'as recorded'}")
        if self.arena:
            lines.append(f"arena: {self.arena}")
        return "\n".join((*lines, *(f"note: {note}" for note in self.notes)))


@schema.names_wrong_arguments
def check_golden(
    model: Subject,
    golden: GoldenSource,
    *,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    max_arena_growth: int | None = None,
    device: DeviceSource = None,
    limits: Limits = DEFAULT_LIMITS,
) -> GoldenReport:
    """Replay the golden's inputs and feeds. A model runs with the device's arithmetic or else the
    golden's, and an interpreter with its own. The arena may grow by `max_arena_growth` bytes; by
    default, by any number."""
    golden = load_golden(golden, limits=limits)
    setup = Setup.of(device, limits=limits)
    arithmetic = setup.arithmetic or golden.arithmetic
    interpreter = setup.interpreter(model, arithmetic=arithmetic, expected_runs=golden.runs)
    outline, graph = outline_of(interpreter), interpreter.graph
    require_same_ports(golden, outline)
    matches = match_layers(golden._outline, outline)
    found = _differences(Feeder(interpreter, golden.feeds), golden, outline, matches, tolerance)
    first, differences = comparison.gather_differences(found, golden.resets)

    current = measure_arena(graph, ARENA_DEVICE).minimum
    growth = current - golden.arena_minimum
    fits = max_arena_growth is None or growth <= max_arena_growth
    notes = list(_notes(golden, outline, matches, first))
    if graph.arithmetic.name != golden.arithmetic:
        notes.append(f"recorded with {golden.arithmetic}, but run with {graph.arithmetic.name}")
    return GoldenReport(
        passed=first is None and fits,
        first_difference=first,
        differences=differences,
        runs=golden.runs,
        layers_compared=len(matches),
        tolerance=tolerance,
        model_changed=model_changed(golden, graph.model),
        arena=ArenaChange(golden.arena_minimum, current, growth, fits),
        notes=tuple(notes),
        on_device=on_device(graph, setup.device),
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


def replay(feeder: Feeder, golden: Golden, run: int, *, watch: bool) -> tuple[list[Array], Values]:
    """Run a golden's next inputs. Return the outputs and, with `watch`, every tensor written."""
    if golden.resets[run]:
        feeder.reset()
    given = given_inputs(golden, run, feeder)
    return feeder.trace(given) if watch else (feeder.run(given), {})


def given_inputs(golden: Golden, run: int, feeder: Feeder) -> list[Array]:
    """Return a recorded run's inputs that are not fed, quantised as the model now takes them."""
    return [
        requantize(golden.inputs[i][run, ...], golden._outline.inputs[i].tensor, new)
        for i, new in zip(feeder.positions, feeder.inputs, strict=True)
    ]


def _differences(
    feeder: Feeder,
    golden: Golden,
    outline: Outline,
    matches: Mapping[int, LayerTensor],
    tolerance: Tolerance,
) -> Iterator[Difference | None]:
    ports = list(zip(golden._outline.outputs, outline.outputs, strict=True))
    compared = {(old.tensor.index, new.tensor.index) for old, new in ports}
    for run in range(golden.runs):
        outputs, written = replay(feeder, golden, run, watch=bool(golden.layers))
        for (old, new), stack, actual in zip(ports, golden.outputs, outputs, strict=True):
            yield comparison.compare(old.tensor, stack[run, ...], new, actual, run, tolerance)
        for number, new in matches.items():
            old, stack = golden._outline.layers[number], golden.layers[number]
            values = written.get(new.tensor.index)
            if (values is not None) != (number < golden.layers_reached[run]):
                yield reach_difference(new, run, reached=values is not None)
            elif values is not None and (old.tensor.index, new.tensor.index) not in compared:
                yield comparison.compare(old.tensor, stack[run, ...], new, values, run, tolerance)


def reach_difference(layer: LayerTensor, run: int, reached: bool) -> Difference:
    early = "the recorded run ended before it" if reached else "the run ended before it"
    return comparison.difference_at(layer, run, early)


def _notes(
    golden: Golden, outline: Outline, matches: Mapping[int, LayerTensor], first: Difference | None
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
