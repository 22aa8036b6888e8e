"""microtwin compile"""

from pathlib import Path
from typing import Annotated, Any

import typer

from microtwin.tools.cli import options
from microtwin.tools.cli.sources import CheckOption, describe_stale, update_sources
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.compiling import CompileReport, compile_model

app = typer.Typer()

_FLAGS = options.flags_of(
    compile_model,
    name=options.Flag("What the files and the names in C start with.", "NAME"),
    golden=options.Flag("Also write this golden as a self-test.", "G.npz"),
    ram=options.Flag("Fuse only as many layers as it takes to fit, such as 64K.", "SIZE"),
    small=options.Flag("Share kernels between layers, for the least flash."),
    input_rows=options.Flag("Take the input row by row, through a callback."),
)


@app.command("compile")
@options.with_flags
def compile_command(
    model: options.ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the sources.")
    ] = Path("firmware"),
    *,
    choices: Annotated[dict[str, Any], _FLAGS],
    tolerance: ToleranceFlags,
    check: CheckOption = False,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Write the model as plain C that needs no runtime, with the same outputs."""
    report = compile_model(model, setup.device, tolerance=tolerance, limits=setup.limits, **choices)
    inputs = model, choices.get("golden"), *setup.files
    stale = update_sources(output, report.sources, inputs, check=check)
    files = [str(output / name) for name in report.sources]
    if json:
        print_json(report.to_dict() | {"files": files} | ({"stale": stale} if check else {}))
    elif check and report.fits:
        say(describe_stale(stale))
    else:
        _print_figures(report)
        say("\n".join(files) or "Nothing was written: even the smallest arena exceeds --ram.")
    raise typer.Exit(0 if report.fits and not (check and stale) else 1)


def _print_figures(report: CompileReport) -> None:
    say(f"For {report.device}:" if report.device else "Portable C; the figures are a Cortex-M4's:")
    figures = {
        "arena, bytes": report.arena,
        "stack, bytes": report.stack,
        "flash, bytes": report.flash,
        "instructions": report.instructions,
    }
    rows = [
        (name, f.compiled, f.tflm, round(f.compiled / f.tflm, 2) if f.tflm else None)
        for name, f in figures.items()
    ]
    print_table(["", "compiled", "TFLM", "ratio"], rows)
    say(f"basis: the arena is exact; the rest is {report.basis}")
    for note in report.notes:
        say(f"note: {note}")
