from .audit import audit_plan as audit_plan
from .levels import (
    Assumptions as Assumptions,
    Level as Level,
    read_assumptions as read_assumptions,
    recorded_origins as recorded_origins,
)
from .planner import (
    REORDERED as REORDERED,
    OfflinePlanner as OfflinePlanner,
    Planned as Planned,
    Request as Request,
)
from .sharing import find_tensors as find_tensors
