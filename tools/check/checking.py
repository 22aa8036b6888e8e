"""Gathering everything that stands between a model and a device."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from microtwin import devices, schema
from microtwin.devices import ArenaSize, DeviceSource, Footprint, OldestTflm, OperatorSource
from microtwin.devices.latency import Milliseconds
from microtwin.interpreter import Cause, Finding, Graph
from microtwin.schema import DEFAULT_LIMITS, Limits, Location, Model, ModelSource
from microtwin.tools.check.budgets import NEEDS_PSRAM, Budgets, size_findings, time_findings
from microtwin.tools.check.needs import Measurements
from microtwin.tools.check.scores import crushed_scores
from microtwin.tools.common.names import layer_of
from microtwin.tools.common.on_device import library_title
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup, parse_budget

_FIRST_MANIFESTS_ARENA = 45_672
"""What ESPHome gives a wake word whose manifest, of version 1, states no arena."""
_CONVERT_AGAIN = "Convert the model again with a current converter, or replace this layer"
_MOST_OPERATORS_TO_COMPILE = 1000
_SIZES = (Cause.RAM, Cause.FLASH)
_WHOLE_CHIP = (
    "the budgets are the whole chip's, of which your application needs a part. Pass --ram for what "
    f"is left for the arena, and allow {devices.HEAP_ALLOWANCE} bytes more for one from the heap"
)


@dataclass(frozen=True, slots=True)
class SizeChange:
    """A model's growth since a baseline. None where either side lacks the figure."""

    arena: int | None
    flash: int | None
    milliseconds: float | None


@dataclass(frozen=True, slots=True)
class CheckReport(Report):
    """One model's verdict on one device."""

    model: str | None
    device: str | None
    """The device's name; None for the pinned TFLM, whose arena is given for cortex-m4."""
    passed: bool
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    """What may abort or give wrong outputs. Each has a `doubt`."""
    arena: ArenaSize | None
    """The arena's sizes; None if the model cannot be planned."""
    estimates: tuple[str, ...]
    flash_bytes: int
    ram_budget: int | None
    flash_budget: int | None
    firmware: Footprint
    """What TFLM takes beside the model and its arena."""
    basis: str | None = None
    """What the device's arena figures rest on."""
    library: str | None = None
    """The library that the model was judged by, with its date."""
    oldest_tflm: OldestTflm | None = None
    """The oldest TFLM that runs the model correctly; None if its history shows no limit."""
    notes: tuple[str, ...] = ()
    milliseconds: Milliseconds | None = None
    """The time of one run, if the device has a clock."""
    time_basis: str | None = None
    ms_budget: float | None = None
    runs: bool = True
    """Whether it has no blocker other than a budget's."""
    fits: bool | None = None
    """Whether it is within the budgets for RAM and flash. None if that is not known."""
    change: SizeChange | None = None
    compiled: "CheckReport | None" = None
    """The verdict on the same chip without TFLM: in a table of devices, or if TFLM is blocked."""

    @property
    def needs_psram(self) -> bool:
        return any(finding.defect == NEEDS_PSRAM for finding in self.warnings)


