"""The passes of `optimize`, in their order."""

from dataclasses import dataclass, replace

from microtwin.devices import measure_arena
from microtwin.interpreter import Graph
from microtwin.passes import Rewrite
from microtwin.passes import strip as strip_model
from microtwin.passes.planning import Planned, Planner, Request, audit_plan, read_assumptions
from microtwin.passes.repair import keep_spare_tensor
from microtwin.passes.splitting import Bottleneck, Splitter, find_bottleneck
from microtwin.static_alloc import Progress


@dataclass(frozen=True, slots=True)
class Result:
    rewrite: Rewrite
    """All passes together."""
    planned: Planned
    bottleneck: Bottleneck | None = None
    is_unchanged: bool = False


@dataclass(frozen=True, slots=True)
class Pipeline:
    strip: bool
    split: bool
    extra_work: float
    ram: int
    seconds: float
    progress: Progress | None

    def run(self, graph: Graph, request: Request) -> Result:
        """Stripping comes first, so that the search measures the tensors that will remain."""
        rewrite, source, wish = Rewrite.unchanged(graph.stored_model), graph, request
        if self.strip:
            rewrite = strip_model(graph.stored_model).then(
                lambda model: keep_spare_tensor(Graph(model, limits=graph.limits), request.device)
            )
            source, wish = Graph(rewrite.model, limits=graph.limits), request.after(rewrite)
        if not self.split:
            planned = Planner(source, wish).finish(self.seconds, self.progress)
            result = Result(rewrite.then(lambda _: planned.rewrite), planned)
        else:
            result = self._split(rewrite, source, wish)
        if self.strip:
            result = _no_larger(result, rewrite, source, wish)
        if self.split:
            result = _no_larger(result, Rewrite.unchanged(graph.stored_model), graph, request)
        return result

    def _split(self, rewrite: Rewrite, source: Graph, wish: Request) -> Result:
        splitter = Splitter(wish, self.ram, self.progress)
        best = splitter.run(source, self.extra_work)
        # On tiles the exact search gains next to nothing, and only its clock would end it.
        planned = best.planner.finish(0 if best.options else self.seconds, self.progress)
        rewrite = rewrite.then(lambda _: best.rewrite).then(lambda _: planned.rewrite)
        fits = planned.arena.minimum <= self.ram
        return Result(rewrite, planned, None if fits else find_bottleneck(splitter))


def _no_larger(result: Result, rewrite: Rewrite, graph: Graph, request: Request) -> Result:
    """The result, unless `graph` is smaller as it stands, and is safe and keeps what it must."""
    arena = measure_arena(graph, request.device)
    if result.planned.arena.minimum <= arena.minimum or audit_plan(graph, request.device):
        return result
    earlier = read_assumptions(graph.model)
    if request.kept - (earlier.kept if earlier else frozenset()):
        return result
    return Result(rewrite, replace(result.planned, graph=graph, arena=arena), is_unchanged=True)
