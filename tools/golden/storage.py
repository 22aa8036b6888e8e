"""The golden file. docs/golden.md describes the format, and every release must read version 1."""

import hashlib
import io
import json
import os
import zipfile
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

import numpy as np

from microtwin.schema import (
    DEFAULT_LIMITS,
    Array,
    InputError,
    Limits,
    Location,
    Quantization,
    Shape,
    Tensor,
    naming_damage,
    open_member,
)
from microtwin.tools.common.feeding import Feed
from microtwin.tools.common.layers import Layer, Outline
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.io.arrays import read_npy_header
from microtwin.tools.io.files import PathLike, read_file, write_arrays

FORMAT = "microtwin-golden"
VERSION = 1
_GROUPS = ("input", "layer", "output")

# We store plainly, but users recompress. Past these bounds it is a zip bomb.
_FREE_INFLATION = 16 << 20
_INFLATION_RATIO = 20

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
    feeds: tuple[Feed, ...] = ()
    """`inputs` also holds what these gave, so a reader that ignores them replays the same runs."""
    on_device: OnDevice | None = None
    """How the numbers stand to the device's, as judged when recording. It is not stored."""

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
    if golden.feeds:
        manifest["feeds"] = [{"output": feed.output, "input": feed.input} for feed in golden.feeds]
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

    def unusable(cause: Exception) -> InputError:
        fix = "Restore it, or make one with `microtwin golden record`"
        return InputError(f"is no usable golden file: {cause}", where, fix)

    with naming_damage(unusable), zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > _FREE_INFLATION + _INFLATION_RATIO * len(data):
            raise ValueError(f"its {len(data):,} bytes would unpack to {unpacked:,}")
        limits.enforce("file_bytes", unpacked, "its unpacked size in bytes", where)
        return _read(archive, where)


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
        feeds=_feeds(_field(manifest, "feeds", list), layers) if "feeds" in manifest else (),
    )


def _feeds(entries: list[object], layers: dict[str, tuple[Layer, ...]]) -> tuple[Feed, ...]:
    feeds = tuple(Feed(_field(x, "output", int), _field(x, "input", int)) for x in entries)
    outputs, inputs = (
        {position: layer.tensor.size for position, layer in enumerate(layers[group])}
        for group in ("output", "input")
    )
    for feed in feeds:
        if outputs.get(feed.output, -1) != inputs.pop(feed.input, -2):
            raise ValueError(f"its manifest has the feed {feed}, which its tensors do not allow")
    return feeds


def _array(archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], shape: Shape | None) -> Array:
    try:
        member = archive.getinfo(f"{name}.npy")
    except KeyError:
        raise ValueError(f"it has no array {name!r}") from None
    with open_member(archive, member) as file:
        try:
            found, fortran_order, its_dtype = read_npy_header(file, member.file_size)
        except ValueError as fault:
            raise ValueError(f"its array {name!r} is unreadable: {fault}") from None
        data = file.read(member.file_size)
    if its_dtype != dtype or fortran_order or shape not in (None, found):
        raise ValueError(f"its array {name!r} has another type or shape than the manifest states")
    if len(data) != prod(found) * dtype.itemsize:
        raise ValueError(f"its array {name!r} has another length than its header states")
    return np.frombuffer(data, dtype).reshape(found)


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
