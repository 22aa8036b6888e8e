from itertools import combinations, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from microtwin.interpreter import Interpreter
from microtwin.static_alloc import (
    Buffer,
    Plan,
    TensorKey,
    find_conflicts,
    live_bytes,
    plan_compact,
    plan_exact,
    plan_greedy,
)
from microtwin.static_alloc.buffers import align
from support.compare import assert_all_equal, random_runs
from support.shared import model_path, needs_shared

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def buffers_of(*rows):
    return [Buffer(TensorKey(0, index), *row) for index, row in enumerate(rows)]


def problems(most):
    row = st.tuples(st.integers(1, 200), st.integers(0, 6), st.integers(0, 3))
    rows = st.lists(row.map(lambda r: (r[0], r[1], r[1] + r[2])), min_size=1, max_size=most)
    return rows.map(lambda drawn: buffers_of(*drawn))


def meet(a, b):
    return a.first <= b.last and b.first <= a.last


def clashes(plan):
    pairs = combinations(zip(plan.buffers, plan.offsets, strict=True), 2)
    return sum(meet(a, b) and -a.size < p - q < b.size for (a, p), (b, q) in pairs)


def optimum(buffers):
    """Some order of stacking each buffer on those before it gives the best plan."""

    def height(order):
        ends = {}
        for buffer in order:
            floor = max((end for other, end in ends.items() if meet(other, buffer)), default=0)
            ends[buffer] = floor + align(buffer.size)
        return max(ends.values())

    return min(map(height, permutations(buffers)))


def test_greedy_places_the_later_of_equal_buffers_first():
    assert plan_greedy(buffers_of((20, 0, 1), (30, 1, 2), (100, 2, 3))).offsets == (0, 112, 0)
    assert plan_greedy(buffers_of((20, 0, 1), (30, 1, 2))).offsets == (32, 0)


def test_greedy_fills_gaps_around_fixed_buffers():
    assert plan_greedy(buffers_of((16, 0, 1, 32), (32, 0, 1), (16, 1, 1))).offsets == (32, 0, 48)


@seeded
@given(problems(30))
def test_plans_are_valid_and_lie_between_the_bound_and_tflms(buffers):
    greedy, compact = plan_greedy(buffers), plan_compact(buffers)
    assert clashes(greedy) == clashes(compact) == 0
    assert max(live_bytes(buffers)) <= compact.size <= greedy.size
    assert compact == plan_compact(buffers)


@seeded
@given(problems(6))
def test_small_problems_are_solved_optimally(buffers):
    assert plan_compact(buffers).size == plan_exact(buffers).size == optimum(buffers)


@seeded
@given(problems(8), st.lists(st.integers(0, 400), min_size=8, max_size=8))
def test_the_validator_finds_every_clash(buffers, offsets):
    plan = Plan(tuple(buffers), tuple(offsets[: len(buffers)]))
    assert len(list(find_conflicts(plan))) == clashes(plan)


@needs_shared
@pytest.mark.parametrize("planner", [plan_compact, plan_exact])
def test_an_interpreter_takes_a_planner(planner):
    usual, packed = (Interpreter(model_path("vww_96_int8"), planner=p) for p in (None, planner))
    (inputs,) = random_runs(usual, 1)
    assert_all_equal(packed.run(*inputs), usual.run(*inputs))
    assert (usual.arena_bytes, packed.arena_bytes) == (73_728, 55_296)
