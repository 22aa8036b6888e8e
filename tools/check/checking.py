"""Gathering everything that stands between a model and a device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from microtwin.devices import (
    HEAP_ALLOWANCE,
    ArenaSize,
    DeviceSource,
    Footprint,
    OldestTflm,
    OperatorSource,
    as_compiled,
    as_graph,
    measure_arena,
    measure_footprint,
    oldest_tflm,
    parse_size,
    was_probed,
)
from microtwin.devices.latency import Latency, Milliseconds, estimate_latency
from microtwin.interpreter import Cause, Finding, Graph, UnsupportedModelError, Verdict
from microtwin.passes.repair import fix_flags
from microtwin.schema import (
    DEFAULT_LIMITS,
    Limits,
    Location,
    Model,
    ModelError,
    ModelSource,
    UsageError,
    names_wrong_arguments,
)
from microtwin.tools.check.budgets import (
    NEEDS_PSRAM,
    arena_findings,
    flash_findings,
    time_findings,
    unknown_fit,
)
from microtwin.tools.check.scores import crushed_scores
from microtwin.tools.common.names import layer_of
from microtwin.tools.common.on_device import gather_findings
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup

if TYPE_CHECKING:
    from microtwin.tools.common.compiled import Compilations

Size = int | str | None

_FIRST_MANIFESTS_ARENA = 45_672
"""What ESPHome gives a wake word whose manifest, of version 1, states no arena."""
_CONVERT_AGAIN = "Convert the model again with a current converter, or replace this layer"
_MOST_OPERATORS_TO_TRY = 200
"""For warnings alone, a dry run of the repairs on a larger model takes too long."""
_MOST_OPERATORS_TO_COMPILE = 1000
_SIZES = (Cause.RAM, Cause.FLASH)
_WHOLE_CHIP = (
    "the budgets are the whole chip's, of which your application needs a part. Pass --ram for "
    f"what is left for the arena, and allow {HEAP_ALLOWANCE} bytes more for one from the heap"
)
_ALIGNMENT = 4
"""TFLM reads the flatbuffer's 32-bit fields where they lie."""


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


@dataclass(frozen=True, slots=True)
class Budgets:
    """What the user asked of a model. A size that is None is the device's own."""

    ram: int | None
    flash: int | None
    max_ms: float | None
    mhz: float | None
    strict: bool

    @classmethod
    def of(
        cls, ram: Size, flash: Size, max_ms: float | None, mhz: float | None, strict: bool
    ) -> Self:
        ram, flash = (None if size is None else parse_size(size) for size in (ram, flash))
        return cls(ram, flash, max_ms, mhz, strict)


@names_wrong_arguments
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
    graph, budgets = open_subject(model, Budgets.of(ram, flash, max_ms, mhz, strict), setup)
    return judge_with_hint(graph, setup, budgets)


def open_subject(model: ModelSource, budgets: Budgets, setup: Setup) -> tuple[Graph, Budgets]:
    """Configure a model. A wake word's manifest names one, and gives the budget for its arena."""
    if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".json":
        from microtwin.tools.io.manifest import read_manifest  # Its validator is slow to load.

        manifest = read_manifest(Path(model))
        if not setup.device_name:
            message = "a wake word's manifest does not name the chip, which decides the arena"
            raise UsageError(
                message, Location(str(model)), "Pass --device esp32-s3@esphome, or another"
            )
        stated = manifest.micro.tensor_arena_size or _FIRST_MANIFESTS_ARENA
        ram = stated if budgets.ram is None else budgets.ram
        model, budgets = manifest.model, replace(budgets, ram=ram)
    return as_graph(model, setup.limits), budgets


def judge(
    graph: Graph,
    setup: Setup,
    budgets: Budgets,
    compilations: "Compilations | None" = None,
    advise: bool = True,
) -> CheckReport:
    """Return the verdict. With `advise`, remedies are tried so as to name those that work."""
    target, max_ms = setup.device, budgets.max_ms
    budgeted = budgets.ram is not None or (target.ram is not None and not target.whole_chip)
    ram = target.ram if budgets.ram is None else budgets.ram
    flash = target.flash if budgets.flash is None else budgets.flash
    if target.compiled:
        needs = _as_compiled(graph, setup, compilations or compilations_of(graph))
    else:
        needs = _under_tflm(graph, setup, advise)
    findings = [*needs.findings, *crushed_scores(graph)]
    runs, beside = not any(finding.blocks for finding in findings), needs.footprint
    findings += () if target.compiled else unknown_fit(graph, target, budgeted)
    if needs.arena and ram is not None:
        findings += arena_findings(graph, target, needs.arena.minimum, beside, budgets.ram, advise)
    if flash is not None and (needs.arena or not target.compiled):
        findings += flash_findings(graph, setup.chip, needs.flash, beside, flash, advise)
    latency = needs.latency(budgets.mhz) if runs or max_ms is not None else None
    if latency and max_ms is not None:
        findings += time_findings(latency, max_ms, Location(graph.model.source))
    findings = [_for_the_user(f, graph.model, needs.repairs.get(f)) for f in findings]
    blockers = tuple(finding for finding in findings if finding.blocks)
    too_large = any(finding.cause in _SIZES for finding in blockers)
    is_sure = bool(needs.arena) if target.compiled else target.modelled or was_probed(graph, target)
    judged = (ram, flash) != (None, None) and (ram is None or is_sure)
    notes = [_WHOLE_CHIP] if target.whole_chip and not budgeted else []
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
        firmware=beside,
        basis=target.basis,
        library=None if target.compiled else target.build.title,
        oldest_tflm=oldest_tflm(graph, target.build) if advise and not target.compiled else None,
        notes=(*notes, *target.notes),
        milliseconds=latency.milliseconds if latency else None,
        time_basis=latency.basis if latency else None,
        ms_budget=max_ms,
        runs=runs,
        fits=not too_large if judged else None,
    )


