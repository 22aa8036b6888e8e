"""A flatbuffer under construction, which can take over any part of an old one."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema.bindings import Field, members, table_fields
from microtwin.schema.flatbuffer import StoredTable
from microtwin.schema.opaque import field_bytes, possible_target, reach, targets

ALIGNMENT = 16
"""The alignment of a buffer's bytes, as the schema demands."""

# The generated builders do not say what a reference leads to. Any other one is a string, a vector
# of scalars, or something that the writer never copies.
_CHILDREN = {
    "quantization": "QuantizationParameters",
    "sparsity": "SparsityParameters",
    "dim_metadata": "DimensionMetadata",
    "variant_tensors": "VariantSubType",
}
_UNIONS = {
    "builtin_options": "BuiltinOptions",
    "builtin_options2": "BuiltinOptions2",
    "details": "QuantizationDetails",
    "array_segments": "SparseIndexVector",
    "array_indices": "SparseIndexVector",
}
_SHARED_TABLES = ("Options", "QuantizationParameters", "Tensor")
# References that converters already write: TFLite's lists of external buffers.
_NEWER_REFERENCES = {("Model", 8), ("Model", 9)}


class Packer:
    """Each method writes one object and returns a reference. Equal ones are mostly stored once."""

    def __init__(self, format: str, size: int) -> None:
        import flatbuffers

        self.format = format
        self._builder = flatbuffers.Builder(size)
        self._shared: dict[Hashable, int] = {}

    def finish(self, root: int, identifier: bytes) -> bytearray:
        self._builder.Finish(root, identifier)
        return bytearray(self._builder.Output())

    def string(self, text: str | bytes) -> int:
        return int(self._builder.CreateSharedString(text))

    def raw(self, content: bytes | memoryview, item_size: int = 1, alignment: int = 4) -> int:
        """Write a vector of scalars from its bytes, without sharing it."""
        self._builder.StartVector(item_size, len(content) // item_size, max(alignment, item_size))
        self._place(content)
        return int(self._builder.EndVector())

    def vector(self, values: ArrayLike, code: str = "i") -> int:
        array = np.asarray(values, "<" + code)
        return self._shared_vector(array.tobytes(), array.itemsize)

    def references(self, items: Sequence[int]) -> int:
        self._builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            self._builder.PrependUOffsetTRelative(item)
        return int(self._builder.EndVector())

    def table(self, kind: str, old: StoredTable | None = None, /, **values: Any) -> int:
        """Write a table with these fields, where None leaves one out, and the others of `old`."""
        fields = table_fields(self.format, kind)
        newer: dict[int, int | bytes] = {}
        if old is not None:
            for field in fields.values():
                if field.name not in values and old.field(field.slot) is not None:
                    values[field.name] = self._copy_field(old, field)
            newer = {slot: self._newer_field(kind, old, slot) for slot in _newer(fields, old)}
        if newer or not kind.endswith(_SHARED_TABLES):
            return self._write_table(fields, values, newer)
        key = kind, frozenset(values.items())
        if key not in self._shared:
            self._shared[key] = self._write_table(fields, values, newer)
        return self._shared[key]

    def _write_table(
        self, fields: Mapping[str, Field], values: dict[str, Any], newer: dict[int, int | bytes]
    ) -> int:
        builder = self._builder
        builder.StartObject(1 + max([*newer, *(f.slot for f in fields.values())], default=-1))
        present = [fields[name] for name, value in values.items() if value is not None]
        # The widest go first, so that no padding is needed between them.
        for field in sorted(present, key=lambda field: -struct.calcsize(field.code or "I")):
            field.add(builder, values[field.name])
        for slot, value in newer.items():
            if isinstance(value, int):
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
            else:
                builder.Prep(len(value), len(value))
                self._place(value)
                builder.Slot(slot)
        return int(builder.EndObject())

    def copy(self, kind: str | None, old: StoredTable) -> int:
        """Copy a table as it is. `kind` is None if the generated code does not know it."""
        if kind is not None and not _newer(table_fields(self.format, kind), old):
            return self.table(kind, old)
        file, position = old.file, old.position
        start, end = reach(file, position, position + old.size, list(targets(old)))
        reference = self._stretch(file.view(start, end - start), start) - (position - start)
        # Its vtable may be shared with a table far away, so it gets one of its own.
        self._stretch(file.view(old.vtable, 4 + 2 * len(old.offsets)), 0, alignment=2)
        distance = self._builder.Offset() - reference
        struct.pack_into("<i", self._builder.Bytes, len(self._builder.Bytes) - reference, distance)
        return reference

    def _copy_field(self, old: StoredTable, field: Field) -> Any:
        slot = field.slot
        if field.code:
            return old.scalar(slot, field.code)
        if field.name in _CHILDREN and field.item_size:
            return self.references([self.copy(_CHILDREN[field.name], t) for t in old.tables(slot)])
        if field.item_size:
            start, count = old.extent(slot, field.item_size)
            content = bytes(old.file.view(start, count * field.item_size))
            old.file.spend(len(content))
            return self._shared_vector(content, field.item_size)
        if field.name in _CHILDREN:
            kind = _CHILDREN.get(field.name)
        elif field.name in _UNIONS:
            tag = old.scalar(slot - 1, "B")
            kind = members(self.format, _UNIONS[field.name]).get(tag) if tag else None
        else:
            return self.string(bytes(old.view(slot)))
        child = old.table(slot)
        assert child is not None
        return self.copy(kind, child)

    def _newer_field(self, kind: str, old: StoredTable, slot: int) -> int | bytes:
        """Return a reference to the field's copy, or its bytes."""
        target = possible_target(old, slot)
        if target is None:
            return field_bytes(old, slot)
        if (kind, slot) not in _NEWER_REFERENCES:
            raise old.file.error(
                f"its {kind} table has a field of a newer schema, which writing would lose",
                "Use a newer microtwin",
            )
        start, end = reach(old.file, target, target + 4, [target])
        return self._stretch(old.file.view(start, end - start), start) - (target - start)

    def _shared_vector(self, content: bytes, item_size: int) -> int:
        if (content, item_size) not in self._shared:
            self._shared[content, item_size] = self.raw(content, item_size)
        return self._shared[content, item_size]

    def _stretch(self, content: memoryview, start: int, alignment: int = ALIGNMENT) -> int:
        """Write bytes that lay at `start`, aligned as they were there."""
        self._builder.Prep(alignment, len(content) + start % alignment)
        self._place(content)
        return int(self._builder.Offset())

    def _place(self, content: bytes | memoryview) -> None:
        builder = self._builder
        builder.head -= len(content)
        builder.Bytes[builder.head : builder.head + len(content)] = content


def _newer(fields: Mapping[str, Field], old: StoredTable) -> list[int]:
    """Return the table's slots that the generated code lacks. Deprecated ones are among them."""
    return sorted(set(old.slots) - {field.slot for field in fields.values()})
