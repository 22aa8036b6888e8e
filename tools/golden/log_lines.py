"""Picking the self-test's lines out of a serial log."""

import re
import zlib
from dataclasses import dataclass

from microtwin.schema import InputError, Location

_LINE = re.compile(
    rb"(MTG1 ([0-9a-f]{8}) (\d{1,10}) ([a-z]{1,8}) (\d{1,10}) (\d{1,10}) (\w{1,64}))"
    rb" \*([0-9a-f]{8})"
)


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    """Counted by the device, from 0."""
    kind: str
    run: int
    index: int
    value: str


Session = list[Line]
"""What arrived of one call of the self-test."""


def read_sessions(log: bytes, golden_id: str, where: Location) -> list[Session]:
    """At least one. A line that fails its own CRC is dropped, and shows as a gap in the numbers."""
    sessions: list[Session] = []
    foreign = None
    # Serial lines pick up NUL bytes, and they are all that UTF-16 adds to ASCII.
    for found in _LINE.finditer(log.replace(b"\0", b"")):
        text, owner, number, kind, run, index, value, crc = found.groups()
        if zlib.crc32(text) != int(crc, 16):
            continue
        if owner.decode() != golden_id:
            foreign = owner.decode()
            continue
        line = Line(int(number), kind.decode(), int(run), int(index), value.decode())
        if sessions and line == sessions[-1][-1]:  # Printed to two outputs that share a log.
            continue
        if not sessions or line.number <= sessions[-1][-1].number:
            sessions.append([])
        sessions[-1].append(line)
    if sessions:
        return sessions
    if foreign:
        message = f"comes from the golden {foreign}, but this golden is {golden_id}"
        raise InputError(message, where, "Export this golden and flash again")
    fix = "Capture the output of the code from `microtwin export --golden`"
    raise InputError("has no intact line of the self-test, which start with MTG1", where, fix)
