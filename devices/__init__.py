"""What firmware does with a model: its arena, defects and instructions. Nothing is run."""

from typing import TYPE_CHECKING

from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.devices.abi import Sizes
    from microtwin.devices.arena import (
        HEAP_ALLOWANCE,
        SPARE_REQUESTS,
        ArenaLayout,
        ArenaSize,
        SharedArena,
        as_graph,
        device_scratch,
        fill_arena,
        measure_arena,
        measure_shared_arena,
        view_bytes,
        was_probed,
    )
    from microtwin.devices.build import Basis, Device, Timing, assemble
    from microtwin.devices.catalog import (
        as_compiled,
        is_espressif,
        list_devices,
        parse_size,
        shipped_name,
        shipped_names,
    )
    from microtwin.devices.esp_nn.builds import measured_versions
    from microtwin.devices.findings import device_findings, node_defects
    from microtwin.devices.firmware import (
        NOT_REGISTERED,
        OperatorSource,
        count_resource_variables,
        method_name,
    )
    from microtwin.devices.footprint import (
        Footprint,
        code_savings,
        measure_footprint,
    )
    from microtwin.devices.idf_project import IDF_COMPONENT, idf_component
    from microtwin.devices.library import Aliasing
    from microtwin.devices.loading import (
        PINNED_DEVICE,
        DeviceSource,
        load_device,
        pinned_device,
        with_operators,
    )
    from microtwin.devices.oldest import OldestTflm, oldest_day, oldest_tflm
    from microtwin.devices.profiles import parse_profile
    from microtwin.devices.registrations import int8_registrations
    from microtwin.devices.rules import WORD, is_undilated, layer_form, scale_count
    from microtwin.devices.tail import (
        Allocations,
        allocations_of,
        configured_nodes,
        node_allocations,
    )
    from microtwin.devices.work import stored_bytes
else:
    __getattr__ = load_on_use(globals())

__all__ = ["ArenaSize", "Device", "DeviceSource", "Footprint", "list_devices", "load_device"]
