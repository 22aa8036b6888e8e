"""What `diff` finds."""

from dataclasses import dataclass, field

from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.diff.errors import Clipping, ErrorFigures


@dataclass(frozen=True, slots=True)
class LayerDiff:
    """Operators and tensors are numbered as in the second model. An input has no operator."""

    operator: int | None
    opcode: str | None
    tensor: int
    tensor_name: str
    is_output: bool
    values: int
    differs: bool
    """Whether it is outside the tolerance."""
    total: ErrorFigures
    own: ErrorFigures
    """How far the two models' layers lie apart when both are given the same values."""
    inherited: ErrorFigures
    """The rest of the total, which earlier layers cause."""
    effect: ErrorFigures | None = None
    """What its own error alone does to the output that suffers most. None if not tried."""
    clipped: Clipping | None = None
    follows_unmatched: bool = False
    """If so, `own` and `effect` cover those layers too, and it is not blamed."""
    layer: str | None = None
    """The Keras layer, if a tensor's name shows it."""


@dataclass(frozen=True, slots=True)
class DiffReport:
    """Two models, layer by layer."""

    same: bool
    runs: int
    first_difference: LayerDiff | None
    worst_layer: LayerDiff | None
    """The layer or input whose own error does most to an output. None if unmatched layers do."""
    layers: tuple[LayerDiff, ...]
    unmatched: tuple[int, int]
    """How many layers of each model have no counterpart."""
    agreeing_runs: int | None = None
    """Those in which both choose the same class. None unless both end in a softmax or sigmoid."""
    effect_runs: int = 0
    """How many of the runs the effects were measured on."""
    on_device: OnDevice = field(default_factory=OnDevice)
    """Of both models. Each finding names its file."""


def by_blame(layers: tuple[LayerDiff, ...]) -> list[LayerDiff]:
    """Those whose effect was measured, the worst first."""
    measured = [(layer.effect.snr_db, layer.own.snr_db, layer) for layer in layers if layer.effect]
    return [entry[2] for entry in sorted(measured, key=lambda entry: entry[:2])]
