"""`microtwin optimize`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from microtwin.passes.splitting import DEFAULT_EXTRA_WORK, REWRITES
from microtwin.schema import Location, UsageError, as_tflite, load_model
from microtwin.static_alloc import DEFAULT_TIME_LIMIT
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.memory import measure_memory, render_page
from microtwin.tools.optimize import OptimizeReport, optimize_model

app = typer.Typer()

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp")


@app.command()
@options.with_flags
def optimize(
    model: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the new model.")],
    inplace: Annotated[
        bool,
        typer.Option(
            "--inplace", help="Level 2: element-wise and reshaping operators reuse their input."
        ),
    ] = False,
    overlap: Annotated[
        bool,
        typer.Option(
            "--overlap",
            help="Level 3: convolutions and others overlap their input. For one library only.",
        ),
    ] = False,
    split: Annotated[
        bool,
        typer.Option("--split", help="Run layers in tiles and channel groups. Implies --inplace."),
    ] = False,
    extra_work: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="The most multiply-adds that --split may add.",
            show_default=f"{DEFAULT_EXTRA_WORK:g}",
        ),
    ] = None,
    ram: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Split no more than this arena needs, or exit 1."),
    ] = None,
    simplify: Annotated[
        bool, typer.Option(help="Remove the operators that do no useful work.")
    ] = True,
    faster: Annotated[
        bool,
        typer.Option("--faster", help="Spend arena, within --ram, and new operators on speed."),
    ] = False,
    strip: Annotated[
        bool, typer.Option("--strip", help="Shrink the file: drop what no firmware reads.")
    ] = False,
    keep_inputs: Annotated[
        bool, typer.Option("--keep-inputs", help="Leave the inputs intact after a run.")
    ] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="TENSOR", help="Leave this name or index intact too. Repeatable."),
    ] = None,
    reorder: Annotated[bool, typer.Option(help="Let operators change places.")] = True,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="For the exact search; 0 turns it off.")
    ] = DEFAULT_TIME_LIMIT,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the memory page, before and after.")
    ] = None,
    as_json: options.JsonOption = False,
    *,
    setup: options.DeviceSetup,
) -> None:
    """Write the same network so that it needs a smaller arena."""
    if output.suffix.lower() in _SOURCE_SUFFIXES:
        fix = "Write a model file, then make the C array with microtwin export"
        raise UsageError("would not be C source", Location(str(output)), fix)
    if extra_work is not None and not split and ram is None:
        raise UsageError("--extra-work only bounds splitting", fix="Add --split")
    loaded, limits = setup.load(model), setup.limits
    if output.suffix.lower() == ".tflite":
        loaded = as_tflite(loaded, limits)
    refuse_misleading_name(output, f".{loaded.format}")
    refuse_overwrite([output, html], [model, loaded.source, *setup.files])
    optimized = optimize_model(
        loaded,
        inplace=inplace,
        overlap=overlap,
        split=split,
        extra_work=DEFAULT_EXTRA_WORK if extra_work is None else extra_work,
        ram=ram,
        strip=strip,
        simplify=simplify,
        faster=faster,
        device=setup.device,
        keep_inputs=keep_inputs,
        keep=keep or (),
        reorder=reorder,
        time_limit=time_limit,
        progress=lambda head, bound: warn(f"head {head:,}", "searching"),
        limits=limits,
    )
    report, files = optimized.report, dict[str, bytes | str]({str(output): optimized.data})
    if html:
        written = replace(load_model(optimized.data, limits=limits), source=str(output))
        device = setup.device if setup.device_name else report.device
        memories = [measure_memory(version, device, limits=limits) for version in (loaded, written)]
        files[html] = render_page(memories, same_scale=True)
    write_files(files)
    for warning in report.warnings:
        warn(warning)
    if as_json:
        print_json({"model": model, "output": output, **asdict(report)})
    else:
        _print_report(report, output)
    raise typer.Exit(0 if report.fits else 1)


def _print_report(report: OptimizeReport, output: Path) -> None:
    say(_headline(report))
    before, after = asdict(report.before), asdict(report.after)
    figures = [(name, before[name], after[name]) for name in ("head", "tail", "minimum")]
    if report.costs_before and report.costs_after:
        before, after = asdict(report.costs_before), asdict(report.costs_after)
        figures += (
            (name.replace("_", "-"), old, after[name])
            for name, old in before.items()
            if old is not None
        )
    rows = ((name, old, new, f"{new / old - 1:+.1%}" if old else "") for name, old, new in figures)
    print_table(("", "before", "after", "change"), rows)
    for change in report.changes:
        say(f"- {change.description}")
    if report.bound_by:
        say(f"Bound by {report.bound_by.message}.")
    if (narrow := report.int8_input_minimum) and (saving := report.after.minimum - narrow) > 0:
        say(f"An int8 input would save {saving:,} bytes more: {narrow:,} in all.")
    if report.new_operators:
        say(f"Register anew: {', '.join(report.new_operators)}. Flash leaves their code out.")
    verdict = "proven optimal" if report.optimal else "not proven optimal"
    order = "the new order" if report.reordered else "the file's order"
    if not any(change.name in REWRITES for change in report.changes):
        say(f"Lower bound: {report.lower_bound:,}. The head is {verdict} for {order} of operators.")
    if report.kept:
        indices, now = (", ".join(map(str, kept)) for kept in (report.kept, report.kept_as))
        moved = f" (now {now})" if now != indices else ""
        say(f"Kept tensors: {indices}{moved}. They add {report.keep_cost:,} bytes to the head.")
    for reason in report.estimates:
        say(f"Estimated: {reason}")
    say(f"Level {report.level}: safe for {report.safe_for}.")
    if report.build:
        say(f"Made for the build {report.build}.")
    say(f"Wrote {output} ({report.file_growth:+,} bytes).")


def _headline(report: OptimizeReport) -> str:
    old, new, device = report.before.minimum, report.after.minimum, report.device
    if not report.fits:
        return (
            f"Does not fit {report.ram:,} bytes on {device}: the smallest arena found is {new:,}."
        )
    was, now = (costs and costs.instructions for costs in (report.costs_before, report.costs_after))
    if new >= old and was and now and now < was:
        arena = f"stays at {old:,}" if new == old else f"grows from {old:,} to {new:,}"
        return f"A run takes {1 - now / was:.1%} fewer instructions; the arena on {device} {arena}."
    if new == old and report.file_growth < 0 and any("strip" in c.name for c in report.changes):
        saved = -report.file_growth
        return f"The file shrinks by {saved:,} bytes; the arena on {device} stays at {old:,}."
    if new == old:
        return f"Nothing gained: the arena on {device} stays at {old:,} bytes."
    if new > old:
        return f"Nothing gained: the arena on {device} grows from {old:,} to {new:,} bytes."
    within = "" if report.ram is None else f", which fits {report.ram:,}"
    return f"The arena on {device} shrinks from {old:,} to {new:,} bytes{within}."
