"""How long a model takes on a device, and what would make it faster, the largest share first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from microtwin.devices import Device, DeviceSource, as_graph, load_device, stored_bytes
from microtwin.devices.latency import (
    Latency,
    OperatorLatency,
    estimate_latency,
    is_float,
    measured_core,
    relative_cost,
)
from microtwin.interpreter import Graph, Node, Verdict, match_inputs
from microtwin.passes.planning import Level, Request
from microtwin.passes.simplify import DeviceSimplifier
from microtwin.schema import DEFAULT_LIMITS, Array, Limits, ModelSource, names_wrong_arguments
from microtwin.tools.common.on_device import OnDevice, gather_findings, judge_findings
from microtwin.tools.common.records import Report, as_fields
from microtwin.tools.common.setup import Setup

__all__ = ["LatencyReport", "predict_latency"]

_WORTH_SAYING = 0.05
"""The least share of the total time that gets advice."""
_LEAST_WASTE = 0.01
"""The same for what a command removes, which costs the user nothing."""
_MOST_NAMED = 4


@dataclass(frozen=True, slots=True)
class LatencyReport(Latency, Report):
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
    """Estimate the time of one run, and say what would shorten it.

    `mhz` replaces the device's clock. `inputs`, those of one run, decide a WHILE's iterations.
    """
    graph, target = as_graph(model, limits), load_device(device)
    if inputs is not None:
        main = graph.model.main
        inputs = match_inputs(inputs, [main.tensors[i] for i in main.inputs], graph.model.source)
    if target.compiled:
        from microtwin.tools.common.compiled import compile_for_device  # It is slow to load.

        compiled = compile_for_device(graph.stored_model, Setup.of(target, limits=limits))
        latency, advice = compiled.latency(target, mhz), []
    else:
        latency = estimate_latency(graph, target, mhz, inputs)
        advice = _advise(graph, target, latency, inputs)
    return LatencyReport(
        **as_fields(latency),
        model=graph.model.source,
        device=target.name,
        advice=tuple(advice),
        on_device=judge_findings(gather_findings(graph, target), target.name),
    )


def _advise(
    graph: Graph, device: Device, latency: Latency, inputs: Sequence[Array] | None
) -> list[str]:
    groups = defaultdict(list)
    for operator in latency.operators:
        if reason := _why_slow(graph.nodes[operator.subgraph][operator.index], operator, device):
            groups[reason].append(operator)
    found = [
        (share, f"{_named(group)}, {share:.0%} of the total: {reason}")
        for reason, group in groups.items()
        if (share := sum(operator.share for operator in group)) >= _WORTH_SAYING
    ]
    found += _flash_waits(graph, latency) + _faster_library(graph, device, latency, inputs)
    found += _waste(graph, device)
    return [text for _, text in sorted(found, reverse=True)]


def _named(operators: Sequence[OperatorLatency]) -> str:
    if len(operators) > _MOST_NAMED:
        return f"{len(operators)} operators"
    return ", ".join(f"{operator.name} {operator.place}" for operator in operators)


def _why_slow(node: Node, operator: OperatorLatency, device: Device) -> str | None:
    library, converts = device.build.library, node.name in ("QUANTIZE", "DEQUANTIZE")
    if is_float(node) and converts:
        return "converting floats costs. Give the model int8 inputs and outputs, and int8 layers"
    if is_float(node) and not device.fpu:
        return "with no FPU, float32 runs in software. Make the model int8 with microtwin quantize"
    if is_float(node) and library.operators is not None:
        return f"{library.name} has no float32 kernels. Make the model int8 with microtwin quantize"
    if library.cycles and operator.flash_bytes > operator.runs * stored_bytes(node):
        return (
            f"the weights outgrow the flash cache of {library.cycles.cache_bytes:,} bytes, so each "
            "output position reads them again. Keep a layer's weights below that"
        )
    if node.name == "MEAN" and len(node.input(0).shape) == 4 and node.input(1).size == 2:
        return "MEAN has only a slow general kernel. Over an image, AVERAGE_POOL_2D is far cheaper"
    return operator.slow


def _waste(graph: Graph, device: Device) -> list[tuple[float, str]]:
    """Try the exact simplifications, and name each that saves a share worth mentioning."""
    if graph.findings_of(Verdict.UNSUPPORTED):
        return []
    simplifier = DeviceSimplifier(graph, Request(device, Level.PACK, build=device.build.name))
    found, total = [], relative_cost(graph, device)
    for flag in ("", " --faster"):
        simplifier.savings.clear()
        simplifier.make_faster(inf) if flag else simplifier.make_free()
        command = f"microtwin optimize{flag} --device {device.name}"
        found += [
            (share, f"{command} can {action}, which saves {share:.0%} of the total")
            for action, saved in simplifier.savings.items()
            if (share := saved / total) >= _LEAST_WASTE
        ]
    return found


def _flash_waits(graph: Graph, latency: Latency) -> list[tuple[float, str]]:
    if not latency.milliseconds or latency.flash_milliseconds <= 0:
        return []
    share = latency.flash_milliseconds / latency.milliseconds.likely
    text = (
        f"waiting for flash, {share:.0%} of the total: {sum(map(stored_bytes, graph.all_nodes)):,} "
        "bytes of weights outgrow the flash cache. Set the flash to QIO at 80 MHz, or copy the "
        "model to RAM"
    )
    return [(share, text)] if share >= _WORTH_SAYING else []


def _faster_library(
    graph: Graph, device: Device, latency: Latency, inputs: Sequence[Array] | None
) -> list[tuple[float, str]]:
    if device.kernels != "reference" or not device.core or not latency.instructions:
        return []
    other = load_device(f"{measured_core(device).removesuffix('plus')}-cmsis-nn").build
    faster = estimate_latency(graph, replace(device, build=other, timing=None), None, inputs)
    ratio = latency.instructions / (faster.instructions or 1)
    text = f"with CMSIS-NN's kernels it takes {ratio:.1f} times fewer instructions"
    return [(1 - 1 / ratio, text)] if ratio > 1.1 else []
