"""microtwin memory"""

from collections.abc import Sequence
from typing import Annotated

from microtwin.tools import memory
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.memory import MemoryReport, SharedArena, tables


def command(
    models: options.ModelsArgument,
    html: Annotated[str | None, Flag("Write a page with a map of the arena.", "FILE")] = None,
    csv: Annotated[str | None, Flag("Write a row for each model.", "FILE")] = None,
    baseline: Annotated[
        str | None, Flag("Exit 1 if an arena has grown since this --json.", "OLD.json")
    ] = None,
    shared: Annotated[bool, Flag("Size one arena for models that take turns.")] = False,
    detail: Annotated[bool, Flag("Also the overhead's parts, the peak and each operator.")] = False,
    *,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> bool:
    """Size the arena and the flash to the byte, or compare several models."""
    device, limits = setup.chip, setup.limits
    refuse_overwrite([html, csv], [*models, baseline, *setup.files])
    loaded = [setup.load(model) for model in models]
    reports = [memory.measure_memory(model, device, limits=limits) for model in loaded]
    together = memory.measure_shared_memory(loaded, device, limits=limits) if shared else None
    growth = memory.compare_to_baseline(reports, baseline) if baseline else []
    comparison = tables.comparison_table(reports)
    files = {html: memory.render_page(reports)} if html else {}
    write_files(files | ({csv: tables.as_csv(comparison)} if csv else {}))
    if json:
        document = {"models": reports} if reports[1:] or shared else reports[0].to_dict()
        document |= {"shared": together} if shared else {}
        print_json(document | ({"growth": growth} if baseline else {}))
    elif reports[1:] or shared:
        if together:
            _print_shared(together, reports)
        print_table(*comparison)
        if library := reports[0].library:
            say(f"Library: {library}.")
    else:
        _print(reports[0], detail)
    for grown in growth:
        warn(grown, "growth")
    return not growth


def _size(minimum: int, estimates: Sequence[str]) -> str:
    return f"{'about ' * bool(estimates)}{minimum:,} bytes"


def _print_shared(arena: SharedArena, reports: Sequence[MemoryReport]) -> None:
    apart, device = sum(report.arena.minimum for report in reports), reports[0].device
    size = _size(arena.minimum, arena.estimates)
    say(f"On {device}, one arena of {size} serves them all, in place of {apart:,} apart.")
    parts = f"tensors {arena.head:,}, overhead {arena.tail:,}, used {arena.used:,}"
    say(f"{parts} ({reports[0].basis})")
    say("They must take turns, and a run overwrites the others' inputs and outputs.")
    for reason in arena.estimates:
        say(f"Estimated: {reason}.")
    say()


def _print(report: MemoryReport, detail: bool) -> None:
    size = _size(report.arena.minimum, report.estimates)
    say(f"On {report.device}, {report.model} needs an arena of {size}.")
    beside, about = report.firmware, "about " * report.firmware.estimated
    say(f"The arena's figures: {report.basis}.")
    say(f"Flash: {report.flash.total:,} bytes of model, {about}{beside.code:,} of code.")
    say(f"Other RAM: {beside.static_ram:,} bytes static, {beside.stack:,} of stack.")
    if peak := report.peak:
        say(f"The peak is at operator {peak.operator} ({peak.opcode}).")
    arena, *others = tables.summary_tables(report)
    others += tables.peak_table(report), tables.operator_table(report)
    for table in (arena, *others) if detail else (arena,):
        say()
        print_table(*table)
    say()
    for remark in tables.remarks(report):
        say(remark)
