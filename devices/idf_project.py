"""The files of an ESP-IDF project: its dependencies.lock and sdkconfig, and idf_component.yml."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from microtwin.devices.build import Device
from microtwin.devices.catalog import espressif_device, is_espressif, shipped_name
from microtwin.devices.defects import ONE_STEP, Defect
from microtwin.interpreter import Node
from microtwin.schema import InputError, Location, Op, read_text

IDF_COMPONENT = "idf_component.yml"

_BUILD_FIRST = "Add it to the project and run `idf.py reconfigure`, or write esp32-s3@1.4.0+1.2.3"
_SETTINGS = "NN_ANSI_C", "NN_SKIP_NUDGE", "ESP_DEFAULT_CPU_FREQ_MHZ"


def _has_one_pixel_kernel(node: Node) -> bool:
    return node.input(1).shape[1:3] == (1, 1)


_SKIPS_NUDGE = Defect(
    "skip-nudge",
    Op.CONV_2D,
    "with CONFIG_NN_SKIP_NUDGE, ESP-NN rounds a 1x1 convolution differently",
    "Turn that option off",
    types=("int8, int8, any? -> int8",),
    when=_has_one_pixel_kernel,
    doubt=ONE_STEP,
)


def read_lock(path: Path) -> Device:
    """Return the lock file's device. An sdkconfig beside it adds the clock and ESP-NN's options."""
    import yaml  # An export needs this module, but not the parser.

    where = Location(str(path))
    try:
        lock = yaml.load(read_text(path), yaml.BaseLoader)  # It leaves 1.10 a string.
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"is not valid YAML: {error}", where) from None
    components, target = _entry(lock, "dependencies"), _entry(lock, "target")
    if not (isinstance(components, dict) and isinstance(target, str)):
        raise InputError("is not an ESP-IDF lock file: it lacks `dependencies` or `target`", where)
    name = shipped_name(target)
    if name is None or not is_espressif(name):
        fix = "Name a chip with the same kernels, such as esp32-c6, and pass --ram"
        raise InputError(f"is for the chip {target!r}, which is not known", where, fix)
    wrappers, library = (_version(components, c, where) for c in ("esp-tflite-micro", "esp-nn"))
    config = _settings(path, target)
    device = espressif_device(name, wrappers, library, ansi=config.get("NN_ANSI_C") == "y")
    if config.get("NN_SKIP_NUDGE") == "y" and device.build.library.variant in ("s3", "p4"):
        build = replace(device.build, defects=(*device.build.defects, _SKIPS_NUDGE))
        device = replace(device, build=build)
    mhz = config.get("ESP_DEFAULT_CPU_FREQ_MHZ", "")
    return replace(device, mhz=int(mhz)) if re.fullmatch(r"[1-9]\d{1,3}", mhz) else device


def idf_component(device: Device) -> str | None:
    """Return an idf_component.yml that pins the device's versions, if both are releases."""
    name, _, wrappers = device.tflm.partition(" ")
    versions = wrappers, device.build.library.version
    if name != "esp-tflite-micro" or not all(re.fullmatch(r"\d+\.\d+\.\d+", v) for v in versions):
        return None
    return (
        "# The versions that microtwin judged. Without these lines a project gets the newest\n"
        "# ESP-NN, whose scratch buffers may need a larger arena.\n"
        'dependencies:\n  espressif/esp-tflite-micro: "=={}"\n  espressif/esp-nn: "=={}"\n'
    ).format(*versions)


def _entry(table: object, key: str) -> object:
    return table.get(key) if isinstance(table, dict) else None


def _version(components: dict[str, Any], wanted: str, where: Location) -> str:
    """Return a component's version. One from git has no namespace, and a commit as its version."""
    for name, component in components.items():
        version = _entry(component, "version")
        if re.split("/|__", name)[-1] == wanted and isinstance(version, str):
            return version
    raise InputError(f"names no version of {wanted}", where, _BUILD_FIRST)


def _settings(lock: Path, target: str) -> dict[str, str]:
    """Read `sdkconfig`, or the `sdkconfig.NAME` that PlatformIO and ESPHome write for the chip."""
    found = {}
    for path in filter(Path.is_file, sorted(lock.parent.glob("sdkconfig*"))):
        if path.name.partition(".")[2].split(".")[0] in ("defaults", "old", "ci", "rename"):
            continue
        settings = dict(re.findall(r'^CONFIG_(\w+)="?(\w+)', read_text(path), re.MULTILINE))
        if path.stem == "sdkconfig" and settings.get("IDF_TARGET", target) == target:
            found[path.name] = {key: settings[key] for key in _SETTINGS if key in settings}
    first = next(iter(found.values()), {})
    if "sdkconfig" not in found and any(settings != first for settings in found.values()):
        message = f"lies beside {' and '.join(found)}, which set ESP-NN or the clock differently"
        raise InputError(message, Location(str(lock)), "Copy the one that you build to `sdkconfig`")
    return first
