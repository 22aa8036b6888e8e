"""Which buffers a model needs, and when, by TFLM's clock.

The inputs exist at step 0 and each operator is one step later. A call walks its subgraphs inline,
with one more step on entry to each, so the caller's operands span the whole call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from microtwin.schema import ABSENT, Location, Model, ModelError, Op
from microtwin.static_alloc.buffers import NEVER, Buffer, BufferKey, ScratchKey, TensorKey
from microtwin.static_alloc.offline import read_offline_plan

ScratchRequests = Mapping[tuple[int, int], Sequence[int]]
"""{(subgraph, operator): the size of each request}"""

_UNADDRESSABLE = 1 << 40


@dataclass(slots=True)
class Timeline:
    """When each tensor and operator is first and last active."""

    first: dict[tuple[int, int], int] = field(default_factory=dict)
    """The step of each (subgraph, tensor), a key that equals a TensorKey."""
    last: dict[tuple[int, int], int] = field(default_factory=dict)
    operators: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)
    """{(subgraph, operator): (first step, last step)}"""
    clock: int = 0

    def _write(self, subgraph: int, tensors: Sequence[int]) -> None:
        for index in tensors:
            key = subgraph, index
            self.first.setdefault(key, self.clock)
            self.last[key] = self.clock

    def _touch(self, subgraph: int, tensors: Sequence[int]) -> None:
        for index in tensors:
            if index != ABSENT:
                self.last[subgraph, index] = self.clock

    def _walk(self, model: Model, index: int) -> None:
        subgraph = model.subgraphs[index]
        self._write(index, subgraph.inputs)
        for op in subgraph.operators:
            self.clock += 1
            start, _ = self.operators.get((index, op.index), (self.clock, 0))
            self._write(index, op.outputs)
            for callee in op.callees:
                self.clock += 1
                self._walk(model, callee)
            self._touch(index, op.inputs + op.outputs if op.callees else op.inputs)
            self.operators[index, op.index] = start, self.clock
        self._write(index, subgraph.outputs)


def find_timeline(model: Model, entry: int = 0, then: Sequence[int] = ()) -> Timeline:
    timeline = Timeline()
    timeline._walk(model, entry)
    for subgraph in then:
        timeline.clock += 1
        timeline._walk(model, subgraph)
    return timeline


def find_buffers(
    model: Model,
    scratch: ScratchRequests | None = None,
    *,
    offline: bool = True,
    entry: int = 0,
    then: Sequence[int] = (),
) -> list[Buffer]:
    """List every buffer that TFLM plans, in its order: tensors by index, then scratch requests.

    With `offline`, the offsets in the model's own plan are fixed. The subgraphs in `then` are
    taken to run after the entry; TFLM gives no lifetimes to a subgraph that nothing calls.
    """
    timeline = find_timeline(model, entry, then)
    fixed: Mapping[BufferKey, int] = read_offline_plan(model) if offline else {}
    buffers = []
    for subgraph in model.subgraphs:
        handles = {i for op in subgraph.operators if op.opcode == Op.VAR_HANDLE for i in op.outputs}
        for tensor in subgraph.tensors:
            key = TensorKey(subgraph.index, tensor.index)
            if tensor.is_variable:
                planned = key in fixed
            else:
                planned = tensor.data is None and tensor.nbytes > 0 and tensor.index not in handles
            if planned:
                first, last = timeline.first.get(key, NEVER), timeline.last.get(key, NEVER)
                buffers.append(Buffer(key, tensor.nbytes, first, last, fixed.get(key)))
    for node, sizes in sorted((scratch or {}).items()):
        first, last = timeline.operators.get(node, (NEVER, NEVER))
        buffers += (Buffer(ScratchKey(*node, i), size, first, last) for i, size in enumerate(sizes))
    for buffer in buffers:
        if buffer.size > _UNADDRESSABLE:
            message = f"{buffer.key} takes {buffer.size:,} bytes, more than any arena holds"
            raise ModelError(message, Location(model.source))
    return buffers
