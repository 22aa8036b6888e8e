"""The device that an ESP-IDF project builds for, from its dependencies.lock."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from microtwin.devices.build import Device
from microtwin.devices.catalog import espressif_device, is_espressif, shipped_name
from microtwin.schema import InputError, Location

_BUILD_FIRST = "Add it to the project and run `idf.py reconfigure`, or write esp32-s3@1.4.0+1.2.3"
_SKIPS_NUDGE = "CONFIG_NN_SKIP_NUDGE can move rare outputs of 1x1 convolutions by one step"


def read_lock(path: Path) -> Device:
    """An `sdkconfig` beside the file adds the clock, and whether ESP-NN is plain ANSI C."""
    import yaml  # Few commands need it, and it would slow them all.

    where = Location(str(path))
    try:
        lock = yaml.load(path.read_bytes(), yaml.BaseLoader)  # It leaves 1.10 a string.
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", where) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"is no YAML file: {error}", where) from None
    components, target = _entry(lock, "dependencies"), _entry(lock, "target")
    if not (isinstance(components, dict) and isinstance(target, str)):
        raise InputError("is no lock file of ESP-IDF: it lacks `dependencies` or `target`", where)
    name = shipped_name(target)
    if name is None or not is_espressif(name):
        fix = "Name a chip with the same kernels, such as esp32-c6, and pass --ram"
        raise InputError(f"is for the chip {target!r}, which is not known", where, fix)
    wrappers, library = (_version(components, c, where) for c in ("esp-tflite-micro", "esp-nn"))
    config = _settings(path.with_name("sdkconfig"))
    device = espressif_device(name, wrappers, library, ansi=config.get("NN_ANSI_C") == "y")
    if config.get("NN_SKIP_NUDGE") == "y" and device.build.library.variant in ("s3", "p4"):
        device = replace(device, notes=(*device.notes, _SKIPS_NUDGE))
    mhz = config.get("ESP_DEFAULT_CPU_FREQ_MHZ", "")
    return replace(device, mhz=int(mhz)) if re.fullmatch(r"[1-9]\d{1,3}", mhz) else device


def _entry(table: object, key: str) -> object:
    return table.get(key) if isinstance(table, dict) else None


def _version(components: dict[str, Any], wanted: str, where: Location) -> str:
    """Components from git or a folder have no namespace, and a commit or `*` as their version."""
    for name, component in components.items():
        version = _entry(component, "version")
        if re.split("/|__", name)[-1] == wanted and isinstance(version, str):
            return version
    raise InputError(f"names no version of {wanted}", where, _BUILD_FIRST)


def _settings(path: Path) -> dict[str, str]:
    try:
        text = path.read_text("latin-1")
    except OSError:
        return {}
    return dict(re.findall(r"^CONFIG_(\w+)=(\w+)", text, re.MULTILINE))
