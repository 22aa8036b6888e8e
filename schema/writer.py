"""Writing a model back with other metadata and another order of operators.

The old bytes are kept whole, so nothing is lost that this package does not know about. What keeps
its size is changed in place. For the rest, a new root table goes in front of the old bytes: a
flatbuffer's references point forwards, so it can use all the old tables. The integers given to
Table's methods are the slots, which TFLite and Circle share here.
"""

import struct
from collections.abc import Mapping, Sequence

from microtwin.schema.flatbuffer import Flatbuffer, Table
from microtwin.schema.model import Model

_ROOT_SLOTS = 10
_VERSION, _SUBGRAPHS, _BUFFERS, _METADATA = 0, 2, 4, 6
_BUFFER_ALIGNMENT = 16
_FILE_ALIGNMENT = 64
"""The old bytes move by a multiple of this, so each buffer keeps its alignment."""


def write_model(
    model: Model, metadata: Mapping[str, bytes], orders: Mapping[int, Sequence[int]]
) -> bytes:
    """The model's file with these metadata entries added or replaced.

    `orders` gives, by subgraph, the operators' present indices in their new order.
    """
    root = Flatbuffer(model.data, model.source).root()
    data = bytearray(model.data)
    for subgraph, order in orders.items():
        _reorder(root, subgraph, order, data)
    added = {}
    for name, content in metadata.items():
        start = _own_bytes(model, root, name, len(content))
        if start is None:
            added[name] = content
        else:
            data[start : start + len(content)] = content
    return _prepend_root(root, data, added) if added else bytes(data)


def _reorder(root: Table, subgraph: int, order: Sequence[int], data: bytearray) -> None:
    subgraphs = root.tables(_SUBGRAPHS)
    start, _ = subgraphs[subgraph].extent(3, 4)
    if sum(other.extent(3, 4)[0] == start for other in subgraphs) > 1:
        message = f"subgraph {subgraph} shares its list of operators with another"
        raise root.file.error(message, "Keep the operators' order")
    operators = subgraphs[subgraph].tables(3)
    for place, index in enumerate(order):
        reference = start + 4 * place
        struct.pack_into("<I", data, reference, operators[index].position - reference)


def _own_bytes(model: Model, root: Table, name: str, size: int) -> int | None:
    """Where a metadata entry's bytes start, if it has `size` of them and shares none."""
    entries, buffers = root.tables(_METADATA), root.tables(_BUFFERS)
    named = [entry.scalar(1, "I") for entry in entries if entry.string(0) == name]
    if len(named) != 1 or named[0] >= len(buffers):
        return None
    users = [entry.scalar(1, "I") for entry in entries]
    users += (tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors)
    start, length = buffers[named[0]].extent(0, 1)
    sharers = sum(buffer.extent(0, 1)[0] == start for buffer in buffers)
    return start if length == size and users.count(named[0]) == sharers == 1 else None


def _prepend_root(root: Table, data: bytearray, metadata: Mapping[str, bytes]) -> bytes:
    import flatbuffers

    if any(root.offsets[_ROOT_SLOTS:]):
        raise root.file.error(
            "its root table has a field of a newer schema, which writing would lose",
            "Use a newer microtwin",
        )
    builder = flatbuffers.Builder(len(data) + 4096)

    def aligned_bytes(content: bytes | bytearray, alignment: int) -> int:
        builder.Prep(alignment, len(content))
        return int(builder.CreateByteVector(content))

    def table(*references: tuple[int, int], number: tuple[int, int] | None = None) -> int:
        builder.StartObject(_ROOT_SLOTS)
        for slot, reference in references:
            builder.PrependUOffsetTRelativeSlot(slot, reference, 0)
        if number:
            builder.PrependUint32Slot(*number, 0)
        return int(builder.EndObject())

    # The builder counts from the file's end; so does this, the place of the old first byte.
    origin = aligned_bytes(data, _FILE_ALIGNMENT) - 4
    buffers = [origin - buffer.position for buffer in root.tables(_BUFFERS)] or [table()]
    entries = [origin - e.position for e in root.tables(_METADATA) if e.string(0) not in metadata]
    for name, content in metadata.items():
        entries.append(table((0, builder.CreateString(name)), number=(1, len(buffers))))
        buffers.append(table((0, aligned_bytes(content, _BUFFER_ALIGNMENT))))
    fields = {
        slot: origin - root.file.follow(position)
        for slot in range(_VERSION + 1, _ROOT_SLOTS)
        if (position := root.field(slot)) is not None
    }
    for slot, tables in ((_BUFFERS, buffers), (_METADATA, entries)):
        builder.StartVector(4, len(tables), 4)
        for reference in reversed(tables):
            builder.PrependUOffsetTRelative(reference)
        fields[slot] = builder.EndVector()
    version = _VERSION, root.scalar(_VERSION, "I")
    builder.Finish(table(*fields.items(), number=version), bytes(data[4:8]))
    built = builder.Output()
    shift = len(built) - origin
    for position in _file_offsets(root):
        struct.pack_into("<Q", data, position, root.file.read("Q", position) + shift)
    # The builder's padding at the end is left off: an appended zip archive must stay last.
    return bytes(built[:shift] + data)


def _file_offsets(root: Table) -> list[int]:
    """The fields that locate bytes stored after the flatbuffer, counting from the file's start."""
    holders = [(buffer, 1) for buffer in root.tables(_BUFFERS)]
    holders += ((op, 9) for subgraph in root.tables(_SUBGRAPHS) for op in subgraph.tables(3))
    return [
        position
        for holder, slot in holders
        if (position := holder.field(slot)) is not None and holder.scalar(slot, "Q") > 1
    ]
