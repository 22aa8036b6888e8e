"""A tensor as reports show it."""

from dataclasses import dataclass

from microtwin.schema import Tensor, is_per_channel


@dataclass(frozen=True, slots=True)
class TensorSummary:
    """A tensor without its values."""

    index: int
    name: str
    type: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    """Both are None for a plain tensor, and for one with a scale for each channel."""
    per_channel: bool
    constant: bool
    signature_name: str | None = None
    """What the model's signature calls an input or output."""


def summarize_tensor(tensor: Tensor) -> TensorSummary:
    found = tensor.quantization
    single = found if found and not found.per_channel else None
    return TensorSummary(
        index=tensor.index,
        name=tensor.name,
        type=tensor.type,
        shape=tensor.shape,
        scale=single.scale if single else None,
        zero_point=single.zero_point if single else None,
        per_channel=is_per_channel(tensor),
        constant=tensor.data is not None,
        signature_name=tensor.signature_name,
    )
