"""The plain records that planners work on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

ALIGNMENT = 16
NEVER = -1
"""The step at which TFLM takes a tensor that no operator touches to be live."""


def align(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class TensorKey(NamedTuple):
    """Names a tensor."""

    subgraph: int
    tensor: int

    def __str__(self) -> str:
        return f"tensor {self.tensor} of subgraph {self.subgraph}"


class ScratchKey(NamedTuple):
    """Names an operator's scratch request, by its place among that operator's."""

    subgraph: int
    operator: int
    slot: int

    def __str__(self) -> str:
        return f"scratch {self.slot} of operator {self.operator} in subgraph {self.subgraph}"


BufferKey = TensorKey | ScratchKey


@dataclass(frozen=True, slots=True)
class Buffer:
    """Bytes that must stay intact from step `first` to step `last`, both included."""

    key: BufferKey
    size: int
    """The size in bytes, before alignment."""
    first: int
    last: int
    offset: int | None = None
    """Set if the model's offline plan fixes it."""


@dataclass(frozen=True, slots=True)
class Plan:
    """An offset in the arena's head for each buffer."""

    buffers: tuple[Buffer, ...]
    offsets: tuple[int, ...]

    @property
    def size(self) -> int:
        """The size of the arena's head, which ends with the highest buffer."""
        placed = zip(self.buffers, self.offsets, strict=True)
        return max((at + align(buffer.size) for buffer, at in placed), default=0)


def step_totals(spans: Iterable[tuple[int, int, int]], buffers: Sequence[Buffer]) -> list[int]:
    """Add up (size, first step, last step) spans, for each step in which the buffers live."""
    changes = [0] * (max([0, *(buffer.last for buffer in buffers)]) + 2)
    for size, first, last in spans:
        if last != NEVER and first <= last:
            changes[max(first, 0)] += size
            changes[last + 1] -= size
    return list(accumulate(changes[:-1]))


def live_bytes(buffers: Sequence[Buffer], alignment: int = ALIGNMENT) -> list[int]:
    """Return the bytes in use at each step. No plan without overlap is smaller than their peak."""
    return step_totals(((align(b.size, alignment), b.first, b.last) for b in buffers), buffers)


def occupied_bytes(plan: Plan) -> list[int]:
    """Return the bytes in use at each step, counting once what buffers share under this plan."""
    steps: list[list[tuple[int, int]]] = [[] for _ in live_bytes(plan.buffers)]
    for start, buffer in sorted(zip(plan.offsets, plan.buffers, strict=True), key=itemgetter(0)):
        for step in steps[max(buffer.first, 0) : buffer.last + 1]:
            floor = step[-1][1] if step else 0
            step.append((max(start, floor), max(start + align(buffer.size), floor)))
    return [sum(end - start for start, end in step) for step in steps]
