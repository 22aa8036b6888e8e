"""A Model from whatever holds one. Content decides what a file is, never its name."""

import os
from dataclasses import replace
from pathlib import Path

from microtwin.schema.choice import split_choice
from microtwin.schema.errors import Location, ModelError, UsageError
from microtwin.schema.limits import DEFAULT_LIMITS, Limits
from microtwin.schema.model import Model
from microtwin.schema.reader import read_model
from microtwin.schema.text import UTF_16_MARKS

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model
"""A path to a model in any form that `load_model` reads, its content, or the model itself."""

_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")


def load_model(source: ModelSource, *, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Read and validate a flatbuffer, a C array or an nnpackage, given as a path or as bytes.

    `path:name` chooses among several models.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source), None, None, limits)
    if not isinstance(source, str | os.PathLike):
        message = f"a model cannot be read from {type(source).__name__}"
        raise UsageError(message, fix="Pass a path, the file's bytes or a Model")
    path, choice = split_choice(source)
    if "\0" in str(path):
        fix = "Pass a model's content as bytes"
        raise ModelError("a path cannot hold a NUL character", fix=fix)
    try:
        if path.is_dir():
            from microtwin.schema.nnpackage import read_folder  # Each form loads its own reader.

            data, path = read_folder(path, choice, limits)
            return read_model(data, str(path), limits)
        data = _read_file(path, limits)
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}", Location(str(path))) from None
    return _from_bytes(data, str(path), choice, limits)


def _read_file(path: Path, limits: Limits) -> bytes:
    limits.enforce("file_bytes", path.stat().st_size, "its size in bytes", Location(str(path)))
    with path.open("rb") as file:
        # A pipe or a device has no size, and may never end.
        return file.read() if path.is_file() else file.read(limits.file_bytes + 1)


def _from_bytes(data: bytes, source: str | None, choice: str | None, limits: Limits) -> Model:
    where = Location(source)
    limits.enforce("file_bytes", len(data), "its size in bytes", where)
    declaration = None
    if data.startswith(_ZIP_STARTS):
        from microtwin.schema.nnpackage import read_zip

        data = read_zip(data, choice, limits, where)
    elif b"\0" not in data[:8] or data.startswith(UTF_16_MARKS):  # A flatbuffer has an offset here.
        from microtwin.schema.c_array import read_c_array

        data, declaration = read_c_array(data, choice, where) or (data, None)
    elif choice is not None:
        raise ModelError(f"holds at most one model, so there is no {choice!r} to choose", where)
    return replace(read_model(data, source, limits), declaration=declaration)
