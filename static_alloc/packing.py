"""The planners that do better than TFLM's. Each stage runs only while there is room to gain."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from microtwin.schema import UsageError
from microtwin.static_alloc.buffers import ALIGNMENT, Buffer, BufferKey, Plan
from microtwin.static_alloc.contents import Contents
from microtwin.static_alloc.exact import has_or_tools, solve
from microtwin.static_alloc.first_fit import FirstFit
from microtwin.static_alloc.greedy import plan_greedy
from microtwin.static_alloc.problem import Offsets, Overlap, Problem
from microtwin.static_alloc.search import NoPlan, Search
from microtwin.static_alloc.tying import TiedProblem

Progress = Callable[[int, int], None]
"""Called with the best size so far and the lower bound, in bytes."""

DEFAULT_TIME_LIMIT = 15.0
INSTALL_OR_TOOLS = "Install it with: pip install ortools"

_MOST_PAIRS = 1_000_000
_MOST_PAIRS_TO_SOLVE = 100_000
_SEARCH_WORK = 3_000_000
_WORK_PER_HEIGHT = 400_000


def plan_compact(buffers: Sequence[Buffer]) -> Plan:
    """Never larger than `plan_greedy`'s plan, and mostly optimal. It also moves fixed buffers."""
    return Packer(buffers).plan


def plan_exact(buffers: Sequence[Buffer], time_limit: float = DEFAULT_TIME_LIMIT) -> Plan:
    """`plan_compact`, then an exact search of up to `time_limit` seconds. It needs OR-Tools."""
    if not has_or_tools():
        raise UsageError("the exact search needs OR-Tools", fix=INSTALL_OR_TOOLS)
    packer = Packer(buffers)
    packer.solve(time_limit)
    return packer.plan


class Packer:
    """The lowest plan found and the highest bound proved. Construction runs the heuristics."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        overlaps: Sequence[Overlap] = (),
        guarded: Collection[BufferKey] = (),
        contents: Contents | None = None,
        effort: float = 1,
    ) -> None:
        movable = [replace(buffer, offset=None) for buffer in buffers]
        self._problem = Problem(movable, overlaps, guarded, contents)
        self._bound = self._problem.peak
        self._offsets = _greedy_offsets(self._problem)
        self._height = self._problem.height(self._offsets)
        self.stopped_by_clock = False
        """If so, another run may give another plan."""
        self._has_copies = bool(contents)
        self.search(effort)

    @property
    def plan(self) -> Plan:
        return Plan(tuple(self._problem.buffers), tuple(at * ALIGNMENT for at in self._offsets))

    @property
    def lower_bound(self) -> int:
        return self._bound * ALIGNMENT

    @property
    def is_optimal(self) -> bool:
        return self._height == self._bound

    def search(self, effort: float) -> None:
        """Run the heuristics from the best plan so far. `effort` scales the work that they do."""
        for stage in (self._fit_first, self._search_tied, self._search_loose):
            if not self.is_optimal and self._problem.pair_count <= _MOST_PAIRS * min(effort, 1):
                stage(effort)

    def solve(self, seconds: float, progress: Progress | None = None) -> None:
        """Go on with the exact search."""
        if self.is_optimal or seconds <= 0 or self._problem.pair_count > _MOST_PAIRS_TO_SOLVE:
            return

        def report(height: int, bound: int) -> None:
            if progress:
                progress(height * ALIGNMENT, bound * ALIGNMENT)

        report(self._height, self._bound)
        solved = solve(self._problem, self._offsets, self._bound, seconds, report)
        self._offer(solved.offsets)
        self._bound, self.stopped_by_clock = solved.bound, solved.stopped_by_clock

    def _offer(self, offsets: Offsets) -> None:
        if (height := self._problem.height(offsets)) < self._height:
            self._offsets, self._height = offsets, height

    def _fit_first(self, effort: float) -> None:
        for offsets in FirstFit(self._problem).plans(self._bound, effort):
            self._offer(offsets)
            if self.is_optimal:
                return

    def _search_tied(self, effort: float) -> None:
        if self._has_copies:
            tied = TiedProblem(self._problem)
            for offsets in FirstFit(tied).plans(self._bound, 0):
                self._offer(tied.loosened(offsets))
            self._bisect(tied, tied.loosened, effort)

    def _search_loose(self, effort: float) -> None:
        self._bound = self._bisect(self._problem, list, effort)

    def _bisect(
        self, problem: Problem, as_ours: Callable[[Offsets], Offsets], effort: float
    ) -> int:
        """Close the gap from both sides. Returns the height below which `problem` has no plan."""
        search = Search(problem)
        bound = floor = target = self._bound
        while floor < self._height and search.work < _SEARCH_WORK * effort:
            found = search.fit(target, int(_WORK_PER_HEIGHT * effort))
            if isinstance(found, NoPlan):
                floor = target + 1
                bound = floor if found is NoPlan.IMPOSSIBLE else bound
            else:
                self._offer(as_ours(found))
            target = (floor + self._height - 1) // 2
        return bound


def _greedy_offsets(problem: Problem) -> Offsets:
    """TFLM's plan, with the guarded buffers stacked on top."""
    greedy = plan_greedy([b for i, b in enumerate(problem.buffers) if i not in problem.guarded])
    offsets, top = [at // ALIGNMENT for at in greedy.offsets], greedy.size // ALIGNMENT
    for index in sorted(problem.guarded):
        offsets.insert(index, top)
        top += problem.sizes[index]
    return offsets
