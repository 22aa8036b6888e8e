"""The build that an Arm chip runs: today's TFLM, that of an earlier day, or a library's release."""

import tomllib
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, cast

from microtwin.devices.abi import ARM_EABI, ARM_EABI_FULL_TENSORS
from microtwin.devices.build import Basis, Build, Release, assemble
from microtwin.devices.defects import Defect
from microtwin.devices.library import Library
from microtwin.devices.reference import REFERENCE
from microtwin.devices.reference.history import FIRST_DAY, MEASURED_TFLM, Tflm
from microtwin.interpreter import Verdict
from microtwin.schema import UsageError

_WITH_CMSIS_NN = "+cmsis-nn"
_NOT_INHERITED = ("aliases", "measured")


@cache
def all_releases() -> dict[str, Release]:
    """Return each release by the name that follows a device's `@`."""
    text = Path(__file__).with_name("releases.toml").read_text("utf-8")
    rows: dict[str, dict[str, Any]] = {}
    for name, row in tomllib.loads(text).items():
        base = rows.get(row.pop("extends", ""), {})
        rows[name] = {key: base[key] for key in base if key not in _NOT_INHERITED} | row
    return {name: Release(**row) for name, row in rows.items()}


def find_release(name: str) -> Release | None:
    """Return the release with this name or alias."""
    return next((r for key, r in all_releases().items() if name in (key, *r.aliases)), None)


@cache
def arm_build(kernels: str, version: str) -> tuple[Build, Basis]:
    """Return the build that `version` names, and what its arena figures rest on.

    `kernels` is "reference" or the variant of CMSIS-NN for the chip's core.
    """
    if version in ("", "reference", MEASURED_TFLM.name):
        library = _library("reference" if version == "reference" else kernels, MEASURED_TFLM.day)
        return assemble(MEASURED_TFLM, ARM_EABI, library), Basis.EMULATOR
    if release := find_release(version.removesuffix(_WITH_CMSIS_NN)):
        chosen = version.endswith(_WITH_CMSIS_NN) or not release.optional_cmsis_nn
        return _released(version, release, kernels if chosen else "reference")
    day = _day(version)
    build = assemble(Tflm(version, day), ARM_EABI, _library(kernels, day))
    estimate = f"TFLM of {version} was not measured, and may need more"
    return replace(build, estimate=estimate, promises_fit=False), Basis.GUESS


def _library(kernels: str, day: date, release: Release | None = None) -> Library:
    if kernels == "reference":
        return REFERENCE
    from microtwin.devices.cmsis_nn import Variant, cmsis_nn  # Only its own chips load a library.

    variant = cast(Variant, kernels)
    if release is None:
        return cmsis_nn(variant, day)
    return replace(cmsis_nn(variant, day, release.reference), version=f"of {release.cmsis_nn}")


def _released(name: str, release: Release, kernels: str) -> tuple[Build, Basis]:
    tflm = Tflm(name, release.tflm, release.assertions)
    abi = ARM_EABI if release.static_memory else ARM_EABI_FULL_TENSORS
    build = assemble(tflm, abi, _library(kernels, release.tflm, release))
    message, fix = f"{release.title} has no such operator", "Replace this layer"
    lacking = Defect("missing-operator", tuple(release.lacks), message, fix, Verdict.TFLM_REFUSES)
    build = replace(build, release=release, defects=(*build.defects, lacking))
    if kernels in release.measured:
        return build, Basis.EMULATOR
    estimate = f"{release.title} was not run{' on this core' * bool(release.measured)}"
    if release.tflm < FIRST_DAY or kernels == "helium":
        estimate += ", and may need more"
        return replace(build, estimate=estimate, promises_fit=False), Basis.GUESS
    return replace(build, estimate=estimate), Basis.SOURCE


def _day(version: str) -> date:
    try:
        day = date.fromisoformat(version)
    except ValueError:
        raise UsageError(
            f"unknown library or version {version!r} after the @",
            fix=f"Write one of {', '.join(all_releases())}; or the date of your TFLM, as in "
            f"nrf52840@2024-06-01; or nrf52840@reference for the reference kernels",
        ) from None
    if day < FIRST_DAY:
        raise UsageError(
            f"TFLM of {day} is too old: its history is known from {FIRST_DAY} on",
            fix="Update TFLM, or describe it in a profile that `microtwin calibrate` measured",
        )
    return day
