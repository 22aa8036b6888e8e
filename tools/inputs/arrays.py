"""Arrays in files or in memory, read in pieces so that their size does not matter."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np

from microtwin.schema import (
    Array,
    InputError,
    Location,
    Shape,
    Tensor,
    naming_damage,
    open_member,
    squeezed,
)
from microtwin.tools.common.npy import NpyHeader, read_npy_header
from microtwin.tools.inputs.conversion import are_real_values
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import is_quantized
from microtwin.tools.inputs.samples import Samples, Stack, count_samples, expectation
from microtwin.tools.inputs.sources import InputFile, open_file

_SAMPLES_TO_SURVEY = 64


@dataclass(frozen=True, slots=True)
class HeldArray:
    source: str
    values: Array

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def pieces(self, count: int, step: int) -> Iterator[Array]:
        """The array as `count` flat samples in C order, `step` at a time."""
        rows = self.values.reshape(count, -1)
        return (rows[first : first + step] for first in range(0, count, step))


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """A .npy file, a member of a .npz, or raw bytes."""

    file: InputFile
    member: str | None
    header: NpyHeader

    @property
    def source(self) -> str:
        return _source(self.file, self.member)

    @property
    def shape(self) -> Shape:
        return self.header.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.header.dtype

    def pieces(self, count: int, step: int) -> Iterator[Array]:
        size = prod(self.shape) // count
        with _opened(self.file, self.member) as (stream, _):
            stream.read(self.header.length)
            if self.header.fortran_order:  # Each sample is spread over the whole file.
                whole = self._read(stream, count * size).reshape(self.shape, order="F")
                yield from HeldArray(self.source, whole).pieces(count, step)
                return
            for first in range(0, count, step):
                taken = min(step, count - first)
                yield self._read(stream, taken * size).reshape(taken, size)

    def _read(self, stream: IO[bytes], items: int) -> Array:
        return np.frombuffer(stream.read(items * self.dtype.itemsize), self.dtype, items)


AnyArray = HeldArray | ArrayFile


def open_array(file: InputFile, member: str | None = None) -> ArrayFile:
    with _opened(file, member) as (stream, length):
        return ArrayFile(file, member, read_npy_header(stream, length))


def array_names(file: InputFile) -> list[str]:
    with _damage_named(file, None), open_file(file) as stream, zipfile.ZipFile(stream) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def array_stack(array: AnyArray, tensor: Tensor, options: InputOptions, *notes: str) -> Stack:
    count = count_samples(array.shape, tensor)
    if not count or not tensor.size or array.dtype.kind not in "biufc":
        message = f"holds {array.dtype.name}{list(array.shape)}, but {expectation(tensor)}"
        raise InputError(message, Location(array.source))
    sample = array.shape[count > 1 :]
    if len(squeezed(sample)) > len(squeezed(tensor.shape)):
        notes += (f"each {list(sample)} flattened row by row",)
    if array.dtype.kind in "iu" and array.dtype.itemsize > 2 and array.dtype != tensor.dtype:
        are_real_values(_small_extremes(array, count), False, tensor, options, array.source)

    def pieces(step: int) -> Iterator[Samples]:
        for index, piece in enumerate(array.pieces(count, step)):
            values = piece.reshape(len(piece), *tensor.shape)
            first = index * step if count > 1 else None
            yield Samples(array.source, values, notes=notes, first=first)

    return Stack(count, pieces)


def raw_stack(file: InputFile, tensor: Tensor, options: InputOptions) -> Stack:
    """Raw bytes have the tensor's type, unless --values says otherwise."""
    with _opened(file, None) as (_, length):
        where = Location(str(file))
    dtype = np.dtype(np.uint8) if options.values == "pixels" else tensor.dtype
    dtype = np.dtype(np.float32) if is_quantized(tensor) and options.values == "real" else dtype
    needed, notes = tensor.size * dtype.itemsize, []
    if not length or not needed or length % needed:
        message = f"has {length:,} bytes, but {expectation(tensor)}: {needed:,} bytes of {dtype}"
        fix = "If each byte is a pixel, pass --values pixels" if length == tensor.size else None
        raise InputError(message, where, fix)
    count = length // needed
    if options.values == "auto" and dtype != np.uint8:
        notes.append(f"bytes taken as {dtype}; --values pixels takes them as shades of 0 to 255")
        if options.scales and dtype == np.int8:
            message = "has bytes that may be int8 or shades of 0 to 255, to be scaled"
            raise InputError(message, where, "For shades, pass --values pixels")
    if (
        count > 1
        and length == 4 * tensor.size
        and is_quantized(tensor)
        and options.values == "auto"
    ):
        message = f"has the size of one sample in float32, and of {count} in {tensor.type}"
        raise InputError(message, where, "Pass --values real or --values quantized")
    array = ArrayFile(file, None, NpyHeader((count, *tensor.shape), dtype))
    return array_stack(array, tensor, options, *notes)


def _small_extremes(array: AnyArray, count: int) -> Array | None:
    """None as soon as a value lies beyond -1 and 1, so that few files are read twice."""
    ends: list[int] = []
    for piece in array.pieces(count, _SAMPLES_TO_SURVEY):
        ends += [int(piece.min()), int(piece.max())]
        if max(map(abs, ends[-2:])) > 1:
            return None
    return np.array([min(ends), max(ends)])


def _source(file: InputFile, member: str | None) -> str:
    return str(file) if member is None else f"{file}:{member}"


@contextmanager
def _opened(file: InputFile, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """The stream and its length."""
    with _damage_named(file, member), open_file(file) as stream:
        if member is None:
            length = stream.seek(0, io.SEEK_END)
            stream.seek(0)
            yield stream, length
            return
        if member not in (names := array_names(file)):
            raise InputError(f"has no array {member!r}, only {names}", Location(str(file)))
        with zipfile.ZipFile(stream) as archive:
            entry = archive.getinfo(f"{member}.npy")
            with open_member(archive, entry) as inside:
                yield inside, entry.file_size


def _damage_named(file: InputFile, member: str | None) -> AbstractContextManager[None]:
    where = Location(_source(file, member))
    return naming_damage(lambda cause: InputError(f"is no usable array file: {cause}", where))
