"""Gathering everything that stands between a model and a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from microtwin.interpreter import Finding, Verdict
from microtwin.interpreter.graph import Graph
from microtwin.schema import Limits, Location, ModelError, ModelSource
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.tools.devices import ArenaSize, Device, DeviceSource, load_device
from microtwin.tools.devices.arena import SPARE_REQUESTS, as_graph, configured_nodes, measure_arena
from microtwin.tools.devices.loading import parse_size
from microtwin.tools.devices.quirks import find_quirks
from microtwin.tools.optimize.audit import audit_plan

_ALWAYS_WRONG = ("plan", "hybrid")
"""Of what TFLM loads and then miscomputes, these spoil every run."""
_CONVERT_AGAIN = "Convert the model again with a current converter, or replace this layer"


@dataclass(frozen=True, slots=True)
class CheckReport:
    model: str | None
    device: str | None
    """None for the pinned TFLM's reference kernels, whose arena is given for cortex-m4."""
    passed: bool
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    """What loads, but may abort or give wrong outputs."""
    arena: ArenaSize | None
    """None if the model cannot be planned."""
    estimates: tuple[str, ...]
    flash_bytes: int
    ram_budget: int | None
    flash_budget: int | None


def check_model(
    model: ModelSource,
    device: DeviceSource = None,
    *,
    ram: int | str | None = None,
    flash: int | str | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> CheckReport:
    """Budgets are bytes or sizes such as "256K". They replace those of the device's profile."""
    graph, target = as_graph(model, limits), load_device(device)
    ram = target.ram if ram is None else parse_size(ram)
    flash = target.flash if flash is None else parse_size(flash)
    findings = [*graph.findings, *_too_much_scratch(graph), *audit_plan(graph, target)]
    if device is not None:
        findings += find_quirks(configured_nodes(graph), target)
    try:
        layout = measure_arena(graph, target)
    except ModelError as error:
        layout = None
        if not any(finding.message == error.message for finding in findings):
            findings.append(Finding(Verdict.TFLM_REFUSES, "ram", error.location, error.message))
    findings += _fit(graph, target, layout.figures if layout else None, ram, flash)
    findings = [replace(finding, fix=finding.fix or _CONVERT_AGAIN) for finding in findings]
    blockers = tuple(filter(_blocks, findings))
    return CheckReport(
        model=graph.model.source,
        device=None if device is None else target.name,
        passed=not blockers,
        blockers=blockers,
        warnings=tuple(finding for finding in findings if not _blocks(finding)),
        arena=layout.figures if layout else None,
        estimates=layout.estimates if layout else (),
        flash_bytes=len(graph.model.data),
        ram_budget=ram,
        flash_budget=flash,
    )


def _blocks(finding: Finding) -> bool:
    if finding.verdict == Verdict.TFLM_MISBEHAVES:
        return finding.cause in _ALWAYS_WRONG
    # Whoever registers a custom operator here has its kernel for the firmware too.
    return finding.verdict == Verdict.UNSUPPORTED or finding.cause != "custom"


def _too_much_scratch(graph: Graph) -> Iterator[Finding]:
    for node in graph.all_nodes:
        if len(node.scratch) > SPARE_REQUESTS:
            message = f"asks for {len(node.scratch)} scratch buffers; TFLM allows {SPARE_REQUESTS}"
            yield Finding(Verdict.TFLM_REFUSES, "scratch", node.location(), message, "Merge some")


def _fit(
    graph: Graph, device: Device, arena: ArenaSize | None, ram: int | None, flash: int | None
) -> Iterator[Finding]:
    where, refuses = Location(graph.model.source), Verdict.TFLM_REFUSES
    if not device.modelled:
        message = f"the kernel library {device.kernels} is not modelled, so no fit can be promised"
        fix = "Measure its allocations and put them in the profile"
        yield Finding(
            Verdict.TFLM_MISBEHAVES if ram is None else refuses, "ram", where, message, fix
        )
    if arena and ram is not None and arena.minimum > ram:
        message = (
            f"its arena needs {arena.minimum:,} bytes, {arena.minimum - ram:,} over the budget"
        )
        fix = "Try microtwin optimize; microtwin memory shows the layer at the peak"
        yield Finding(refuses, "ram", where, message, fix)
    if flash is not None and (size := len(graph.model.data)) > flash:
        message = f"the file takes {size:,} bytes of flash, {size - flash:,} over the budget"
        yield Finding(refuses, "flash", where, message, "Quantise the weights, or use fewer")
