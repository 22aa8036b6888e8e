"""The report of `diff`, and the sums over runs that give its figures."""

from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from microtwin.schema import Array, Tensor, is_quantized, real_range
from microtwin.tools.common.comparison import real_error
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.records import Report


@dataclass(frozen=True, slots=True)
class ErrorFigures:
    """The size of an error, in real units."""

    differing: int
    largest: float
    rms: float
    snr_db: float
    """The reference's power over the error's. Infinite, or null in JSON, for no error."""


@dataclass(slots=True)
class ErrorSum:
    count: int = 0
    differing: int = 0
    largest: float = 0.0
    noise: float = 0.0
    signal: float = 0.0

    def add(self, reference: Array, a: Array, b: Array) -> None:
        error, signal = np.abs(a - b), float(reference @ reference)
        noise = float(error @ error)
        if not noise + signal < inf:
            error, finite = real_error(a, b), reference[np.isfinite(reference)]
            noise, signal = float(error @ error), float(finite @ finite)
        self.count += error.size
        self.differing += int(np.count_nonzero(error))
        self.largest = max(self.largest, float(error.max(initial=0)))
        self.noise += noise
        self.signal += signal

    def figures(self) -> ErrorFigures:
        snr = float(10 * np.log10(self.signal / self.noise)) if self.noise else inf
        rms = (self.noise / (self.count or 1)) ** 0.5
        return ErrorFigures(self.differing, self.largest, rms, snr)


@dataclass(frozen=True, slots=True)
class Clipping:
    """The finer model's values that lie over a step outside a quantised tensor's range."""

    count: int
    holds: tuple[float, float]
    needs: tuple[float, float]


class ClippingSum:
    def __init__(self, tensor: Tensor) -> None:
        found = tensor.quantization
        self._step = found.scale if found and is_quantized(tensor) and not found.per_channel else 0
        self._holds = real_range(replace(tensor, shape=())) if self._step else (-inf, inf)
        self._count, self._lowest, self._highest = 0, inf, -inf

    def add(self, values: Array) -> None:
        if self._step:
            self._lowest = float(np.fmin.reduce(values, initial=self._lowest))
            self._highest = float(np.fmax.reduce(values, initial=self._highest))
            low, high = self._holds[0] - self._step, self._holds[1] + self._step
            if self._lowest < low or self._highest > high:
                self._count += int(np.count_nonzero((values < low) | (values > high)))

    def figures(self) -> Clipping | None:
        needs = self._lowest, self._highest
        return Clipping(self._count, self._holds, needs) if self._count else None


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
    """Whether it reads unmatched layers. Then `own` and `effect` cover them; it is not blamed."""
    layer: str | None = None
    """The Keras layer, if a tensor's name shows it."""


@dataclass(frozen=True, slots=True)
class DiffReport(Report):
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
    """The runs in which both choose one class; None unless both end in a softmax or sigmoid."""
    effect_runs: int = 0
    """How many of the runs the effects were measured on."""
    on_device: OnDevice = field(default_factory=OnDevice)
    """Whether the device computes both models' numbers. Each finding names its file."""


def by_blame(layers: tuple[LayerDiff, ...]) -> list[LayerDiff]:
    """Return the layers whose effect was measured, the worst first."""
    measured = [(layer.effect.snr_db, layer.own.snr_db, layer) for layer in layers if layer.effect]
    return [entry[2] for entry in sorted(measured, key=lambda entry: entry[:2])]
