"""The golden file. docs/golden.md describes the format, and every release must read version 1."""

import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

import numpy as np

from microtwin.schema import InputError, Limits, Location, Quantization, Tensor
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array, Shape
from microtwin.tools.files import PathLike, read_file, write_arrays
from microtwin.tools.golden.layers import Layer, Outline

FORMAT = "microtwin-golden"
VERSION = 1
_GROUPS = ("input", "layer", "output")

# We store plainly, but users recompress. Past these bounds it is a zip bomb.
_FREE_INFLATION = 16 << 20
_INFLATION_RATIO = 20

# Matched, not evaluated as NumPy would: a header is then no way to exhaust the parser.
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '([<|][biufc]\d\d?)', 'fortran_order': False, "
    rb"'shape': \(((?:\d{1,12},? ?){0,32}+)\), \} *\n",
    re.DOTALL,
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Golden:
    """Each array of `inputs`, `outputs` and `layers` has the runs along its first axis."""

    model_sha256: str
    arithmetic: str
    arena_head: int
    arena_minimum: int
    """On the cortex-m4 profile."""
    resets: Array = field(repr=False)
    """For each run, whether it starts from a reset."""
    inputs: tuple[Array, ...] = field(repr=False)
    outputs: tuple[Array, ...] = field(repr=False)
    layers: tuple[Array, ...] = field(repr=False)
    layers_reached: Array = field(repr=False)
    """For each run, how many layers were written: a streaming model may end a run early."""
    _outline: Outline = field(repr=False)
    source: str | None = None

    @property
    def runs(self) -> int:
        return len(self.resets)


GoldenSource = str | os.PathLike[str] | bytes | Golden


def golden_id(golden: Golden) -> str:
    """Eight hex digits that tie a device's log to the numbers it was compiled with."""
    digest = hashlib.sha256(golden.resets.tobytes())
    for values in (*golden.inputs, *golden.outputs, *golden.layers):
        digest.update(values.tobytes())
    return digest.hexdigest()[:8]


def save_golden(golden: Golden, path: PathLike) -> None:
    """Write atomically. The same content gives the same bytes."""
    manifest: dict[str, object] = {
        "format": FORMAT,
        "version": VERSION,
        "model_sha256": golden.model_sha256,
        "arithmetic": golden.arithmetic,
        "arena": {"head": golden.arena_head, "minimum": golden.arena_minimum},
        "runs": golden.runs,
    }
    arrays = {"resets": golden.resets, "layers_reached": golden.layers_reached}
    for group in _GROUPS:
        manifest[f"{group}s"] = [_entry(layer) for layer in getattr(golden._outline, f"{group}s")]
        arrays |= {f"{group}_{n}": values for n, values in enumerate(getattr(golden, f"{group}s"))}
    text = json.dumps(manifest, separators=(",", ":")).encode()
    write_arrays(path, {"manifest": np.frombuffer(text, np.uint8)} | arrays)


def _entry(layer: Layer) -> dict[str, object]:
    tensor, quantization = layer.tensor, layer.tensor.quantization
    return {
        "tensor": tensor.index,
        "name": tensor.name,
        "type": tensor.type,
        "shape": tensor.shape,
        "scales": quantization.scales.tolist() if quantization else [],
        "zero_points": quantization.zero_points.tolist() if quantization else [],
        "axis": quantization.axis if quantization else 0,
        "operator": layer.operator,
        "opcode": layer.opcode,
        "position": layer.position,
        "sources": layer.sources,
        "constants": layer.constants,
    }


def read_source(source: PathLike | bytes, limits: Limits) -> tuple[bytes, Location]:
    if isinstance(source, bytes):
        return source, Location()
    return read_file(source, limits), Location(str(source))


def load_golden(source: GoldenSource, *, limits: Limits = DEFAULT_LIMITS) -> Golden:
    """Read and validate a golden file of any release, given as a path or as bytes."""
    if isinstance(source, Golden):
        return source
    data, where = read_source(source, limits)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            if unpacked > _FREE_INFLATION + _INFLATION_RATIO * len(data):
                raise ValueError(f"its {len(data):,} bytes would unpack to {unpacked:,}")
            limits.enforce("file_bytes", unpacked, "its unpacked size in bytes", where)
            return _read(archive, where)
    except _DAMAGE as error:
        fix = "Restore it, or make one with `microtwin golden record`"
        raise InputError(f"is no usable golden file: {error}", where, fix) from None


