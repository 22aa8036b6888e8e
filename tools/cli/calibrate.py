"""microtwin calibrate"""

from typing import Annotated

import typer

from microtwin.tools.calibration import calibrate as calibrate_logs
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, say
from microtwin.tools.io.files import refuse_overwrite, write_files

app = typer.Typer()

_MOST_DIFFERENCES = 12


@app.command()
@options.with_flags
def calibrate(
    logs: Annotated[
        list[str], typer.Argument(metavar="LOG", help="What `export --probe`'s code printed.")
    ],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="BOARD.toml", help="Where to write the profile."),
    ],
    mhz: Annotated[
        float | None, typer.Option("--mhz", metavar="MHZ", help="Its clock during the probe.")
    ] = None,
    *,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Turn a probe's log into a profile of that chip, for --device."""
    refuse_overwrite(output, [*logs, *setup.files])
    device = setup.device if setup.device_name else None
    found = calibrate_logs(logs, device, mhz=mhz, limits=setup.limits)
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
