"""The result of a check, and its wording for the terminal and for pytest."""

from dataclasses import dataclass

from microtwin.tools.common.comparison import Difference, Tolerance
from microtwin.tools.common.on_device import OnDevice


@dataclass(frozen=True, slots=True)
class ArenaChange:
    """The smallest arena on the cortex-m4 profile, in bytes."""

    recorded: int
    current: int
    growth: int
    passed: bool

    def __str__(self) -> str:
        if not self.growth:
            return f"unchanged at {self.current:,} bytes"
        return (
            f"{'grew' if self.growth > 0 else 'shrank'} by {abs(self.growth):,} bytes, "
            f"from {self.recorded:,} to {self.current:,}"
            + ("" if self.passed else ", which is more than allowed")
        )


@dataclass(frozen=True, slots=True)
class GoldenReport:
    """How a model or a device's log compares with a golden. `str` gives it as text."""

    passed: bool
    first_difference: Difference | None
    differences: tuple[Difference, ...]
    """Every tensor that differs, in the operators' order."""
    runs: int
    layers_compared: int
    tolerance: Tolerance
    model_changed: bool | None
    """None for a log that is checked without a model."""
    arena: ArenaChange | None
    notes: tuple[str, ...]
    on_device: OnDevice | None = None
    """None for a log, whose numbers are the device's."""

    def __str__(self) -> str:
        layers = f"{self.layers_compared} layer{'s' * (self.layers_compared != 1)}"
        lines = [
            f"{'PASS' if self.passed else 'FAIL'}: compared the outputs"
            + (f" and {layers}" if self.layers_compared else "")
            + f" of {self.runs:,} run{'s' * (self.runs != 1)}"
        ]
        if self.first_difference:
            lines.append(f"first difference: {self.first_difference}")
        if others := len(self.differences[1:]):
            lines.append(f"other tensors that differ: {others}")
        lines.append(
            f"tolerance: {self.tolerance.steps} steps for integers; "
            f"rtol {self.tolerance.rtol:g} and atol {self.tolerance.atol:g} for floats"
        )
        if self.model_changed is not None:
            lines.append(f"model: {'changed' if self.model_changed else 'as recorded'}")
        if self.arena:
            lines.append(f"arena: {self.arena}")
        return "\n".join((*lines, *(f"note: {note}" for note in self.notes)))
