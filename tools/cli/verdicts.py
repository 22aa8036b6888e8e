"""The line that tells users when the device would not give the results that they see."""

from collections.abc import Sequence

from microtwin.interpreter import Finding, Verdict
from microtwin.tools.cli.terminal import warn

_CONSEQUENCES = {
    Verdict.TFLM_REFUSES: "TFLM would refuse this model",
    Verdict.TFLM_MISBEHAVES: "TFLM may abort or compute other values",
}


def warn_about_tflm(findings: Sequence[Finding]) -> None:
    for verdict, consequence in _CONSEQUENCES.items():
        if first := next((finding for finding in findings if finding.verdict == verdict), None):
            cause = f"{first.location.opcode}: " if first.location.opcode else ""
            warn(f"{consequence} ({cause}{first.message}). `microtwin check` says more")
            return
