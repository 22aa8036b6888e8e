"""Lifetimes, planners, the plan validator and the allocators."""

from microtwin.static_alloc.buffers import Buffer, Plan, ScratchKey, TensorKey, live_bytes
from microtwin.static_alloc.greedy import plan_greedy
from microtwin.static_alloc.lifetimes import find_buffers
from microtwin.static_alloc.packing import plan_compact, plan_exact
from microtwin.static_alloc.validator import Conflict, find_conflicts

__all__ = [
    "Buffer",
    "Conflict",
    "Plan",
    "ScratchKey",
    "TensorKey",
    "find_buffers",
    "find_conflicts",
    "live_bytes",
    "plan_compact",
    "plan_exact",
    "plan_greedy",
]
