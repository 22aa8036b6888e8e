"""Parts of a flatbuffer that are newer than the generated code, and so of unknown layout.

A flatbuffer does not say which of its fields are references. But they are relative, so a stretch
of bytes that holds all that might be referred to can be moved whole.
"""

from collections.abc import Iterator

from microtwin.schema.errors import ModelError
from microtwin.schema.flatbuffer import Flatbuffer, StoredTable

_WIDEST_SCALAR = 8


def field_bytes(table: StoredTable, slot: int) -> bytes:
    """Return the bytes that a present field can occupy, any padding after it included."""
    offset = table.offsets[slot]
    room = min((other for other in table.offsets if other > offset), default=table.size) - offset
    position = table.position + offset
    size = next((n for n in (8, 4, 2) if n <= room and position % n == 0), 1)
    return bytes(table.file.view(position, size))


def possible_target(table: StoredTable, slot: int) -> int | None:
    """Return where a present field points if it is a reference. None if it cannot be one."""
    if len(field_bytes(table, slot)) < 4:
        return None
    target = _target(table.file, table.position + table.offsets[slot])
    return target if target and target >= table.position + table.size else None


def targets(table: StoredTable) -> Iterator[int]:
    return (at for slot in table.slots if (at := possible_target(table, slot)))


def reach(file: Flatbuffer, start: int, end: int, pending: list[int]) -> tuple[int, int]:
    """Widen a stretch until it holds the `pending` objects, be they vectors, strings or tables."""
    seen = set(pending)
    while pending:
        position = pending.pop()
        count, found = file.read("I", position), []
        if position + 4 + count <= len(file.data):
            end = max(end, position + 4 + _WIDEST_SCALAR * count)
            items = range(position + 4, position + 4 + 4 * count, 4)
            if all(_target(file, item) for item in items):
                file.spend(4 * count)
                found += [file.follow(item) for item in items]
        if table := _possible_table(file, position):
            start = min(start, table.vtable)
            end = max(end, position + table.size, table.vtable + 4 + 2 * len(table.offsets))
            found += targets(table)
        pending += sorted(set(found) - seen)
        seen.update(found)
    return start, min(end, len(file.data))


def _target(file: Flatbuffer, position: int) -> int | None:
    if position + 4 > len(file.data):
        return None
    target = file.follow(position)
    return target if position < target <= len(file.data) - 4 and target % 4 == 0 else None


def _possible_table(file: Flatbuffer, position: int) -> StoredTable | None:
    try:
        table = StoredTable(file, position)
    except ModelError:
        return None
    return table if max(table.offsets, default=0) < table.size else None
