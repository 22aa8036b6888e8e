"""Lifetimes, planners, the plan validator and the arena."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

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
