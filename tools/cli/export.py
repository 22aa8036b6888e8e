"""microtwin export"""

import re
from pathlib import Path
from typing import Annotated

import typer

from microtwin.devices import IDF_COMPONENT
from microtwin.schema import read_text
from microtwin.tools.cli import options
from microtwin.tools.cli.sources import CheckOption, describe_stale, update_sources
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.export.firmware import prepare_export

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
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="Put these class names in the header.")
    ] = None,
    check: CheckOption = False,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Write the model's C array, its arena size and its operator resolver."""
    result = prepare_export(models, setup, name, golden, tolerance, probe, force, labels)
    if result.device and not setup.device_name:
        warn(f"exporting for {result.device}, whose build the model was optimised for", "note")
    for finding in (*result.blockers, *result.warnings):
        warn(finding, "blocker" if finding.blocks else "warning")
    sources = _without_own_component(result.files, output / IDF_COMPONENT)
    stale = update_sources(output, sources, [*models, golden, labels, *setup.files], check=check)
    files = [str(output / name) for name in sources]
    if json:
        findings = {"blockers": result.blockers, "warnings": result.warnings}
        print_json({"files": files, **findings} | ({"stale": stale} if check else {}))
    elif files:
        say(describe_stale(stale) if check else "\n".join(files))
    else:
        say("Nothing was written. --force writes in spite of the blockers.")
    raise typer.Exit(0 if files and not (check and stale) else 1)


def _without_own_component(sources: dict[str, str], path: Path) -> dict[str, str]:
    """Leave alone an idf_component.yml that differs from ours in more than its versions."""
    if IDF_COMPONENT not in sources or not path.is_file():
        return sources
    old, new = read_text(path), sources[IDF_COMPONENT]
    if len({re.sub(r"[\d\s]", "", text) for text in (old, new)}) == 1:
        return sources
    if missing := [line.strip() for line in new.splitlines()[-2:] if line not in old]:
        warn(f"{path} is yours, and was left alone. Pin these in it: {'; '.join(missing)}")
    return {name: source for name, source in sources.items() if name != IDF_COMPONENT}
