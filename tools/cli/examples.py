"""microtwin examples"""

import shutil
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from microtwin.schema import Location, UsageError
from microtwin.tools.cli.options import OUTPUT, Flag, JsonOption
from microtwin.tools.cli.terminal import print_json, say


def command(
    output: Annotated[Path, Flag("A folder that does not exist.", "DIR", OUTPUT)] = Path(
        "examples"
    ),
    json: JsonOption = False,
) -> None:
    """Copy the models and data that the tutorial and the manual use."""
    source = str(files("microtwin.examples"))
    try:
        shutil.copytree(source, output, ignore=shutil.ignore_patterns("__*"))
    except OSError as error:
        message = f"cannot be made: {error.strerror or error}"
        raise UsageError(message, Location(str(output)), "Name a new folder with -o") from None
    print_json({"folder": str(output)}) if json else say(f"Wrote {output}.")
