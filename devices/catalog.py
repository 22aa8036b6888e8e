"""The shipped cores, chips and boards, and the versions that may follow an `@` in their names."""

import re
import tomllib
from dataclasses import replace
from difflib import get_close_matches
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from microtwin.devices.arm_builds import arm_build, find_release
from microtwin.devices.build import Basis, Build, Device
from microtwin.devices.firmware import ESPHOME
from microtwin.schema import UsageError

Row = dict[str, Any]

_SIZES = ("ram", "flash", "block", "psram")


@cache
def _rows() -> dict[str, Row]:
    table = tomllib.loads(Path(__file__).with_name("chips.toml").read_text("utf-8"))
    rows: dict[str, Row] = {}
    for name, row in table["devices"].items():
        rows[name] = (rows[row["chip"]] if "chip" in row else table["cores"][row["core"]]) | row
    return rows


def shipped_names() -> list[str]:
    """List the devices: cores first, then chips by maker, then boards."""
    return list(_rows())


def list_devices() -> list[str]:
    """Return the names of the shipped cores, chips and boards."""
    return sorted(_rows())


def _spelling(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.casefold())


@cache
def _names() -> dict[str, str]:
    """Return the listed names by their `_spelling`."""
    return {_spelling(name): name for name in _rows()}


def shipped_name(text: str) -> str | None:
    """Return the listed name that this one spells, whatever its case, hyphens and version."""
    return _names().get(_spelling(text.partition("@")[0]))


def unknown_device(text: str) -> UsageError:
    typed, names = _spelling(text.partition("@")[0]), _names()
    related = [name for name in names if typed and (typed in name or typed.startswith(name))]
    related.sort(key=lambda name: abs(len(name) - len(typed)))
    close = list(dict.fromkeys([*related, *get_close_matches(typed, names)]))[:4]
    guess = f"Did you mean {', '.join(names[name] for name in close)}? " if close else ""
    return UsageError(
        f"unknown device {text!r}",
        fix=f"{guess}`microtwin devices` lists them. For another chip, pass a .toml profile",
    )


def is_espressif(name: str) -> bool:
    return str(_rows()[name].get("chip", name)).startswith("esp32")


def _bare(name: str, build: Build, basis: Basis) -> Device:
    row = _rows()[name]
    if basis == Basis.EMULATOR and row.get("read"):
        basis = Basis.SOURCE
    ram, flash, block, psram = (parse_size(row[key]) if key in row else None for key in _SIZES)
    return Device(
        name,
        row["about"],
        build,
        ram,
        flash,
        mhz=row.get("mhz"),
        core=row["core"],
        fpu=row.get("fpu", True),
        basis=basis,
        whole_chip=ram is not None,
        largest_block=block,
        psram=psram,
        chip=row.get("chip", name),
    )


@cache
def shipped_device(text: str) -> Device:
    name, version = shipped_name(text), text.partition("@")[2].strip().casefold()
    if name is None:
        raise unknown_device(text)
    if version == "compiled":
        return as_compiled(shipped_device(name))
    if not is_espressif(name):
        return _arm_device(name, version)
    from microtwin.devices.esp_nn.builds import NAMED_VERSIONS  # Only its own chips load a library.

    versions = NAMED_VERSIONS.get(version, version).split("+")
    if len(versions) != 2 or not all(re.match(r"v?\d+\.\d+\.\d+", part) for part in versions):
        named = ", ".join(f"{name}@{key}" for key in NAMED_VERSIONS if key)
        raise UsageError(
            f"{text!r} names no versions of esp-tflite-micro and ESP-NN",
            fix=f"Write {name}@1.3.3+1.1.2, {named}, or pass the project's dependencies.lock",
        )
    device = espressif_device(name, versions[0], versions[1])
    if version != "esphome":
        return device
    build = replace(device.build, firmware=ESPHOME)
    return replace(device, name=f"{name}@esphome", build=build, variables_apart=True)


def as_compiled(device: Device) -> Device:
    """Return the same chip, on which the model runs as compiled C in place of under TFLM."""
    name, build = f"{device.name.partition('@')[0]}@compiled", replace(device.build, firmware=None)
    return replace(
        device, name=name, build=build, basis=Basis.COMPILED, notes=(), timing=None, compiled=True
    )


def espressif_device(name: str, wrappers: str, library: str, ansi: bool = False) -> Device:
    """Return the chip with these versions of esp-tflite-micro and of ESP-NN."""
    from microtwin.devices.esp_nn.builds import esp_build, release_of

    row, releases = _rows()[name], (release_of(wrappers), release_of(library))
    chip, versions = row.get("chip", name), "+".join(releases)
    build, basis, notes = esp_build("ansi" if ansi else row["kernels"], *releases, chip=chip)
    device = _bare(name, build, Basis.CHIPS if versions == row.get("on_chips") else basis)
    return replace(device, name=f"{name}@{versions}", notes=notes)


def _arm_device(name: str, version: str) -> Device:
    """Return the device with this version, or else with the library that its users install."""
    row = _rows()[name]
    release = version or row.get("library", "")
    # The core `cortex-m4` has the reference kernels, but a library brings its own.
    own_core = row["kernels"] == "reference" and find_release(release.partition("+")[0])
    build, basis = arm_build("dsp" if own_core else row["kernels"], release)
    notes = (build.release.note,) if build.release and build.release.note else ()
    full_name = f"{name}@{version}" if version else name
    return replace(_bare(name, build, basis), name=full_name, notes=notes)


def parse_size(size: str | int) -> int:
    """Return the bytes of 4096, "256K", "1.5 MiB" or "0x8000". K is 1,024, as for a linker."""
    text = str(size).strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,12}", text):
        return int(text, 16)
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])i?)?b?", text)
    if not match:
        fix = "Write bytes, or a size such as 256K or 1.5M"
        raise UsageError(f"invalid size {size!r}", fix=fix)
    return int(Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " "))
