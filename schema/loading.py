"""A Model from whatever holds one."""

import os
from pathlib import Path

from microtwin.schema.errors import Location, ModelError
from microtwin.schema.limits import DEFAULT_LIMITS, Limits
from microtwin.schema.model import Model
from microtwin.schema.reader import read_model

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model


def load_model(source: ModelSource, *, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Read and validate a model, given as a path or as bytes."""
    if isinstance(source, Model):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return read_model(bytes(source), None, limits)
    path = Path(source)
    try:
        limits.enforce("file_bytes", path.stat().st_size, "its size in bytes", Location(str(path)))
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}", Location(str(path))) from None
    return read_model(data, str(path), limits)
