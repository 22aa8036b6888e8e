"""microtwin calibrate"""

from typing import Annotated

from typer import Argument

from microtwin.tools.calibration import calibrate
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag
from microtwin.tools.cli.terminal import print_json, say
from microtwin.tools.io.files import refuse_overwrite, write_files

_MOST_DIFFERENCES = 12


def command(
    logs: Annotated[
        list[str], Argument(metavar="LOG", help="What `export --probe`'s code printed.")
    ],
    output: Annotated[str, Flag("Where to write the profile.", "BOARD.toml", options.OUTPUT)],
    mhz: Annotated[float | None, Flag("Its clock during the probe.", "MHZ")] = None,
    *,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Turn a probe's log into a profile of that chip, for --device."""
    refuse_overwrite(output, [*logs, *setup.files])
    device = setup.device if setup.device_name else None
    found = calibrate(logs, device, mhz=mhz, limits=setup.limits)
    write_files({output: found.profile})
    if json:
        print_json(found)
        return
    if found.matches:
        say(f"The log matches {', '.join(found.matches)} to the byte.")
    else:
        say(f"The log matches no known build. The nearest is {found.extends}, but:")
    for difference in found.differences[:_MOST_DIFFERENCES]:
        say(f"  {difference}")
    if more := found.differences[_MOST_DIFFERENCES:]:
        say(f"  and {len(more)} more, which --json lists")
    for number, arena in enumerate(found.arenas, 1):
        say(f"Model {number} used {arena.used:,} bytes, and needs an arena of {arena.minimum:,}.")
    if found.timed_kernels:
        say(f"It times {len(found.timed_kernels)} kernels, for microtwin latency.")
    for note in found.notes:
        say(f"Note: {note}.")
    say(f"Wrote {output}, which extends {found.extends}.")
