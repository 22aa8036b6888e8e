"""Telling users when the device would not give the results that they see."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from microtwin.interpreter import Finding, Verdict
from microtwin.schema.errors import sentence
from microtwin.tools.cli.terminal import warn

_CONSEQUENCES = {
    Verdict.TFLM_REFUSES: "TFLM would refuse this model",
    Verdict.TFLM_MISBEHAVES: "TFLM may abort or compute other values",
}


def describe_findings(kind: str, findings: Sequence[Finding]) -> Iterator[str]:
    """A line for each, with a fix that several share given once."""
    for fix in dict.fromkeys(finding.fix for finding in findings):
        for finding in (finding for finding in findings if finding.fix == fix):
            yield f"{kind}: {sentence(finding.message, replace(finding.location, file=None))}"
        yield f"  fix: {fix}"


def warn_about_tflm(findings: Sequence[Finding]) -> None:
    for verdict, consequence in _CONSEQUENCES.items():
        if first := next((finding for finding in findings if finding.verdict == verdict), None):
            cause = f"{first.location.opcode}: " if first.location.opcode else ""
            warn(f"{consequence} ({cause}{first.message}). `microtwin check` says more")
            return
