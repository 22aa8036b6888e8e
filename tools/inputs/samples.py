"""What every reader gives: samples in the shape of a tensor, but not yet in its type."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

from microtwin.schema import Array, Shape, Tensor, squeezed
from microtwin.tools.inputs.quantization import is_quantized


@dataclass(frozen=True, slots=True)
class Samples:
    source: str
    values: Array
    """One sample for each index of the first axis."""
    kind: Literal["numbers", "pixels", "audio"] = "numbers"
    """Pixels run from 0 to 255 and audio from -32768 to 32767, whatever the file's depth."""
    notes: tuple[str, ...] = ()
    """What the reader did that the user should know."""
    channel_axis: int = -1
    first: int | None = None
    """Where these begin in a file of several samples."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """Why some of them could not be read. Their values mean nothing."""

    def one(self, sample: int) -> "Samples":
        return replace(
            self,
            values=self.values[sample : sample + 1],
            first=None if self.first is None else self.first + sample,
            faults={0: self.faults[sample]} if sample in self.faults else {},
        )

    def locate(self, sample: int) -> str:
        return self.source if self.first is None else f"{self.source}, sample {self.first + sample}"


@dataclass(frozen=True, slots=True)
class Stack:
    """A file of many samples, which is read in pieces."""

    count: int
    pieces: Callable[[int], Iterator[Samples]]
    """Reads from the start, so many samples at a time."""


@dataclass(frozen=True, slots=True)
class PictureFrame:
    """The picture that a tensor holds."""

    height: int
    width: int
    channels: int
    channels_first: bool = False

    def channels_last(self, values: Array) -> Array:
        if self.channels_first:
            return values.reshape(self.channels, self.height, self.width).transpose(1, 2, 0)
        return values.reshape(self.height, self.width, self.channels)


def picture_frame(shape: Shape) -> PictureFrame | None:
    shape = shape[1:] if len(shape) > 2 and shape[0] == 1 else shape
    if len(squeezed(shape)) < 2 or len(shape) > 3:
        return None
    if len(shape) == 2:
        return PictureFrame(shape[0], shape[1], 1)
    if shape[2] in (1, 3, 4):
        return PictureFrame(shape[0], shape[1], shape[2])
    if shape[0] in (1, 3, 4):
        return PictureFrame(shape[1], shape[2], shape[0], channels_first=True)
    return None


def expectation(tensor: Tensor) -> str:
    text = f"the input {tensor.name!r} takes {tensor.describe()}"
    if tensor.quantization and is_quantized(tensor) and not tensor.quantization.per_channel:
        scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
        text += f" with the scale {scale:.6g} and the zero point {zero_point}"
    return text


def count_samples(shape: Shape, tensor: Tensor) -> int | None:
    """How many of the tensor an array holds: one, or a stack along its first axis.

    Axes of length 1 do not count, and either side may be flat.
    """

    def fits(sample: Shape) -> bool:
        found, wanted = squeezed(sample), squeezed(tensor.shape)
        return found == wanted or (prod(found) == tensor.size and 1 in (len(found), len(wanted)))

    if fits(shape):
        return 1
    return shape[0] if shape and fits(shape[1:]) else None
