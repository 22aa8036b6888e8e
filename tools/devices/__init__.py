"""Device profiles, and the size of TFLM's arena on them."""

from microtwin.tools.devices.arena import (
    ArenaLayout,
    ArenaSize,
    count_resource_variables,
    device_scratch,
    measure_arena,
)
from microtwin.tools.devices.loading import DEFAULT_DEVICE, DeviceSource, list_devices, load_device
from microtwin.tools.devices.profile import Device

__all__ = [
    "DEFAULT_DEVICE",
    "ArenaLayout",
    "ArenaSize",
    "Device",
    "DeviceSource",
    "count_resource_variables",
    "device_scratch",
    "list_devices",
    "load_device",
    "measure_arena",
]
