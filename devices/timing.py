"""What `calibrate` learns of a chip's speed, and its table in a profile."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass


@dataclass(frozen=True, slots=True)
class Timing:
    kernels: Mapping[str, float]
    """By kernel, the nanoseconds for each instruction, or cycle, that its formula gives."""
    other_kernels: float
    """The same over all that were timed."""
    spread: float
    """The factor to either side of the likely time."""
    flash_nanoseconds: float | None = None
    """For each byte of weights that misses the cache. None if no timed model had any."""
    mhz: float | None = None
    """The clock at which it was timed."""

    def as_toml(self) -> str:
        """Its tables in a profile."""
        figures = asdict(self)
        kernels = figures.pop("kernels")
        lines = [
            "[timing]",
            *(f"{key} = {value}" for key, value in figures.items() if value is not None),
            "\n[timing.kernels]",
            *(f"{json.dumps(name, ensure_ascii=False)} = {rate}" for name, rate in kernels.items()),
        ]
        return "\n".join(lines) + "\n"
