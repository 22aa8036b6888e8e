"""The pass that orders the operators and writes an offline plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from microtwin.devices import ArenaLayout, Device, measure_arena
from microtwin.interpreter import Graph
from microtwin.passes.planning.levels import ASSUMPTIONS, Assumptions, Level, encode_assumptions
from microtwin.passes.planning.placement import Placement
from microtwin.passes.planning.protection import state_tensors
from microtwin.passes.planning.schedule import Orders, find_orders, reordered
from microtwin.passes.planning.sharing import find_needs
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import Editor, Model
from microtwin.static_alloc import (
    OFFLINE_PLAN,
    BufferKey,
    Progress,
    encode_offline_plan,
    find_buffers,
    plan_greedy,
)

REORDERED = Change("reorder", "changed the order of the operators")


@dataclass(frozen=True, slots=True)
class Request:
    device: Device
    level: Level
    kept: frozenset[int] = frozenset()
    """Tensors of the main subgraph that stay intact to the end of a run."""
    reorder: bool = True
    copies: bool = False
    """Whether slices and concatenations may lie on what they copy."""
    origins: Mapping[int, int] = field(default_factory=dict)
    """To record in the file, if it is split."""
    build: str = ""
    """The build to record in the file. It is empty if the user named no device."""

    def with_origins(self, model: Model) -> "Request":
        """Return the request with this model as the original, unless it has one already."""
        own = {
            tensor.index: tensor.index for tensor in model.main.tensors if not tensor.is_constant
        }
        return replace(self, origins=self.origins or own)

    def after(self, rewrite: Rewrite) -> "Request":
        """The same for the rewritten model."""
        new = rewrite.origins.surviving()
        origins = {new[index]: origin for index, origin in self.origins.items() if index in new}
        return replace(self, kept=frozenset(new[i] for i in self.kept if i in new), origins=origins)


@dataclass(frozen=True, slots=True)
class Planned:
    rewrite: Rewrite
    graph: Graph
    """Of the new model."""
    arena: ArenaLayout
    placement: Placement


class Planner:
    """Construction runs the heuristics, with their work scaled by `effort`."""

    def __init__(self, graph: Graph, request: Request, effort: float = 1) -> None:
        self._graph, self._request = graph, request
        self._needs = needs = find_needs(
            graph, request.device, request.level, request.kept, copies=request.copies
        )
        self._in_order = self.placement = Placement(graph.model, needs, effort)
        self._orders: Orders = {}
        if request.reorder and (orders := find_orders(graph, needs, effort)):
            other = Placement(reordered(graph.model, orders), needs, effort)
            if other.size < self.placement.size:
                self._orders, self.placement = orders, other

    def finish(self, seconds: float = 0, progress: Progress | None = None) -> Planned:
        """After so many seconds of exact search, the model with its plan.

        Its whole arena is no larger than with no plan, unless tensors must be protected.
        """
        graph, device = self._graph, self._request.device
        self.placement.solve(seconds, progress)
        planned = self._planned(self._orders, self.placement, self.placement.offsets)
        own_plan = plan_greedy(find_buffers(graph.model, self._needs.scratch, offline=False))
        unplanned = measure_arena(graph, device, plan=own_plan)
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
        assumptions = Assumptions(
            request.level, request.kept, device.kernels, request.build, request.origins
        )
        editor.metadata |= {
            OFFLINE_PLAN: encode_offline_plan(model, offsets),
            ASSUMPTIONS: encode_assumptions(model, assumptions),
        }
        rewrite = Rewrite.of(editor, [REORDERED] if orders else [])
        graph = Graph(rewrite.model, limits=self._graph.limits)
        return Planned(rewrite, graph, measure_arena(graph, device), placement)
