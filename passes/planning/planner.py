"""The pass that orders the operators and writes an offline plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from microtwin import static_alloc
from microtwin.devices import ArenaLayout, Device, measure_arena, state_tensors
from microtwin.interpreter import Graph
from microtwin.passes.planning.levels import ASSUMPTIONS, Assumptions, Level, encode_assumptions
from microtwin.passes.planning.schedule import Orders, find_orders, reordered
from microtwin.passes.planning.sharing import SharingNeeds, find_needs, protect
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import Editor, Model
from microtwin.static_alloc import ArenaPacker, Buffer, BufferKey, Plan, Progress, plan_greedy

REORDERED = Change("reorder", "changed the order of the operators")


@dataclass(frozen=True, slots=True)
class Request:
    """What a plan is for, and what it may assume."""

    device: Device
    level: Level
    kept: frozenset[int] = frozenset()
    """Tensors of the main subgraph that stay intact to the end of a run."""
    reorder: bool = True
    copies: bool = False
    """Whether slices and concatenations may alias what they copy."""
    origins: Mapping[int, int] = field(default_factory=dict)
    """The original's index of each activation, which a rewritten file records."""
    build: str = ""
    """The build to record in the file. It is empty if the user named no device."""

    def needs(self, graph: Graph) -> SharingNeeds:
        return find_needs(graph, self.device, self.level, self.kept, copies=self.copies)

    def with_origins(self, model: Model) -> "Request":
        """Return the request with this model as the original, unless it has one already."""
        own = {t.index: t.index for t in model.main.tensors if not t.is_constant}
        return replace(self, origins=self.origins or own)

    def after(self, rewrite: Rewrite) -> "Request":
        """Return the same request for the rewritten model."""
        new = rewrite.origins.surviving()
        origins = {new[index]: origin for index, origin in self.origins.items() if index in new}
        return replace(self, kept=frozenset(new[i] for i in self.kept if i in new), origins=origins)


class Placement:
    """Offsets for one order of operators, with room for the scratch buffers that TFLM will add.

    A plan cannot fix scratch buffers: TFLM drops them, largest first, into the lowest gaps. So they
    are packed with the tensors and then left out, and the result is what TFLM makes of that.
    """

    def __init__(self, model: Model, needs: SharingNeeds) -> None:
        self._buffers, self._contents = needs.buffers(model), needs.contents
        self._protected = protect(model, self._buffers, needs.kept)
        pairs = zip(self._protected, self._buffers, strict=True)
        self._guarded = {ours.key: ours for ours, theirs in pairs if ours != theirs}
        self._overlaps = needs.overlaps(model)
        self._free = ArenaPacker(self._protected, self._overlaps, (), self._contents)
        self._plan: Plan | None = None
        self.stopped_by_clock = False

    @property
    def offsets(self) -> dict[BufferKey, int]:
        return _tensor_offsets(self._best)

    @property
    def size(self) -> int:
        return self._best.size

    @property
    def lower_bound(self) -> int:
        return self._free.lower_bound

    def search(self, effort: float) -> Self:
        """Run the heuristics, from the best plan so far."""
        self._offer(self._free.search(effort))
        if not self._is_faithful:
            self._offer(self._cautious.search(effort))
        return self

    def solve(self, seconds: float, progress: Progress | None) -> None:
        """Run the exact search, from the best plan so far."""
        if self.size == self.lower_bound:
            return
        packers = [self._free] if self._is_faithful else [self._free, self._cautious]
        unfinished = [packer for packer in packers if not packer.is_optimal]
        for packer in unfinished:
            packer.solve(seconds / len(unfinished), progress)
            self.stopped_by_clock |= packer.stopped_by_clock
            self._offer(packer)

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
        """A stricter packer, whose plans TFLM's placing of scratch cannot spoil.

        Each operator's scratch is one block, which holds its buffers in any order. Tensors that
        TFLM takes for dead lie above those blocks, where the lowest gap never is.
        """
        buffers = _with_merged_scratch(self._protected)
        return ArenaPacker(buffers, self._overlaps, self._guarded, self._contents)

    def _offer(self, packer: ArenaPacker) -> None:
        plan = self._as_tflm_places(packer.plan)
        if plan is not None and (self._plan is None or plan.size < self._plan.size):
            self._plan = plan

    def _as_tflm_places(self, plan: Plan) -> Plan | None:
        """Place the scratch as TFLM does. Return None if it would land on a protected tensor."""
        fixed = _tensor_offsets(plan)
        placed = plan_greedy([replace(b, offset=fixed.get(b.key)) for b in self._buffers])
        for scratch, start in zip(placed.buffers, placed.offsets, strict=True):
            if isinstance(scratch.key, static_alloc.ScratchKey) and any(
                tensor.first <= scratch.last and -scratch.size < start - fixed[key] < tensor.size
                for key, tensor in self._guarded.items()
            ):
                return None
        return placed


