"""Tensors: their types, quantisation and stored values."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

TYPE_NAMES = {
    -7: "mxint8", -6: "mxfp4", -5: "ggml_q8_1", -4: "ggml_q8_0", -3: "ggml_q4_1", -2: "ggml_q4_0",
    -1: "uint4", 0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: "string",
    6: "bool", 7: "int16", 8: "complex64", 9: "int8", 10: "float64", 11: "complex128",
    12: "uint64", 13: "resource", 14: "variant", 15: "uint32", 16: "uint16", 17: "int4",
    18: "bfloat16", 19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2",
}  # fmt: skip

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
    """One zero point for each scale."""
    axis: int = 0
    has_zero_points: bool = True
    """False if the file gives scales alone, which TFLM does not count as quantised."""

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def scale(self) -> float:
        return float(self.scales.item(0))

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.item(0))


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor's description and, for a constant, its stored values."""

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
    """How `data` is encoded, such as "sparse" or "Huffman-coded"; None for plain values."""
    stored_at: int = field(default=0, repr=False)
    """Where the file has its table, whose other fields the writer keeps; 0 for none."""
    signature_name: str | None = None
    """What its subgraph's first signature calls this input or output."""
    dtype: np.dtype[Any] = field(init=False, repr=False)
    is_numeric: bool = field(init=False, repr=False)
    size: int = field(init=False, repr=False)
    nbytes: int = field(init=False, repr=False)
    """Bytes at run time."""

    def __post_init__(self) -> None:
        dtype, size, assign = _DTYPES.get(self.type, _OPAQUE), prod(self.shape), object.__setattr__
        assign(self, "dtype", dtype)
        assign(self, "is_numeric", dtype is not _OPAQUE)
        assign(self, "size", size)
        assign(self, "nbytes", size * dtype.itemsize)

    @property
    def is_constant(self) -> bool:
        """Whether the file stores its values."""
        return self.data is not None

    @property
    def stored_bytes(self) -> int:
        """Bytes that the plain values take in a file."""
        return (self.size + 1) // 2 if self.type == "int4" else self.nbytes

    def values(self) -> Array | None:
        """Return a constant's values as a read-only view of the file. Only int4 is copied."""
        if self.data is None or self.encoding or not self.is_numeric:
            return None
        if self.type == "int4":
            pairs = np.frombuffer(self.data, np.int8, self.stored_bytes)
            nibbles = np.stack([(pairs << 4) >> 4, pairs >> 4], axis=1)
            return nibbles.reshape(-1)[: self.size].reshape(self.shape)
        return np.ndarray(self.shape, self.dtype, self.data)

    def describe(self) -> str:
        """Return the type and shape, such as "int8[1, 49, 10]"."""
        return f"{self.type}{list(self.shape)}"


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.per_channel
