"""Reading users' files, and writing files so that nothing is lost."""

import io
import os
import shutil
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeGuard

import numpy as np

from microtwin import schema
from microtwin.schema import DEFAULT_LIMITS, Array, InputError, Limits, Location, UsageError

PathLike = str | os.PathLike[str]


def is_path(item: object) -> TypeGuard[PathLike]:
    return isinstance(item, str | os.PathLike)


def read_file(source: PathLike, limits: Limits = DEFAULT_LIMITS) -> bytes:
    path, where = Path(source), Location(str(source))
    try:
        limits.enforce("file_bytes", path.stat().st_size, "its size in bytes", where)
        if not path.is_file():
            raise InputError("is not a regular file", where)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", where) from None


def refuse_overwrite(
    outputs: PathLike | Iterable[PathLike | None], inputs: Iterable[PathLike | None]
) -> None:
    """Refuse an output that would replace an input or another output.

    An input may be a `path:name`, or a folder, all of whose files then count.
    """
    paths = (schema.split_choice(source)[0] for source in inputs if source)
    sources = [path for path in paths if path.exists()]
    replaced: set[Path] = set()
    for output in filter(None, [outputs] if isinstance(outputs, str | os.PathLike) else outputs):
        target, where = _destination(output), Location(str(output))
        holders = (target, *target.parents) if target.is_file() else ()
        if any(holder.samefile(source) for holder in holders for source in sources):
            raise UsageError("is also an input", where, "Choose another output")
        if target in replaced:
            raise UsageError("is given for two outputs", where, "Give each its own file")
        if not _is_stream(output):
            replaced.add(target)


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file whose content reaches `path` only once it is complete."""
    try:
        with _written_into(path) if _is_stream(path) else _replacing(_destination(path)) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot be written: {error.strerror}", Location(str(path))) from None


def write_files(contents: Mapping[str, bytes | str]) -> None:
    """Write several files. None replaces its old version before all are written."""
    with ExitStack() as stack:
        for path, content in reversed(list(contents.items())):  # The stack ends the last first.
            file = stack.enter_context(atomic_file(path))
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write a .npz with no pickle and no time stamps, so equal arrays give equal bytes."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.create_system = 3  # The default depends on the host.
            entry.file_size = array.nbytes  # From this, zipfile knows when it needs ZIP64.
            with archive.open(entry, "w") as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)


def _destination(path: PathLike) -> Path:
    """Return the file that a path leads to, even through a folder that does not exist."""
    return Path(os.path.realpath(path))


def _standard_stream(path: PathLike) -> int | None:
    """Return 1 or 2 if the path is our standard output or error, as /dev/stdout is."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), Path(path).stat()):
                return descriptor
    return None


def _is_stream(path: PathLike) -> bool:
    """Return whether the path is a pipe or the like, which is written into and not replaced."""
    return bool(_standard_stream(path)) or (Path(path).exists() and not Path(path).is_file())


@contextmanager
def _written_into(path: PathLike) -> Iterator[IO[bytes]]:
    yield (content := io.BytesIO())
    sys.stdout.flush()
    descriptor = _standard_stream(path)  # Opened again, a redirected log would be truncated.
    with open(descriptor or path, "wb", closefd=not descriptor) as stream:
        stream.write(content.getbuffer())


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
