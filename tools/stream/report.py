"""What `stream` finds."""

from dataclasses import dataclass, field
from typing import Any

from microtwin.schema import Array
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.records import Report, as_fields


@dataclass(frozen=True, slots=True)
class Event:
    """A watched score has risen to the threshold."""

    seconds: float
    """When the last sample that the model had seen arrived."""
    label: str
    score: float
    """The smoothed score."""
    recording: str


@dataclass(frozen=True, slots=True)
class OperatingPoint:
    """How the events at one threshold stand to the truth."""

    threshold: float
    hits: int
    misses: int
    miss_rate: float | None
    """None if there is nothing to find."""
    false_accepts: int
    false_accepts_per_hour: float
    share_above: float
    """The share of runs at the threshold or above. A score that never falls has few events."""


@dataclass(frozen=True, slots=True)
class StreamedRecording:
    """One recording's length and scores."""

    path: str
    seconds: float
    runs: int
    curve: Array = field(repr=False)
    """For a plot, a few thousand rows at most: a time, then each watched class's highest smoothed
    score since the row before."""
    times: Array = field(repr=False)
    """Each run's time in seconds. This and the next two are empty without `keep_outputs`."""
    outputs: tuple[Array, ...] = field(repr=False)
    """Each of the model's outputs, with the runs along a first axis."""
    scores: Array = field(repr=False)
    """A row of the watched classes' real scores for each run, not smoothed."""


@dataclass(frozen=True, slots=True)
class StreamReport(Report):
    """The events of all recordings, and how they were found."""

    events: tuple[Event, ...]
    seconds: float
    runs: int
    watched: tuple[str, ...]
    highest: dict[str, float]
    """Each watched class's highest smoothed score."""
    scores_from: str
    threshold: float
    smooth: int
    refractory: float
    """The refractory time in seconds."""
    features: str
    """What computed the model's input."""
    windows: str
    """How much each run sees, and how often there is one."""
    at_threshold: OperatingPoint | None
    """None without ground truth."""
    sweep: tuple[OperatingPoint, ...]
    recordings: tuple[StreamedRecording, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    on_device: OnDevice

    def _shown(self) -> dict[str, Any]:
        lengths = [as_fields(x, "curve", "times", "outputs", "scores") for x in self.recordings]
        return as_fields(self) | {"recordings": lengths}
