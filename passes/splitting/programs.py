"""A rewritten run of layers, in a form that is cheap to make and to measure."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from microtwin.passes.calls import OpCall
from microtwin.passes.splitting.costs import CallCost
from microtwin.passes.tiling.layers import Rows
from microtwin.passes.tiling.orientation import height
from microtwin.schema import Tensor


class Part:
    """Some rows of a tensor, in a buffer of their own."""

    __slots__ = ("early_slices", "mask", "row_bytes", "rows", "tensor")

    def __init__(self, tensor: Tensor, rows: Rows, row_bytes: int) -> None:
        self.tensor, self.rows, self.row_bytes = tensor, rows, row_bytes
        self.mask = (1 << rows[1]) - (1 << rows[0])
        """A bit for each row."""
        self.early_slices: list[CallStep] = []
        """Slices that run as soon as this part is made, so that its other rows die sooner."""

    @classmethod
    def whole(cls, tensor: Tensor) -> "Part":
        return cls(tensor, (0, height(tensor)), tensor.nbytes // height(tensor))


class CallStep(NamedTuple):
    call: OpCall
    cost: CallCost
    reads: Sequence[Part]
    """One for each of the call's sources."""
    result: Part
    shared: Sequence[Part] = ()
    """The reads that can alias the same rows of the result."""


class CallProgram(NamedTuple):
    inputs: Sequence[Part]
    steps: Sequence[CallStep]
    outputs: Sequence[Part]
    """Like the inputs, these are whole tensors of the original."""


def live_bytes_by_step(program: CallProgram, lasting: Iterable[Part]) -> list[int]:
    """Return the live bytes at each step. The outputs and the `lasting` inputs outlive them all.

    The walk goes backwards. A part that aliases another passes on how long its rows are needed.
    """
    steps, end = program.steps, len(program.steps)
    holds = {part: [(end, part.mask)] for part in (*program.outputs, *lasting)}
    born, freed = [0] * (end + 1), [0] * (end + 1)

    def account(part: Part, rows: int, held: list[tuple[int, int]], time: int) -> None:
        born[time] += rows.bit_count() * part.row_bytes
        for until, mask in sorted(held, reverse=True):
            freed[until] += (rows & mask).bit_count() * part.row_bytes
            rows &= ~mask
        freed[time] += rows.bit_count() * part.row_bytes

    for time in reversed(range(end)):
        _, _, reads, result, shared = steps[time]
        held, own_rows = holds.pop(result, []), result.mask
        for part in reads:
            holds.setdefault(part, []).append((time, part.mask))
        for part in shared:
            holds[part] += held
            own_rows &= ~part.mask
        if own_rows:
            account(result, own_rows, held, time)
    for part in program.inputs:
        account(part, part.mask, holds.get(part, []), 0)
    live = accumulate(new - gone for new, gone in zip(born, [0, *freed], strict=False))
    return [
        load + step.cost.scratch - (step.cost.saving if gone >= step.cost.saved_input else 0)
        for step, load, gone in zip(steps, live, freed, strict=False)
    ]
