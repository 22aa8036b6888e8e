"""The releases of TFLM libraries that Arm boards ship, as releases.toml lists them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

_NOT_INHERITED = ("aliases", "measured")


@dataclass(frozen=True, slots=True)
class Release:
    """A row of releases.toml, whose comment explains the fields."""

    title: str
    tflm: date
    cmsis_nn: date | None = None
    aliases: Sequence[str] = ()
    reference: Sequence[str] = ()
    lacks: Sequence[str] = ()
    optional_cmsis_nn: bool = False
    static_memory: bool = True
    assertions: bool | None = None
    both_cores: bool = False
    header: str | None = None
    measured: Sequence[str] = ()
    note: str | None = None


@cache
def all_releases() -> dict[str, Release]:
    """Return each release by the name that follows a device's `@`."""
    rows: dict[str, dict[str, Any]] = {}
    for name, row in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        base = rows.get(row.pop("extends", ""), {})
        rows[name] = {key: base[key] for key in base if key not in _NOT_INHERITED} | row
    return {name: Release(**row) for name, row in rows.items()}


def find_release(name: str) -> Release | None:
    """Return the release with this name or alias."""
    return next((r for key, r in all_releases().items() if name in (key, *r.aliases)), None)
