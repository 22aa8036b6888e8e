"""First-fit placement of blocks whose parts are born and die at different steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.codegen.memory.loops import ranges
from microtwin.schema import Array

_ROUNDS = 24
_WORK = 150_000
"""Blocks placed in all, while trying to improve. Counting work, not time, keeps it repeatable."""


@dataclass(frozen=True, eq=False)
class Block:
    """Contiguous bytes. Part i has `sizes[i]` of them, live from `first[i]` to `last[i]`."""

    sizes: Array
    first: Array
    last: Array


class _FirstFit:
    """Works in units of the alignment."""

    def __init__(self, blocks: Sequence[Block], alignment: int) -> None:
        owner = np.repeat(np.arange(len(blocks)), [len(block.sizes) for block in blocks])
        sizes, first, last = (
            np.concatenate([getattr(block, name) for block in blocks])
            for name in ("sizes", "first", "last")
        )
        ends = np.concatenate([block.sizes.cumsum() for block in blocks])
        starts, ends = (ends - sizes) // alignment, -(-ends // alignment)
        # Pair each part with those that are born during its life.
        by_birth = first.argsort(kind="stable")
        later = np.arange(1, len(first) + 1)
        counts = first[by_birth].searchsorted(last[by_birth], "right") - later
        a, b = np.repeat(by_birth, counts), by_birth[ranges(later, counts)]
        apart = owner[a] != owner[b]
        a, b = np.concatenate([a[apart], b[apart]]), np.concatenate([b[apart], a[apart]])
        by_owner = owner[a].argsort(kind="stable")
        a, b = a[by_owner], b[by_owner]
        bounds = owner[a].searchsorted(np.arange(1, len(blocks)))
        self._barred = np.split(
            np.stack([owner[b], starts[b] - ends[a], ends[b] - starts[a]]), bounds, axis=1
        )
        """For each block: other blocks, and the open range around their offsets that is barred."""
        self.sizes = np.array([-(-block.sizes.sum() // alignment) for block in blocks])

    def place(self, order: Array) -> Array:
        offsets = np.full(len(order), -(2**40))  # So low that a block bars nothing until placed.
        for index in order.tolist():
            others, low, high = self._barred[index]
            at = offsets[others]
            low, high = low + at, high + at
            rising = low.argsort()
            floors = np.maximum.accumulate(np.concatenate(([0], high[rising])))
            fits = np.append(floors[:-1] <= low[rising], True)
            offsets[index] = floors[fits.argmax()]
        return offsets


def place_blocks(blocks: Sequence[Block], alignment: int, enough: int) -> tuple[list[int], int]:
    """Return each block's offset, and the bytes that they span. It stops trying at `enough`."""
    if not blocks:
        return [], 0
    packer = _FirstFit(blocks, alignment)
    sizes, target = packer.sizes, enough // alignment
    first = np.array([block.first.min() for block in blocks])
    last = np.array([block.last.max() for block in blocks])
    is_row = np.array([len(block.sizes) == 1 and not block.first[0] < 0 for block in blocks])
    span = last - first + 1
    keys = [(-sizes, -last), (first, -sizes), (-sizes, first), (-sizes, -span), (-span * sizes,)]
    tried: list[tuple[int, Array, Array]] = []

    def attempt(order: Array) -> bool:
        offsets = packer.place(order)
        tried.append((int((offsets + sizes).max()), order, offsets))
        return tried[-1][0] <= target

    done = any(attempt(np.lexsort((*key, is_row))) for key in keys)
    height, order, offsets = min(tried, key=lambda entry: entry[0])
    random = np.random.default_rng(0)
    for _ in range(0 if done else min(_ROUNDS, _WORK // len(blocks))):
        # Let the blocks that stick out choose earlier.
        is_high = (offsets + sizes)[order] > (target + height) // 2
        rank = np.arange(len(order)) * np.where(is_high, random.uniform(0.3, 1, len(order)), 1)
        if attempt(order[rank.argsort(kind="stable")]):
            break
        height, order, offsets = tried[-1]
    height, _, offsets = min(tried, key=lambda entry: entry[0])
    return (offsets * alignment).tolist(), height * alignment
