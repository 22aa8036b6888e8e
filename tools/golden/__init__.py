"""Golden files: recording a model's numbers, and checking a model or a device against them."""

from microtwin.tools.common.comparison import Difference, Tolerance
from microtwin.tools.golden.checking import ArenaChange, GoldenReport, check_golden
from microtwin.tools.golden.device_log import check_log
from microtwin.tools.golden.recording import record_golden
from microtwin.tools.golden.storage import Golden, load_golden, save_golden

__all__ = [
    "ArenaChange",
    "Difference",
    "Golden",
    "GoldenReport",
    "Tolerance",
    "check_golden",
    "check_log",
    "load_golden",
    "record_golden",
    "save_golden",
]
