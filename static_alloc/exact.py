"""The exact search, with OR-Tools' CP-SAT solver."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from microtwin.static_alloc.problem import Offsets, Problem

# The solver stops on its own count of work, which is repeatable. This much of it takes well under
# a second on a desktop core, so that the clock only has to stop it on a slow or busy machine.
_WORK_PER_SECOND = 0.2


def has_or_tools() -> bool:
    try:
        return importlib.util.find_spec("ortools") is not None
    except ImportError:
        return False


@dataclass(frozen=True, slots=True)
class Solved:
    offsets: Offsets
    bound: int
    stopped_by_clock: bool


def solve(
    problem: Problem,
    start: Offsets,
    bound: int,
    seconds: float,
    progress: Callable[[int, int], None],
) -> Solved:
    """Look for a plan below `start`. `progress` gets each new height, and the bound."""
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
            progress(round(self.objective_value), max(bound, round(self.best_objective_bound)))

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
        return Solved(start, bound, by_clock)
    found = [solver.value(offset) for offset in offsets]
    return Solved(found, max(bound, round(solver.best_objective_bound)), by_clock)
