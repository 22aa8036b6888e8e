"""Checking several models against a baseline, or one model on several devices."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from microtwin import schema
from microtwin.devices import DeviceSource, OperatorSource, shipped_names
from microtwin.schema import DEFAULT_LIMITS, Limits, ModelError, ModelSource, UsageError
from microtwin.tools.check.budgets import Budgets
from microtwin.tools.check.checking import CheckReport, SizeChange, judge_both_ways, open_subject
from microtwin.tools.check.needs import Measurements
from microtwin.tools.common.baselines import BaselineEntry, pair_entries, read_baseline
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup, parse_budget
from microtwin.tools.io.files import PathLike


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A file that holds no valid model."""

    model: str | None
    error: str


@dataclass(frozen=True, slots=True)
class CheckSurvey(Report):
    """Several models' reports. Its JSON serves as a later baseline."""

    passed: bool
    models: tuple[CheckReport, ...]
    unreadable: tuple[Unreadable, ...]
    added: tuple[str | None, ...] = ()
    """The models that the baseline lacks."""
    removed: tuple[str | None, ...] = ()
    """The baseline's models that were not given."""


@dataclass(frozen=True, slots=True)
class DeviceSurvey(Report):
    """One model's reports on several devices, with those that run it and fit it first."""

    passed: bool
    """Whether every named device passes or, for "all", whether some board has room for it too."""
    devices: tuple[CheckReport, ...]


@schema.names_wrong_arguments
def check_devices(
    model: ModelSource,
    devices: Iterable[DeviceSource] | Literal["all"] = "all",
    *,
    ram: int | str | None = None,
    flash: int | str | None = None,
    max_ms: float | None = None,
    mhz: float | None = None,
    strict: bool = False,
    operators: OperatorSource | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> DeviceSurvey:
    """Check a model on each device, or on all that are shipped, without searching for remedies."""
    sources: list[DeviceSource] = [devices] if isinstance(devices, str) else list(devices)
    if not sources:
        raise UsageError("there are no devices to check")
    if everywhere := "all" in sources:
        sources = [*(source for source in sources if source != "all"), *shipped_names()]
    setups = [Setup.of(source, limits=limits, operators=operators) for source in sources]
    budgets = Budgets(parse_budget(ram), parse_budget(flash), max_ms, mhz, strict)
    graph, budgets = open_subject(model, budgets, setups[0])
    measured, each_once = Measurements(graph, advise=False), {s.device.name: s for s in setups}
    reports = [judge_both_ways(measured, setup, budgets) for setup in each_once.values()]
    passing = [report.passed and (not everywhere or bool(report.fits)) for report in reports]
    return DeviceSurvey((any if everywhere else all)(passing), tuple(sorted(reports, key=_rank)))


def _rank(report: CheckReport) -> tuple[object, ...]:
    """Order by the verdict, then the smallest board first."""
    compiles = bool(report.compiled and report.compiled.passed and report.compiled.fits)
    best_first = report.passed and report.fits, report.passed or compiles, report.passed
    sizes = report.ram_budget or 0, report.flash_budget or 0
    return *(not holds for holds in best_first), report.needs_psram, *sizes


@schema.names_wrong_arguments
def check_models(
    models: Iterable[ModelSource],
    device: DeviceSource = None,
    *,
    baseline: PathLike | None = None,
    ram: int | str | None = None,
    flash: int | str | None = None,
    max_ms: float | None = None,
    mhz: float | None = None,
    strict: bool = False,
    operators: OperatorSource | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> CheckSurvey:
    """Check each model as `check_model` does. `baseline` is the JSON of `check` or `memory`."""
    if isinstance(models, str | bytes) or not isinstance(models, Iterable):
        raise UsageError("models must be a list", fix="Use check_model for one")
    setup = Setup.of(device, limits=limits, operators=operators)
    budgets = Budgets(parse_budget(ram), parse_budget(flash), max_ms, mhz, strict)
    entries = [] if baseline is None else read_baseline(baseline, setup.chip.name)
    reports, unreadable = [], []
    for model in models:
        try:
            graph, own = open_subject(model, budgets, setup)
            reports.append(judge_both_ways(Measurements(graph), setup, own))
        except ModelError as error:
            unreadable.append(Unreadable(error.location.file, str(error)))
    passed = not unreadable and all(report.passed for report in reports)
    if baseline is None:
        return CheckSurvey(passed, tuple(reports), tuple(unreadable))
    names = [report.model for report in reports] + [each.model for each in unreadable]
    pairs = pair_entries(names, entries)
    return CheckSurvey(
        passed,
        tuple(_compared(report, pairs.get(i)) for i, report in enumerate(reports)),
        tuple(unreadable),
        added=tuple(name for i, name in enumerate(names) if i not in pairs),
        removed=tuple(entry.model for entry in entries if entry not in pairs.values()),
    )


def _compared(report: CheckReport, old: BaselineEntry | None) -> CheckReport:
    def growth(now: Any, before: Any) -> Any:
        return None if now is None or before is None else now - before

    if old is None:
        return report
    time, old_time = report.milliseconds, old.milliseconds or {}
    change = SizeChange(
        arena=growth(report.arena and report.arena.minimum, (old.arena or {}).get("minimum")),
        flash=growth(report.flash_bytes, old.flash.get("total", old.flash_bytes)),
        milliseconds=growth(time and time.likely, old_time.get("likely")),
    )
    return replace(report, change=change)
