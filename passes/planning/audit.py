"""The validator of a file's offline plan, whichever tool made it. It shares no logic with planning.

TFLM checks nothing of a plan, so each fault here is a model that loads and then miscomputes.
"""

from collections.abc import Collection, Iterator
from itertools import islice

from microtwin.devices import Aliasing, Device, device_scratch
from microtwin.devices.reference import REFERENCE
from microtwin.interpreter import Cause, Finding, Graph, Node, Verdict
from microtwin.passes.planning.equal_bytes import EqualBytes
from microtwin.passes.planning.levels import Level, read_assumptions
from microtwin.passes.planning.protection import protect, state_tensors
from microtwin.passes.planning.sharing import aliasing_by_node
from microtwin.schema import Location, ModelError, Tensor
from microtwin.static_alloc import (
    OFFLINE_PLAN,
    BufferKey,
    Conflict,
    Plan,
    TensorKey,
    find_buffers,
    find_conflicts,
    plan_greedy,
)

_MOST_FAULTS = 10
_PLAN_AGAIN = "Plan it again with microtwin optimize and this --device"


def audit_plan(graph: Graph, device: Device) -> list[Finding]:
    """The first faults of the model's plan on this device; none if it is safe or has no plan."""
    model = graph.model
    if OFFLINE_PLAN not in model.metadata:
        return []
    try:
        assumptions = read_assumptions(model)
        buffers = find_buffers(model, device_scratch(graph, device))
    except ModelError as error:
        return [Finding(Verdict.TFLM_REFUSES, Cause.PLAN, error.location, error.message)]
    if assumptions and assumptions.level == Level.OVERLAP and assumptions.kernels != device.kernels:
        message = (
            f"was planned with --overlap, which holds for the {assumptions.kernels} kernels only: "
            f"the {device.kernels} kernels of {device.name} would give wrong outputs with no error"
        )
        return [_fault(Location(model.source), message)]
    kept = assumptions.kept if assumptions else frozenset()
    plan = Plan(tuple(protect(model, buffers, kept)), plan_greedy(buffers).offsets)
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
        on_npu = {
            (f.location.subgraph, f.location.operator)
            for f in graph.findings
            if f.cause == Cause.NPU
        }
        self._opaque = {
            TensorKey(node.subgraph, index)
            for node in graph.all_nodes
            if (node.subgraph, node.operator.index) in on_npu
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
        for conflict in find_conflicts(plan, self._is_harmless):
            yield self._describe(conflict)

    def _is_harmless(self, conflict: Conflict) -> bool:
        if conflict.earlier.key in self._opaque and conflict.later.key in self._opaque:
            return True
        return self._is_proved(conflict) or self._equal_bytes.excuse(conflict)

    def _is_proved(self, conflict: Conflict, instead: Aliasing | None = None) -> bool:
        """Only an operator's output may overwrite, and only an input that nothing needs later."""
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
        if self._device.build.library is not REFERENCE and self._is_proved(
            conflict, REFERENCE.aliasing
        ):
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
        if isinstance(key, TensorKey):
            node = self._writer.get(key)
            return self._model.locate(
                key.subgraph, node.operator if node else None, self._tensor(key)
            )
        operator = self._model.subgraphs[key.subgraph].operators[key.operator]
        return self._model.locate(key.subgraph, operator)
