"""Seeded random inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

# Loaded with the program and not in mid-run, since its import swallows a Ctrl-C.
from numpy.random import default_rng

from microtwin.schema import Array, Tensor, UsageError

_MOST_BYTES = 2 << 30
_BYTES_PER_ARRAY = 200


def random_inputs(tensors: Sequence[Tensor], count: int, seed: int = 0) -> list[list[Array]]:
    """The inputs of `count` runs. A larger count begins with the same runs."""
    return list(draw_inputs(tensors, count, seed))


def draw_inputs(tensors: Sequence[Tensor], count: int, seed: int) -> Iterator[list[Array]]:
    if count < 0 or seed < 0:
        raise UsageError(f"the count is {count} and the seed {seed}, but neither may be negative")
    needed = count * (_BYTES_PER_ARRAY + sum(t.nbytes + _BYTES_PER_ARRAY for t in tensors))
    if needed > _MOST_BYTES:
        raise UsageError(f"{count:,} random inputs would take {needed:,} bytes", fix="Use fewer")
    generator = default_rng(seed)
    return ([_draw(generator, tensor) for tensor in tensors] for _ in range(count))


def _draw(generator: np.random.Generator, tensor: Tensor) -> Array:
    if not tensor.is_numeric:
        raise UsageError(f"the input {tensor.name!r} is {tensor.type}, which has no random values")
    dtype = tensor.dtype
    if dtype.kind in "fc":
        return np.asarray(generator.uniform(-1, 1, tensor.shape), dtype)
    # Wide plain integers are indices or counts, and only small ones are valid in every model.
    low, high = 0, 1
    if tensor.type == "int4":
        low, high = -8, 7
    elif dtype.kind != "b" and (dtype.itemsize <= 2 or tensor.quantization):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(generator.integers(low, high, tensor.shape, dtype, endpoint=True))
