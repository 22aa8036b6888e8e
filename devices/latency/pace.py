"""From a layer's cost to its time: by the user's calibration, or else by published boards."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from microtwin.devices.build import Device, Timing
from microtwin.devices.esp_nn.cycles import FORMULA
from microtwin.devices.latency.costs import Cost
from microtwin.schema import UsageError

CALIBRATE = "To time your chip, run `microtwin export --probe` on it, then `microtwin calibrate`"

_DEVIATIONS = 2
_FORMULA_CORE = "xtensa-lx6"


@dataclass(frozen=True, slots=True)
class Pace:
    nanoseconds: float
    """For each unit of a cost."""
    spread: float
    basis: str
    fastest: float = 0
    """The nanoseconds below which the core cannot go."""
    call_milliseconds: float = 0
    """What each execution of an operator may add, at the top of the range."""
    flash_nanoseconds: float | None = 0
    kernels: Mapping[str, float] = field(default_factory=dict)
    """A calibration's, which take the place of `nanoseconds`."""
    guess: str | None = None
    """Why the whole of it is one."""

    def milliseconds(self, cost: Cost) -> float:
        return cost.total * self._rate(cost) / 1e6 + self.flash_milliseconds(cost)

    def flash_milliseconds(self, cost: Cost) -> float:
        known = self.flash_nanoseconds
        each: float = FORMULA["flash_nanoseconds"] if known is None else known
        return cost.runs * cost.flash_bytes * each / 1e6

    def _rate(self, cost: Cost) -> float:
        """A kernel that was not timed takes after its operator's others on the same type."""
        if cost.kernel in self.kernels:
            return self.kernels[cost.kernel]
        family = cost.kernel.split()[:2]
        alike = [rate for kernel, rate in self.kernels.items() if kernel.split()[:2] == family]
        return geometric_mean(alike) if alike else self.nanoseconds

    def guess_of(self, cost: Cost) -> str | None:
        """Why this layer's time is a guess. Timing a kernel answers for its formula."""
        if not self.kernels:
            return cost.guess
        if cost.kernel not in self.kernels:
            return cost.guess or "the calibration did not time this kernel"
        if cost.flash_bytes and self.flash_nanoseconds is None:
            return "no model of the calibration outgrew the flash cache, as this one does"
        return None


@cache
def published() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))


def _spread(boards: Sequence[Mapping[str, Any]]) -> float:
    """From how far the models on one board lie apart, pooled over all boards."""
    logs = [[log(ratio) for ratio in board["models"].values()] for board in boards]
    squares = sum((value - fmean(values)) ** 2 for values in logs for value in values)
    return exp(_DEVIATIONS * sqrt(squares / sum(len(values) - 1 for values in logs)))


def _board_pace(device: Device, mhz: float) -> Pace | None:
    """From the same chip if it has published times, or else from the same core."""
    core, boards, stand_ins = device.core or "", published()["boards"], published()["stand_ins"]
    if not core.startswith("cortex-m"):
        return None
    if all(board["core"] != core for board in boards):
        core = stand_ins.get(core, stand_ins["other"])
    same_core = [board for board in boards if board["core"] == core]
    chosen = [board for board in same_core if board["chip"] == device.chip] or same_core
    ratios = [ratio for board in chosen for ratio in board["models"].values()]
    cycles, chips = geometric_mean(ratios), " and ".join(board["chip"] for board in chosen)
    times = f"{len(ratios)} published time{'s' * (len(ratios) > 1)}"
    return Pace(
        cycles * 1000 / mhz,
        _spread(boards),
        f"{cycles:.2f} cycles per instruction, from {times} on the {chips}",
        fastest=published()["fewest_cycles"].get(device.core, 1) * 1000 / mhz,
        guess=None if core == device.core else f"no time was published for a {device.core}",
    )


def _formula_pace(device: Device, mhz: float) -> Pace:
    library, guess = device.build.library, None
    if library.variant != "generic":
        guess = "the formula was fitted to ESP-NN's optimised kernels, which are faster"
    elif not device.build.promises_fit:
        guess = "the formula was fitted to other versions of ESP-NN"
    basis = "a formula fitted to 16 published times on ESP32 chips, with flash in DIO at 40 MHz"
    figures = {key: FORMULA[key] for key in ("spread", "call_milliseconds", "flash_nanoseconds")}
    return Pace(1000 / mhz, basis=basis, guess=guess, **figures)


def _calibrated_pace(timing: Timing, timed_at: float | None, mhz: float | None) -> Pace:
    if mhz and not timed_at:
        message = "the profile does not say at which clock it was calibrated"
        raise UsageError(message, fix="Calibrate again with --mhz")
    slower = timed_at / mhz if timed_at and mhz else 1
    return Pace(
        timing.other_kernels * slower,
        timing.spread,
        "a calibration on your chip" + (f", scaled from {timed_at:g} MHz" if slower != 1 else ""),
        flash_nanoseconds=timing.flash_nanoseconds,
        kernels={kernel: rate * slower for kernel, rate in timing.kernels.items()},
    )


def find_pace(device: Device, mhz: float | None) -> Pace | str:
    """Or why there is none, and how to get one."""
    if device.timing:
        return _calibrated_pace(device.timing, device.timing.mhz or device.mhz, mhz)
    clock = mhz or 1
    if device.build.library.cycles:
        pace = _formula_pace(device, clock) if device.core == _FORMULA_CORE else None
    else:
        pace = _board_pace(device, clock)
    if pace is None:
        return f"no published times give a basis for {device.name}. {CALIBRATE}"
    return pace if mhz else f"{device.name} has no clock. Pass --mhz, or name a chip"
