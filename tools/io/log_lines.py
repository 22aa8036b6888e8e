"""Picking the lines that exported code printed out of a serial log."""

import re
import zlib
from dataclasses import dataclass

_LINE = (
    rb"(%s ([0-9a-f]{8}) (\d{1,10}) ([a-z]{1,8}) (\d{1,10}) (\d{1,10}) (\w{1,64}))"
    rb" \*([0-9a-f]{8})"
)


@dataclass(frozen=True, slots=True)
class LogLine:
    number: int
    """The line's number, which the device counts from 0."""
    kind: str
    run: int
    index: int
    """In the probe's lines, `run` and `index` are the kind's two figures."""
    value: str


Session = list[LogLine]
"""What arrived of one call of the exported code."""


def read_sessions(log: bytes, tag: bytes) -> dict[str, list[Session]]:
    """Return the sessions by their subject's id. A line that fails its CRC is left out."""
    owners: dict[str, list[Session]] = {}
    # Serial lines pick up NUL bytes, and they are all that UTF-16 adds to ASCII.
    for found in re.finditer(_LINE % tag, log.replace(b"\0", b"")):
        text, owner, number, kind, run, index, value, crc = found.groups()
        if zlib.crc32(text) != int(crc, 16):
            continue
        sessions = owners.setdefault(owner.decode(), [])
        line = LogLine(int(number), kind.decode(), int(run), int(index), value.decode())
        if sessions and line == sessions[-1][-1]:  # Printed to two outputs that share a log.
            continue
        if not sessions or line.number <= sessions[-1][-1].number:
            sessions.append([])
        sessions[-1].append(line)
    return owners