def _read(archive: zipfile.ZipFile, where: Location) -> Golden:
    manifest = json.loads(bytes(_array(archive, "manifest", np.dtype(np.uint8), None)))
    if _field(manifest, "format", str) != FORMAT:
        raise ValueError(f"its manifest's format is not {FORMAT!r}")
    if (version := _field(manifest, "version", int)) != VERSION:
        message = f"has the format version {version}, but this release reads version {VERSION}"
        raise InputError(message, where, "Upgrade microtwin")
    runs, arena = _field(manifest, "runs", int), _field(manifest, "arena", dict)
    layers = {g: tuple(map(_layer, _field(manifest, f"{g}s", list))) for g in _GROUPS}
    values = {
        group: tuple(
            _array(archive, f"{group}_{n}", layer.tensor.dtype, (runs, *layer.tensor.shape))
            for n, layer in enumerate(layers[group])
        )
        for group in _GROUPS
    }
    resets = _array(archive, "resets", np.dtype(bool), (runs,))
    reached = _array(archive, "layers_reached", np.dtype(np.int32), (runs,))
    if not runs or not resets[0]:
        raise ValueError("it does not start with a run from a reset")
    if reached.min() < 0 or reached.max() > len(layers["layer"]):
        raise ValueError("its array 'layers_reached' counts layers that it lacks")
    return Golden(
        model_sha256=_field(manifest, "model_sha256", str),
        arithmetic=_field(manifest, "arithmetic", str),
        arena_head=_field(arena, "head", int),
        arena_minimum=_field(arena, "minimum", int),
        resets=resets,
        inputs=values["input"],
        outputs=values["output"],
        layers=values["layer"],
        layers_reached=reached,
        _outline=Outline(layers["input"], layers["layer"], layers["output"]),
        source=where.file,
    )


def _array(archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], shape: Shape | None) -> Array:
    try:
        member = archive.getinfo(f"{name}.npy")
    except KeyError:
        raise ValueError(f"it has no array {name!r}") from None
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its array {name!r} is compressed as NumPy never does")
    with archive.open(member) as file:
        data = file.read(member.file_size)  # Unsized, a read inflates first and counts later.
    header = _NPY_HEADER.match(data)
    if not header or header.end() != 10 + int.from_bytes(header[1], "little"):
        raise ValueError(f"its array {name!r} has no plain .npy header")
    found = tuple(map(int, re.findall(rb"\d+", header[3])))
    if header[2].decode() != dtype.str or shape not in (None, found):
        raise ValueError(f"its array {name!r} has another type or shape than the manifest states")
    if len(data) - header.end() != prod(found) * dtype.itemsize:
        raise ValueError(f"its array {name!r} has another length than its header states")
    return np.frombuffer(data, dtype, offset=header.end()).reshape(found)


def _layer(entry: object) -> Layer:
    shape = tuple(_items(entry, "shape", int))
    scales, zero_points = _items(entry, "scales", float), _items(entry, "zero_points", int)
    if len(scales) != len(zero_points):
        raise ValueError("its manifest has a tensor whose scales and zero points differ in number")
    with np.errstate(over="ignore"):
        pairs = np.array(scales, np.float32), np.array(zero_points, np.int64)
    tensor = Tensor(
        _field(entry, "tensor", int),
        _field(entry, "name", str),
        shape,
        _field(entry, "type", str),
        Quantization(*pairs, _field(entry, "axis", int)) if scales else None,
    )
    if not tensor.is_numeric:
        raise ValueError(f"its manifest has the unknown type {tensor.type[:20]!r}")
    if isinstance(entry, dict) and entry.get("operator") is None:
        return Layer(tensor)
    return Layer(
        tensor,
        _field(entry, "operator", int),
        _field(entry, "opcode", str),
        _field(entry, "position", int),
        tuple(_items(entry, "sources", int)),
        _field(entry, "constants", int),
    )


def _field(entry: object, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"its manifest's {key!r} is missing, or no {kind.__name__}")
    return value


def _items(entry: object, key: str, kind: type[T]) -> list[T]:
    return [_field({key: item}, key, kind) for item in _field(entry, key, list)]
