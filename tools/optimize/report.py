"""What `optimize_model` returns."""

from dataclasses import dataclass, field

from microtwin.devices import ArenaSize
from microtwin.passes import Change
from microtwin.passes.splitting import Bottleneck
from microtwin.tools.common.on_device import OnDevice


@dataclass(frozen=True, slots=True)
class Costs:
    """What a model takes besides its arena."""

    flash: int
    """The file's bytes, without the kernels' code."""
    operators: int
    multiply_adds: int
    instructions: int | None
    """Of one run, as `latency` predicts them. None where the build has no formulas."""


@dataclass(frozen=True, slots=True)
class OptimizeReport:
    """All sizes are in bytes."""

    device: str
    level: int
    safe_for: str
    """The kernel libraries under which the new file gives the same outputs."""
    before: ArenaSize
    after: ArenaSize
    estimates: tuple[str, ...]
    """Why those figures may be off. They are exact if there is no reason."""
    lower_bound: int
    """No plan of this level has a smaller head, with the operators in the order written."""
    optimal: bool
    """Whether the head equals the lower bound."""
    reordered: bool
    kept: tuple[int, ...]
    """The tensors of the original's main subgraph that stay intact to the end of a run."""
    keep_cost: int
    """What keeping them adds to the head."""
    file_growth: int
    warnings: tuple[str, ...]
    build: str = ""
    """What the file was made for, as it records."""
    costs_before: Costs | None = None
    costs_after: Costs | None = None
    changes: tuple[Change, ...] = ()
    new_operators: tuple[str, ...] = ()
    """Those that the firmware must register anew."""
    kept_as: tuple[int, ...] = ()
    """The kept tensors' indices in the new file."""
    bound_by: Bottleneck | None = None
    """With `split`, unless `ram` was met."""
    int8_input_minimum: int | None = None
    """If a float input is the bound: the arena that the same search reaches with an int8 one."""
    ram: int | None = None
    fits: bool = True
    """Whether the new minimum is within `ram`."""
    on_device: OnDevice = field(default_factory=OnDevice)
    """Whether the device computes what the new file means."""


@dataclass(frozen=True, slots=True)
class Optimized:
    """A new model, and what it gains."""

    data: bytes = field(repr=False)
    """The new file."""
    report: OptimizeReport
