"""A rewritten run of layers, in a form that is cheap to make and to measure."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from microtwin.passes.calls import Call
from microtwin.passes.splitting.layers import Rows
from microtwin.passes.splitting.orientation import height
from microtwin.passes.splitting.pricing import Price
from microtwin.schema import Tensor


class Part:
    """Some rows of a tensor, in a buffer of their own."""

    __slots__ = ("early_slices", "mask", "row_bytes", "rows", "tensor")

    def __init__(self, tensor: Tensor, rows: Rows, row_bytes: int) -> None:
        self.tensor, self.rows, self.row_bytes = tensor, rows, row_bytes
        self.mask = (1 << rows[1]) - (1 << rows[0])
        """A bit for each row."""
        self.early_slices: list[Step] = []
        """They run as soon as this part is made, so that its other rows die sooner."""

    @classmethod
    def whole(cls, tensor: Tensor) -> "Part":
        return cls(tensor, (0, height(tensor)), tensor.nbytes // height(tensor))


class Step(NamedTuple):
    call: Call
    price: Price
    reads: Sequence[Part]
    """One for each of the call's sources."""
    result: Part
    shared: Sequence[Part] = ()
    """The reads that can lie on the same rows of the result, or the result on theirs."""


class Program(NamedTuple):
    inputs: Sequence[Part]
    steps: Sequence[Step]
    outputs: Sequence[Part]
    """Like the inputs, these are whole tensors of the original."""


def live_bytes_by_step(program: Program, lasting: Iterable[Part]) -> list[int]:
    """What a perfect packer would need. The outputs and the `lasting` inputs outlive the steps.

    It goes backwards. A part that lies on another hands it the times until which its rows are held.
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
            if part not in holds:
                holds[part] = [(time, part.mask)]
            else:
                holds[part].append((time, part.mask))
        for part in shared:
            holds[part] += held
            own_rows &= ~part.mask
        if own_rows:
            account(result, own_rows, held, time)
    for part in program.inputs:
        account(part, part.mask, holds.get(part, []), 0)
    live = accumulate(new - gone for new, gone in zip(born, [0, *freed], strict=False))
    return [
        load + step.price.scratch - (step.price.saving if gone >= step.price.saved_input else 0)
        for step, load, gone in zip(steps, live, freed, strict=False)
    ]
