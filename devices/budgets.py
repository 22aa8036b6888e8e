"""Sizes of RAM and flash as people write them."""

import re
from fractions import Fraction

from microtwin.schema import UsageError


def parse_size(size: str | int) -> int:
    """Bytes from 4096, "256K", "1.5 MiB" or "0x8000". K is 1,024, as in linker scripts."""
    text = str(size).strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,12}", text):
        return int(text, 16)
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])i?)?b?", text)
    if not match:
        raise UsageError(f"{size!r} is no size", fix="Write bytes, or a size such as 256K or 1.5M")
    return int(Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " "))
