"""The values of a sparse tensor."""

import numpy as np

from microtwin.schema.errors import ModelError
from microtwin.schema.flatbuffer import Flatbuffer, StoredTable
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.model import Model
from microtwin.schema.tensor import Array, Tensor

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


def dense_values(model: Model, tensor: Tensor) -> Array | None:
    """With zeros for what the file leaves out. None for any other encoding, or a damaged one."""
    if tensor.encoding != "sparse" or tensor.data is None or tensor.type == "int4":
        return None
    sparsity = StoredTable(Flatbuffer(model.data or model.base), tensor.stored_at).table(6)
    if sparsity is None or not tensor.is_numeric or tensor.size > DEFAULT_LIMITS.elements:
        return None
    try:
        return _scatter(tensor, sparsity, np.frombuffer(tensor.data, tensor.dtype))
    except (ValueError, LookupError, ZeroDivisionError, ModelError):
        return None


def _scatter(tensor: Tensor, sparsity: StoredTable, values: Array) -> Array:
    """The axes past the tensor's rank run within blocks, each of the axis that the map names."""
    order, block_map, levels = sparsity.integers(0), sparsity.integers(1), sparsity.tables(2)
    rank = len(tensor.shape)
    coordinates = dict(zip(order, _walk(levels, tensor.size), strict=True))
    for within, axis in enumerate(block_map, rank):
        extent = levels[order.index(within)].scalar(1, "i")
        coordinates[axis] = coordinates[axis] * extent + coordinates[within]
    dense = np.zeros(tensor.shape, tensor.dtype)
    dense[tuple(coordinates[axis] for axis in range(rank))] = values
    return dense


def _walk(levels: list[StoredTable], most: int) -> list[Array]:
    """For each level, the coordinate of every stored value. A level is dense or compressed."""
    coordinates: list[Array] = []
    count = 1
    for level in levels:
        if level.scalar(0, "b"):
            segments, indices = (_index_vector(level, slot) for slot in (2, 4))
            children = np.diff(segments)
        else:
            children = np.full(count, level.scalar(1, "i"))
        if len(children) != count or not 0 <= children.sum() <= most:
            raise ValueError("the levels do not fit each other")
        if not level.scalar(0, "b"):
            indices = np.tile(np.arange(level.scalar(1, "i")), count)
        coordinates = [*(np.repeat(outer, children) for outer in coordinates), indices]
        count = len(indices)
    return coordinates


def _index_vector(level: StoredTable, tag_slot: int) -> Array:
    vector = level.table(tag_slot + 1)
    if vector is None:
        raise ValueError("a compressed level has no indices")
    return vector.array(0, _INDEX_CODES[level.scalar(tag_slot, "B")]).astype(np.int64)
