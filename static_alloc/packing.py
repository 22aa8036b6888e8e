"""The planners that do better than TFLM's. Each stage runs only while there is room to gain."""

import importlib.util
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Self

from microtwin.schema import UsageError
from microtwin.static_alloc.buffers import ALIGNMENT, Buffer, BufferKey, Plan
from microtwin.static_alloc.greedy import plan_greedy
from microtwin.static_alloc.heuristics import TiedProblem, first_fit_plans
from microtwin.static_alloc.problem import Contents, Offsets, Overlap, Problem
from microtwin.static_alloc.search import BacktrackingSearch, NoPlan

Progress = Callable[[int, int], None]
"""Called with the best size so far and the lower bound, in bytes."""

DEFAULT_TIME_LIMIT = 15.0
INSTALL_OR_TOOLS = "Install it with: pip install ortools"

_MOST_PAIRS = 1_000_000
_MOST_PAIRS_TO_SOLVE = 100_000
_SEARCH_WORK = 3_000_000
_WORK_PER_HEIGHT = 400_000
# The solver stops on its own count of work, which is repeatable. This much of it takes well under
# a second on a desktop core, so that the clock only has to stop it on a slow or busy machine.
_WORK_PER_SECOND = 0.2


def plan_compact(buffers: Sequence[Buffer]) -> Plan:
    """Plan by heuristics, never worse than `plan_greedy`. It also moves fixed buffers."""
    return ArenaPacker(buffers).search().plan


def plan_exact(buffers: Sequence[Buffer], time_limit: float = DEFAULT_TIME_LIMIT) -> Plan:
    """Plan as `plan_compact` does, then search with OR-Tools for up to `time_limit` seconds."""
    if not has_or_tools():
        raise UsageError("the exact search needs OR-Tools", fix=INSTALL_OR_TOOLS)
    packer = ArenaPacker(buffers).search()
    packer.solve(time_limit)
    return packer.plan


class ArenaPacker:
    """The lowest plan found and the highest bound proved. It starts from TFLM's plan."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        overlaps: Sequence[Overlap] = (),
        guarded: Collection[BufferKey] = (),
        contents: Contents | None = None,
    ) -> None:
        movable = [replace(buffer, offset=None) for buffer in buffers]
        self._problem = Problem(movable, overlaps, guarded, contents)
        self._bound = self._problem.peak
        self._offsets = _greedy_offsets(self._problem)
        self._height = self._problem.height(self._offsets)
        self.stopped_by_clock = False
        """Whether the time limit ended the exact search, so that another run may differ."""

    @property
    def plan(self) -> Plan:
        return Plan(tuple(self._problem.buffers), tuple(at * ALIGNMENT for at in self._offsets))

    @property
    def lower_bound(self) -> int:
        return self._bound * ALIGNMENT

    @property
    def is_optimal(self) -> bool:
        return self._height == self._bound

    def search(self, effort: float = 1) -> Self:
        """Run the heuristics from the best plan so far. `effort` scales the work that they do."""
        for stage in (self._fit_first, self._search_tied, self._search_loose):
            if not self.is_optimal and self._problem.pair_count <= _MOST_PAIRS * min(effort, 1):
                stage(effort)
        return self

    def solve(self, seconds: float, progress: Progress | None = None) -> None:
        """Improve the plan and the bound with the exact search."""
        if self.is_optimal or seconds <= 0 or self._problem.pair_count > _MOST_PAIRS_TO_SOLVE:
            return
        progress = progress or (lambda size, bound: None)
        progress(self._height * ALIGNMENT, self.lower_bound)
        solved = _solve(self._problem, self._offsets, self._bound, seconds, progress)
        offsets, self._bound, self.stopped_by_clock = solved
        self._offer(offsets)

    def _offer(self, offsets: Offsets) -> None:
        if (height := self._problem.height(offsets)) < self._height:
            self._offsets, self._height = offsets, height

    def _fit_first(self, effort: float) -> None:
        for offsets in first_fit_plans(self._problem, self._bound, effort):
            self._offer(offsets)
            if self.is_optimal:
                return

    def _search_tied(self, effort: float) -> None:
        if self._problem.contents:
            tied = TiedProblem(self._problem)
            for offsets in first_fit_plans(tied, self._bound, 0):
                self._offer(tied.loosened(offsets))
            self._bisect(tied, tied.loosened, effort)

    def _search_loose(self, effort: float) -> None:
        self._bound = self._bisect(self._problem, list, effort)

    def _bisect(self, problem: Problem, ours: Callable[[Offsets], Offsets], effort: float) -> int:
        """Close the gap from both sides. Returns the height below which `problem` has no plan."""
        search = BacktrackingSearch(problem)
        bound = floor = target = self._bound
        while floor < self._height and search.work < _SEARCH_WORK * effort:
            found = search.fit(target, int(_WORK_PER_HEIGHT * effort))
            if isinstance(found, NoPlan):
                floor = target + 1
                bound = floor if found is NoPlan.IMPOSSIBLE else bound
            else:
                self._offer(ours(found))
            target = (floor + self._height - 1) // 2
        return bound


def _greedy_offsets(problem: Problem) -> Offsets:
    """Return TFLM's plan, with the guarded buffers stacked on top."""
    greedy = plan_greedy([b for i, b in enumerate(problem.buffers) if i not in problem.guarded])
    offsets, top = [at // ALIGNMENT for at in greedy.offsets], greedy.size // ALIGNMENT
    for index in sorted(problem.guarded):
        offsets.insert(index, top)
        top += problem.sizes[index]
    return offsets


def has_or_tools() -> bool:
    try:
        return importlib.util.find_spec("ortools") is not None
    except ImportError:
        return False


def _solve(
    problem: Problem, start: Offsets, bound: int, seconds: float, progress: Progress
) -> tuple[Offsets, int, bool]:
    """Return the best plan that CP-SAT finds, the bound, and whether the clock stopped it."""
    from ortools.sat.python import cp_model

    ceiling = problem.height(start)
    model = cp_model.CpModel()
    height = model.new_int_var(bound, ceiling, "")
    model.add_hint(height, ceiling)
    offsets = [model.new_int_var(0, ceiling - size, "") for size in problem.sizes]
    for offset, size, hint in zip(offsets, problem.sizes, start, strict=True):
        model.add(offset + size <= height)
        model.add_hint(offset, hint)
    for a, b, a_above, b_above in problem.separations:
        a_is_above = model.new_bool_var("")
        model.add(offsets[a] >= offsets[b] + a_above).only_enforce_if(a_is_above)
        model.add(offsets[b] >= offsets[a] + b_above).only_enforce_if(~a_is_above)
        model.add_hint(a_is_above, start[a] >= start[b] + a_above)
    model.minimize(height)

    class Reporter(cp_model.CpSolverSolutionCallback):
        def on_solution_callback(self) -> None:
            proved = max(bound, round(self.best_objective_bound))
            progress(round(self.objective_value) * ALIGNMENT, proved * ALIGNMENT)

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 0
    solver.parameters.max_deterministic_time = seconds * _WORK_PER_SECOND
    solver.parameters.max_time_in_seconds = seconds
    solver.parameters.catch_sigint_signal = False
    status = solver.solve(model, Reporter())
    finished = status == cp_model.OPTIMAL
    work = solver.response_proto.deterministic_time  # In 9.12 the solver itself lacks it.
    by_clock = not finished and work < seconds * _WORK_PER_SECOND
    if not finished and status != cp_model.FEASIBLE:
        return start, bound, by_clock
    found = [solver.value(offset) for offset in offsets]
    return found, max(bound, round(solver.best_objective_bound)), by_clock
