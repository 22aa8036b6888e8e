"""Offsets for one order of operators, with room for the scratch buffers that TFLM will add.

A plan cannot fix scratch buffers: TFLM drops them, largest first, into the lowest gaps. So they are
packed with the tensors and then left out, and the result is what TFLM makes of that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from microtwin.passes.planning.protection import protect
from microtwin.passes.planning.sharing import Needs
from microtwin.schema import Model
from microtwin.static_alloc import (
    ArenaPacker,
    Buffer,
    BufferKey,
    Plan,
    Progress,
    ScratchKey,
    TensorKey,
    align,
    plan_greedy,
)


class Placement:
    def __init__(self, model: Model, needs: Needs, effort: float = 1) -> None:
        self._buffers, self._contents, self._effort = needs.buffers(model), needs.contents, effort
        self._protected = protect(model, self._buffers, needs.kept)
        pairs = zip(self._protected, self._buffers, strict=True)
        self._guarded = {ours.key: ours for ours, theirs in pairs if ours != theirs}
        self._overlaps = needs.overlaps(model)
        self._free = ArenaPacker(self._protected, self._overlaps, (), self._contents).search(effort)
        self._plan = self._as_tflm_places(self._free.plan)
        self.stopped_by_clock = False
        if not self._is_faithful:
            self._offer(self._cautious)

    @property
    def offsets(self) -> dict[BufferKey, int]:
        return _tensor_offsets(self._best)

    @property
    def size(self) -> int:
        return self._best.size

    @property
    def lower_bound(self) -> int:
        return self._free.lower_bound

    def search(self, effort: float) -> None:
        """Go on with the heuristics."""
        for packer in self._unfinished():
            packer.search(effort)
            self._offer(packer)

    def solve(self, seconds: float, progress: Progress | None) -> None:
        """Go on with the exact search."""
        if self.size == self.lower_bound:
            return
        unfinished = self._unfinished()
        for packer in unfinished:
            packer.solve(seconds / len(unfinished), progress)
            self.stopped_by_clock |= packer.stopped_by_clock
            self._offer(packer)

    def _unfinished(self) -> list[ArenaPacker]:
        packers = [self._free] if self._is_faithful else [self._free, self._cautious]
        return [packer for packer in packers if not packer.is_optimal]

    @property
    def _best(self) -> Plan:
        assert self._plan is not None
        return self._plan

    @property
    def _is_faithful(self) -> bool:
        """Whether TFLM's own placing of the scratch buffers costs nothing."""
        return self._plan is not None and self._plan.size <= self._free.plan.size

    @cached_property
    def _cautious(self) -> ArenaPacker:
        """Stricter, so that TFLM's placing can do no harm.

        Each operator's scratch is one block, which holds its buffers in any order. Tensors that
        TFLM takes for dead lie above those blocks, where the lowest gap never is.
        """
        buffers = _with_merged_scratch(self._protected)
        return ArenaPacker(buffers, self._overlaps, self._guarded, self._contents).search(
            self._effort
        )

    def _offer(self, packer: ArenaPacker) -> None:
        plan = self._as_tflm_places(packer.plan)
        if plan is not None and (self._plan is None or plan.size < self._plan.size):
            self._plan = plan

    def _as_tflm_places(self, plan: Plan) -> Plan | None:
        """None if a scratch buffer would land on a tensor that must stay intact."""
        fixed = _tensor_offsets(plan)
        placed = plan_greedy([replace(b, offset=fixed.get(b.key)) for b in self._buffers])
        for scratch, start in zip(placed.buffers, placed.offsets, strict=True):
            if isinstance(scratch.key, ScratchKey) and any(
                tensor.first <= scratch.last and -scratch.size < start - fixed[key] < tensor.size
                for key, tensor in self._guarded.items()
            ):
                return None
        return placed


def _tensor_offsets(plan: Plan) -> dict[BufferKey, int]:
    pairs = zip(plan.buffers, plan.offsets, strict=True)
    return {buffer.key: at for buffer, at in pairs if isinstance(buffer.key, TensorKey)}


def _with_merged_scratch(buffers: Sequence[Buffer]) -> list[Buffer]:
    merged: dict[tuple[str, int, int], Buffer] = {}
    for buffer in buffers:
        owner = type(buffer.key).__name__, *buffer.key[:2]
        earlier = merged[owner].size if owner in merged else 0
        merged[owner] = replace(buffer, size=earlier + align(buffer.size))
    return list(merged.values())
