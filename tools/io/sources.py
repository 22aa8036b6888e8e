"""Input files, on disk or in memory: what kind each is, and which of a folder's are data."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from microtwin.schema import InputError, Location, text_encoding

FileKind = Literal["npy", "npz", "raw", "table", "image", "sound", "c"]

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
C_SOURCES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc")
# .txt and .dat say too little.
_BY_SUFFIX: dict[FileKind, tuple[str, ...]] = {
    **{"npy": (".npy",), "npz": (".npz",), "raw": (".bin", ".raw", ".pcm")},
    **{"table": (".csv", ".tsv", ".json"), "image": IMAGES, "sound": SOUNDS, "c": C_SOURCES},
}
SUFFIXES = (".txt", ".dat", *(s for k, ends in _BY_SUFFIX.items() if k != "c" for s in ends))
"""The suffixes of inputs that no model has."""

_BY_START: dict[FileKind, bytes] = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04",
    "image": rb"\x89PNG|\xff\xd8\xff[\xdb\xe0\xe1]|GIF8[79]a|II\*\0\x08|MM\0\*\0|RIFF....WEBP"
    rb"|BM..[\0-\x7f]\0\0\0\0\0|P[56]\n[#0-9]",
    "sound": rb"RIFF....WAVE|fLaC",
}
_TEXT = re.compile(rb"(?=.*?[0-9])(?=.*?[,;\n])[^\0-\x08\x0e-\x1f\x7f]*+", re.DOTALL)
_C_TEXT = re.compile(rb"\A\s*+0[xX][0-9a-fA-F]++\s*+,|\]\s*+=\s*+\{")
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|thumbs\.db|desktop\.ini"
    r"|.*\.(md|pdf|html|py|ipynb|ya?ml|labels|cache|tflite|circle)",
    re.IGNORECASE,
)
# A file with one of the first suffixes describes the data if there is one with the second.
_COMPANIONS = ((".txt", ".json", ".xml"), (*IMAGES, *SOUNDS)), ((".h", ".hpp"), C_SOURCES[:3])
_BYTES_FOR_KIND, _BYTES_FOR_ENCODING = 1 << 12, 1 << 20


@dataclass(frozen=True, slots=True)
class HeldFile:
    """The bytes of a pipe, or of a file that travels to a worker with no shared disk."""

    path: str
    content: bytes

    def __str__(self) -> str:
        return self.path

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix


InputFile = Path | HeldFile


def open_file(file: InputFile) -> BinaryIO:
    try:
        return io.BytesIO(file.content) if isinstance(file, HeldFile) else file.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(str(file))) from None


def in_memory(file: InputFile) -> HeldFile:
    with open_file(file) as stream:
        return HeldFile(str(file), stream.read())


def rereadable(path: Path) -> InputFile:
    """Return a file that can be read several times, which a pipe cannot."""
    return in_memory(path) if path.is_fifo() else path


def text_lines(file: InputFile) -> Iterator[str]:
    """Yield the lines of a text of any size, in the encoding of its first megabyte."""
    with open_file(file) as stream:
        head = stream.read(_BYTES_FOR_ENCODING)
        if len(head) == _BYTES_FOR_ENCODING and b"\0" not in head:
            head = head.rstrip(bytes(range(128, 256)))  # The cut may split a UTF-8 character.
        stream.seek(0)
        yield from io.TextIOWrapper(stream, text_encoding(head, Location(str(file))), "replace")


def kind_of(file: InputFile) -> FileKind:
    """Return what the file's suffix says that it is, or else what its first bytes say."""
    suffix = file.suffix.lower()
    if kind := next((kind for kind, ends in _BY_SUFFIX.items() if suffix in ends), None):
        return kind
    with open_file(file) as stream:
        head = stream.read(_BYTES_FOR_KIND)
    if kind := next((k for k, s in _BY_START.items() if re.match(s, head, re.DOTALL)), None):
        return kind
    head = head.replace(b"\0", b"") if re.match(rb"\xff\xfe([\t-~]\0){4}", head) else head
    is_mostly_ascii = 2 * len(head.decode("ascii", "ignore")) > len(head)
    if suffix == ".txt" or (_TEXT.fullmatch(head) and is_mostly_ascii):
        return "c" if _C_TEXT.search(head) else "table"
    if suffix in ("", ".dat"):
        return "raw"
    fix = f"Move it away, or convert it to one of: {' '.join(SUFFIXES)}"
    raise InputError("is not a known kind of input", Location(str(file)), fix)


def list_files(folder: Path, prefix: str = "", seen: set[Path] | None = None) -> Iterator[str]:
    """Yield the relative path of each file that is not hidden, entering linked folders once."""
    seen = {folder.resolve()} if seen is None else seen
    try:
        entries = sorted(os.scandir(folder / prefix), key=lambda e: (e.is_symlink(), e.name))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(error.filename)) from None
    for entry in (e for e in entries if not e.name.startswith((".", "__MACOSX"))):
        if not entry.is_dir():
            yield prefix + entry.name
        elif (real := Path(entry).resolve()) not in seen:
            seen.add(real)
            yield from list_files(folder, f"{prefix}{entry.name}/", seen)


def list_data(folder: Path, others: Iterable[object] = ()) -> list[str]:
    """Return a folder's files, sorted, but for documents, annotations and the paths in `others`.

    A file of an unknown kind is listed too, so that reading it fails.
    """
    paths = (other for other in others if isinstance(other, str | os.PathLike))
    root, places = (
        folder.resolve(),
        (Path(path).parent.resolve() / Path(path).name for path in paths),
    )
    taken = {place.relative_to(root) for place in places if root in place.parents}
    files = [
        file
        for file in map(Path, sorted(list_files(folder)))
        if taken.isdisjoint((file, *file.parents)) and not _NEVER_DATA.fullmatch(file.name)
    ]
    for companions, data in _COMPANIONS:
        if any(file.suffix.lower() in data for file in files):
            files = [file for file in files if file.suffix.lower() not in companions]
    if not files:
        raise InputError("holds no input files", Location(str(folder)))
    return [file.as_posix() for file in files]


def index_by_name(paths: Sequence[Path]) -> dict[str, int | None]:
    """Map each end of each path, with or without its suffix, to its index; to None if shared."""
    index: dict[str, int | None] = {}
    for number, path in enumerate(paths):
        ends = [Path(*path.parts[first:]).as_posix() for first in range(len(path.parts))]
        for name in {*ends, *(end.removesuffix(path.suffix) for end in ends)}:
            index[name] = None if name in index else number
    return index | {path.as_posix(): number for number, path in enumerate(paths)}