@schema.names_wrong_arguments
def check_model(
    model: ModelSource,
    device: DeviceSource = None,
    *,
    ram: int | str | None = None,
    flash: int | str | None = None,
    max_ms: float | None = None,
    mhz: float | None = None,
    strict: bool = False,
    operators: OperatorSource | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> CheckReport:
    """Say whether a device runs a model, or a wake word's manifest, and has room for it.

    `ram` is a budget for the arena, and `flash` one for the model and TFLM's code, in bytes or as
    "256K". They replace the device's. `max_ms` is one for a run, at the device's clock or at `mhz`.
    With `strict`, a warning fails the model too. `operators` are all that the firmware registers.
    """
    setup = Setup.of(device, limits=limits, operators=operators)
    budgets = Budgets(parse_budget(ram), parse_budget(flash), max_ms, mhz, strict)
    graph, budgets = open_subject(model, budgets, setup)
    return judge_both_ways(Measurements(graph), setup, budgets)


def open_subject(model: ModelSource, budgets: Budgets, setup: Setup) -> tuple[Graph, Budgets]:
    """Configure a model. A wake word's manifest names one, and gives the budget for its arena."""
    if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".json":
        from microtwin.tools.io.manifest import read_manifest  # Its validator is slow to load.

        manifest = read_manifest(Path(model))
        if not setup.device_name:
            message = "a wake word's manifest does not name the chip, which decides the arena"
            fix = "Pass --device esp32-s3@esphome, or another"
            raise schema.UsageError(message, Location(str(model)), fix)
        stated = manifest.micro.tensor_arena_size or _FIRST_MANIFESTS_ARENA
        ram = stated if budgets.ram is None else budgets.ram
        model, budgets = manifest.model, replace(budgets, ram=ram)
    return devices.as_graph(model, setup.limits), budgets


def judge(measured: Measurements, setup: Setup, budgets: Budgets) -> CheckReport:
    """Return the verdict of holding a model's needs against the budgets."""
    graph, advise, needs = measured.graph, measured.advise, measured.on(setup)
    target, max_ms, under_tflm = setup.device, budgets.max_ms, not setup.device.compiled
    ram, flash = budgets.sizes_on(target)
    findings = [*needs.findings, *crushed_scores(graph)]
    runs = not any(finding.blocks for finding in findings)
    findings += size_findings(graph, setup, needs, budgets, advise)
    latency = needs.latency(budgets.mhz) if runs or max_ms is not None else None
    if latency and max_ms is not None:
        findings += time_findings(latency, max_ms, Location(graph.model.source))
    findings = [_for_the_user(f, graph.model, needs.repairs.get(f)) for f in findings]
    blockers = tuple(finding for finding in findings if finding.blocks)
    too_large = any(finding.cause in _SIZES for finding in blockers)
    is_sure = (target.modelled or devices.was_probed(graph, target)) if under_tflm else needs.arena
    judged = (ram, flash) != (None, None) and (ram is None or is_sure)
    notes = [_WHOLE_CHIP] if target.whole_chip and budgets.ram is None else []
    return CheckReport(
        model=graph.model.source,
        device=setup.device_name,
        passed=not (findings if budgets.strict else blockers),
        blockers=blockers,
        warnings=tuple(finding for finding in findings if not finding.blocks),
        arena=needs.arena,
        estimates=needs.estimates,
        flash_bytes=needs.flash,
        ram_budget=ram,
        flash_budget=flash,
        firmware=needs.footprint,
        basis=target.basis,
        library=library_title(target),
        oldest_tflm=devices.oldest_tflm(graph, target.build) if advise and under_tflm else None,
        notes=(*notes, *target.notes),
        milliseconds=latency.milliseconds if latency else None,
        time_basis=latency.basis if latency else None,
        ms_budget=max_ms,
        runs=runs,
        fits=not too_large if judged else None,
    )


def judge_both_ways(measured: Measurements, setup: Setup, budgets: Budgets) -> CheckReport:
    """Return the verdict, with that on the same chip without TFLM unless the firmware is given.

    Where advice is wanted, the second verdict is only a hint for a model that fails.
    """
    report = judge(measured, setup, budgets)
    is_hint = report.blockers and len(measured.graph.all_nodes) <= _MOST_OPERATORS_TO_COMPILE
    if setup.device.compiled or setup.device.build.firmware or (measured.advise and not is_hint):
        return report
    twin = Setup.of(devices.as_compiled(setup.chip), limits=setup.limits)
    return replace(report, compiled=judge(measured, twin, budgets))


def _for_the_user(finding: Finding, model: Model, repair_flags: str | None) -> Finding:
    subgraph, operator = finding.location.subgraph, finding.location.operator
    layer = None if subgraph is None or operator is None else layer_of(model, subgraph, operator)
    fix = finding.fix or _CONVERT_AGAIN
    if repair_flags is not None:
        command = f"microtwin fix {repair_flags}".rstrip()
        fix = f"`{command}` repairs this. Or else: {fix}"
    return replace(finding, fix=fix, layer=layer)
