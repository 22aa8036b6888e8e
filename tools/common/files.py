"""Reading users' files, and writing files so that nothing is lost."""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from microtwin.schema import (
    DEFAULT_LIMITS,
    Array,
    InputError,
    Limits,
    Location,
    UsageError,
    split_choice,
)

PathLike = str | os.PathLike[str]

_MOST_LINKS = 40
_ENDING_SIGNALS = [found for found in signal.Signals if found.name in ("SIGTERM", "SIGHUP")]
_unfinished: set[Path] = set()


def read_file(source: PathLike, limits: Limits = DEFAULT_LIMITS) -> bytes:
    path, where = Path(source), Location(str(source))
    try:
        limits.enforce("file_bytes", path.stat().st_size, "its size in bytes", where)
        if not path.is_file():
            raise InputError("is no regular file", where)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", where) from None


def read_json(source: PathLike, fix: str | None = None) -> Any:
    try:
        return json.loads(read_file(source))
    except (ValueError, RecursionError) as error:
        raise InputError(f"is no JSON: {error}", Location(str(source)), fix) from None


def refuse_overwrite(
    outputs: PathLike | Iterable[PathLike | None], inputs: Iterable[PathLike | None]
) -> None:
    """No output may replace an input or another output.

    An input may be a `path:name`, or a folder, all of whose files then count.
    """
    sources = [path for source in inputs if source and (path := split_choice(source)[0]).exists()]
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
    """A file whose content reaches `path` only once it is whole."""
    try:
        with _copied_into(path) if _is_stream(path) else _replacing(_destination(path)) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot be written: {error.strerror}", Location(str(path))) from None


def write_files(contents: Mapping[str, bytes | str]) -> None:
    """None of them takes its place before all are written."""
    with ExitStack() as stack:
        for path, content in reversed(list(contents.items())):  # The stack ends the last first.
            file = stack.enter_context(atomic_file(path))
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """A plain .npz with no pickle and no time stamps: the same arrays give the same bytes."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.create_system = 3  # The default depends on the host.
            entry.file_size = array.nbytes  # From this, zipfile knows when it needs ZIP64.
            with archive.open(entry, "w") as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)


def _destination(path: PathLike) -> Path:
    """The guard and the writer must agree on this, even through a folder that does not exist."""
    return Path(os.path.realpath(path))


def _descriptor(path: PathLike) -> int | None:
    """The open descriptor that a path such as /dev/stdout leads to."""
    link = Path(path)
    for _ in range(_MOST_LINKS):
        if _destination(link.parent) == _destination("/dev/fd") and link.name.isdecimal():
            return int(link.name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


def _is_stream(path: PathLike) -> bool:
    """Such a thing is written into, where a regular file is replaced."""
    target = _destination(path)
    return _descriptor(path) is not None or (target.exists() and not target.is_file())


@contextmanager
def _copied_into(path: PathLike) -> Iterator[IO[bytes]]:
    # Opened anew, a descriptor would lose its place in a file that the shell redirected it to.
    descriptor = _descriptor(path)
    opened = (
        _destination(path).open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
    )
    with opened as stream, tempfile.TemporaryFile() as file:
        yield file
        sys.stdout.flush()
        file.seek(0)
        shutil.copyfileobj(file, stream)


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    with _temporary_beside(target) as temporary:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    """It is removed however the program ends, short of SIGKILL."""
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    may_catch = threading.current_thread() is threading.main_thread()
    caught = [n for n in _ENDING_SIGNALS if may_catch and signal.getsignal(n) == signal.SIG_DFL]
    _unfinished.add(temporary)
    for number in caught:
        signal.signal(number, _clean_up_and_end)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
        _unfinished.discard(temporary)
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _clean_up_and_end(number: int, frame: object) -> None:
    for temporary in list(_unfinished):
        temporary.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
