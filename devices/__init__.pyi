from .abi import Sizes as Sizes
from .arena import (
    HEAP_ALLOWANCE as HEAP_ALLOWANCE,
    SPARE_REQUESTS as SPARE_REQUESTS,
    ArenaLayout as ArenaLayout,
    ArenaSize as ArenaSize,
    SharedArena as SharedArena,
    as_graph as as_graph,
    device_scratch as device_scratch,
    fill_arena as fill_arena,
    measure_arena as measure_arena,
    measure_shared_arena as measure_shared_arena,
    state_tensors as state_tensors,
    view_bytes as view_bytes,
    was_probed as was_probed,
)
from .arm_builds import all_releases as all_releases
from .build import Basis as Basis, Device as Device, Timing as Timing, assemble as assemble
from .catalog import (
    as_compiled as as_compiled,
    is_espressif as is_espressif,
    list_devices as list_devices,
    parse_size as parse_size,
    shipped_name as shipped_name,
    shipped_names as shipped_names,
)
from .defects import LONGEST_DENSE_ROW as LONGEST_DENSE_ROW, MOST_PADDED_BYTES as MOST_PADDED_BYTES
from .esp_nn.builds import measured_versions as measured_versions
from .findings import device_findings as device_findings, node_defects as node_defects
from .firmware import (
    NOT_REGISTERED as NOT_REGISTERED,
    OperatorSource as OperatorSource,
    count_resource_variables as count_resource_variables,
    method_name as method_name,
)
from .footprint import (
    Footprint as Footprint,
    code_savings as code_savings,
    int8_registrations as int8_registrations,
    measure_footprint as measure_footprint,
)
from .idf_project import IDF_COMPONENT as IDF_COMPONENT, idf_component as idf_component
from .library import Aliasing as Aliasing
from .loading import (
    PINNED_DEVICE as PINNED_DEVICE,
    DeviceSource as DeviceSource,
    load_device as load_device,
    pinned_device as pinned_device,
    with_operators as with_operators,
)
from .oldest import OldestTflm as OldestTflm, oldest_day as oldest_day, oldest_tflm as oldest_tflm
from .profiles import parse_profile as parse_profile
from .rules import (
    WORD as WORD,
    Operators as Operators,
    is_undilated as is_undilated,
    layer_form as layer_form,
    operator_names as operator_names,
    scale_count as scale_count,
)
from .tail import (
    Allocations as Allocations,
    allocations_of as allocations_of,
    configured_nodes as configured_nodes,
    node_allocations as node_allocations,
)
from .work import stored_bytes as stored_bytes
