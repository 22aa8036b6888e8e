"""The pass: search on estimates, then build, pack and measure the most promising choices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from microtwin.devices import device_findings, measure_arena
from microtwin.devices.latency import relative_cost
from microtwin.interpreter import Graph
from microtwin.passes.builder import GraphBuilder, GraphEdit
from microtwin.passes.planning.planner import REORDERED, OfflinePlanner, Planned, Request
from microtwin.passes.planning.schedule import find_orders
from microtwin.passes.repair.rounds import with_spare_tensor
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.passes.splitting.channels import Groups
from microtwin.passes.splitting.costs import CostCache, CostModel, TflmCosts
from microtwin.passes.splitting.network import Network, least_head
from microtwin.passes.splitting.options import Estimate, Option, TileExplorer
from microtwin.passes.splitting.programs import CallProgram
from microtwin.passes.splitting.search import Choice, Goal, RegionSearch
from microtwin.passes.splitting.tiles import Tiles
from microtwin.passes.verification import added_findings
from microtwin.static_alloc import Progress

REWRITES = _TILES, _GROUPS, _FOLD = "stripes", "channel-groups", "fold-pad"
"""The names of this pass's changes."""
DEFAULT_EXTRA_WORK = 10.0
_OVERHEAD = 20
"""The percent of instructions that copies and slower kernels may add on top of the extra work."""

_TRIAL_EFFORT, _FINAL_EFFORT = 0.15, 2
_UNLIMITED = 2**62
_TRIALS = 40
_TRIED_OPERATORS = 4_000
"""The operators of all trials together. Counting work, not time, keeps the result repeatable."""
_NEAR_ENOUGH = 1.003
"""A trial so near to its estimate leaves nothing to gain by turning regions round."""
_TIGHTENINGS = (0, 0.02, 0.05, 0.1)
"""How far below the budget to aim, in turn, when plans need more than their live bytes."""


@dataclass(frozen=True, slots=True)
class Trial:
    network: Network
    options: tuple[Option, ...]
    rewrite: Rewrite
    planner: OfflinePlanner
    planned: Planned

    @property
    def minimum(self) -> int:
        return self.planned.arena.minimum


class Splitter:
    """Searches for the smallest rewrite or, with `ram`, the cheapest that fits."""

    def __init__(
        self, request: Request, ram: int = 0, progress: Progress | None = None, effort: float = 1
    ) -> None:
        self._effort = effort
        """The share of the usual work that it may do."""
        self._request, self._ram, self._progress = replace(request, copies=True), ram, progress
        self._searches: list[RegionSearch] = []
        self._spent = 0.0
        """The share of the trials' work that is used up."""
        self._reported: int | None = None

    def run(
        self, graph: Graph, base: Rewrite, extra_work: float, costs: CostModel | None = None
    ) -> Trial:
        """Return the best trial. `extra_work` is the percent of multiply-adds that it may add.

        `base` led from the user's model to `graph`, and gives the operators' numbers in messages.
        """
        request, device = self._request, self._request.device
        self.base, self._findings = base, device_findings(graph, device)
        self._request = request.with_origins(graph.model)
        self._tail = measure_arena(graph, device).tail
        work = relative_cost(graph, device) * (extra_work + _OVERHEAD) / 100
        self._allowance = Goal(int(multiply_adds(graph) * extra_work / 100), int(work))
        needs = request.needs(graph)
        orders = [list(range(len(graph.nodes[0])))]
        if request.reorder and (order := find_orders(graph, needs).get(0)):
            orders.insert(0, list(order))
        networks = [Network(graph, needs, order, request.reorder) for order in orders]
        self._floor = least_head(networks[0], needs)
        planner = OfflinePlanner(graph, request).search()
        unchanged = Rewrite.unchanged(graph.stored_model)
        self.best = Trial(networks[0], (), unchanged, planner, planner.finish())
        self._report(self.best.planned.arena.head)
        self._tried: dict[tuple[Option, ...], float] = {(): self.best.minimum}
        if self.best.minimum > self._ram and graph.nodes[0]:
            cache = CostCache(graph, costs or TflmCosts(graph.all_nodes, device, request.level))
            self._searches = [RegionSearch(network, cache, self._allowance) for network in networks]
            self._find_smallest()
            if 0 < self._ram < self.best.minimum:
                self._allowance, self._spent = replace(self._allowance, work=_UNLIMITED), 0
                self._find_smallest()
            if self.best.minimum <= self._ram:
                self._find_cheapest()
        return self.best

    def gain_without_limit(self) -> float:
        """Return the estimated arena with no limit on added work, as a share of that with one."""
        free, limited = (
            min((search.choices(goal)[1][0].size for search in self._searches), default=0)
            for goal in (Goal(_UNLIMITED, _UNLIMITED), self._allowance)
        )
        return (free + self._tail) / (limited + self._tail)

    def _find_smallest(self) -> None:
        """Search for the smallest arena, and stop once it fits `ram`."""
        for network, choice in self._choices(0):
            promising = choice.size + self._tail <= self.best.minimum
            if promising and self.best.minimum > self._ram and self._spent < 2 / 3:
                self._try_directions(network, choice)
        for place, option in enumerate(self.best.options):
            if self.best.minimum > self._ram and isinstance(option.recipe, Tiles):
                options = list(self.best.options)
                options[place] = _turned(options[place])
                self._try(self.best.network, tuple(options))
        if self.best.options and self.best.minimum > self._ram and self._effort >= 1:
            self.best.planner.placement.search(_FINAL_EFFORT)
            self.best = replace(self.best, planned=self.best.planner.finish())

    def _find_cheapest(self) -> None:
        self._spent = 0
        for share in _TIGHTENINGS:
            enough = int(self._ram * (1 - share)) - self._tail
            for network, choice in self._choices(enough)[:2]:
                if self._try_directions(network, choice) <= self._ram:
                    return

    def _choices(self, enough: int) -> list[tuple[Network, Choice]]:
        def report(choice: Choice) -> None:
            self._report(choice.size - sum(option.tail for option in choice.options))

        goal = replace(self._allowance, enough=enough)
        effort = self._effort / (len(_TIGHTENINGS) if enough else 1) / len(self._searches)
        found = [(s.network, each) for s in self._searches for each in s.run(goal, effort, report)]
        return sorted(found, key=lambda pair: (max(pair[1].size, enough), pair[1].work))

    def _try_directions(self, network: Network, choice: Choice) -> float:
        """Try a choice with its tiles running down or up, and return the smallest arena."""
        smallest = inf
        for options in _directions(choice.options):
            smallest = min(smallest, self._try(network, options))
            if smallest <= max((choice.size + self._tail) * _NEAR_ENOUGH, self._ram):
                break
        return smallest

    def _try(self, network: Network, options: tuple[Option, ...]) -> float:
        """Build and plan these options. Return the arena, or infinity if they were not tried."""
        if options in self._tried or not (self._allowance.allows(options) and self._spent < 1):
            return self._tried.get(options, inf)
        rewrite, device = build(self.base, network, options), self._request.device
        rewrite, graph = with_spare_tensor(rewrite, [device], network.graph.limits)
        self._spent += max(1 / _TRIALS, len(graph.nodes[0]) / _TRIED_OPERATORS) / self._effort
        self._tried[options] = inf
        if not any(added_findings(self._findings, device_findings(graph, device), rewrite)):
            request = replace(self._request, reorder=False).after(rewrite)
            planner = OfflinePlanner(graph, request).search(_TRIAL_EFFORT)
            trial = Trial(network, options, rewrite, planner, planner.finish())
            self._tried[options] = trial.minimum
            self.best = min(self.best, trial, key=self._rank)
        return self._tried[options]

    def _rank(self, trial: Trial) -> tuple[int, int]:
        return max(trial.minimum, self._ram), sum(option.work for option in trial.options)

    def _report(self, head: int) -> None:
        if self._progress and (self._reported is None or head < 0.97 * self._reported):
            self._reported = head
            self._progress(head, min(self._floor, head))


