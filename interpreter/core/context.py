"""What the nodes of one graph share: the model, its constants, its state and its findings."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.core.findings import Finding
from microtwin.interpreter.core.fixed_point import Arithmetic
from microtwin.schema import Array, Limits, Location, Model, Shape, Tensor, UsageError

NodeT = TypeVar("NodeT")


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
        self.nbytes += prod(shape) * np.dtype(dtype).itemsize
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


class GraphContext(Generic[NodeT]):
    def __init__(self, model: Model, arithmetic: Arithmetic, limits: Limits, entry: int) -> None:
        self.stored_model = model
        self.model = model
        """The model, which has the inferred shapes once all nodes are configured."""
        self.arithmetic = arithmetic
        self.limits = limits
        self.entry = entry
        self.findings: list[Finding] = []
        self.state = State(limits)
        self.may_end_early = False
        """Set by kernels that raise EndRun."""
        self.tensors = [list(subgraph.tensors) for subgraph in model.subgraphs]
        self.all_nodes: list[NodeT] = []
        self.checked_scales: dict[Tensor, tuple[float, int]] = {}
        self._folded: dict[tuple[int, int], Array] = {}
        self._folded_bytes = 0

    def known(self, subgraph: int, tensor: int) -> Array | None:
        """Return a tensor's values, if they are stored or folded."""
        folded = self._folded.get((subgraph, tensor))
        return self.tensors[subgraph][tensor].values() if folded is None else folded

    def is_constant(self, subgraph: int, tensor: Tensor) -> bool:
        """Return whether the file stores a tensor's values, or they were folded from such."""
        return tensor.is_constant or (subgraph, tensor.index) in self._folded

    def store_folded(self, subgraph: int, tensor: Tensor, where: Location) -> Array:
        self._folded_bytes += tensor.nbytes
        what = "the size of the folded constants in bytes"
        self.limits.enforce("arena_bytes", self._folded_bytes, what, where)
        values = np.zeros(tensor.shape, tensor.dtype)
        self._folded[subgraph, tensor.index] = values
        return values
