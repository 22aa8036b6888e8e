"""What every reader returns: samples in the shape of a tensor, but not yet in its type."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, NamedTuple

from microtwin.schema import Array, InputError, Location, Shape, Tensor, is_quantized, squeezed


class ImageRegion(NamedTuple):
    """Which part of an image a model's input covers. Each pair is vertical, then horizontal."""

    size: tuple[int, int]
    """The image's pixels."""
    start: tuple[float, float] = (0, 0)
    span: tuple[float, float] = (1, 1)
    """`start` and `span` are fractions of the image. A letterbox reaches beyond it."""


@dataclass(frozen=True, slots=True)
class Samples:
    source: str
    values: Array
    """One sample for each index of the first axis."""
    kind: Literal["numbers", "pixels", "audio"] = "numbers"
    """Pixels run from 0 to 255 and audio from -32768 to 32767, whatever the file's depth."""
    notes: tuple[str, ...] = ()
    """What the reader did that the user should know."""
    channels: tuple[int, int] | None = None
    """The number of the file's channels or columns, and how many values in a row each has."""
    first: int | None = None
    """The index of the first of them, in a file of several samples."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """Why some of them could not be read. Their values mean nothing."""
    region: ImageRegion | None = None
    """For an image, the part of it that these are."""
    columns: tuple[str, ...] = ()
    """For a table with a header, the names of the columns that were taken."""

    def one(self, sample: int) -> "Samples":
        return replace(
            self,
            values=self.values[sample : sample + 1],
            first=None if self.first is None else self.first + sample,
            faults={0: self.faults[sample]} if sample in self.faults else {},
        )

    def error(self, message: str, fix: str | None = None, sample: int | None = None) -> InputError:
        """Return an error about their file, or about one of them."""
        if sample is None or self.first is None:
            return InputError(message, Location(self.source), fix)
        return InputError(message, Location(f"{self.source}, sample {self.first + sample}"), fix)


@dataclass(frozen=True, slots=True)
class SampleFile:
    """A file's samples for one input."""

    count: int
    batches: Callable[[int], Iterator[Samples]]
    """It takes a batch's length, and yields the samples from the start."""


def refuse_reordered(files: Mapping[tuple[str, ...], str]) -> None:
    """Refuse tables with the same columns in different orders. `files` has one for each order."""
    seen: dict[tuple[str, ...], str] = {}
    for columns, file in files.items():
        if (other := seen.setdefault(tuple(sorted(columns)), file)) != file:
            fix = "Name them in the model's order with --columns"
            raise InputError(f"has its columns in another order than {other}", Location(file), fix)


class ImageLayout(NamedTuple):
    """How a tensor holds an image."""

    height: int
    width: int
    channels: int
    channels_first: bool = False


def image_layout(shape: Shape) -> ImageLayout | None:
    shape = shape[1:] if len(shape) > 2 and shape[0] == 1 else shape
    if len(squeezed(shape)) < 2 or len(shape) > 3:
        return None
    if len(shape) == 2 or shape[2] in (1, 3, 4):
        return ImageLayout(shape[0], shape[1], prod(shape[2:]))
    return ImageLayout(shape[1], shape[2], shape[0], True) if shape[0] in (1, 3, 4) else None


def expectation(tensor: Tensor) -> str:
    """Return what an input takes, for a message."""
    text = f"the input {tensor.name!r} takes {tensor.describe()}"
    if tensor.quantization and is_quantized(tensor) and not tensor.quantization.per_channel:
        scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
        text += f" with the scale {scale:.6g} and the zero point {zero_point}"
    return text


def count_samples(shape: Shape, wanted: Shape) -> int | None:
    """Return how many samples an array holds: one, or a stack along its first axis.

    Axes of length 1 do not count, and either side may be flat.
    """

    def fits(sample: Shape) -> bool:
        ours, theirs = squeezed(sample), squeezed(wanted)
        return ours == theirs or (prod(ours) == prod(theirs) and 1 in (len(ours), len(theirs)))

    return 1 if fits(shape) else shape[0] if shape and fits(shape[1:]) else None
