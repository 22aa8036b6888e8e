"""What the nodes of one graph share: the model, its known values, its state and its findings."""

from typing import Generic, TypeVar

import numpy as np

from microtwin.interpreter.core.findings import Finding
from microtwin.interpreter.core.fixed_point import Arithmetic
from microtwin.interpreter.core.state import State
from microtwin.schema import Array, Limits, Location, Model, Tensor

NodeT = TypeVar("NodeT")


class GraphContext(Generic[NodeT]):
    def __init__(self, model: Model, arithmetic: Arithmetic, limits: Limits, entry: int) -> None:
        self.stored_model = model
        self.model = model
        """Once all nodes are configured, with the shapes that they inferred."""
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
