"""microtwin compile"""

from pathlib import Path
from typing import Annotated, Any

from microtwin.tools.cli import options, sources
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.compiling import CompileReport, compile_model

_FLAGS = flags_of(
    compile_model,
    name=Flag("What the files and the names in C start with.", "NAME"),
    golden=sources.GOLDEN,
    ram=Flag("Fuse only as many layers as it takes to fit, such as 64K.", "SIZE"),
    small=Flag("Share kernels between layers, for the least flash."),
    input_rows=Flag("Take the input row by row, through a callback."),
)


def command(
    model: options.ModelArgument,
    output: sources.FolderOption = Path("firmware"),
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    tolerance: ToleranceFlags,
    check: sources.CheckOption = False,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> bool:
    """Write the model as plain C that needs no runtime, with the same outputs."""
    report = compile_model(model, setup.device, tolerance=tolerance, limits=setup.limits, **flags)
    inputs = model, flags.get("golden"), *setup.files
    stale = sources.update_sources(output, report.sources, inputs, check=check)
    files = [str(output / name) for name in report.sources]
    if json:
        print_json(report.to_dict() | {"files": files} | ({"stale": stale} if check else {}))
    elif check and report.fits:
        say(sources.describe_stale(stale))
    else:
        _print_figures(report)
        say("\n".join(files) or "Nothing was written: even the smallest arena exceeds --ram.")
    return report.fits and not (check and stale)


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
    say_each("note", report.notes)
