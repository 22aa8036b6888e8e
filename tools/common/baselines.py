"""The JSON of an earlier `microtwin memory` or `microtwin check`, and finding models in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PureWindowsPath

from microtwin.schema import InputError, Location, decode_text
from microtwin.tools.io.files import PathLike, read_file
from microtwin.tools.io.records import parse_record

SAVE_AGAIN = "Save the output of `microtwin memory --json` or `check --json` for the same device"


@dataclass(frozen=True, eq=False)
class BaselineEntry:
    """One model's figures. `check` gives `flash_bytes`, and `memory` gives `flash`."""

    arena: dict[str, int] | None
    model: str | None = None
    device: str | None = None
    flash_bytes: int | None = None
    flash: dict[str, int] = field(default_factory=dict)
    milliseconds: dict[str, float] | None = None


def read_baseline(baseline: PathLike, device: str) -> list[BaselineEntry]:
    """Return an entry for each model of a baseline, which must be for this device."""
    where = Location(str(baseline))
    text = decode_text(read_file(baseline), where)
    try:
        if "models" not in parse_record(text, dict[str, object]):
            text = f'{{"models": [{text}]}}'
        entries = parse_record(text, _Baseline).models
    except ValueError as error:
        raise InputError(f"is not a memory report ({error})", where, SAVE_AGAIN) from None
    for saved in (entry.device or "cortex-m4" for entry in entries):
        if saved not in (device, device.replace("@esphome", "@1.3.3+1.1.2")):  # As 0.2 wrote it.
            raise InputError(f"is for the device {saved!r}, not {device!r}", where, SAVE_AGAIN)
    return entries


@dataclass
class _Baseline:
    models: list[BaselineEntry]


def pair_entries(
    paths: Sequence[str | None], entries: Sequence[BaselineEntry]
) -> dict[int, BaselineEntry]:
    """Return for each path's position the one entry whose own path ends most like it, if any.

    The closest paths pair first, so that a new model cannot take its namesake's entry.
    """
    if len(paths) == len(entries) == 1:
        return {0: entries[0]}
    likeness = [{entry: _likeness(path, entry.model) for entry in entries} for path in paths]
    pairs: dict[int, BaselineEntry] = {}
    for at in sorted(range(len(paths)), key=lambda at: -max(likeness[at].values(), default=0)):
        left = {entry: n for entry, n in likeness[at].items() if n and entry not in pairs.values()}
        best = [entry for entry, n in left.items() if n == max(left.values())]
        if len({entry.model for entry in best}) == 1:
            pairs[at] = best[0]
    return pairs


def _likeness(a: str | None, b: str | None) -> int:
    """Return how many parts of two paths agree from the end, and one more if they are equal."""
    pairs = zip(*(reversed(PureWindowsPath(str(path)).parts) for path in (a, b)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) + (a == b)
