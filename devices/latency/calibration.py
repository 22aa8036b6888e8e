"""Fitting a chip's speed to the times that its operators took."""

from collections.abc import Mapping, Sequence

import numpy as np

from microtwin.devices.build import Device, Timing
from microtwin.devices.latency.costs import Cost, costed_as, layer_costs
from microtwin.interpreter import Graph
from microtwin.schema import Array

Runs = Sequence[tuple[Graph, Mapping[tuple[int, int], float]]]
"""Models, each with the seconds of one execution by (subgraph, operator)."""

_LEAST_SPREAD = 1.25
_FLASH_NANOSECONDS = np.append(0, np.geomspace(1, 2000, 160))
_COLD_INSTRUCTIONS, _COLD_CYCLES = 2_000, 100_000
"""What fetching a kernel's code may cost, on a Cortex-M and through an ESP32's flash cache.
A kernel that was timed on less work than this says little about its larger layers."""


def fit_timing(runs: Runs, device: Device, mhz: float | None = None) -> Timing | None:
    """Fit a rate for each kernel and one for flash. Return None if no operator took any time.

    `mhz` is the clock during the runs, if known.
    """
    if not (fit := _Fit.of(runs, device)):
        return None
    flash = fit.best_flash()
    rates, overall = fit.rates(flash or 0)
    return Timing(
        kernels={str(name): _rounded(rate) for name, rate in zip(fit.kernels, rates, strict=True)},
        other_kernels=_rounded(overall),
        spread=_rounded(max(_LEAST_SPREAD, np.exp(2 * fit.deviation(flash or 0, rates)))),
        flash_nanoseconds=None if flash is None else _rounded(flash),
        mhz=mhz,
    )


def misfit(runs: Runs, device: Device) -> float:
    """Return how far the times are from the device's formulas, at one rate for all kernels."""
    if not (fit := _Fit.of(runs, device)):
        return 0
    flash = fit.best_flash() or 0
    return fit.deviation(flash, np.full(len(fit.kernels), fit.rates(flash)[1]))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


class _Fit:
    def __init__(self, costs: Sequence[Cost], nanoseconds: Array, cold_units: int) -> None:
        self.kernels, self._kernel = np.unique([c.kernel for c in costs], return_inverse=True)
        self._flash_bytes = np.array([cost.flash_bytes for cost in costs], float)
        self._units = np.array([cost.units for cost in costs])
        self._nanoseconds, self._cold = nanoseconds, cold_units

    @staticmethod
    def of(runs: Runs, device: Device) -> "_Fit | None":
        timed = {
            cost: seconds.get((node.subgraph, node.operator.index), 0) * 1e9
            for graph, seconds in runs
            for node, cost in layer_costs(graph, device).items()
            # The time of an operator that calls subgraphs depends on how often it does.
            if cost.units and not node.operator.callees
        }
        costs = [cost for cost in timed if timed[cost]]
        cold = _COLD_CYCLES if costed_as(device).build.library.cycles else _COLD_INSTRUCTIONS
        return _Fit(costs, np.array([timed[cost] for cost in costs]), cold) if costs else None

    def best_flash(self) -> float | None:
        if not self._flash_bytes.any():
            return None
        return float(min(_FLASH_NANOSECONDS, key=lambda ns: self.deviation(ns, self.rates(ns)[0])))

    def rates(self, flash: float) -> tuple[Array, float]:
        """Return each kernel's rate and the overall one, to which briefly timed kernels lean."""
        working = np.maximum(self._nanoseconds - flash * self._flash_bytes, self._nanoseconds / 100)
        overall = working.sum() / self._units.sum()
        spent, done = (np.bincount(self._kernel, values) for values in (working, self._units))
        return (spent + overall * self._cold) / (done + self._cold), float(overall)

    def deviation(self, flash: float, rates: Array) -> float:
        """Return the RMS of log(taken / fitted), with each layer weighted by its time."""
        fitted = rates[self._kernel] * self._units + flash * self._flash_bytes
        logs = np.log(self._nanoseconds / fitted)
        return float(np.sqrt(np.average(logs**2, weights=self._nanoseconds)))
