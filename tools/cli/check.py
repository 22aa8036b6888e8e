"""microtwin check"""

from typing import Annotated

import typer

from microtwin.tools.check import CheckReport, check_model
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, say
from microtwin.tools.cli.verdicts import describe_findings

app = typer.Typer()


@app.command()
def check(
    model: options.ModelArgument,
    device: options.DeviceOption = None,
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for the arena, such as 256K.")
    ] = None,
    flash: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for the model, such as 1M.")
    ] = None,
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
) -> None:
    """List everything that keeps a model from running or fitting. Exits 1 on a blocker."""
    loaded, limits = options.open_model(model, plugin, limit), options.parse_limits(limit)
    report = check_model(loaded, device, ram=ram, flash=flash, limits=limits)
    if json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(0 if report.passed else 1)


def _budget(size: int | None) -> str:
    return "" if size is None else f" of {size:,}"


def _print(report: CheckReport) -> None:
    for kind, findings in (("blocker", report.blockers), ("warning", report.warnings)):
        for line in describe_findings(kind, findings):
            say(line)
    if report.arena:
        size = f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}"
        say(f"arena: {size}{_budget(report.ram_budget)} bytes on {report.device or 'cortex-m4'}")
    for reason in report.estimates if report.passed else ():
        say(f"estimated: {reason}")
    say(f"flash: {report.flash_bytes:,}{_budget(report.flash_budget)} bytes for the model alone")
    target = report.device or "TFLM's reference kernels"
    counts = f"blockers: {len(report.blockers)}, warnings: {len(report.warnings)}"
    say(f"{'PASS' if report.passed else 'FAIL'} for {target} ({counts})")
