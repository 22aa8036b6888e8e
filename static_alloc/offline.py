"""TFLM's OfflineMemoryAllocation metadata.

It is little-endian int32: a version, a subgraph count (TFLM ignores both), the number of tensors
in all subgraphs, and each one's offset in the head, or -1 to leave it to the greedy planner.
"""

import struct
from collections.abc import Mapping

from microtwin.schema import Location, Model, ModelError
from microtwin.static_alloc.buffers import BufferKey, TensorKey

OFFLINE_PLAN = "OfflineMemoryAllocation"
_UNPLANNED = -1
_HEADER_WORDS = 3


def _keys(model: Model) -> list[TensorKey]:
    return [TensorKey(graph.index, t.index) for graph in model.subgraphs for t in graph.tensors]


def read_offline_plan(model: Model) -> dict[BufferKey, int]:
    """Return the offsets that the model fixes; none if it has no plan."""
    data = model.metadata.get(OFFLINE_PLAN)
    if data is None:
        return {}
    keys = _keys(model)

    def fail(fault: str) -> ModelError:
        return ModelError(f"its {OFFLINE_PLAN} metadata {fault}", Location(model.source))

    word_count = _HEADER_WORDS + len(keys)
    if len(data) < 4 * word_count:
        raise fail(f"has {len(data)} bytes, but {len(keys)} tensors need {4 * word_count}")
    _, _, count, *offsets = struct.unpack_from(f"<{word_count}i", data)
    if count != len(keys):
        raise fail(f"lists {count} tensors, but the model has {len(keys)}")
    if min(offsets, default=0) < _UNPLANNED:
        raise fail(f"has the negative offset {min(offsets)}")
    return {key: at for key, at in zip(keys, offsets, strict=True) if at != _UNPLANNED}


def encode_offline_plan(model: Model, offsets: Mapping[BufferKey, int]) -> bytes:
    """Return the metadata that fixes these tensors. Scratch buffers cannot be fixed."""
    words = [offsets.get(key, _UNPLANNED) for key in _keys(model)]
    return struct.pack(f"<3i{len(words)}i", 1, len(model.subgraphs), len(words), *words)
