"""`microtwin optimize`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from microtwin.schema import Location, UsageError
from microtwin.static_alloc.packing import DEFAULT_TIME_LIMIT
from microtwin.tools.cli.options import (
    DeviceOption,
    JsonOption,
    LimitOption,
    ModelArgument,
    PluginOption,
    open_model,
    parse_limits,
)
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.files import refuse_overwrite, write_files
from microtwin.tools.optimize import OptimizeReport, optimize_model

app = typer.Typer()

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp")


@app.command()
def optimize(
    model: ModelArgument,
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
            help="Level 3: convolutions and others overlap their input. Reference kernels only.",
        ),
    ] = False,
    device: DeviceOption = None,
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
    as_json: JsonOption = False,
    plugin: PluginOption = None,
    limit: LimitOption = None,
) -> None:
    """Write the same network with a memory plan that needs a smaller arena."""
    if output.suffix.lower() in _SOURCE_SUFFIXES:
        fix = "Write a model file, then make the C array with microtwin export"
        raise UsageError("would not be C source", Location(str(output)), fix)
    loaded = open_model(model, plugin, limit)
    refuse_overwrite(output, [model, loaded.source, device, *(plugin or ())])
    optimized = optimize_model(
        loaded,
        inplace=inplace,
        overlap=overlap,
        device=device,
        keep_inputs=keep_inputs,
        keep=keep or (),
        reorder=reorder,
        time_limit=time_limit,
        progress=lambda head, bound: warn(f"head {head:,}, lower bound {bound:,}", "searching"),
        limits=parse_limits(limit),
    )
    write_files({str(output): optimized.data})
    for warning in optimized.report.warnings:
        warn(warning)
    if as_json:
        print_json({"model": model, "output": output, **asdict(optimized.report)})
    else:
        _print_report(optimized.report, output)


def _print_report(report: OptimizeReport, output: Path) -> None:
    rows = []
    for figure in ("head", "minimum"):
        before, after = getattr(report.before, figure), getattr(report.after, figure)
        rows.append((figure, before, after, f"{after / before - 1:+.1%}" if before else ""))
    print_table((f"arena on {report.device}", "before", "after", "change"), rows)
    verdict = "proven optimal" if report.optimal else "not proven optimal"
    order = "the new order" if report.reordered else "the file's order"
    say(f"Lower bound: {report.lower_bound:,}. The head is {verdict} for {order} of operators.")
    if report.kept:
        indices = ", ".join(map(str, report.kept))
        say(f"Kept tensors: {indices}. They add {report.keep_cost:,} bytes to the head.")
    for reason in report.estimates:
        say(f"Estimated: {reason}")
    say(f"Level {report.level}: safe for {report.safe_for}.")
    say(f"Wrote {output} ({report.file_growth:+,} bytes).")
