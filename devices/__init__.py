"""What firmware does with a model: its arena, defects and instructions. Nothing is run."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = ["ArenaSize", "Device", "DeviceSource", "Footprint", "list_devices", "load_device"]
