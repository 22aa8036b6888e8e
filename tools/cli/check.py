"""microtwin check"""

from typing import Annotated, Any

import typer

from microtwin.devices.latency import describe_time
from microtwin.schema import ModelError, UsageError
from microtwin.tools.check import CheckReport, check_devices, check_models
from microtwin.tools.cli import options
from microtwin.tools.cli.check_table import print_devices, print_models
from microtwin.tools.cli.endings import NO_ANSWER
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, say, say_each, warn
from microtwin.tools.cli.verdicts import print_findings, verdict
from microtwin.tools.common.records import as_fields

_FLAGS = flags_of(
    check_models,
    ram=Flag("The budget for the arena, such as 256K.", "SIZE"),
    flash=Flag("The budget for the model and TFLM's code, such as 1M.", "SIZE"),
    max_ms=Flag("The budget for one run, in milliseconds.", "N"),
    mhz=options.MHZ,
    strict=Flag("Fail on warnings too."),
    operators=options.OPERATORS,
)
_DEVICES = Flag(
    "A name from `microtwin devices`, a dependencies.lock or a .toml profile. "
    "Repeat it, or write `all`, for a table of devices.",
    "NAME_OR_FILE",
)


def command(
    models: options.ModelsArgument,
    device: Annotated[list[str] | None, _DEVICES] = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    baseline: Annotated[str | None, Flag("Show the change since this --json.", "OLD.json")] = None,
    markdown: Annotated[bool, Flag("Print a table for a pull request.")] = False,
    setup: options.JudgeSetup,
    json: options.JsonOption = False,
) -> bool:
    """List everything that keeps models from running or fitting. Exits 1 on a blocker."""
    if json and markdown:
        raise UsageError("--json and --markdown exclude each other")
    names = list(dict.fromkeys(device or ()))
    flags["limits"] = setup.limits
    if names[1:] or names == ["all"]:
        if models[1:] or baseline:
            message = "a table of devices takes one model, and no --baseline"
            raise UsageError(message, fix="Run this command once for each model or device")
        boards = check_devices(models[0], names, **flags)
        print_json(boards) if json else print_devices(boards, markdown)
        return boards.passed
    survey = check_models(models, names[0] if names else None, baseline=baseline, **flags)
    if survey.unreadable and not models[1:]:
        raise ModelError(survey.unreadable[0].error)
    alone = survey.models[0] if len(models) == len(survey.models) == 1 else None
    if json:
        listed = {"added": survey.added, "removed": survey.removed} if baseline else {}
        print_json(as_fields(alone) | listed if alone else survey)
    elif alone and not (baseline or markdown):
        _print(alone)
    else:
        print_models(survey, bool(baseline), markdown)
    for each in survey.unreadable:
        warn(each.error, "error")
    if survey.unreadable:
        raise typer.Exit(NO_ANSWER)
    return survey.passed


def _budget(size: int | None) -> str:
    return "" if size is None else f" of {size:,}"


def _print(report: CheckReport) -> None:
    print_findings(report.blockers + report.warnings)
    if report.arena:
        size = f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}"
        basis = f" ({report.basis})" if report.device and not report.estimates else ""
        device = report.device or "cortex-m4"
        say(f"arena: {size}{_budget(report.ram_budget)} bytes on {device}{basis}")
    say_each("estimated", report.estimates if report.passed else ())
    beside, about = report.firmware, "about " * report.firmware.estimated
    say(
        f"flash: {about}{report.flash_bytes + beside.code:,}{_budget(report.flash_budget)} bytes: "
        f"{report.flash_bytes:,} for the model and {beside.code:,} for code"
    )
    say(f"other RAM: {beside.static_ram:,} static and {beside.stack:,} of stack ({beside.basis})")
    if report.milliseconds:
        time = describe_time(report.milliseconds)
        budget = f"; the budget is {report.ms_budget:g}" if report.ms_budget else ""
        say(f"time: {time}{budget}. Basis: {report.time_basis}")
    if oldest := report.oldest_tflm:
        port = f" (esp-tflite-micro {oldest.esp_tflite_micro})" if oldest.esp_tflite_micro else ""
        layer = f"operator {oldest.location.operator} ({oldest.location.opcode})"
        say(f"oldest TFLM: {oldest.day}{port}, for {layer}: {oldest.reason}")
    if report.library:
        say(f"library: {report.library}")
    say_each("note", report.notes)
    if (twin := report.compiled) and twin.passed and twin.arena:
        flash = twin.flash_bytes + twin.firmware.code
        sizes = f"an arena of {twin.arena.minimum:,} bytes and about {flash:,} of flash"
        say(f"hint: `microtwin compile` would do, with {sizes}")
    counts = f"blockers: {len(report.blockers)}, warnings: {len(report.warnings)}"
    say(f"{verdict(report.passed, report.device)} ({counts})")
