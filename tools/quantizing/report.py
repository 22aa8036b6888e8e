"""The report of `quantize`, and how a quantised model's outputs are scored."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from microtwin.interpreter import Finding
from microtwin.schema import Array, Tensor
from microtwin.tools.common.records import Report
from microtwin.tools.diff.report import ErrorSum, LayerDiff
from microtwin.tools.inputs.scores import class_count


@dataclass(frozen=True, slots=True)
class QuantizedPort:
    """An input or output of the new model. A float one has no scale."""

    name: str
    type: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None

    @classmethod
    def of(cls, tensor: Tensor) -> "QuantizedPort":
        found = tensor.quantization if tensor.dtype.kind in "iu" else None
        numbers = (found.scale, found.zero_point) if found else (None, None)
        return cls(tensor.signature_name or tensor.name, tensor.type, tensor.shape, *numbers)


@dataclass(frozen=True, slots=True)
class OutputQuality(QuantizedPort):
    """An output's `name`, `type`, `shape`, `scale` and `zero_point`, and its error.

    That is against the original's output, in real units, on the samples that were held back.
    """

    snr_db: float
    largest_error: float
    rms_error: float
    agreement: float | None
    """For a row of scores: the share of samples in which the same one is highest."""


def score_output(
    tensor: Tensor, expected: Sequence[Array], found: Sequence[Array]
) -> OutputQuality:
    errors = ErrorSum()
    for truth, values in zip(expected, found, strict=True):
        errors.add(truth, truth, values)
    agreement, figures, port = None, errors.figures(), asdict(QuantizedPort.of(tensor))
    if tensor.size > 1 and tensor.size == class_count(tensor):
        agreement = float(np.mean(np.argmax(expected, 1) == np.argmax(found, 1)))
    return OutputQuality(
        **port,
        snr_db=figures.snr_db,
        largest_error=figures.largest,
        rms_error=figures.rms,
        agreement=agreement,
    )


@dataclass(frozen=True, slots=True)
class QuantizeReport(Report):
    """What quantising did. Sizes are in bytes, and a figure is None for a model that is refused."""

    device: str | None
    library: str | None
    """The library that the model was judged by, with its date."""
    passed: bool
    """Whether `check` finds no blocker in the new model, memory aside."""
    activations: str
    method: str
    """It is "tuned", unless "min/max" did clearly better on the samples held back."""
    samples: int
    held_back: int
    """How many of the samples only judged the result."""
    inputs: tuple[QuantizedPort, ...]
    outputs: tuple[OutputQuality, ...]
    worst_layer: LayerDiff | None
    still_float: tuple[str, ...]
    """The operators that have no integer form, and so compute in float."""
    arena_before: int | None
    arena_after: int | None
    flash_before: int
    flash_after: int
    milliseconds_before: float | None
    milliseconds_after: float | None
    remaining: tuple[Finding, ...]
    """The blockers that no repair removed."""
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Quantized:
    """What `quantize_model` returns."""

    data: bytes | None = field(repr=False)
    """The new TFLite file, or None if a blocker remains."""
    report: QuantizeReport
