"""Reading users' files, and writing files so that nothing is lost."""

import io
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from microtwin.schema import InputError, Limits, Location, UsageError
from microtwin.schema.choice import split_choice
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array

PathLike = str | os.PathLike[str]


def read_file(source: PathLike, limits: Limits = DEFAULT_LIMITS) -> bytes:
    path, where = Path(source), Location(str(source))
    try:
        limits.enforce("file_bytes", path.stat().st_size, "its size in bytes", where)
        if not path.is_file():
            raise InputError("is no regular file", where)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", where) from None


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """An input may be a `path:name`, or a folder, all of whose files then count."""
    output = Path(output)
    if not output.exists():
        return
    holders = (output, *output.resolve().parents)
    for source in (split_choice(source)[0] for source in inputs if source):
        if source.exists() and any(holder.samefile(source) for holder in holders):
            raise UsageError("is also an input", Location(str(output)), "Choose another output")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise UsageError("cannot be written: it is no regular file", Location(str(path)))
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot be written: {error.strerror}", Location(str(path))) from None


def write_files(contents: Mapping[str, bytes] | Mapping[str, str]) -> None:
    """None of them takes its place before all are written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_file(path))
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """A plain .npz with no pickle and no time stamps: the same arrays give the same bytes."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, np.asarray(array, order="C"), allow_pickle=False)
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.create_system = 3  # The default depends on the host.
            archive.writestr(entry, member.getvalue())
