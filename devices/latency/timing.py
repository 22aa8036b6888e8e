"""From a layer's cost to its time: by the user's calibration, or else by published boards."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from microtwin.devices.build import Device, Timing
from microtwin.devices.latency.costs import Cost
from microtwin.devices.work import CycleFormula
from microtwin.interpreter import Trait
from microtwin.schema import UsageError

CALIBRATE = "To time your chip, run `microtwin export --probe` on it, then `microtwin calibrate`"

_DEVIATIONS = 2
_GUESSED_CYCLES = 1.5
"""The cycles per instruction of compiled C on an Espressif chip."""
_GUESS_SPREAD = 2
"""How much wider the range of a guessed layer is, to either side."""


@dataclass(frozen=True, slots=True)
class Milliseconds:
    """A likely time and its range."""

    low: float
    likely: float
    high: float


@dataclass(frozen=True, slots=True)
class TimingModel:
    nanoseconds: float
    """The time for each unit of a cost."""
    spread: float
    basis: str
    fastest: float = 0
    """The nanoseconds below which the core cannot go."""
    call_milliseconds: float = 0
    """What each execution of an operator may add, at the top of the range."""
    flash_nanoseconds: float = 0
    flash_was_timed: bool = True
    ratios: tuple[float, float] = (1, 1)
    """The least and the most of the computed time that a run may take, before the spread."""
    kernels: Mapping[str, float] = field(default_factory=dict)
    """A calibration's rate for each kernel, which takes the place of `nanoseconds`."""
    two_cores: Mapping[str, float] = field(default_factory=dict)
    """The share of its time that each kernel takes if the library runs it on two cores."""
    guess: str | None = None
    """Why the whole timing model is a guess; None if it was measured."""

    def milliseconds(self, cost: Cost) -> Milliseconds:
        """Return a layer's likely time and its range."""
        units = cost.total * self.two_cores.get(cost.kernel, 1)
        time = units * self._rate(cost) / 1e6 + self._flash(cost)
        doubt, (least, most) = _GUESS_SPREAD if self.guess_of(cost) else 1, self.ratios
        low = max(time * least / self.spread, units * self.fastest / 1e6) / doubt
        high = time * most * self.spread * doubt + cost.runs * self.call_milliseconds
        return Milliseconds(low, time * self._ratio(cost), high)

    def flash_milliseconds(self, cost: Cost) -> float:
        return self._flash(cost) * self._ratio(cost)

    def _flash(self, cost: Cost) -> float:
        return cost.runs * cost.flash_bytes * self.flash_nanoseconds / 1e6

    def _ratio(self, cost: Cost) -> float:
        # The published runs that gained most over the formula are those of convolutional models.
        convolves = Trait.WINDOWED in cost.node.traits and cost.node.weights and not cost.guess
        return self.ratios[0 if convolves else 1]

    def _rate(self, cost: Cost) -> float:
        """Return the kernel's rate, or else that of its operator's other kernels for the type."""
        if cost.kernel in self.kernels:
            return self.kernels[cost.kernel]
        family = cost.kernel.split()[:2]
        alike = [rate for kernel, rate in self.kernels.items() if kernel.split()[:2] == family]
        return geometric_mean(alike) if alike else self.nanoseconds

    def guess_of(self, cost: Cost) -> str | None:
        """Return why this layer's time is a guess, or None if it is not."""
        if not self.kernels:
            return cost.guess
        if cost.kernel not in self.kernels:
            return cost.guess or "the calibration did not time this kernel"
        if cost.flash_bytes and not self.flash_was_timed:
            return "no model of the calibration outgrew the flash cache, as this one does"
        return None


@cache
def published() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))


def _spread(boards: Sequence[Mapping[str, Any]]) -> float:
    """Return the factor by which the models on one board differ, pooled over all boards."""
    logs = [[log(ratio) for ratio in board["models"].values()] for board in boards]
    squares = sum((value - fmean(values)) ** 2 for values in logs for value in values)
    return exp(_DEVIATIONS * sqrt(squares / sum(len(values) - 1 for values in logs)))


