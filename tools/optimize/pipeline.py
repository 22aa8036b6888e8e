"""The passes of `optimize`, in their order."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

from microtwin.devices import measure_arena
from microtwin.interpreter import Graph
from microtwin.passes import Rewrite
from microtwin.passes import strip as strip_model
from microtwin.passes.planning import OfflinePlanner, Planned, Request, audit_plan, read_assumptions
from microtwin.passes.repair import with_spare_tensor
from microtwin.passes.simplify import DeviceSimplifier, devices_to_respect
from microtwin.passes.splitting import Bottleneck, Splitter, find_bottleneck
from microtwin.static_alloc import OFFLINE_PLAN, Progress

_FASTER_ATTEMPTS = 3
"""A plan may need more than its live bytes, so `faster` aims lower if it overshoots `ram`."""


@dataclass(frozen=True, slots=True)
class Optimization:
    """The outcome of the passes."""

    rewrite: Rewrite
    """The rewrite of all passes together."""
    planned: Planned
    bottleneck: Bottleneck | None = None
    is_unchanged: bool = False
    """Whether the file's own plan stays, as all that was found is larger."""
    is_held_back: bool = False
    """Whether a simplification was left out because some kernel library miscomputes it."""


@dataclass(frozen=True, slots=True)
class OptimizePipeline:
    """A model, what to plan for, and the keywords of `optimize_model`."""

    graph: Graph
    request: Request
    simplify: bool
    faster: bool
    strip: bool
    split: bool
    extra_work: float
    ram: int | None
    seconds: float
    progress: Progress | None
    effort: float = 1

    def run(self) -> Optimization:
        """Simplify and strip first, so that the search measures the tensors that will remain."""
        graph, request = self.graph, self.request
        rewrite = unchanged = Rewrite.unchanged(graph.stored_model)
        simplifier = DeviceSimplifier(graph, request)
        if self.simplify:
            simplifier.make_free()
            if not self.split:  # Splitting weighs these folds itself.
                simplifier.grow_kernels()
            rewrite = simplifier.rewrite
        if simplified := bool(rewrite.changes):
            request = request.with_origins(graph.model)
        if self.strip:
            rewrite = rewrite.then(strip_model)
        source = graph
        if rewrite.changes:
            rewrite, source = with_spare_tensor(rewrite, devices_to_respect(request), graph.limits)
        rewritten = request.after(rewrite)
        if self.split:
            result = self._split(rewrite, source, rewritten)
        else:
            planned = OfflinePlanner(source, rewritten).search().finish(self.seconds, self.progress)
            result = Optimization(rewrite.followed_by(planned.rewrite), planned)
        if self.strip:
            result = _no_larger(result, rewrite, source, rewritten)
        if self.split or simplified or OFFLINE_PLAN not in graph.model.metadata:
            result = _no_larger(result, unchanged, graph, request)
        if self.faster:
            result = self._faster(result, request.with_origins(graph.model))
        return replace(result, is_held_back=simplifier.is_held_back)

    def rerun(self, **changes: Any) -> Planned:
        """Return the plan that a quiet search finds with some of the fields changed."""
        return replace(self, progress=None, **changes).run().planned

    def _split(self, rewrite: Rewrite, source: Graph, request: Request) -> Optimization:
        splitter = Splitter(request, self.ram or 0, self.progress, self.effort)
        best = splitter.run(source, rewrite, self.extra_work)
        # On tiles the exact search gains next to nothing, and only its clock would end it.
        planned = best.planner.finish(0 if best.options else self.seconds, self.progress)
        rewrite = rewrite.followed_by(best.rewrite).followed_by(planned.rewrite)
        fits = planned.arena.minimum <= (self.ram or 0)
        return Optimization(rewrite, planned, None if fits else find_bottleneck(splitter))

    def _faster(self, result: Optimization, request: Request) -> Optimization:
        """Spend the arena that `ram` leaves on fewer instructions."""
        graph, aim = result.planned.graph, self.ram or inf
        request = replace(request, reorder=False, copies=request.copies or self.split)
        for _ in range(_FASTER_ATTEMPTS):
            simplifier = DeviceSimplifier(graph, request.after(result.rewrite))
            simplifier.make_faster(aim)
            if not simplifier.rewrite.changes:
                break
            rewrite = result.rewrite.followed_by(simplifier.rewrite)
            rewrite, source = with_spare_tensor(rewrite, devices_to_respect(request), graph.limits)
            planned = OfflinePlanner(source, request.after(rewrite)).search().finish()
            if not self.ram or planned.arena.minimum <= self.ram:
                return Optimization(rewrite.followed_by(planned.rewrite), planned)
            aim -= planned.arena.minimum - self.ram
        return result


def _no_larger(
    result: Optimization, rewrite: Rewrite, graph: Graph, request: Request
) -> Optimization:
    """Return the result, unless `graph` is smaller as it stands, is safe and keeps what it must."""
    arena = measure_arena(graph, request.device)
    if result.planned.arena.minimum <= arena.minimum or audit_plan(graph, request.device):
        return result
    earlier = read_assumptions(graph.model)
    if request.kept - (earlier.kept if earlier else frozenset()):
        return result
    planned = replace(result.planned, graph=graph, arena=arena)
    return Optimization(rewrite, planned, is_unchanged=True)
