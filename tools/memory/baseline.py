"""Comparing reports with the JSON of an earlier `microtwin memory`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from microtwin.schema import InputError, Location
from microtwin.tools.files import PathLike, read_file
from microtwin.tools.memory.report import MemoryReport

_SAVE_AGAIN = "Save the output of `microtwin memory --json` for the same models and device"


@dataclass(frozen=True, slots=True)
class Growth:
    model: str | None
    figure: str
    """A key of the report's `arena`."""
    before: int
    after: int

    def __str__(self) -> str:
        change = f"{self.after - self.before:,} bytes, from {self.before:,} to {self.after:,}"
        return f"{self.model}: the arena's {self.figure} grew by {change}"


def compare_to_baseline(reports: Sequence[MemoryReport], baseline: PathLike) -> list[Growth]:
    """Each figure of an arena that grew. Several models pair by path, or else by file name."""
    where = Location(str(baseline))
    entries, grown = _entries(baseline, where), []
    for report in reports:
        old = entries[0] if len(entries) == len(reports) == 1 else _entry_of(report, entries, where)
        if old.get("device", report.device) != report.device:
            message = f"is for the device {old['device']!r}, not {report.device!r}"
            raise InputError(message, where, _SAVE_AGAIN)
        for figure, after in asdict(report.arena).items():
            before = old["arena"].get(figure)
            if not isinstance(before, int):
                raise InputError(f"has no number for the arena's {figure}", where, _SAVE_AGAIN)
            if after > before:
                grown.append(Growth(report.model, figure, before, after))
    return grown


def _entries(baseline: PathLike, where: Location) -> list[dict[str, Any]]:
    try:
        saved = json.loads(read_file(baseline))
    except (ValueError, RecursionError) as error:
        raise InputError(f"is no JSON: {error}", where, _SAVE_AGAIN) from None
    entries = saved.get("models", [saved]) if isinstance(saved, dict) else None
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("arena"), dict) for entry in entries
    ):
        raise InputError("is no memory report", where, _SAVE_AGAIN)
    return entries


def _entry_of(
    report: MemoryReport, entries: Sequence[dict[str, Any]], where: Location
) -> dict[str, Any]:
    name = Path(report.model or "").name
    found = [entry for entry in entries if entry.get("model") == report.model][:1]
    found = found or [e for e in entries if PureWindowsPath(str(e.get("model"))).name == name]
    if len(found) != 1:
        raise InputError(f"has {len(found) or 'no'} models named {name!r}", where, _SAVE_AGAIN)
    return found[0]