def multiply_adds(graph: Graph) -> int:
    return sum(node.multiply_adds for node in graph.all_nodes)


def _directions(options: tuple[Option, ...]) -> Iterator[tuple[Option, ...]]:
    """Yield the options as found, then with the regions running down and up in turn.

    A growing output follows its shrinking input through memory, and so ends up at the other end.
    """
    yield options
    for upward in (False, True):
        alternating = []
        for option in options:
            if isinstance(option.recipe, Tiles):
                option = option if option.recipe.upward == upward else _turned(option)
                upward = not upward
            alternating.append(option)
        yield tuple(alternating)


def _turned(option: Option) -> Option:
    assert isinstance(option.explorer, TileExplorer)
    return option.explorer.turned(option)


def build(base: Rewrite, network: Network, options: Sequence[Option]) -> Rewrite:
    """Put the options into the model. `base` leads from the user's model to the network's."""
    edit = GraphEdit(network.graph, network.lasting)
    edit.editor.main.reorder(network.order)
    changes = [REORDERED] if network.is_reordered else []
    for option in options:
        recipe, layers = option.recipe, option.explorer.region.layers
        assert not isinstance(recipe, Estimate)
        nodes = list(dict.fromkeys(node for layer in layers for node in layer.nodes))
        b = GraphBuilder(edit, nodes[-1])
        b.absorbed = nodes[:-1]
        _write(option.explorer.program(recipe)[0], b)
        numbers = {base.trace(node.location()).operator or 0 for node in nodes}
        changes.append(Change(*_describe(recipe, numbers), nodes[0].location()))
    return edit.finish(changes)


def _write(program: CallProgram, b: GraphBuilder) -> None:
    tensors = {part: part.tensor for part in program.inputs}
    for call, _, reads, result, _ in program.steps:
        sources = (tensors[part] for part in reads)
        operands = tuple(t and (t if t.is_constant else next(sources)) for t in call.operands)
        (tensors[result],) = b.add(replace(call, operands=operands))
    b.commit([tensors[part] for part in program.outputs], [part.tensor for part in program.outputs])


def _describe(recipe: Tiles | Groups, operators: Iterable[int]) -> tuple[str, str]:
    first, *others = sorted(operators)
    layers = f"operators {first} to {others[-1]}" if others else f"operator {first}"
    if isinstance(recipe, Tiles):
        return _TILES, f"{layers} in {len(recipe.cuts) + 1} tiles of rows"
    if recipe.count > 1:
        return _GROUPS, f"{layers} in {recipe.count} groups of channels"
    return _FOLD, f"{layers} as one, without the PAD"
