"""The tensors that must outlive the lifetimes that TFLM gives them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from microtwin.schema import Location, Model, UsageError
from microtwin.static_alloc import Buffer, TensorKey

_CIRCULAR_BUFFER = "CIRCULAR_BUFFER"


def find_tensors(model: Model, wanted: Iterable[str | int]) -> set[int]:
    """The indices of these tensors of the main subgraph, each given by name or by index."""
    tensors, found = model.main.tensors, set()
    for name in wanted:
        matches = [tensor.index for tensor in tensors if tensor.name == name]
        if not matches and str(name).isdecimal() and int(name) < len(tensors):
            matches = [int(name)]
        if len(matches) != 1:
            message = f"has {len(matches) or 'no'} tensors named {name!r} in its main subgraph"
            indices = matches or f"0 to {len(tensors) - 1}"
            raise UsageError(message, Location(model.source), f"Give an index: {indices}")
        found.add(matches[0])
    return found


def state_tensors(model: Model) -> set[TensorKey]:
    """Those that carry values from one run to the next."""
    found = set()
    for subgraph in model.subgraphs:
        indices = [tensor.index for tensor in subgraph.tensors if tensor.is_variable]
        indices += (
            i for op in subgraph.operators if op.name == _CIRCULAR_BUFFER for i in op.outputs
        )
        found |= {TensorKey(subgraph.index, index) for index in indices}
    return found


def protect(model: Model, buffers: Sequence[Buffer], kept: Collection[int]) -> list[Buffer]:
    """The buffers with their true lifetimes: state is always live, a kept tensor to the end."""
    state, end = state_tensors(model), max((buffer.last for buffer in buffers), default=0)
    lasting = {TensorKey(0, index) for index in kept}

    def extended(buffer: Buffer) -> Buffer:
        if buffer.key in state:
            return replace(buffer, first=0, last=max(end, 0))
        return replace(buffer, last=end) if buffer.key in lasting and buffer.last >= 0 else buffer

    return [extended(buffer) for buffer in buffers]
