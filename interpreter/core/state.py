"""What lasts from one run to the next."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.schema import Array, Limits, Location, Shape, UsageError


class State:
    """Variable tensors, resource variables and kernels' own memory. Arrays never move."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._arrays: dict[int, tuple[Array, ArrayLike]] = {}
        self._hooks: list[Callable[[], None]] = []
        self.nbytes = 0
        self.resource_ids: dict[tuple[str, str], int] = {}
        self.resources: dict[int, Array] = {}
        """Each resource variable's bytes, by id."""
        self.assigned_resources: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._arrays or self._hooks)

    def allocate(
        self, shape: Shape, dtype: DTypeLike, initial: ArrayLike, where: Location
    ) -> Array:
        self.nbytes += int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
        self._limits.enforce("arena_bytes", self.nbytes, "the model's state in bytes", where)
        array = np.empty(shape, dtype)
        self.set_initial(array, initial)
        return array

    def set_initial(self, array: Array, initial: ArrayLike) -> None:
        self._arrays[id(array)] = array, initial
        array[...] = initial

    def on_reset(self, hook: Callable[[], None]) -> None:
        self._hooks.append(hook)

    def save(self) -> list[Array]:
        if self._hooks:
            raise UsageError(
                "a custom kernel keeps state of its own, which cannot be saved",
                fix="Pickle clone(), which starts afresh",
            )
        return [array.copy() for array, _ in self._arrays.values()]

    def restore(self, saved: Iterable[Array]) -> None:
        for (array, _), values in zip(self._arrays.values(), saved, strict=True):
            array[...] = values

    def reset_arrays(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            array[...] = self._arrays[id(array)][1]

    def reset(self) -> None:
        for array, initial in self._arrays.values():
            array[...] = initial
        for hook in self._hooks:
            hook()
