"""What configuring learns about whether a model runs, here and under TFLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from microtwin.schema import Location, ModelError
from microtwin.schema.errors import sentence


class Verdict(StrEnum):
    UNSUPPORTED = "unsupported"
    """microtwin cannot run this."""
    TFLM_REFUSES = "tflm-refuses"
    """microtwin runs this; TFLM fails to load it or fails at invoke."""
    TFLM_MISBEHAVES = "tflm-misbehaves"
    """TFLM loads this, then may abort or silently compute something else."""


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    cause: str
    """One of: operator, custom, flex, npu, resolver, hybrid, uint8, float16, types, encoding,
    shape, options, invalid."""
    location: Location
    message: str
    fix: str | None = None

    def __str__(self) -> str:
        return sentence(self.message, self.location, self.fix)


class Refusal(ModelError):
    """Raised while configuring one node; the graph collects these as findings."""

    cause = "invalid"


class UnsupportedModelError(ModelError):
    """Lists every part of a model that cannot be run."""

    findings: tuple[Finding, ...] = ()


def unsupported_model(source: str | None, findings: Sequence[Finding]) -> UnsupportedModelError:
    if len(findings) == 1:
        error = UnsupportedModelError(findings[0].message, findings[0].location, findings[0].fix)
    else:
        lines = (f"\n- {replace(f, location=replace(f.location, file=None))}" for f in findings)
        message = f"{len(findings)} parts cannot be run:" + "".join(lines)
        error = UnsupportedModelError(message, Location(source))
    error.findings = tuple(findings)
    return error
