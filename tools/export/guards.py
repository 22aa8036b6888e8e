"""What must hold before a model goes into firmware, and what its header must say."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from microtwin.devices import Device, load_device
from microtwin.interpreter import Cause, Finding, Graph, Interpreter, UnsupportedModelError, Verdict
from microtwin.passes.planning import Level, read_assumptions, safe_for
from microtwin.schema import Location, Model, ModelError
from microtwin.tools.check import check_model
from microtwin.tools.golden import Golden, Tolerance, check_golden

_EXCUSES = {
    Cause.CUSTOM: "the firmware supplies that kernel",
    Cause.NPU: "the firmware supplies the NPU's driver",
}


def model_findings(graph: Graph, device: Device | None, probing: bool) -> Iterator[Finding]:
    """Those of `check`, of which the ones that firmware can remove do not block."""
    report = check_model(graph.stored_model, device, limits=graph.limits)
    excuses = _EXCUSES | ({Cause.RAM: "the probe measures that"} if probing else {})
    for finding in report.blockers:
        yield replace(finding, doubt=excuses.get(finding.cause))
    yield from report.warnings


def golden_findings(
    graph: Graph, golden: Golden, device: Device | None, tolerance: Tolerance
) -> Iterator[Finding]:
    """A self-test must not fail on a sound device, which may round otherwise than the golden."""
    target, model = load_device(device), graph.stored_model
    arithmetic = target.build.arithmetic
    if arithmetic == golden.arithmetic:
        return
    interpreter = Interpreter(
        model, arithmetic=arithmetic, limits=graph.limits, expected_runs=golden.runs
    )
    doubt = None if device else "no device was named"
    try:
        if check_golden(interpreter, golden, tolerance=tolerance).passed:
            return
        outcome = "its numbers differ"
    except UnsupportedModelError:
        outcome, doubt = "its numbers may differ", "the model cannot be run here"
    yield Finding(
        Verdict.TFLM_MISBEHAVES,
        Cause.DEVICE,
        Location(model.source),
        f"the golden was recorded with the arithmetic {golden.arithmetic}, and {outcome} "
        f"under the {arithmetic} of {target.name}, so a sound device would fail the self-test",
        f"Record it again with --device {target.name}",
        doubt,
    )


def plan_note(model: Model) -> str | None:
    with suppress(ModelError):  # Damaged metadata is among the findings.
        assumptions = read_assumptions(model)
        if assumptions and assumptions.level > Level.PACK:
            return (
                f"Its memory plan is safe for {safe_for(assumptions.level, assumptions.kernels)}."
            )
    return None
