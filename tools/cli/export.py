"""microtwin export"""

from pathlib import Path
from typing import Annotated

import typer

from microtwin.schema import Location, UsageError
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.export.firmware import prepare_export
from microtwin.tools.io.files import refuse_overwrite, write_files

app = typer.Typer()


@app.command()
@options.with_flags
def export(
    models: options.ModelsArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the sources.")
    ] = Path("firmware"),
    name: Annotated[str | None, typer.Option(help="What the names in C start with.")] = None,
    golden: Annotated[
        str | None, typer.Option(metavar="G.npz", help="Also write this golden as a self-test.")
    ] = None,
    *,
    tolerance: ToleranceFlags,
    probe: Annotated[
        bool, typer.Option("--probe", help="Also write the probe whose log `calibrate` reads.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Write in spite of blockers, and list them there.")
    ] = False,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Write the model's C array, its arena size and its operator resolver."""
    result = prepare_export(models, setup, name, golden, tolerance, probe, force)
    if result.device and not setup.device_name:
        warn(f"exporting for {result.device}, whose build the model was optimised for", "note")
    for finding in (*result.blockers, *result.warnings):
        warn(finding, "blocker" if finding.blocks else "warning")
    files = {str(output / file): source for file, source in result.files.items()}
    if files:
        refuse_overwrite(files, [*models, golden, *setup.files])
        _make_folder(output)
        write_files(files)
    if json:
        print_json({"files": list(files), "blockers": result.blockers, "warnings": result.warnings})
    else:
        say("\n".join(files) or "Nothing was written. --force writes in spite of the blockers.")
    raise typer.Exit(0 if files else 1)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot be a folder: {error.strerror}", Location(str(folder))) from None
