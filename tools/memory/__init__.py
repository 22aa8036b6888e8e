"""A model's memory footprint on a device."""

from microtwin.devices import SharedArena
from microtwin.tools.memory.measuring import (
    Growth,
    compare_to_baseline,
    measure_memory,
    measure_shared_memory,
)
from microtwin.tools.memory.page import render_page
from microtwin.tools.memory.report import (
    Flash,
    MemoryReport,
    PlacedBuffer,
    SharedBytes,
    StepUse,
    Strategies,
)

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
