"""What must hold before a model goes into firmware, and what its header must say."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from microtwin.devices import Device
from microtwin.interpreter import (
    Cause,
    Finding,
    Graph,
    Interpreter,
    Node,
    UnsupportedModelError,
    Verdict,
)
from microtwin.passes.planning import Level, audit_plan, read_assumptions
from microtwin.schema import Location, decode_attributes
from microtwin.static_alloc import OFFLINE_PLAN
from microtwin.tools.check import check_model
from microtwin.tools.common.feeding import Feeder
from microtwin.tools.common.on_device import loses_state
from microtwin.tools.common.plans import safe_for
from microtwin.tools.common.setup import Setup
from microtwin.tools.golden import Golden, Tolerance, check_golden
from microtwin.tools.golden.checking import replay

_EXCUSES = {
    Cause.CUSTOM: "the firmware supplies that kernel",
    Cause.NPU: "the firmware supplies the NPU's driver",
}


def _detection_slots(node: Node) -> int:
    """Return the slots that must be filled: only the fast suppression leaves any unwritten."""
    settings = decode_attributes(node.operator.custom_options, node.location())
    return 0 if settings.get("use_regular_nms") else node.outputs[0].shape[1]


_MAY_SKIP_OUTPUT: dict[str, Callable[[Node], int]] = {
    "SignalFramer": lambda node: 1,
    "SignalStacker": lambda node: 1,
    "TFLite_Detection_PostProcess": _detection_slots,
}
"""Operators whose last output counts what they wrote, and the count at which that is all."""


def model_findings(graph: Graph, device: Device, probing: bool) -> Iterator[Finding]:
    """Yield the findings of `check`. Those that the firmware can remove become warnings."""
    report = check_model(graph.stored_model, device, limits=graph.limits)
    excuses = _EXCUSES | ({Cause.RAM: "the probe measures that"} if probing else {})
    for finding in report.blockers:
        yield replace(finding, doubt=excuses.get(finding.cause))
    yield from report.warnings


def golden_findings(
    graph: Graph, golden: Golden, setup: Setup, tolerance: Tolerance
) -> Iterator[Finding]:
    """Yield the reasons why a sound device would fail the golden's self-test."""
    model, device = graph.stored_model, setup.chip
    record_again = f"Record it again with --device {device.name}"

    def finding(reason: str, fix: str, doubt: str | None = None) -> Finding:
        message = f"{reason}, so a sound device would fail the self-test"
        where = Location(model.source)
        return Finding(Verdict.TFLM_MISBEHAVES, Cause.DEVICE, where, message, fix, doubt)

    if not golden.resets.all() and loses_state(graph, device):
        reason = f"the golden carries an LSTM's state between runs, which {device.name} does not"
        yield finding(reason, f"{record_again} and no --reset-every above 1")
    arithmetic = device.build.arithmetic
    interpreter = setup.interpreter(model, arithmetic=arithmetic, expected_runs=golden.runs)
    try:
        report = check_golden(interpreter, golden, tolerance=tolerance)
    except UnsupportedModelError:
        if arithmetic != golden.arithmetic:
            reason = f"the golden's arithmetic is {golden.arithmetic}, not {arithmetic}"
            yield finding(reason, record_again, "the model cannot be run here to compare them")
        return
    if not report.passed:
        reason = f"the model does not give the golden's numbers on {device.name}"
        if arithmetic != golden.arithmetic:
            reason += f", which rounds as {arithmetic} and not as {golden.arithmetic}"
        yield finding(reason, record_again)
    for reason in _unwritten_outputs(interpreter, golden):
        yield finding(reason, "Record only inputs that make it fill its output")


def _unwritten_outputs(interpreter: Interpreter, golden: Golden) -> Iterator[str]:
    """Name the first run in which TFLM leaves part of a tensor as the arena was."""
    nodes = [node for node in interpreter.graph.nodes[0] if node.name in _MAY_SKIP_OUTPUT]
    feeder = Feeder(interpreter, golden.feeds)
    for run in range(golden.runs if nodes else 0):
        _, written = replay(feeder, golden, run, watch=True)
        for node in nodes:
            *_, count = (written.get(tensor.index) for tensor in node.outputs)
            if count is not None and count.item() < _MAY_SKIP_OUTPUT[node.name](node):
                yield f"in run {run}, TFLM's {node.name} leaves part of its output unwritten"
                return


def plan_note(graph: Graph, device: Device) -> str | None:
    """Return what the header says about a plan that shares addresses and is safe on the device."""
    if OFFLINE_PLAN not in graph.model.metadata or audit_plan(graph, device):
        return None  # The findings say why a plan is unsafe.
    assumptions = read_assumptions(graph.model)
    if assumptions and assumptions.level > Level.PACK:
        return f"Its memory plan is safe for {safe_for(graph, assumptions.level, device)}."
    return None
