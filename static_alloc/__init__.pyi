from .arena import CACHE_LINE as CACHE_LINE, Arena as Arena, aligned_bytes as aligned_bytes
from .buffers import (
    ALIGNMENT as ALIGNMENT,
    Buffer as Buffer,
    BufferKey as BufferKey,
    Plan as Plan,
    ScratchKey as ScratchKey,
    TensorKey as TensorKey,
    align as align,
    live_bytes as live_bytes,
    occupied_bytes as occupied_bytes,
)
from .greedy import plan_greedy as plan_greedy
from .inplace import (
    InplaceAliases as InplaceAliases,
    Planner as Planner,
    find_inplace_aliases as find_inplace_aliases,
    merge_aliases as merge_aliases,
    plan_shared as plan_shared,
)
from .lifetimes import (
    ScratchRequests as ScratchRequests,
    find_buffers as find_buffers,
    find_timeline as find_timeline,
)
from .offline import OFFLINE_PLAN as OFFLINE_PLAN, encode_offline_plan as encode_offline_plan
from .ordering import OperatorTask as OperatorTask, find_order as find_order
from .packing import (
    DEFAULT_TIME_LIMIT as DEFAULT_TIME_LIMIT,
    INSTALL_OR_TOOLS as INSTALL_OR_TOOLS,
    ArenaPacker as ArenaPacker,
    Progress as Progress,
    has_or_tools as has_or_tools,
    plan_compact as plan_compact,
    plan_exact as plan_exact,
)
from .problem import (
    Content as Content,
    Contents as Contents,
    Overlap as Overlap,
    Problem as Problem,
    excerpt as excerpt,
    joined as joined,
    shared_size as shared_size,
    units as units,
)
from .scratch import reference_scratch as reference_scratch
from .validator import Conflict as Conflict, find_conflicts as find_conflicts
