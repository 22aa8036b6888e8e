"""microtwin export"""

import re
from pathlib import Path
from typing import Annotated, Any

from microtwin.devices import IDF_COMPONENT
from microtwin.schema import read_text
from microtwin.tools.cli import options, sources
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.cli.verdicts import severity
from microtwin.tools.export.firmware import export_firmware, prepare_export

_FLAGS = flags_of(
    export_firmware,
    name=Flag("What the names in C start with."),
    golden=sources.GOLDEN,
    probe=Flag("Also write the probe whose log `calibrate` reads."),
    force=Flag("Write in spite of blockers, and list them there."),
    labels=Flag("Put these class names in the header.", "FILE"),
)


def command(
    models: options.ModelsArgument,
    output: sources.FolderOption = Path("firmware"),
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    tolerance: ToleranceFlags,
    check: sources.CheckOption = False,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> bool:
    """Write the model's C array, its arena size and its operator resolver."""
    result = prepare_export(models, setup, tolerance=tolerance, **flags)
    if result.device and not setup.device_name:
        warn(f"exporting for {result.device}, whose build the model was optimised for", "note")
    for finding in (*result.blockers, *result.warnings):
        warn(finding, severity(finding))
    texts = _without_own_component(result.files, output / IDF_COMPONENT)
    inputs = *models, flags.get("golden"), flags.get("labels"), *setup.files
    stale = sources.update_sources(output, texts, inputs, check=check)
    files = [str(output / name) for name in texts]
    if json:
        findings = {"blockers": result.blockers, "warnings": result.warnings}
        print_json({"files": files, **findings} | ({"stale": stale} if check else {}))
    elif files:
        say(sources.describe_stale(stale) if check else "\n".join(files))
    else:
        say("Nothing was written. --force writes in spite of the blockers.")
    return bool(files) and not (check and stale)


def _without_own_component(files: dict[str, str], path: Path) -> dict[str, str]:
    """Leave alone an idf_component.yml that differs from ours in more than its versions."""
    if IDF_COMPONENT not in files or not path.is_file():
        return files
    old, new = read_text(path), files[IDF_COMPONENT]
    if len({re.sub(r"[\d\s]", "", text) for text in (old, new)}) == 1:
        return files
    if missing := [line.strip() for line in new.splitlines()[-2:] if line not in old]:
        warn(f"{path} is yours, and was left alone. Pin these in it: {'; '.join(missing)}")
    return {name: text for name, text in files.items() if name != IDF_COMPONENT}
