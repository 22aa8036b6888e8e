"""Whether the numbers that a job shows are those that the device computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from microtwin.devices import SPARE_REQUESTS, Device, DeviceSource, device_findings
from microtwin.interpreter import Cause, Finding, Graph, Verdict
from microtwin.passes import planning
from microtwin.schema import Location
from microtwin.static_alloc import OFFLINE_PLAN
from microtwin.tools.common.setup import Setup


class Outcome(StrEnum):
    """What the device makes of a model, against what microtwin shows. From worst to best."""

    REFUSES = "refuses"
    DIFFERS = "differs"
    MAY_DIFFER = "may-differ"
    SAME = "same"


_CONSEQUENCES = {
    Outcome.REFUSES: "{} would refuse this model, so these numbers are not the device's",
    Outcome.DIFFERS: "these numbers are not the device's: {} computes other values or crashes",
    Outcome.MAY_DIFFER: "these numbers may not be the device's: {} may fail or compute others",
    Outcome.SAME: "{} computes these numbers too, but the model means others",
}


@dataclass(frozen=True, slots=True)
class OnDevice:
    """Whether the device computes the numbers that a job shows."""

    device: str | None = None
    """The device's name; None for the pinned TFLM with its reference kernels."""
    outcome: Outcome = Outcome.SAME
    warning: str | None = None
    """One line for the user. None if there is no finding."""
    findings: tuple[Finding, ...] = ()


def on_device(graph: Graph, device: DeviceSource = None) -> OnDevice:
    """Return whether the device computes the numbers of the interpreter that has this graph."""
    setup = Setup.of(device)
    findings = gather_findings(graph, setup.device)
    if setup.arithmetic not in (None, graph.arithmetic.name):
        findings.append(_other_arithmetic(graph, setup.device.build.arithmetic))
    return judge_findings(findings, setup.device_name)


def judge_findings(findings: Sequence[Finding], device: str | None = None) -> OnDevice:
    """Return the worst outcome of the findings, leaving out what microtwin cannot run."""
    found = tuple(finding for finding in findings if finding.verdict != Verdict.UNSUPPORTED)
    if not found:
        return OnDevice(device)
    worst = min(found, key=lambda finding: list(Outcome).index(_outcome(finding)))
    consequence = _CONSEQUENCES[_outcome(worst)].format(device or "TFLM")
    operator = f"{worst.location.opcode}: " if worst.location.opcode else ""
    warning = f"{consequence} ({operator}{worst.message}). `microtwin check` says more"
    return OnDevice(device, _outcome(worst), warning, found)


def gather_findings(graph: Graph, device: Device) -> list[Finding]:
    """Return all that keeps a device with enough memory from computing what the model means."""
    if device.compiled:
        return device_findings(graph, device)
    has_plan = OFFLINE_PLAN in graph.model.metadata  # Few have, and the audit is slow to load.
    plan_faults = planning.audit_plan(graph, device) if has_plan else []
    findings = *device_findings(graph, device), *_too_much_scratch(graph), *plan_faults
    return list(dict.fromkeys(findings))


def library_title(device: Device) -> str | None:
    """Return the library that a verdict is for, and its date, in words. Compiled C has none."""
    return None if device.compiled else device.build.title


def loses_state(graph: Graph, device: Device) -> bool:
    """Return whether the device's LSTM kernel starts each run of this model from zero."""
    return any(finding.defect == "lstm-no-state" for finding in device_findings(graph, device))


def _outcome(finding: Finding) -> Outcome:
    if finding.reproduced:
        return Outcome.SAME
    if not finding.blocks:
        return Outcome.MAY_DIFFER
    return Outcome.REFUSES if finding.verdict == Verdict.TFLM_REFUSES else Outcome.DIFFERS


def _other_arithmetic(graph: Graph, name: str) -> Finding:
    return Finding(
        Verdict.TFLM_MISBEHAVES,
        Cause.DEVICE,
        Location(graph.model.source),
        f"the device rounds with the arithmetic {name}, and this run with another",
        f"Use the arithmetic {name}",
        doubt="most values round alike",
    )


def _too_much_scratch(graph: Graph) -> Iterator[Finding]:
    for node in graph.all_nodes:
        if len(node.scratch) > SPARE_REQUESTS:
            message = f"asks for {len(node.scratch)} scratch buffers; TFLM allows {SPARE_REQUESTS}"
            where = node.location()
            yield Finding(Verdict.TFLM_REFUSES, Cause.SCRATCH, where, message, "Merge some")
