"""The validator of a file's offline plan, whichever tool made it. It shares no logic with planning.

TFLM checks nothing of a plan, so each fault here is a model that loads and then miscomputes.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice

import numpy as np

from microtwin import static_alloc
from microtwin.devices import Aliasing, Device, device_scratch, state_tensors
from microtwin.devices.reference import REFERENCE
from microtwin.interpreter import Cause, Finding, Graph, Node, Verdict
from microtwin.interpreter.core.primitives import Concatenation
from microtwin.passes.planning.levels import Level, read_assumptions
from microtwin.passes.planning.sharing import aliasing_by_node, protect
from microtwin.passes.rewrite import nodes_with
from microtwin.schema import Array, Location, ModelError, Op, Tensor
from microtwin.static_alloc import OFFLINE_PLAN, BufferKey, Conflict, Plan, TensorKey

_MOST_FAULTS = 10
_ELEMENT_BITS = 40
_PLAN_AGAIN = "Plan it again with microtwin optimize and this --device"


def audit_plan(graph: Graph, device: Device) -> list[Finding]:
    """Return the first faults of the model's plan on this device, if it has a plan."""
    model = graph.model
    if OFFLINE_PLAN not in model.metadata:
        return []
    try:
        assumptions = read_assumptions(model)
        buffers = static_alloc.find_buffers(model, device_scratch(graph, device))
    except ModelError as error:
        return [Finding(Verdict.TFLM_REFUSES, Cause.PLAN, error.location, error.message)]
    if assumptions and assumptions.level == Level.OVERLAP and assumptions.kernels != device.kernels:
        message = (
            f"was planned with --overlap, which holds for the {assumptions.kernels} kernels only: "
            f"the {device.kernels} kernels of {device.name} would give wrong outputs with no error"
        )
        return [_fault(Location(model.source), message)]
    kept = assumptions.kept if assumptions else frozenset()
    plan = Plan(tuple(protect(model, buffers, kept)), static_alloc.plan_greedy(buffers).offsets)
    return list(islice(_Audit(graph, device, kept).faults(plan), _MOST_FAULTS))


def _fault(location: Location, message: str) -> Finding:
    return Finding(Verdict.TFLM_MISBEHAVES, Cause.PLAN, location, message, _PLAN_AGAIN)


class _Audit:
    def __init__(self, graph: Graph, device: Device, kept: Collection[int]) -> None:
        self._model, self._device = graph.model, device
        self._aliasing = aliasing_by_node(graph, device)
        self._equal_bytes = EqualBytes(graph, self._aliasing)
        self._writer: dict[BufferKey, Node] = {}
        self._last_reader: dict[BufferKey, Node] = {}
        for node in graph.all_nodes:
            self._writer |= {TensorKey(node.subgraph, i): node for i in node.operator.outputs}
            self._last_reader |= {TensorKey(node.subgraph, i): node for i in node.operator.inputs}
        self._state = state_tensors(self._model)
        self._lasting = {TensorKey(0, index) for index in kept} | self._state
        self._results = {TensorKey(s.index, i) for s in self._model.subgraphs for i in s.outputs}
        self._opaque = {
            TensorKey(node.subgraph, index)
            for node in nodes_with(graph, (f for f in graph.findings if f.cause == Cause.NPU))
            for index in (*node.operator.inputs, *node.operator.outputs)
        }
        """An NPU's program lays its own operands over each other, in ways that we cannot judge."""

    def faults(self, plan: Plan) -> Iterator[Finding]:
        for buffer in plan.buffers:
            if isinstance(buffer.key, TensorKey) and buffer.offset is not None:
                tensor = self._tensor(buffer.key)
                if buffer.offset % tensor.dtype.alignment:
                    message = f"is planned at {buffer.offset:,}, misaligned for {tensor.type}"
                    yield _fault(self._locate(buffer.key), message)
        for conflict in static_alloc.find_conflicts(plan, self._is_harmless):
            yield self._describe(conflict)

    def _is_harmless(self, conflict: Conflict) -> bool:
        if conflict.earlier.key in self._opaque and conflict.later.key in self._opaque:
            return True
        return self._is_proved(conflict) or self._equal_bytes.excuse(conflict)

    def _is_proved(self, conflict: Conflict, instead: Aliasing | None = None) -> bool:
        """Return whether an operator's output safely overwrites an input that dies there."""
        source, result = conflict.earlier.key, conflict.later.key
        node = self._writer.get(result)
        if not (isinstance(source, TensorKey) and isinstance(result, TensorKey) and node):
            return False
        needed_later = source in self._lasting or source in self._results
        if needed_later or result in self._state or self._last_reader.get(source) is not node:
            return False
        output, distance = self._tensor(result), conflict.distance
        aliasing = instead or self._aliasing[node]
        return all(
            (distance == 0 and aliasing.same_address(node, position, output))
            or aliasing.is_proved_safe(node, position, output, distance)
            for position, index in enumerate(node.operator.inputs)
            if index == source.tensor
        )

    def _describe(self, conflict: Conflict) -> Finding:
        victim, culprit = conflict.earlier.key, conflict.later.key
        is_other = self._device.build.library is not REFERENCE
        if is_other and self._is_proved(conflict, REFERENCE.aliasing):
            reason = f"is safe with the reference kernels, but not with {self._device.kernels}"
        elif victim in self._lasting:
            reason = "must stay intact after the run"
        elif culprit in self._writer and self._writer[culprit] is self._last_reader.get(victim):
            reason = "the kernel may not have finished reading"
        else:
            reason = "is still needed"
        return _fault(self._locate(culprit), f"is planned over {victim}, which {reason}")

    def _tensor(self, key: TensorKey) -> Tensor:
        return self._model.subgraphs[key.subgraph].tensors[key.tensor]

    def _locate(self, key: BufferKey) -> Location:
        subgraph = self._model.subgraphs[key.subgraph]
        if isinstance(key, TensorKey):
            return self._model.locate(key.subgraph, subgraph.writer(key.tensor), self._tensor(key))
        return self._model.locate(key.subgraph, subgraph.operators[key.operator])


class EqualBytes:
    """The rule for copies: two live tensors may overlap where they hold the same bytes.

    Each computed element of the main subgraph gets a label, and the copies are run on the labels.
    """

    def __init__(self, graph: Graph, aliasing: Mapping[Node, Aliasing]) -> None:
        self._graph, self._state = graph, state_tensors(graph.model)
        self._copiers: dict[BufferKey, Node] = {
            TensorKey(0, node.output.index): node
            for node in graph.nodes[0]
            if aliasing[node].copies_onto_itself(node)
            and not any(TensorKey(0, t.index) in self._state for t in (*node.inputs, node.output))
        }

    def excuse(self, conflict: Conflict) -> bool:
        """Return whether the later tensor is a copy that changes no byte of the earlier one."""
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
