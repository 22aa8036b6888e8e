"""Bounds-checked access to flatbuffer tables. The generated bindings check nothing."""

import struct
from functools import cache
from typing import Any

import numpy as np

from microtwin.schema.errors import Location, ModelError
from microtwin.schema.tensor import Array

# Tables may share vectors, so a small file can describe a huge amount of decoding.
_DECODED_BYTES_PER_FILE_BYTE = 16


@cache
def _scalar(code: str) -> struct.Struct:
    return struct.Struct("<" + code)


class Flatbuffer:
    """A file's bytes. Scalar and vector types are named by their `struct` codes."""

    def __init__(self, data: bytes, source: str | None = None) -> None:
        self.data = data
        self._source = source
        self._budget = (1 << 20) + _DECODED_BYTES_PER_FILE_BYTE * len(data)
        self._vtables: dict[int, tuple[int, ...]] = {}

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def error(self, message: str, fix: str | None = None) -> ModelError:
        return ModelError(message, Location(self._source), fix)

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise self.error(
                f"the file is truncated or damaged: it has {len(self.data):,} bytes, "
                f"but refers to bytes {start:,} to {start + size:,}",
                "Download or export it again",
            )

    def read(self, code: str, position: int) -> Any:
        scalar = _scalar(code)
        self.check(position, scalar.size)
        return scalar.unpack_from(self.data, position)[0]

    def view(self, start: int, size: int) -> memoryview:
        self.check(start, size)
        return memoryview(self.data)[start : start + size]

    def follow(self, position: int) -> int:
        return position + int(self.read("I", position))

    def spend(self, decoded_bytes: int) -> None:
        self._budget -= decoded_bytes
        if self._budget < 0:
            raise self.error("the file is damaged: many tables point at the same large vectors")

    def vtable(self, position: int) -> tuple[int, ...]:
        """Each slot's offset within a table; 0 for an absent field."""
        offsets = self._vtables.get(position)
        if offsets is None:
            size = self.read("H", position)
            if size < 4:
                raise self.error(f"the file is damaged: no table layout at byte {position:,}")
            self.check(position, size)
            self.spend(size)
            offsets = struct.unpack_from(f"<{size // 2 - 2}H", self.data, position + 4)
            self._vtables[position] = offsets
        return offsets


class Table:
    """One table, with fields addressed by slot. An absent vector or string reads as empty."""

    __slots__ = ("file", "offsets", "position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self.file = file
        self.position = position
        self.offsets = file.vtable(position - file.read("i", position))

    def field(self, slot: int) -> int | None:
        """Where the field lies in the file."""
        if slot < len(self.offsets) and self.offsets[slot]:
            return self.position + self.offsets[slot]
        return None

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self.field(slot)
        return default if position is None else self.file.read(code, position)

    def table(self, slot: int) -> "Table | None":
        position = self.field(slot)
        return None if position is None else Table(self.file, self.file.follow(position))

    def extent(self, slot: int, item_size: int) -> tuple[int, int]:
        """A vector's first byte and its number of items."""
        position = self.field(slot)
        if position is None:
            return 0, 0
        header = self.file.follow(position)
        count = self.file.read("I", header)
        self.file.check(header + 4, count * item_size)
        return header + 4, count

    def view(self, slot: int) -> memoryview:
        """A byte vector, in place."""
        return self.file.view(*self.extent(slot, 1))

    def array(self, slot: int, code: str) -> Array:
        size = _scalar(code).size
        start, count = self.extent(slot, size)
        self.file.spend(count * size)
        return np.frombuffer(self.file.data, "<" + code, count, start)

    def integers(self, slot: int) -> tuple[int, ...]:
        start, count = self.extent(slot, 4)
        self.file.spend(4 * count)
        return struct.unpack_from(f"<{count}i", self.file.data, start)

    def string(self, slot: int) -> str:
        start, count = self.extent(slot, 1)
        self.file.spend(count)
        return self.file.data[start : start + count].decode(errors="replace")

    def tables(self, slot: int) -> list["Table"]:
        start, count = self.extent(slot, 4)
        self.file.spend(4 * count)
        return [Table(self.file, self.file.follow(start + 4 * i)) for i in range(count)]
