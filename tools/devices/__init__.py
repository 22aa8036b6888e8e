"""The chips and boards that microtwin knows."""

from microtwin.devices import ArenaSize, Device, DeviceSource, list_devices, load_device
from microtwin.tools.devices.listing import DeviceSummary, describe_devices

__all__ = [
    "ArenaSize",
    "Device",
    "DeviceSource",
    "DeviceSummary",
    "describe_devices",
    "list_devices",
    "load_device",
]
