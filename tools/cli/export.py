"""microtwin export"""

from pathlib import Path
from typing import Annotated

import typer

from microtwin.schema import Location, UsageError
from microtwin.tools.check import check_model
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import AtolOption, RtolOption, StepsOption
from microtwin.tools.export import export_firmware
from microtwin.tools.files import refuse_overwrite, write_files
from microtwin.tools.golden import Tolerance
from microtwin.tools.golden.comparison import DEFAULT_TOLERANCE

app = typer.Typer()

_FIRMWARE_CAN_SUPPLY = ("custom", "npu")


@app.command()
def export(
    models: options.ModelsArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the sources.")
    ],
    device: options.DeviceOption = None,
    name: Annotated[str | None, typer.Option(help="What the names in C start with.")] = None,
    golden: Annotated[
        str | None, typer.Option(metavar="G.npz", help="Also write this golden as a self-test.")
    ] = None,
    steps: StepsOption = DEFAULT_TOLERANCE.steps,
    rtol: RtolOption = DEFAULT_TOLERANCE.rtol,
    atol: AtolOption = DEFAULT_TOLERANCE.atol,
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
) -> None:
    """Write the model's C array, its arena size and its operator resolver."""
    limits, tolerance = options.parse_limits(limit), Tolerance(steps, rtol, atol)
    loaded = [options.open_model(model, plugin, limit) for model in models]
    blockers = []
    for report in (check_model(model, device, limits=limits) for model in loaded):
        for finding in report.blockers + report.warnings:
            blocks = finding in report.blockers and finding.cause not in _FIRMWARE_CAN_SUPPLY
            warn(finding, "blocker" if blocks else "warning")
            blockers += [finding] * blocks
    files = {}
    if not blockers:
        sources = export_firmware(
            loaded, device, name=name, golden=golden, tolerance=tolerance, limits=limits
        )
        files = {str(output / file): source for file, source in sources.items()}
        for path in files:
            refuse_overwrite(path, [*models, golden, device])
        _make_folder(output)
        write_files(files)
    if json:
        print_json({"files": list(files), "blockers": blockers})
    else:
        say("\n".join(files) or "Nothing was written, as TFLM would not run this.")
    raise typer.Exit(1 if blockers else 0)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot be a folder: {error.strerror}", Location(str(folder))) from None
