"""What configuring learns about whether a model runs, here and under TFLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from microtwin.schema import Location, ModelError, sentence


class Verdict(StrEnum):
    """Who cannot run a part of a model, or runs it wrongly."""

    UNSUPPORTED = "unsupported"
    """microtwin cannot run this."""
    TFLM_REFUSES = "tflm-refuses"
    """microtwin runs this; TFLM fails to load it or fails at invoke."""
    TFLM_MISBEHAVES = "tflm-misbehaves"
    """TFLM loads this, then may abort or silently compute something else."""


class Cause(StrEnum):
    """The kind of fault that a finding reports."""

    OPERATOR = "operator"
    CUSTOM = "custom"
    FLEX = "flex"
    NPU = "npu"
    RESOLVER = "resolver"
    HYBRID = "hybrid"
    UINT8 = "uint8"
    FLOAT16 = "float16"
    TYPES = "types"
    ENCODING = "encoding"
    SHAPE = "shape"
    OPTIONS = "options"
    INVALID = "invalid"
    DEVICE = "device"
    """The device's build departs from the reference kernels."""
    ARRAY = "array"
    """The C array that held the model is declared wrongly."""
    PLAN = "plan"
    SCRATCH = "scratch"
    RAM = "ram"
    FLASH = "flash"
    TIME = "time"


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that stands between a model and a device."""

    verdict: Verdict
    cause: Cause
    location: Location
    message: str
    fix: str | None = None
    doubt: str | None = None
    """Why a run may go right all the same. None for a blocker: it fails to load, or corrupts runs
    on any ordinary data."""
    defect: str = ""
    """A stable id. Where the cause says all, as for a budget, it is the cause's name."""
    reproduced: bool = False
    """Whether microtwin errs as the device does, in place of computing what the model means."""
    layer: str | None = None
    """The Keras layer, where `check` could read it from a tensor's name."""

    def __post_init__(self) -> None:
        if not self.defect:
            object.__setattr__(self, "defect", self.cause.value)

    @property
    def blocks(self) -> bool:
        """Whether `check` fails for it."""
        return self.doubt is None

    def __str__(self) -> str:
        return sentence(self.message, self.location, self.fix)


class Refusal(ModelError):
    """Raised while configuring one node; the graph collects these as findings."""

    cause = Cause.INVALID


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
