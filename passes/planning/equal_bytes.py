"""The validator's rule for copies: two live tensors may overlap where they hold the same bytes.

Each element that is computed gets a label of its own, and the copying operators are run on the
labels. The planner's copies.py shares none of this arithmetic.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from microtwin.devices import Aliasing
from microtwin.interpreter import Graph, Node
from microtwin.interpreter.core.primitives import Concatenation
from microtwin.passes.planning.protection import state_tensors
from microtwin.schema import Array, Op, Tensor
from microtwin.static_alloc import BufferKey, Conflict, TensorKey

_ELEMENT_BITS = 40


class EqualBytes:
    """For the main subgraph alone, whose tensors are written once in a run."""

    def __init__(self, graph: Graph, aliasing: Mapping[Node, Aliasing]) -> None:
        self._graph, self._state = graph, state_tensors(graph.model)
        self._copiers: dict[BufferKey, Node] = {
            TensorKey(0, node.output.index): node
            for node in graph.nodes[0]
            if aliasing[node].copies_onto_itself(node)
            and not any(TensorKey(0, t.index) in self._state for t in (*node.inputs, node.output))
        }

    def excuse(self, conflict: Conflict) -> bool:
        """Whether the later tensor is a copy that changes no byte of the earlier one."""
        earlier, later = conflict.earlier.key, conflict.later.key
        if not (isinstance(earlier, TensorKey) and later in self._copiers):
            return False
        if earlier not in self._labels or later not in self._labels:
            return False
        skipped, misfit = divmod(conflict.distance, self._copiers[later].output.dtype.itemsize)
        old = self._labels[earlier].reshape(-1)[max(-skipped, 0) :]
        new = self._labels[later].reshape(-1)[max(skipped, 0) :]
        common = min(len(old), len(new))
        return common > 0 and not misfit and np.array_equal(old[:common], new[:common])

    @cached_property
    def _labels(self) -> dict[BufferKey, Array]:
        labels: dict[BufferKey, Array] = {}

        def labels_of(tensor: Tensor) -> Array:
            key, first = TensorKey(0, tensor.index), tensor.index << _ELEMENT_BITS
            if key not in labels:
                labels[key] = np.arange(first, first + tensor.size).reshape(tensor.shape)
            return labels[key]

        for key, node in self._copiers.items():
            opcode, shape = node.operator.opcode, node.output.shape
            if opcode == Op.CONCATENATION:
                if not (join := node.primitive_as(Concatenation)).requantizes:
                    labels[key] = np.concatenate(list(map(labels_of, node.inputs)), join.axis)
            elif opcode != Op.SLICE:
                labels[key] = labels_of(node.input(0)).reshape(shape)
            elif (begin := node.known(1)) is not None:
                box = (slice(at, at + n) for at, n in zip(begin.tolist(), shape, strict=True))
                labels[key] = labels_of(node.input(0))[tuple(box)].copy()
        return labels
