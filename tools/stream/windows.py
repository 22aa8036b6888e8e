"""Cutting a stream that comes in blocks into windows, and laying those into a model's input."""

from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import mul

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.schema import Array, Tensor, squeezed


class WindowCutter:
    """Cuts a stream into windows, wherever its blocks end."""

    def __init__(self, length: int, step: int) -> None:
        self._length, self._step = length, step
        self._pending: Array | None = None
        self._skip = 0

    def push(self, rows: Array) -> Array:
        """Return a view of the windows that these rows complete, with time as its last axis."""
        rows = rows if self._pending is None else np.concatenate([self._pending, rows])
        rows, self._skip = rows[self._skip :], max(self._skip - len(rows), 0)
        count = max((len(rows) - self._length) // self._step + 1, 0)
        self._pending = rows[count * self._step :]
        if not count:
            return np.empty((0, *rows.shape[1:], self._length), rows.dtype)
        self._skip = max(count * self._step - len(rows), 0)
        return sliding_window_view(rows, self._length, axis=0)[:: self._step]


@dataclass(frozen=True, slots=True)
class Framing:
    """How rows of a stream fill a tensor."""

    tensor: Tensor
    length: int
    time_last: bool
    """Whether time is the last axis, as in a model from PyTorch."""

    def stack(self, windows: Array) -> Array:
        ordered = windows if self.time_last else windows.swapaxes(1, 2)
        return np.ascontiguousarray(ordered).reshape(-1, *self.tensor.shape)


def frame(tensor: Tensor, width: int) -> Framing | None:
    """Return how rows of `width` values fill a tensor, or None if they do not fit."""
    shape = squeezed(tensor.shape)
    if not width or not tensor.size or tensor.size % width:
        return None
    if width % prod(shape[1:]) == 0 or width in accumulate(reversed(shape), mul):
        return Framing(tensor, tensor.size // width, time_last=False)
    return Framing(tensor, shape[-1], time_last=True) if width == prod(shape[:-1]) else None
