"""A file to read from: on disk, or already in memory."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from microtwin.schema import InputError, Location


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
    if isinstance(file, HeldFile):
        return io.BytesIO(file.content)
    try:
        return file.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(str(file))) from None


def rereadable(path: Path) -> InputFile:
    """A pipe gives its bytes only once."""
    return HeldFile(str(path), path.read_bytes()) if path.is_fifo() else path


def text_lines(file: InputFile) -> Iterator[str]:
    with io.TextIOWrapper(open_file(file), "utf-8-sig") as text:
        try:
            for line in text:
                if "\0" in line:
                    raise UnicodeError
                yield line
        except UnicodeError:
            raise InputError("is not UTF-8 text", Location(str(file)), "Save it as UTF-8") from None
