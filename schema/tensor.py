"""Tensors: their types, quantisation and stored values."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

# What holds one element in memory. int4 is unpacked to a byte and a resource is an int32 handle,
# as in TFLM. Any other type can be named in a message but not computed with.
_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
} | {"int4": np.dtype(np.int8), "resource": np.dtype(np.int32)}
_OPAQUE = np.dtype("V1")


def squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """real = scale * (stored - zero point), with one pair per tensor or per index of `axis`."""

    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]
    """As many as `scales`."""
    axis: int = 0
    has_zero_points: bool = True
    """False if the file gives scales alone, which TFLM does not count as quantised."""

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def scale(self) -> float:
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0])


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    index: int
    name: str
    shape: Shape
    type: str
    """The schema's name in lower case, such as "int8" or "resource"."""
    quantization: Quantization | None = None
    data: memoryview | None = None
    """A constant's bytes, in place in the file."""
    buffer: int = 0
    is_variable: bool = False
    shape_signature: Shape | None = None
    """The shape with -1 for each axis that the converter left open."""
    encoding: str | None = None
    """Set if `data` is not plain values: "sparse", "Huffman-coded" and the like."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES.get(self.type, _OPAQUE)

    @property
    def is_numeric(self) -> bool:
        return self.type in _DTYPES

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes at run time."""
        return self.size * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        """Bytes that the plain values take in a file."""
        return (self.size + 1) // 2 if self.type == "int4" else self.nbytes

    def values(self) -> Array | None:
        """A constant's values: a read-only view of the file, except that int4 is unpacked."""
        if self.data is None or self.encoding or not self.is_numeric:
            return None
        if self.type == "int4":
            pairs = np.frombuffer(self.data, np.int8, self.stored_bytes)
            nibbles = np.stack([(pairs << 4) >> 4, pairs >> 4], axis=1)
            return nibbles.reshape(-1)[: self.size].reshape(self.shape)
        return np.frombuffer(self.data, self.dtype, self.size).reshape(self.shape)

    def describe(self) -> str:
        """Type and shape, such as "int8[1, 49, 10]"."""
        return f"{self.type}{list(self.shape)}"
