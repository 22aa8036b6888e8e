"""Device profiles."""

from microtwin.tools.devices.arena import ArenaSize
from microtwin.tools.devices.loading import DeviceSource, list_devices, load_device
from microtwin.tools.devices.profile import Device

__all__ = ["ArenaSize", "Device", "DeviceSource", "list_devices", "load_device"]
