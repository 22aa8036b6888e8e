"""NumPy's files and raw bytes, read in pieces so that their size does not matter."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.tensor import Array, Shape, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import is_quantized
from microtwin.tools.inputs.samples import (
    Samples,
    Stack,
    count_samples,
    expectation,
    open_file,
)

# What NumPy's header parser and zipfile raise for a damaged, encrypted or exotic file.
_DAMAGE = (
    *(ValueError, SyntaxError, TypeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),
)
_USUAL_INPUT_NAMES = ("x", "x_test", "test_x", "input", "inputs", "images", "features", "data")


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """A .npy file, a member of a .npz, or raw bytes."""

    path: Path
    member: str | None
    shape: Shape
    dtype: np.dtype[Any]
    fortran_order: bool = False
    offset: int = 0
    content: bytes | None = None
    """The file's bytes, if they are already in memory."""

    @property
    def source(self) -> str:
        return _source(self.path, self.member)

    def pieces(self, count: int, step: int) -> Iterator[Array]:
        """The array as `count` flat samples in C order, `step` at a time."""
        size = prod(self.shape) // count
        with _opened(self.path, self.member, self.content) as (file, _):
            file.read(self.offset)
            if self.fortran_order:  # Each sample is spread over the whole file.
                whole = self._read(file, count * size).reshape(self.shape, order="F")
                yield from np.split(whole.reshape(count, size), range(step, count, step))
                return
            for first in range(0, count, step):
                taken = min(step, count - first)
                yield self._read(file, taken * size).reshape(taken, size)

    def _read(self, file: IO[bytes], items: int) -> Array:
        return np.frombuffer(file.read(items * self.dtype.itemsize), self.dtype, items)


def open_array(path: Path, member: str | None = None, content: bytes | None = None) -> ArrayFile:
    where = Location(_source(path, member))
    with _opened(path, member, content) as (file, length):
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        offset = file.tell()
    if dtype.kind not in "biufcUS":
        fix = "Save a plain array of numbers, such as np.asarray(x, np.float32)"
        raise InputError("holds Python objects or records, not plain values", where, fix)
    if min(shape, default=1) <= 0:
        raise InputError(f"is empty: its shape is {list(shape)}", where)
    needed = offset + prod(shape) * dtype.itemsize
    if length < needed:
        raise InputError(f"is truncated: it has {length:,} of {needed:,} bytes", where)
    return ArrayFile(path, member, shape, dtype, fortran_order, offset, content)


def array_names(path: Path) -> list[str]:
    with _damage_named(path, None), open_file(path) as file, zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def input_arrays(path: Path, tensors: Sequence[Tensor]) -> list[ArrayFile]:
    """The member of a .npz for each tensor."""
    names, positions = array_names(path), range(len(tensors))
    schemes = [
        [tensor.name for tensor in tensors],
        [f"input_{position}" for position in positions],
    ]
    if len(tensors) == 1:
        schemes += ([name] for name in names if name.lower() in _USUAL_INPUT_NAMES)
        schemes += [names] if len(names) == 1 else []
    schemes.append([f"arr_{position}" for position in positions])
    for scheme in schemes:
        if set(scheme) <= set(names):
            return [open_array(path, name) for name in scheme]
    wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
    raise InputError(
        f"holds the arrays {names}, but the model takes {wanted}",
        Location(str(path)),
        f"Name them input_0, input_1 and so on, or choose one as {path.name}:NAME",
    )


def array_stack(array: ArrayFile, tensor: Tensor) -> Stack:
    count = count_samples(array.shape, tensor)
    if count is None or array.dtype.kind in "US":
        message = f"holds {array.dtype.name}{list(array.shape)}, but {expectation(tensor)}"
        raise InputError(message, Location(array.source))
    sample = array.shape[count > 1 :]
    flattened = len(squeezed(sample)) > len(squeezed(tensor.shape))
    notes = (f"each {list(sample)} flattened row by row",) if flattened else ()

    def pieces(step: int) -> Iterator[Samples]:
        for index, piece in enumerate(array.pieces(count, step)):
            values = piece.reshape(len(piece), *tensor.shape)
            first = index * step if count > 1 else None
            yield Samples(array.source, values, notes=notes, first=first)

    return Stack(count, pieces)


def raw_layout(
    source: str, length: int, tensor: Tensor, options: InputOptions
) -> tuple[int, np.dtype[Any]]:
    """How many samples raw bytes hold, and of which type."""
    real = is_quantized(tensor) and options.values == "real"
    dtype = np.dtype(np.float32) if real else tensor.dtype
    needed = tensor.size * dtype.itemsize
    if not length or not needed or length % needed:
        message = f"has {length:,} bytes, but {expectation(tensor)}: {needed:,} bytes of {dtype}"
        raise InputError(message, Location(source))
    count = length // needed
    if (
        count > 1
        and length == 4 * tensor.size
        and is_quantized(tensor)
        and options.values == "auto"
    ):
        message = f"has the size of one sample in float32, and of {count} in {tensor.type}"
        raise InputError(message, Location(source), "Pass --values real or --values quantized")
    return count, dtype


def open_raw(
    path: Path, tensor: Tensor, options: InputOptions, content: bytes | None = None
) -> ArrayFile:
    with _opened(path, None, content) as (_, length):
        count, dtype = raw_layout(str(path), length, tensor, options)
    return ArrayFile(path, None, (count, *tensor.shape), dtype, content=content)


def read_one_array(content: bytes, path: Path, tensor: Tensor, options: InputOptions) -> Samples:
    """The single sample in the bytes of a .npy or raw file."""
    is_raw = path.suffix.lower() != ".npy"
    array = open_raw(path, tensor, options, content) if is_raw else open_array(path, None, content)
    stack = array_stack(array, tensor)
    if stack.count != 1:
        raise InputError(f"holds {stack.count:,} samples, not one", Location(str(path)))
    return next(stack.pieces(1))


def _source(path: Path, member: str | None) -> str:
    return str(path) if member is None else f"{path}:{member}"


@contextmanager
def _opened(
    path: Path, member: str | None, content: bytes | None
) -> Iterator[tuple[IO[bytes], int]]:
    """The stream and its length."""
    with (
        _damage_named(path, member),
        open_file(path) if content is None else io.BytesIO(content) as file,
    ):
        if member is None:
            yield file, path.stat().st_size if content is None else len(content)
            return
        if member not in (names := array_names(path)):
            raise InputError(f"has no array {member!r}, only {names}", Location(str(path)))
        with zipfile.ZipFile(file) as archive, archive.open(f"{member}.npy") as stream:
            yield stream, archive.getinfo(f"{member}.npy").file_size


@contextmanager
def _damage_named(path: Path, member: str | None) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        message = f"is damaged or no {path.suffix} file: {error}"
        raise InputError(message, Location(_source(path, member))) from None
