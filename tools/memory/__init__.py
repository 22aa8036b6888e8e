"""A model's memory footprint on a device."""

from microtwin.devices import SharedArena
from microtwin.tools.memory.measuring import (
    Flash,
    Growth,
    MemoryReport,
    PlacedBuffer,
    SharedBytes,
    StepUse,
    Strategies,
    compare_to_baseline,
    measure_memory,
    measure_shared_memory,
)
from microtwin.tools.memory.page import render_page

__all__ = [
    "Flash",
    "Growth",
    "MemoryReport",
    "PlacedBuffer",
    "SharedArena",
    "SharedBytes",
    "StepUse",
    "Strategies",
    "compare_to_baseline",
    "measure_memory",
    "measure_shared_memory",
    "render_page",
]
