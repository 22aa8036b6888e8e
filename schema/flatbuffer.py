"""Bounds-checked access to flatbuffer tables. The generated bindings check nothing."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np

from microtwin.schema.errors import Location, ModelError
from microtwin.schema.tensor import Array

# Tables may share vectors, so a small file can describe a huge amount of decoding.
_DECODED_BYTES_PER_FILE_BYTE = 16


_SCALARS = {code: struct.Struct("<" + code) for code in "?bBhHiIqQfd"}
_DTYPES = {code: np.dtype("<" + code) for code in _SCALARS}
_read_offset = _SCALARS["I"].unpack_from


@lru_cache(maxsize=32)
def _integers(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}i")


class Flatbuffer:
    """A file's bytes. Scalar and vector types are named by their `struct` codes."""

    def __init__(self, data: bytes, source: str | None = None) -> None:
        self.data = data
        self.size = len(data)
        self._view = memoryview(data)
        self._source = source
        self._budget = (1 << 20) + _DECODED_BYTES_PER_FILE_BYTE * len(data)
        self._vtables: dict[int, tuple[int, ...]] = {}

    def root(self) -> "StoredTable":
        return StoredTable(self, self.follow(0))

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
        scalar = _SCALARS[code]
        if not 0 <= position <= self.size - scalar.size:
            self.check(position, scalar.size)
        return scalar.unpack_from(self.data, position)[0]

    def view(self, start: int, size: int) -> memoryview:
        self.check(start, size)
        return self._view[start : start + size]

    def follow(self, position: int) -> int:
        return position + int(self.read("I", position))

    def spend(self, decoded_bytes: int) -> None:
        self._budget -= decoded_bytes
        if self._budget < 0:
            raise self.error("the file is damaged: many tables point at the same large vectors")

    def vtable(self, position: int) -> tuple[int, ...]:
        """Return each slot's offset within a table; 0 for an absent field."""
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


class StoredTable:
    """One table, with fields addressed by slot. An absent vector or string reads as empty."""

    __slots__ = ("file", "offsets", "position", "vtable")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self.file = file
        self.position = position
        self.vtable: int = position - file.read("i", position)
        self.offsets = file.vtable(self.vtable)

    @property
    def size(self) -> int:
        """The table's own bytes, without what it refers to."""
        return int(self.file.read("H", self.vtable + 2))

    @property
    def slots(self) -> list[int]:
        """The slots of the fields that are present."""
        return [slot for slot, offset in enumerate(self.offsets) if offset]

    def field(self, slot: int) -> int | None:
        """Return where the field lies in the file."""
        if slot < len(self.offsets) and self.offsets[slot]:
            return self.position + self.offsets[slot]
        return None

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        if slot < len(self.offsets) and (offset := self.offsets[slot]):
            return self.file.read(code, self.position + offset)
        return default

    def table(self, slot: int) -> "StoredTable | None":
        position = self.field(slot)
        return None if position is None else StoredTable(self.file, self.file.follow(position))

    def extent(self, slot: int, item_size: int) -> tuple[int, int]:
        """Return a vector's first byte and its number of items."""
        if slot >= len(self.offsets) or not self.offsets[slot]:
            return 0, 0
        file, position, count = self.file, self.position + self.offsets[slot], 0
        try:
            position += _read_offset(file.data, position)[0]
            count = _read_offset(file.data, position)[0]
        except struct.error:
            file.check(position, 4)
        if position + 4 + count * item_size > file.size:
            file.check(position + 4, count * item_size)
        return position + 4, count

    def view(self, slot: int) -> memoryview:
        """Return a byte vector, in place."""
        return self.file.view(*self.extent(slot, 1))

    def array(self, slot: int, code: str) -> Array:
        dtype = _DTYPES[code]
        start, count = self.extent(slot, dtype.itemsize)
        self.file.spend(count * dtype.itemsize)
        return np.frombuffer(self.file.data, dtype, count, start)

    def integers(self, slot: int) -> tuple[int, ...]:
        start, count = self.extent(slot, 4)
        if not count:
            return ()
        self.file.spend(4 * count)
        return _integers(count).unpack_from(self.file.data, start)

    def string(self, slot: int) -> str:
        start, count = self.extent(slot, 1)
        self.file.spend(count)
        return self.file.data[start : start + count].decode(errors="replace")

    def tables(self, slot: int) -> list["StoredTable"]:
        start, count = self.extent(slot, 4)
        self.file.spend(4 * count)
        offsets = enumerate(struct.unpack_from(f"<{count}I", self.file.data, start))
        return [StoredTable(self.file, start + 4 * i + offset) for i, offset in offsets]
