"""Lengths of time as users write them."""

import re
from fractions import Fraction

from microtwin.schema import UsageError

_DURATION = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?(us|µs|ms|s|min|h)")
_MICROSECONDS = {"us": 1, "µs": 1, "ms": 10**3, "s": 10**6, "min": 6 * 10**7, "h": 36 * 10**8}

Hop = Fraction | int
"""Seconds, or a number of samples."""


def parse_seconds(flag: str, value: str | float) -> Fraction:
    """A number is seconds. Text needs a unit, since 500 could as well be milliseconds."""
    text = value.strip() if isinstance(value, str) else f"{value:.9f}s"
    match = _DURATION.fullmatch("0s" if text == "0" else text)
    if not match:
        raise UsageError(f"{flag} is {value!r}", fix="Give a time with its unit, as 20ms or 1.5s")
    return Fraction(match[1]) * _MICROSECONDS[match[2]] / 10**6


def parse_hop(value: str | int) -> Hop:
    hop = int(value) if str(value).isdecimal() else parse_seconds("--hop", str(value))
    if not hop:
        raise UsageError("--hop must be more than 0")
    return hop


def describe_seconds(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.3g} h"
    return f"{seconds * 1000:.4g} ms" if seconds < 1 else f"{seconds:,.4g} s"
