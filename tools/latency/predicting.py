"""The job behind `microtwin latency`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from microtwin.devices import DeviceSource, as_graph, load_device
from microtwin.devices.latency import Latency, estimate_latency
from microtwin.interpreter import match_inputs
from microtwin.schema import DEFAULT_LIMITS, Limits, ModelSource, names_wrong_arguments
from microtwin.tools.common.on_device import OnDevice, gather_findings, judge_findings
from microtwin.tools.latency.advice import advise


@dataclass(frozen=True, slots=True)
class LatencyReport(Latency):
    """The time of one inference after the first, by operator, and what a user can change."""

    model: str | None
    device: str
    advice: tuple[str, ...]
    on_device: OnDevice
    """Whether the device runs the model at all."""


@names_wrong_arguments
def predict_latency(
    model: ModelSource,
    device: DeviceSource = None,
    *,
    mhz: float | None = None,
    inputs: Sequence[Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> LatencyReport:
    """`mhz` replaces the device's clock. `inputs`, those of one run, decide a WHILE's turns."""
    graph, target = as_graph(model, limits), load_device(device)
    if inputs is not None:
        main = graph.model.main
        inputs = match_inputs(inputs, [main.tensors[i] for i in main.inputs], graph.model.source)
    latency = estimate_latency(graph, target, mhz, inputs)
    return LatencyReport(
        **{field.name: getattr(latency, field.name) for field in fields(latency)},
        model=graph.model.source,
        device=target.name,
        advice=tuple(advise(graph, target, latency, inputs)),
        on_device=judge_findings(gather_findings(graph, target), target.name),
    )
