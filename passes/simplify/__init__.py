"""Exact simplifications: the same outputs from fewer operators.

`rules`, `layouts` and `tables` hold the rewrites. `simplify_model` applies those that need no
device. `DeviceSimplifier` keeps only what pays on a device, and can add the tables.
"""

from microtwin.passes.simplify.on_device import (
    DeviceSimplifier,
    devices_to_respect,
    other_libraries,
)
