"""Comparing reports with the JSON of an earlier `microtwin memory`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from microtwin.schema import InputError, Location
from microtwin.tools.common.baselines import (
    SAVE_AGAIN,
    Entry,
    closest_entries,
    read_baseline,
    require_device,
)
from microtwin.tools.io.files import PathLike
from microtwin.tools.memory.report import MemoryReport


@dataclass(frozen=True, slots=True)
class Growth:
    """One figure of one model's arena that is larger than in the baseline."""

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
    entries, grown = read_baseline(baseline), []
    for report in reports:
        old = entries[0] if len(entries) == len(reports) == 1 else _entry_of(report, entries, where)
        require_device(old, report.device, baseline)
        for figure, after in asdict(report.arena).items():
            before = (old["arena"] or {}).get(figure)
            if not isinstance(before, int):
                raise InputError(f"has no number for the arena's {figure}", where, SAVE_AGAIN)
            if after > before:
                grown.append(Growth(report.model, figure, before, after))
    return grown


def _entry_of(report: MemoryReport, entries: Sequence[Entry], where: Location) -> Entry:
    found = closest_entries(report.model, entries)
    if len(found) != 1:
        name = Path(report.model or "").name
        raise InputError(f"has {len(found) or 'no'} models named {name!r}", where, SAVE_AGAIN)
    return found[0]
