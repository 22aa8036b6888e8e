"""From what a user passes as `--device` to a device."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from microtwin.devices.build import Device, assemble
from microtwin.devices.catalog import shipped_device, shipped_name, unknown_device
from microtwin.devices.firmware import OperatorSource, read_firmware
from microtwin.devices.reference.history import PINNED, Tflm
from microtwin.schema import UsageError, read_text

DEFAULT_DEVICE = "cortex-m4"
PINNED_DEVICE = "reference TFLM"
DeviceSource = str | os.PathLike[str] | Device | None
"""A shipped name, the path of a profile or of a dependencies.lock, or None for the default."""


def with_operators(device: Device, operators: OperatorSource | None) -> Device:
    """Return the device with a resolver that registers these operators alone, if any are given."""
    if operators is None:
        return device
    firmware, known = read_firmware(operators), device.build.firmware
    firmware = replace(firmware, demands=known.demands) if known else firmware
    return replace(device, build=replace(device.build, firmware=firmware))


def load_device(source: DeviceSource = None) -> Device:
    """Return the device for a path, or for a name such as `esp32-s3@1.3.3+1.1.2`."""
    if isinstance(source, Device):
        return source
    if source is None:
        return shipped_device(DEFAULT_DEVICE)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"the device is {source!r}, but must be a name, a path or a Device")
    path = Path(source)
    is_lock = ".lock" in path.suffixes and path.suffix != ".toml"  # Also dependencies.lock.esp32s3.
    if not is_lock and path.suffix != ".toml":
        if isinstance(source, str) and shipped_name(source):
            return shipped_device(source)
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise unknown_device(str(source))
    # Most commands name a shipped device, and start sooner without these.
    if is_lock:
        from microtwin.devices.idf_project import read_lock

        return read_lock(path)
    from microtwin.devices.profiles import parse_profile

    return parse_profile(read_text(path), path)


@cache
def pinned_device() -> Device:
    """Return the TFLM that microtwin's own kernels reproduce, on the default device's core."""
    default = load_device()
    build = assemble(Tflm("pinned", PINNED), default.build.abi)
    return replace(default, name=PINNED_DEVICE, build=build)
