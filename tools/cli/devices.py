"""microtwin devices"""

from typing import Annotated

from typer import Argument

from microtwin.devices import all_releases
from microtwin.tools.cli.options import JsonOption
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each
from microtwin.tools.devices import DeviceSummary, describe_devices

_SIZES = "RAM KiB", "in one piece", "PSRAM KiB", "flash KiB"
_HEADERS = "name", "MHz", *_SIZES, "TFLM", "kernels", "arena figures", "what it is"


def command(
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME_OR_FILE", help="Only these, as --device takes them."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """List the chips and boards, with their builds and budgets."""
    found = describe_devices(*names or ())
    if json:
        print_json({"devices": found})
        return
    print_table(_HEADERS, map(_row, found))
    for device in found:
        say_each(device.name, device.notes)
    if not names:
        say("\nRAM and flash are the whole chip's, of which the firmware needs a part.")
        say("Versions follow an @: esp32-s3@1.3.3+1.1.2, esp32-s3@esphome, nrf52840@reference.")
        say(f"So do the libraries for Arm chips: {', '.join(all_releases())}.")


def _row(device: DeviceSummary) -> tuple[object, ...]:
    memory = device.ram, device.largest_block or device.ram, device.psram, device.flash
    sizes = (size and size // 1024 for size in memory)
    kernels = " ".join(filter(None, (device.kernels, device.kernels_version, device.variant)))
    return device.name, device.mhz, *sizes, device.tflm, kernels, device.basis, device.description
