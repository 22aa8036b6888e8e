"""What the ticks in probes' logs say of a chip's speed."""

from collections.abc import Sequence

from microtwin.devices import Device
from microtwin.devices.latency import Runs, misfit
from microtwin.tools.calibration.probe_log import ProbedModel

_FEWEST_TICKS = 10
"""Of all an operator's calls. A clock that gave fewer is too coarse for it."""


def timed_runs(models: Sequence[ProbedModel], mhz: float | None) -> Runs:
    """Ticks without a stated rate are the core's cycles, as TFLM's Cortex-M port counts them."""
    runs = []
    for model in models:
        if rate := model.ticks_per_second or (mhz or 0) * 1e6:
            timed = zip(model.graph.all_nodes, model.calls, model.ticks, strict=True)
            seconds = {
                (node.subgraph, node.operator.index): ticks / calls / rate
                for node, calls, ticks in timed
                if calls and ticks >= _FEWEST_TICKS
            }
            runs.append((model.graph, seconds))
    return runs


def best_timed(devices: Sequence[Device], models: Sequence[ProbedModel]) -> Device:
    """The first, unless the ticks follow another's formulas far more closely."""
    runs = timed_runs(models, 1)
    misfits = [misfit(runs, device) for device in devices]
    best = min(misfits)
    return devices[misfits.index(best) if best < misfits[0] / 2 else 0]
