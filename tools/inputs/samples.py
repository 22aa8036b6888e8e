"""What every reader gives: samples in the shape of a tensor, but not yet in its type."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO, Literal

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.tensor import Array, Shape, squeezed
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

    def locate(self, sample: int) -> str:
        return self.source if self.first is None else f"{self.source}, sample {self.first + sample}"


@dataclass(frozen=True, slots=True)
class Stack:
    """A file of many samples, which is read in pieces."""

    count: int
    pieces: Callable[[int], Iterator[Samples]]
    """Reads from the start, so many samples at a time."""


def open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(str(path))) from None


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
