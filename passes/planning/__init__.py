"""The order of operators, and the offline plan that TFLM honours."""

from typing import TYPE_CHECKING

from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.passes.planning.audit import audit_plan
    from microtwin.passes.planning.levels import (
        Assumptions,
        Level,
        read_assumptions,
        recorded_origins,
    )
    from microtwin.passes.planning.planner import REORDERED, OfflinePlanner, Planned, Request
    from microtwin.passes.planning.sharing import find_tensors
else:
    __getattr__ = load_on_use(globals())
