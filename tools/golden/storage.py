"""The golden file. docs/golden.md describes the format, and every release must read version 1."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, Literal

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
from microtwin.tools.common.layers import LayerTensor, Outline
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.io.arrays import read_npy_header
from microtwin.tools.io.files import PathLike, read_file, write_arrays
from microtwin.tools.io.records import parse_record

VERSION = 1
_GROUPS = ("inputs", "layers", "outputs")

# We store plainly, but users recompress. Past these bounds it is a zip bomb.
_FREE_INFLATION = 16 << 20
_INFLATION_RATIO = 20


@dataclass(frozen=True, slots=True, eq=False)
class Golden:
    """Each array of `inputs`, `outputs` and `layers` has the runs along its first axis."""

    model_sha256: str
    arithmetic: str
    arena_head: int
    arena_minimum: int
    """The smallest arena on the cortex-m4 profile."""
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
    """Return eight hex digits that tie a device's log to the numbers it was compiled with."""
    digest = hashlib.sha256(golden.resets.tobytes())
    for values in (*golden.inputs, *golden.outputs, *golden.layers):
        digest.update(values.tobytes())
    return digest.hexdigest()[:8]


@dataclass
class _LayerEntry:
    tensor: int
    name: str
    type: str
    shape: tuple[int, ...]
    scales: list[float]
    zero_points: list[int]
    axis: int
    operator: int | None
    opcode: str | None
    position: int
    sources: tuple[int, ...]
    constants: int


@dataclass
class _ArenaEntry:
    head: int
    minimum: int


@dataclass(kw_only=True)
class _GoldenManifest:
    format: Literal["microtwin-golden"]
    version: int
    model_sha256: str
    arithmetic: str
    arena: _ArenaEntry
    runs: int
    feeds: tuple[Feed, ...] = ()
    inputs: list[_LayerEntry]
    layers: list[_LayerEntry]
    outputs: list[_LayerEntry]


def save_golden(golden: Golden, path: PathLike) -> None:
    """Write a golden atomically. The same content gives the same bytes."""
    manifest = _GoldenManifest(
        format="microtwin-golden",
        version=VERSION,
        model_sha256=golden.model_sha256,
        arithmetic=golden.arithmetic,
        arena=_ArenaEntry(golden.arena_head, golden.arena_minimum),
        runs=golden.runs,
        feeds=golden.feeds,
        **{group: list(map(_entry, getattr(golden._outline, group))) for group in _GROUPS},
    )
    stated = {key: value for key, value in asdict(manifest).items() if value != ()}
    text = json.dumps(stated, separators=(",", ":")).encode()
    arrays = {"resets": golden.resets, "layers_reached": golden.layers_reached}
    for group in _GROUPS:
        arrays |= {f"{group[:-1]}_{n}": values for n, values in enumerate(getattr(golden, group))}
    write_arrays(path, {"manifest": np.frombuffer(text, np.uint8)} | arrays)


def _entry(layer: LayerTensor) -> _LayerEntry:
    tensor, found = layer.tensor, layer.tensor.quantization or Quantization(*np.empty((2, 0)))
    stored = tensor.index, tensor.name, tensor.type, tensor.shape
    encoding = found.scales.tolist(), found.zero_points.tolist(), found.axis
    writer = layer.operator, layer.opcode, layer.position, layer.sources, layer.constants
    return _LayerEntry(*(*stored, *encoding, *writer))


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
        return InputError(f"is not a valid golden file: {cause}", where, fix)

    with naming_damage(unusable), zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > _FREE_INFLATION + _INFLATION_RATIO * len(data):
            raise ValueError(f"its {len(data):,} bytes would unpack to {unpacked:,}")
        limits.enforce("file_bytes", unpacked, "its unpacked size in bytes", where)
        return _read(archive, where)


def _read(archive: zipfile.ZipFile, where: Location) -> Golden:
    text = bytes(_array(archive, "manifest", np.dtype(np.uint8), None))
    if (version := parse_record(text, dict[str, Any]).get("version", VERSION)) != VERSION:
        message = f"has the format version {version}, but this release reads version {VERSION}"
        raise InputError(message, where, "Upgrade microtwin")
    manifest = parse_record(text, _GoldenManifest)
    outline = Outline(**{g: tuple(map(_layer, getattr(manifest, g))) for g in _GROUPS}, origins={})

    def stacks(name: str, layers: Sequence[LayerTensor]) -> tuple[Array, ...]:
        return tuple(
            _array(archive, f"{name}_{n}", x.tensor.dtype, (manifest.runs, *x.tensor.shape))
            for n, x in enumerate(layers)
        )

    inputs, layers = stacks("input", outline.inputs), stacks("layer", outline.layers)
    outputs = stacks("output", outline.outputs)
    resets = _array(archive, "resets", np.dtype(bool), (manifest.runs,))
    reached = _array(archive, "layers_reached", np.dtype(np.int32), (manifest.runs,))
    if not resets[:1].any():
        raise ValueError("it does not start with a run from a reset")
    if reached.min() < 0 or reached.max() > len(layers):
        raise ValueError("its array 'layers_reached' counts layers that it lacks")
    sources, targets = ({n: x[0].size for n, x in enumerate(side)} for side in (outputs, inputs))
    for feed in manifest.feeds:
        if sources.get(feed.output, -1) != targets.pop(feed.input, -2):
            raise ValueError(f"its manifest has the feed {feed}, which its tensors do not allow")
    made = manifest.model_sha256, manifest.arithmetic, manifest.arena.head, manifest.arena.minimum
    return Golden(
        *made, resets, inputs, outputs, layers, reached, outline, where.file, manifest.feeds
    )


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


def _layer(entry: _LayerEntry) -> LayerTensor:
    if len(entry.scales) != len(entry.zero_points):
        raise ValueError("its manifest has a tensor whose scales and zero points differ in number")
    with np.errstate(over="ignore"):
        pairs = np.array(entry.scales, np.float32), np.array(entry.zero_points, np.int64)
    quantization = Quantization(*pairs, entry.axis) if entry.scales else None
    tensor = Tensor(entry.tensor, entry.name, entry.shape, entry.type, quantization)
    if not tensor.is_numeric:
        raise ValueError(f"its manifest has the unknown type {tensor.type[:20]!r}")
    writer = entry.operator, entry.opcode, entry.position, entry.sources, entry.constants
    return LayerTensor(tensor, *writer)
