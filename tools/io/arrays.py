"""Arrays in files or in memory, read in batches so that their size does not matter."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from microtwin.schema import Array, InputError, Location, Shape, naming_damage, open_member
from microtwin.tools.io.sources import InputFile


@dataclass(frozen=True, slots=True)
class LazyArray:
    """An array in memory, or in a .npy file, a member of a .npz or raw bytes."""

    source: str
    shape: Shape
    dtype: np.dtype[Any]
    values: Array | InputFile
    offset: int = 0
    fortran_order: bool = False

    def batches(self, count: int, step: int) -> Iterator[Array]:
        """Yield the array as `count` flat samples in C order, `step` at a time."""
        size, values = prod(self.shape) // count, self.values
        if not isinstance(values, np.ndarray):
            with _opened(values) as (stream, _):
                stream.read(self.offset)
                if not self.fortran_order:
                    for taken in (min(step, count - first) for first in range(0, count, step)):
                        yield self._read(stream, taken * size).reshape(taken, size)
                    return
                # Each sample is spread over the whole file.
                values = self._read(stream, count * size).reshape(self.shape, order="F")
        rows = values.reshape(count, size)
        yield from (rows[first : first + step] for first in range(0, count, step))

    def _read(self, stream: IO[bytes], items: int) -> Array:
        return np.frombuffer(stream.read(items * self.dtype.itemsize), self.dtype, items)


def held_array(source: str, values: object) -> LazyArray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"is not an array: {error}", Location(source)) from None
    return LazyArray(source, array.shape, array.dtype, array)


def open_array(file: InputFile, member: str | None = None) -> LazyArray:
    """Open a .npy, or a member of a .npz: this one, or else the one that the user chose."""
    file = replace(file, member=member or file.member)
    with _opened(file) as (stream, length):
        shape, fortran_order, dtype = read_npy_header(stream, length)
        return LazyArray(str(file), shape, dtype, file, stream.tell(), fortran_order)


def read_npy_header(stream: IO[bytes], length: int) -> tuple[Shape, bool, np.dtype[Any]]:
    """Return a .npy's shape, whether it has Fortran's order, and its type, or raise ValueError."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(stream)
    except (SyntaxError, TokenError, TypeError, MemoryError):  # The header is a Python literal.
        raise ValueError("its header is damaged") from None
    if dtype.kind not in "biufcUS" or not dtype.itemsize:
        raise ValueError("it holds Python objects or records; save np.asarray(x, np.float32)")
    if min(shape, default=0) < 0 or length < stream.tell() + prod(shape) * dtype.itemsize:
        raise ValueError(f"it is truncated: {length:,} bytes cannot hold {dtype}{list(shape)}")
    return shape, fortran_order, dtype


def array_names(file: InputFile) -> list[str]:
    with _opened(replace(file, member=None)) as (stream, _), zipfile.ZipFile(stream) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def _opened(file: InputFile) -> Iterator[tuple[IO[bytes], int]]:
    """Open a file or its member, and give its length too."""
    damage = naming_damage(lambda cause: file.error(f"is not a valid array file: {cause}"))
    with damage, file.open() as stream:
        if file.member is None:
            yield stream, file.size()
            return
        if file.member not in (names := array_names(file)):
            raise InputError(f"has no array {file.member!r}, only {names}", Location(file.path))
        with zipfile.ZipFile(stream) as archive:
            entry = archive.getinfo(f"{file.member}.npy")
            with open_member(archive, entry) as inside:
                yield inside, entry.file_size