def _board_timing(device: Device, mhz: float) -> TimingModel:
    """Return the timing of the same chip if it has published times, or else of its core."""
    core, boards, stand_ins = device.core or "", published()["boards"], published()["stand_ins"]
    if all(board["core"] != core for board in boards):
        core = stand_ins.get(core, stand_ins["other"])
    same_core = [board for board in boards if board["core"] == core]
    chosen = [board for board in same_core if board["chip"] == device.chip] or same_core
    ratios = [ratio for board in chosen for ratio in board["models"].values()]
    cycles, chips = geometric_mean(ratios), " and ".join(board["chip"] for board in chosen)
    times = f"{len(ratios)} published time{'s' * (len(ratios) > 1)}"
    basis = f"{cycles:.2f} cycles per instruction, from {times} on the {chips}"
    release = device.build.release
    is_shared = release and release.both_cores and device.build.library.variant == "plain"
    return TimingModel(
        cycles * 1000 / mhz,
        _spread(boards),
        f"{basis}, with 1x1 convolutions on both cores" if is_shared else basis,
        two_cores=published()["two_cores"] if is_shared else {},
        fastest=published()["fewest_cycles"].get(device.core, 1) * 1000 / mhz,
        guess=None if core == device.core else f"no time was published for a {device.core}",
    )


def _formula_timing(formula: CycleFormula, device: Device, mhz: float) -> TimingModel:
    other = None if device.build.promises_fit else "the formula was fitted to other versions"
    return TimingModel(
        1000 / mhz,
        formula.spread,
        formula.basis,
        call_milliseconds=formula.call_milliseconds,
        flash_nanoseconds=formula.flash_nanoseconds,
        ratios=formula.ratios,
        guess=formula.guess or other,
    )


def _compiled_timing(formula: CycleFormula | None, device: Device, mhz: float) -> TimingModel:
    guess = "no compiled model was timed on a real chip"
    if not formula:
        return replace(_board_timing(device, mhz), guess=guess)
    return TimingModel(
        _GUESSED_CYCLES * 1000 / mhz,
        _GUESS_SPREAD,
        f"{_GUESSED_CYCLES} cycles per instruction",
        fastest=1000 / mhz,
        flash_nanoseconds=formula.flash_nanoseconds,
        guess=guess,
    )


def _calibrated_timing(timing: Timing, device: Device, mhz: float | None) -> TimingModel:
    timed_at, formula = timing.mhz or device.mhz, device.build.library.cycles
    if mhz and not timed_at:
        message = "the profile does not say at which clock it was calibrated"
        raise UsageError(message, fix="Calibrate again with --mhz")
    slower, flash = timed_at / mhz if timed_at and mhz else 1, timing.flash_nanoseconds
    return TimingModel(
        timing.other_kernels * slower,
        timing.spread,
        "a calibration on your chip" + (f", scaled from {timed_at:g} MHz" if slower != 1 else ""),
        flash_nanoseconds=formula.flash_nanoseconds if flash is None and formula else flash or 0,
        flash_was_timed=flash is not None,
        kernels={kernel: rate * slower for kernel, rate in timing.kernels.items()},
    )


def find_timing(device: Device, mhz: float | None) -> TimingModel | str:
    """Return the timing model, or a message that says why there is none."""
    if device.timing:
        return _calibrated_timing(device.timing, device, mhz)
    formula = device.build.library.cycles
    if not (formula or str(device.core).startswith("cortex-m")):
        return f"no published times give a basis for {device.name}. {CALIBRATE}"
    if not mhz:
        return f"{device.name} has no clock. Pass --mhz, or name a chip"
    if device.compiled:
        return _compiled_timing(formula, device, mhz)
    return _formula_timing(formula, device, mhz) if formula else _board_timing(device, mhz)
