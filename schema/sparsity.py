"""The values of a sparse tensor."""

import numpy as np

from microtwin.schema.errors import ModelError
from microtwin.schema.flatbuffer import Flatbuffer, StoredTable
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.model import Model
from microtwin.schema.slots import DimensionMetadataSlot, SparsityParametersSlot, TensorSlot
from microtwin.schema.tensor import Array, Tensor

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


def dense_values(model: Model, tensor: Tensor) -> Array | None:
    """Return a sparse tensor's values with the zeros; None if it is not sparse, or damaged."""
    if tensor.encoding != "sparse" or tensor.data is None or tensor.type == "int4":
        return None
    stored = StoredTable(Flatbuffer(model.data or model.base), tensor.stored_at)
    sparsity = stored.table(TensorSlot.SPARSITY)
    if sparsity is None or not tensor.is_numeric or tensor.size > DEFAULT_LIMITS.elements:
        return None
    try:
        return _scatter(tensor, sparsity, np.frombuffer(tensor.data, tensor.dtype))
    except (ValueError, LookupError, ZeroDivisionError, ModelError):
        return None


def _scatter(tensor: Tensor, sparsity: StoredTable, values: Array) -> Array:
    """Return the dense array.

    Axes past the rank run within blocks of the axis that the map names.
    """
    order = sparsity.integers(SparsityParametersSlot.TRAVERSAL_ORDER)
    levels, rank = sparsity.tables(SparsityParametersSlot.DIM_METADATA), len(tensor.shape)
    coordinates = dict(zip(order, _walk(levels, tensor.size), strict=True))
    for within, axis in enumerate(sparsity.integers(SparsityParametersSlot.BLOCK_MAP), rank):
        extent = levels[order.index(within)].scalar(DimensionMetadataSlot.DENSE_SIZE, "i")
        coordinates[axis] = coordinates[axis] * extent + coordinates[within]
    dense = np.zeros(tensor.shape, tensor.dtype)
    dense[tuple(coordinates[axis] for axis in range(rank))] = values
    return dense


def _walk(levels: list[StoredTable], most: int) -> list[Array]:
    """Return, for each dense or compressed level, the coordinate of every stored value."""
    coordinates: list[Array] = []
    count = 1
    for level in levels:
        is_compressed = level.scalar(DimensionMetadataSlot.FORMAT, "b")
        if is_compressed:
            children = np.diff(_index_vector(level, DimensionMetadataSlot.ARRAY_SEGMENTS_TYPE))
            indices = _index_vector(level, DimensionMetadataSlot.ARRAY_INDICES_TYPE)
        else:
            children = np.full(count, level.scalar(DimensionMetadataSlot.DENSE_SIZE, "i"))
        if len(children) != count or not 0 <= children.sum() <= most:
            raise ValueError("the levels do not fit each other")
        if not is_compressed:
            indices = np.tile(np.arange(level.scalar(DimensionMetadataSlot.DENSE_SIZE, "i")), count)
        coordinates = [*(np.repeat(outer, children) for outer in coordinates), indices]
        count = len(indices)
    return coordinates


def _index_vector(level: StoredTable, tag_slot: int) -> Array:
    vector = level.table(tag_slot + 1)
    if vector is None:
        raise ValueError("a compressed level has no indices")
    return vector.array(0, _INDEX_CODES[level.scalar(tag_slot, "B")]).astype(np.int64)
