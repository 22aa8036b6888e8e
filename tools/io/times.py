"""Times as people write them: in flags, in a table's cells and in its headers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction
from math import nan

from microtwin.schema import UsageError
from microtwin.tools.io.tables import is_number, parse_numbers

_UNITS = {
    name: Fraction(seconds)
    for names, seconds in {
        "ns nanoseconds": "1e-9",
        "us \u03bcs micros microseconds": "1e-6",
        "ms msec millis milliseconds": "1e-3",
        "s sec secs seconds": "1",
        "min mins minutes": "60",
        "h hours": "3600",
    }.items()
    for name in names.split()
}
_WITH_UNIT = re.compile(rf"(\d{{1,12}}(?:\.\d{{0,12}})?|\.\d{{1,12}}) ?({'|'.join(_UNITS)})")
_CLOCK = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]\d(?:[.,]\d+)?)")


def parse_duration(flag: str, value: str | float) -> Fraction:
    """Return a flag's time in seconds. Text needs a unit, since 500 could be milliseconds."""
    text = value.strip().casefold() if isinstance(value, str) else f"{value:.9f}s"
    if not (match := _WITH_UNIT.fullmatch("0s" if text == "0" else text)):
        raise UsageError(f"invalid {flag} {value!r}", fix="Give a time with its unit, as 20ms")
    return Fraction(match[1]) * _UNITS[match[2]]


def parse_time(cell: str, unit: float = nan) -> float:
    """Return the seconds of 1.5s, 0:01.5, an ISO date, or a number of `unit`s; otherwise NaN."""
    if is_number(cell):
        return float(parse_numbers([cell])[0] * unit)
    if match := _WITH_UNIT.fullmatch(cell.casefold()):
        return float(Fraction(match[1]) * _UNITS[match[2]])
    if match := _CLOCK.fullmatch(cell):
        return 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3].replace(",", "."))
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return nan


def split_unit(headers: Iterable[str]) -> tuple[str, float | None]:
    """Return the words of a column's headers but for a unit of time, and that unit in seconds."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\b(hh?:)?mm?:ss[.\w]*", " ", " ".join(headers))
    words = [word for word in re.findall(r"[^\W_]+", spaced.casefold()) if word != "in"]
    units = [float(_UNITS[word]) for word in words if word in _UNITS]
    return " ".join(word for word in words if word not in _UNITS), units[-1] if units else None


def describe_seconds(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.3g} h"
    return f"{seconds * 1000:.4g} ms" if seconds < 1 else f"{seconds:,.4g} s"
