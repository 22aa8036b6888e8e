"""microtwin memory"""

from dataclasses import asdict
from typing import Annotated

import typer

from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.files import refuse_overwrite, write_files
from microtwin.tools.memory import (
    MemoryReport,
    compare_to_baseline,
    measure_memory,
    render_page,
    tables,
)

app = typer.Typer()


@app.command()
def memory(
    models: options.ModelsArgument,
    device: options.DeviceOption = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page with a map of the arena.")
    ] = None,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a row for each model.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="OLD.json", help="Exit 1 if an arena has grown since this --json."),
    ] = None,
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
) -> None:
    """Size the arena and the flash to the byte, or compare several models."""
    limits = options.parse_limits(limit)
    for output, other in ((html, csv), (csv, None)):
        if output:
            refuse_overwrite(output, [*models, device, baseline, other, *(plugin or ())])
    loaded = (options.open_model(model, plugin, limit) for model in models)
    reports = [measure_memory(model, device, limits=limits) for model in loaded]
    growth = compare_to_baseline(reports, baseline) if baseline else []
    comparison = tables.comparison_table(reports)
    files = {html: render_page(reports)} if html else {}
    write_files(files | ({csv: tables.as_csv(comparison)} if csv else {}))
    if json:
        document = {"models": reports} if reports[1:] else asdict(reports[0])
        print_json(document | ({"growth": growth} if baseline else {}))
    elif reports[1:]:
        print_table(comparison.headers, comparison.rows)
    else:
        _print(reports[0])
    for grown in growth:
        warn(grown, "growth")
    raise typer.Exit(1 if growth else 0)


def _print(report: MemoryReport) -> None:
    for table in (tables.operator_table(report), tables.peak_table(report)):
        print_table(table.headers, table.rows)
        say()
    arena, *others = tables.summary_tables(report)
    for table in (*others, arena):
        print_table(table.headers, table.rows)
        say()
    for remark in tables.remarks(report):
        say(remark)
    size = f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}"
    say(f"On {report.device}, {report.model} needs an arena of {size} bytes.")