@dataclass(frozen=True, slots=True)
class Planned:
    """A model with its plan, the new model's graph, and its arena."""

    rewrite: Rewrite
    graph: Graph
    arena: ArenaLayout
    placement: Placement


class OfflinePlanner:
    """Plans one graph. Call `search`, then `finish`."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._graph, self._request = graph, request
        self._needs = request.needs(graph)
        self._in_order = self.placement = Placement(graph.model, self._needs)
        self._orders: Orders = {}

    def search(self, effort: float = 1) -> Self:
        """Run the heuristics for the order and the offsets, with their work scaled by `effort`."""
        self.placement.search(effort)
        if self._request.reorder and (orders := find_orders(self._graph, self._needs, effort)):
            other = Placement(reordered(self._graph.model, orders), self._needs).search(effort)
            if other.size < self.placement.size:
                self._orders, self.placement = orders, other
        return self

    def finish(self, seconds: float = 0, progress: Progress | None = None) -> Planned:
        """Run the exact search for so many seconds, and return the model with its plan.

        Its whole arena is no larger than with no plan, unless tensors must be protected.
        """
        graph, device = self._graph, self._request.device
        self.placement.solve(seconds, progress)
        planned = self._planned(self._orders, self.placement, self.placement.offsets)
        buffers = static_alloc.find_buffers(graph.model, self._needs.scratch, offline=False)
        unplanned = measure_arena(graph, device, plan=plan_greedy(buffers))
        if self._orders and planned.arena.minimum > unplanned.minimum:
            # The order also decides how much TFLM borrows while it prepares the operators.
            self._in_order.solve(seconds, progress)
            in_order = self._planned({}, self._in_order, self._in_order.offsets)
            planned = min(in_order, planned, key=lambda candidate: candidate.arena.minimum)
        offsets = planned.placement.offsets
        protects = self._request.kept or any(key in offsets for key in state_tensors(graph.model))
        if planned.arena.head > unplanned.head and not protects:
            return self._planned({}, self._in_order, {})
        return planned

    def _planned(
        self, orders: Orders, placement: Placement, offsets: Mapping[BufferKey, int]
    ) -> Planned:
        model, request, device = self._graph.model, self._request, self._request.device
        editor = Editor(self._graph.stored_model)
        for subgraph, order in orders.items():
            editor.subgraphs[subgraph].reorder(order)
        made_for = device.kernels, request.build
        assumptions = Assumptions(request.level, request.kept, *made_for, request.origins)
        plan = static_alloc.encode_offline_plan(model, offsets)
        editor.metadata[static_alloc.OFFLINE_PLAN] = plan
        editor.metadata[ASSUMPTIONS] = encode_assumptions(model, assumptions)
        rewrite = Rewrite.of(editor, [REORDERED] if orders else [])
        graph = Graph(rewrite.model, limits=self._graph.limits)
        return Planned(rewrite, graph, measure_arena(graph, device), placement)


def _tensor_offsets(plan: Plan) -> dict[BufferKey, int]:
    pairs = zip(plan.buffers, plan.offsets, strict=True)
    return {b.key: at for b, at in pairs if isinstance(b.key, static_alloc.TensorKey)}


def _with_merged_scratch(buffers: Sequence[Buffer]) -> list[Buffer]:
    merged: dict[tuple[str, int, int], Buffer] = {}
    for buffer in buffers:
        owner = type(buffer.key).__name__, *buffer.key[:2]
        earlier = merged[owner].size if owner in merged else 0
        merged[owner] = replace(buffer, size=earlier + static_alloc.align(buffer.size))
    return list(merged.values())
