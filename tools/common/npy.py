"""The header of a .npy file. NumPy evaluates it as Python, which a damaged one can exhaust."""

import re
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np

from microtwin.schema import Shape

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16
_TYPE = re.compile(
    rb"""descr['"]\s*:\s*['"]([<>|=]?(?:b1|[iu][1248]|f(?:[248]|16)|c(?:8|16)|[US][1-9]\d{0,4}))['"]"""
)
_ORDER = re.compile(rb"""fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""shape['"]\s*:\s*\(((?:\s*+\d{1,12}+L?\s*+(?:,|(?=\)))){0,32}+)\s*+\)""")


@dataclass(frozen=True, slots=True)
class NpyHeader:
    shape: Shape
    dtype: np.dtype[Any]
    fortran_order: bool = False
    length: int = 0
    """The bytes before the values."""

    @property
    def file_length(self) -> int:
        return self.length + prod(self.shape) * self.dtype.itemsize


def read_npy_header(file: IO[bytes], file_length: int) -> NpyHeader:
    """Leaves the file at its values. A fault is a ValueError."""
    start = file.read(len(_MAGIC) + 2)
    if not start.startswith(_MAGIC):
        raise ValueError("it does not start as a .npy file does")
    size = file.read(2 if start[len(_MAGIC) :] == b"\1\0" else 4)
    text = file.read(min(int.from_bytes(size, "little"), _LONGEST_HEADER))
    dtype, order, shape = (pattern.search(text) for pattern in (_TYPE, _ORDER, _SHAPE))
    if not order or not shape or not text.endswith(b"\n"):
        raise ValueError("its header is damaged")
    if not dtype:
        raise ValueError("it holds Python objects or records; save np.asarray(x, np.float32)")
    header = NpyHeader(
        tuple(map(int, re.findall(rb"\d+", shape[1]))),
        np.dtype(dtype[1].decode()),
        order[1] == b"True",
        len(start + size + text),
    )
    if file_length < header.file_length:
        raise ValueError(f"it is truncated, with {file_length:,} of {header.file_length:,} bytes")
    return header
