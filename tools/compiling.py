"""Compiling a model to C that needs no runtime."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from microtwin import devices, schema
from microtwin.codegen import identifier
from microtwin.devices import Device, DeviceSource
from microtwin.devices.latency import count_instructions
from microtwin.interpreter import UnsupportedModelError
from microtwin.schema import DEFAULT_LIMITS, InputError, Limits, Location, Model, ModelSource
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Tolerance
from microtwin.tools.common.compiled import Compiled, compile_for_device
from microtwin.tools.common.records import Report, as_fields
from microtwin.tools.common.setup import Setup, parse_budget
from microtwin.tools.export.firmware import render_files
from microtwin.tools.export.self_test import self_test_values
from microtwin.tools.golden import Golden, check_golden, load_golden
from microtwin.tools.golden.storage import GoldenSource

__all__ = ["CompileReport", "Figure", "compile_model"]

_PEER_WITHOUT_DEVICE = "cortex-m4-cmsis-nn"
_WITH_VECTOR_CODE = "esp32-s3", "esp32-p4"
_STANDARD_HEADERS = {
    *("assert", "complex", "ctype", "errno", "features", "float", "limits", "locale", "math"),
    *("memory", "signal", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "time"),
}


@dataclass(frozen=True, slots=True)
class Figure:
    """One measure of the compiled model, and of the same model under TFLM."""

    compiled: int
    tflm: int | None
    """It is None if TFLM does not run the model on this device, or the measure is not known."""


@dataclass(frozen=True, slots=True)
class CompileReport(Report):
    """The sources of a compiled model, and what they take."""

    model: str | None
    device: str | None
    """None for portable C, whose figures are those of a Cortex-M4."""
    name: str
    """What the names in C start with."""
    arena: Figure
    stack: Figure
    flash: Figure
    """Code and constants; under TFLM, its code and the model's file."""
    instructions: Figure
    basis: str
    """What the stack, the code's size and the instructions rest on. The arena is exact."""
    fits: bool
    """Whether the arena is within `ram`. If not, it is the smallest, and there are no sources."""
    notes: tuple[str, ...]
    sources: dict[str, str] = field(repr=False)
    """The text of each file, by its name."""

    def _shown(self) -> dict[str, Any]:
        return as_fields(self, "sources")


@schema.names_wrong_arguments
def compile_model(
    model: ModelSource,
    device: DeviceSource = None,
    *,
    name: str | None = None,
    golden: GoldenSource | None = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    ram: int | str | None = None,
    small: bool = False,
    input_rows: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> CompileReport:
    """Compile a model to C99 that computes what `run_model` does for the same device.

    The arena is the smallest that was found, or with `ram` the one within it that fuses the fewest
    layers. An UnsupportedModelError lists whatever cannot be compiled.
    """
    setup = Setup.of(device, limits=limits)
    loaded, budget = setup.load(model), parse_budget(ram)
    prefix = identifier(name or Path(loaded.source or "model").stem)
    prefix += "_model" * (prefix.lower() in _STANDARD_HEADERS)  # Its header would hide that one.
    recorded = None if golden is None else load_golden(golden, limits=limits)
    compiled = compile_for_device(
        loaded, setup, prefix, ram=budget, small=small, input_rows=input_rows
    )
    program, cost = compiled.program, compiled.cost
    fits, sources = budget is None or program.arena <= budget, {}
    if fits:
        sources = program.files(trace=recorded is not None, original=loaded.data)
    if fits and recorded:
        sources |= _self_test(recorded, loaded, compiled, setup, tolerance)
    peer = setup.device if setup.device_name else devices.load_device(_PEER_WITHOUT_DEVICE)
    ours = program.arena, cost.stack, cost.flash, cost.instructions
    arena, stack, flash, instructions = map(Figure, ours, _under_tflm(loaded, peer, setup))
    return CompileReport(
        model=loaded.source,
        device=setup.device_name,
        name=prefix,
        arena=arena,
        stack=stack,
        flash=flash,
        instructions=instructions,
        basis=cost.basis,
        fits=fits,
        notes=tuple(_notes(peer, arena, flash)),
        sources=sources,
    )


def _under_tflm(model: Model, device: Device, setup: Setup) -> list[int | None]:
    """Return the arena, stack, flash and instructions, or Nones if the model is blocked."""
    graph = setup.graph(model)
    if any(finding.blocks for finding in devices.device_findings(graph, device)):
        return [None] * 4
    firmware = devices.measure_footprint(graph, device)
    arena, flash = devices.measure_arena(graph, device).minimum, firmware.code + len(model.data)
    return [arena, firmware.stack, flash, count_instructions(graph, device)]


def _notes(device: Device, arena: Figure, flash: Figure) -> Iterator[str]:
    if arena.tflm is None:
        yield f"TFLM does not run this model rightly on {device.name}; `microtwin check` says why"
    if device.chip in _WITH_VECTOR_CODE:
        yield "on this chip TFLM may be faster, since ESP-NN has vector code and this C has none"
    for what, needed, room in (("RAM", arena, device.ram), ("flash", flash, device.flash)):
        if room and needed.compiled > room:
            yield f"it needs {needed.compiled:,} bytes of {what}, but {device.name} has {room:,}"


def _self_test(
    golden: Golden, model: Model, compiled: Compiled, setup: Setup, tolerance: Tolerance
) -> dict[str, str]:
    with suppress(UnsupportedModelError):  # Only the firmware has a custom operator's kernel.
        interpreter = setup.interpreter(model, expected_runs=golden.runs)
        if not check_golden(interpreter, golden, tolerance=tolerance).passed:
            message = "does not give the golden's numbers, so its self-test would fail"
            device = f" with --device {setup.device_name}" if setup.device_name else ""
            raise InputError(message, Location(model.source), f"Record the golden again{device}")
    program, values = compiled.program, self_test_values(golden, model, tolerance)
    traced = {compiled.origins.tensors[0][tensor.index]: tensor for tensor in program.traced}
    recorded: Any = values["layers"]
    values["layers"] = [
        layer | {"tensor": traced[layer["tensor"]].index, "bytes": traced[layer["tensor"]].nbytes}
        for layer in recorded
        if layer["tensor"] in traced
    ]
    return render_files(program.name, ("golden.h", "golden.c"), values | {"compiled": program})
