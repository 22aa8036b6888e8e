"""The JSON of an earlier `microtwin memory` or `microtwin check`, and finding a model in it."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import PureWindowsPath
from typing import Any

from microtwin.schema import InputError, Location
from microtwin.tools.io.files import PathLike, read_json

Entry = dict[str, Any]

SAVE_AGAIN = "Save the output of `microtwin memory --json` or `check --json` for the same device"


def read_baseline(baseline: PathLike) -> list[Entry]:
    """An entry for each model. Its `arena` is None if the model could not be planned."""
    where = Location(str(baseline))
    saved = read_json(baseline, SAVE_AGAIN)
    entries = saved.get("models", [saved]) if isinstance(saved, dict) else None
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("arena", ()), dict | None)
        for entry in entries
    ):
        raise InputError("is no memory report", where, SAVE_AGAIN)
    return entries


def closest_entries(model: str | None, entries: Sequence[Entry]) -> list[Entry]:
    """Those of this file name whose path ends most like this one's, as in another checkout."""
    if exact := [entry for entry in entries if entry.get("model") == model]:
        return exact[:1]
    shared = [shared_ending(model, entry.get("model")) for entry in entries]
    most = max(shared, default=0)
    return [entry for entry, count in zip(entries, shared, strict=True) if count == most > 0]


def shared_ending(a: object, b: object) -> int:
    """How many parts of two paths agree, from the end."""
    pairs = zip(*(reversed(PureWindowsPath(str(path)).parts) for path in (a, b)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def require_device(entry: Entry, device: str, baseline: PathLike) -> None:
    """`check` writes null for the device whose arena it gives by default."""
    saved = entry.get("device", device) or "cortex-m4"
    if saved not in (device, device.replace("@esphome", "@1.3.3+1.1.2")):  # As 0.2 wrote it.
        message = f"is for the device {saved!r}, not {device!r}"
        raise InputError(message, Location(str(baseline)), SAVE_AGAIN)
