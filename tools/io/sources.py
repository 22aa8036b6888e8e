"""Input files, on disk or in memory: what kind each is, and which of a folder's are data."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

from microtwin.schema import InputError, Location, split_choice, text_encoding
from microtwin.tools.io.files import PathLike, is_path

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
class InputFile:
    """A file on disk or in memory, or a named array in one."""

    path: str
    member: str | None = None
    content: bytes | None = None
    """The bytes of a pipe, or of a file that travels to a worker with no shared disk."""

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else self.path

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix.lower()

    def error(self, message: str, fix: str | None = None) -> InputError:
        return InputError(message, Location(str(self)), fix)

    def open(self) -> BinaryIO:
        try:
            return Path(self.path).open("rb") if self.content is None else io.BytesIO(self.content)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None

    def size(self) -> int:
        with self.open() as stream:
            return stream.seek(0, io.SEEK_END)

    def in_memory(self) -> "InputFile":
        with self.open() as stream:
            return replace(self, content=stream.read())

    def lines(self) -> Iterator[str]:
        """Yield the lines of a text of any size, in the encoding of its first megabyte."""
        with self.open() as stream:
            head = stream.read(_BYTES_FOR_ENCODING)
            if len(head) == _BYTES_FOR_ENCODING and b"\0" not in head:
                head = head.rstrip(bytes(range(128, 256)))  # The cut may split a UTF-8 character.
            stream.seek(0)
            yield from io.TextIOWrapper(stream, text_encoding(head, Location(self.path)), "replace")

    def kind(self) -> FileKind:
        """Return what the file's suffix says that it is, or else what its first bytes say."""
        suffix = self.suffix
        if kind := next((kind for kind, ends in _BY_SUFFIX.items() if suffix in ends), None):
            return kind
        with self.open() as stream:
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
        raise self.error("is not a known kind of input", fix)


def input_file(given: PathLike) -> InputFile:
    """Return the file of a PATH or a PATH:NAME. A pipe is held, since it can be read only once."""
    path, member = split_choice(given)
    file = InputFile(str(path)).in_memory() if path.is_fifo() else InputFile(str(path))
    if member and file.kind() not in ("npz", "c"):
        raise file.error(f"has no array {member!r}: only .npz and C files do")
    return replace(file, member=member)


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
    root = folder.resolve()
    places = (Path(path).parent.resolve() / Path(path).name for path in filter(is_path, others))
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


def find_by_name(path: str, index: Mapping[str, int | None]) -> int | None:
    """Return the index of the file that a path ends in, whichever folder it was written from."""
    parts = [part for part in path[:1000].replace("\\", "/").split("/") if part not in ("", ".")]
    ends = ("/".join(parts[first:]) for first in range(len(parts)))
    return next((index[end] for end in ends if end in index), None)
