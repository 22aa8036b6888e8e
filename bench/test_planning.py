"""Our planner beside TFLM's greedy one and omnimalloc's, on the real models' buffers."""

from functools import partial
from statistics import geometric_mean

import omnimalloc

from measuring import interleaved
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import load_model
from microtwin.static_alloc import live_bytes, plan_compact, plan_greedy
from microtwin.static_alloc.buffers import align
from support.shared import TFLM_MODELS, model_path, needs_shared


def omnimalloc_size(allocator, buffers):
    """Its intervals are half-open, and it takes no negative time."""
    requests = [
        omnimalloc.Allocation(index, align(buffer.size), buffer.first + 1, buffer.last + 2)
        for index, buffer in enumerate(buffers)
    ]
    return max(placed.offset + placed.size for placed in omnimalloc.allocate(requests, allocator))


PLANNERS = {
    "TFLM's greedy planner": lambda buffers: plan_greedy(buffers).size,
    "`plan_compact`": lambda buffers: plan_compact(buffers).size,
    "omnimalloc, default": partial(omnimalloc_size, None),
    "omnimalloc, supermalloc": partial(omnimalloc_size, "supermalloc"),
}


@needs_shared
def test_planners(report):
    omnimalloc.set_max_threads(1)
    problems = [Graph(load_model(model_path(name))).buffers(offline=False) for name in TFLM_MODELS]
    bounds = [max(live_bytes(buffers)) for buffers in problems]
    sizes = {name: list(map(plan, problems)) for name, plan in PLANNERS.items()}
    calls = {name: lambda plan=plan: list(map(plan, problems)) for name, plan in PLANNERS.items()}
    times, rows = interleaved(calls, rounds=3), []
    greedy = sizes["TFLM's greedy planner"]
    for name, found in sizes.items():
        ratio = geometric_mean(ours / theirs for ours, theirs in zip(found, greedy, strict=True))
        at_bound = sum(size == bound for size, bound in zip(found, bounds, strict=True))
        rows.append((name, f"{ratio:.4f}", at_bound, f"{times[name] * 1e3:,.0f}"))
    report("Packing 44 models", ("Planner", "Head / TFLM's", "At the bound", "ms in all"), rows)
    assert sum(sizes["`plan_compact`"]) <= min(map(sum, sizes.values()))
