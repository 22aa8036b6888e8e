"""microtwin check"""

from typing import Annotated

import typer

from microtwin.devices.latency import describe_time
from microtwin.schema import UsageError
from microtwin.tools.check import CheckReport, check_models
from microtwin.tools.cli import options
from microtwin.tools.cli.check_table import print_markdown, print_survey
from microtwin.tools.cli.endings import NO_ANSWER
from microtwin.tools.cli.terminal import as_fields, print_json, say, warn
from microtwin.tools.cli.verdicts import describe_findings

app = typer.Typer()


@app.command()
@options.with_flags
def check(
    models: options.ModelsArgument,
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for the arena, such as 256K.")
    ] = None,
    flash: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for the model, such as 1M.")
    ] = None,
    max_ms: Annotated[
        float | None, typer.Option(metavar="N", help="The budget for one run, in milliseconds.")
    ] = None,
    mhz: options.MhzOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="OLD.json", help="Show the change since this --json.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a table for a pull request.")
    ] = False,
    *,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """List everything that keeps models from running or fitting. Exits 1 on a blocker."""
    if json and markdown:
        raise UsageError("--json and --markdown exclude each other")
    survey = check_models(
        models if models[1:] else [setup.load(models[0])],
        setup.device,
        baseline=baseline,
        ram=ram,
        flash=flash,
        max_ms=max_ms,
        mhz=mhz,
        strict=strict,
        limits=setup.limits,
    )
    alone = survey.models[0] if len(models) == len(survey.models) == 1 else None
    if json:
        listed = {"added": survey.added, "removed": survey.removed} if baseline else {}
        print_json(as_fields(alone) | listed if alone else survey)
    elif markdown:
        print_markdown(survey, compared=bool(baseline))
    elif alone and not baseline:
        _print(alone)
    else:
        print_survey(survey, compared=bool(baseline))
    for each in survey.unreadable:
        warn(each.error, "error")
    raise typer.Exit(NO_ANSWER if survey.unreadable else 0 if survey.passed else 1)


def _budget(size: int | None) -> str:
    return "" if size is None else f" of {size:,}"


def _print(report: CheckReport) -> None:
    for kind, findings in (("blocker", report.blockers), ("warning", report.warnings)):
        for line in describe_findings(kind, findings):
            say(line)
    if report.arena:
        size = f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}"
        basis = f" ({report.basis})" if report.device and not report.estimates else ""
        device = report.device or "cortex-m4"
        say(f"arena: {size}{_budget(report.ram_budget)} bytes on {device}{basis}")
    for reason in report.estimates if report.passed else ():
        say(f"estimated: {reason}")
    say(f"flash: {report.flash_bytes:,}{_budget(report.flash_budget)} bytes for the model alone")
    if report.milliseconds:
        time = describe_time(report.milliseconds)
        budget = f"; the budget is {report.ms_budget:g}" if report.ms_budget else ""
        say(f"time: {time}{budget}. Basis: {report.time_basis}")
    if oldest := report.oldest_tflm:
        port = f" (esp-tflite-micro {oldest.esp_tflite_micro})" if oldest.esp_tflite_micro else ""
        layer = f"operator {oldest.location.operator} ({oldest.location.opcode})"
        say(f"oldest TFLM: {oldest.day}{port}, for {layer}: {oldest.reason}")
    for note in report.notes:
        say(f"note: {note}")
    target = report.device or "TFLM's reference kernels"
    counts = f"blockers: {len(report.blockers)}, warnings: {len(report.warnings)}"
    say(f"{'PASS' if report.passed else 'FAIL'} for {target} ({counts})")