def judge_with_hint(graph: Graph, setup: Setup, budgets: Budgets) -> CheckReport:
    """Return the verdict. If it fails under TFLM, say whether compiling would do."""
    report = judge(graph, setup, budgets)
    if not report.blockers or len(graph.all_nodes) > _MOST_OPERATORS_TO_COMPILE:
        return report
    return with_compiled(report, graph, setup, budgets, compilations_of(graph))


def with_compiled(
    report: CheckReport, graph: Graph, setup: Setup, budgets: Budgets, compilations: "Compilations"
) -> CheckReport:
    """Add the verdict on the same chip without TFLM, unless the firmware is a given one."""
    if setup.device.compiled or setup.device.build.firmware:
        return report
    twin = Setup.of(as_compiled(setup.chip), limits=setup.limits)
    return replace(report, compiled=judge(graph, twin, budgets, compilations, advise=False))


def compilations_of(graph: Graph) -> "Compilations":
    from microtwin.tools.common.compiled import Compilations  # Most checks need no compiler.

    return Compilations(graph.stored_model)


@dataclass(frozen=True, slots=True)
class _Needs:
    """What a model takes under one runtime, and what keeps it from running there."""

    findings: Sequence[Finding]
    arena: ArenaSize | None
    flash: int
    footprint: Footprint
    latency: Callable[[float | None], Latency | None]
    estimates: tuple[str, ...] = ()
    repairs: Mapping[Finding, str] = field(default_factory=dict)


def _under_tflm(graph: Graph, setup: Setup, advise: bool) -> _Needs:
    target = setup.device
    examine = partial(gather_findings, device=target)
    findings = examine(graph)
    small = len(graph.all_nodes) <= _MOST_OPERATORS_TO_TRY
    worth_a_try = advise and any(finding.blocks or small for finding in findings)
    repairs = fix_flags(graph, target, examine) if worth_a_try else {}
    try:
        layout = measure_arena(graph, target)
    except ModelError as error:
        layout = None
        if not any(finding.message == error.message for finding in findings):
            findings.append(Finding(Verdict.TFLM_REFUSES, Cause.RAM, error.location, error.message))
    return _Needs(
        [*findings, *_array_findings(graph.model)],
        layout.figures if layout else None,
        len(graph.model.data),
        measure_footprint(graph, setup.chip),
        partial(estimate_latency, graph, target),
        layout.estimates if layout else (),
        repairs,
    )


def _as_compiled(graph: Graph, setup: Setup, compilations: "Compilations") -> _Needs:
    found = compilations.for_device(setup)
    if isinstance(found, UnsupportedModelError):
        nothing = Footprint(0, 0, 0, "it was not compiled", estimated=True)
        return _Needs(found.findings, None, len(graph.model.data), nothing, lambda mhz: None)
    # What only the simplified model can run, such as an unrolled loop, is no blocker.
    kept = [finding for finding in gather_findings(graph, setup.device) if finding.reproduced]
    timed = partial(found.latency, setup.device)
    return _Needs(kept, found.arena, found.program.constant_bytes, found.footprint, timed)


def _for_the_user(finding: Finding, model: Model, repair_flags: str | None) -> Finding:
    subgraph, operator = finding.location.subgraph, finding.location.operator
    layer = None if subgraph is None or operator is None else layer_of(model, subgraph, operator)
    fix = finding.fix or _CONVERT_AGAIN
    if repair_flags is not None:
        command = f"microtwin fix {repair_flags}".rstrip()
        fix = f"`{command}` repairs this. Or else: {fix}"
    return replace(finding, fix=fix, layer=layer)


def _array_findings(model: Model) -> Iterator[Finding]:
    """Yield what is wrong with the declaration of the C array that held the model."""
    array, where = model.declaration, Location(model.source)
    if array is None:
        return
    fix = f"Declare it as alignas(16) const unsigned char {array.name}[], as microtwin export does"
    if not array.holds_its_bytes:
        written = "one byte" if array.written_bytes == 1 else f"{array.written_bytes} bytes"
        message = (
            f"{array.name} has {written} in each {array.element_type} element, "
            "so the compiled array is not a model"
        )
        yield Finding(Verdict.TFLM_REFUSES, Cause.ARRAY, where, message, fix)
    if array.alignment is not None and array.alignment < _ALIGNMENT:
        message = f"{array.name} is not aligned, on which many cores fault"
        doubt = "the linker may happen to align it"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
    if not array.is_const:
        message = f"{array.name} is not const, so its {len(model.data):,} bytes take RAM as well"
        doubt = "there may be RAM to spare"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
