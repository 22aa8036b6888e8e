"""Lifetimes, planners, the plan validator and the allocators."""

from typing import TYPE_CHECKING

from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.static_alloc.arena import Arena, Heap
    from microtwin.static_alloc.buffers import (
        ALIGNMENT,
        Buffer,
        BufferKey,
        Plan,
        ScratchKey,
        TensorKey,
        align,
        live_bytes,
        occupied_bytes,
    )
    from microtwin.static_alloc.greedy import plan_greedy
    from microtwin.static_alloc.inplace import (
        InplaceAliases,
        Planner,
        find_inplace_aliases,
        merge_aliases,
        plan_shared,
    )
    from microtwin.static_alloc.lifetimes import ScratchRequests, find_buffers, find_timeline
    from microtwin.static_alloc.offline import OFFLINE_PLAN, encode_offline_plan
    from microtwin.static_alloc.ordering import OperatorTask, find_order
    from microtwin.static_alloc.packing import (
        DEFAULT_TIME_LIMIT,
        INSTALL_OR_TOOLS,
        ArenaPacker,
        Progress,
        has_or_tools,
        plan_compact,
        plan_exact,
    )
    from microtwin.static_alloc.problem import (
        Content,
        Contents,
        Overlap,
        Problem,
        excerpt,
        joined,
        shared_size,
        units,
    )
    from microtwin.static_alloc.scratch import reference_scratch
    from microtwin.static_alloc.validator import Conflict, find_conflicts
else:
    __getattr__ = load_on_use(globals())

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
