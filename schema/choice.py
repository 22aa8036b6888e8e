"""Choosing one of the things in a file, as `path:name`."""

import os
from collections.abc import Sequence
from pathlib import Path

from microtwin.schema.errors import Location, ModelError


def split_choice(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split `path:name` at its colon, unless the whole text is a path or the first part is not."""
    text = os.fspath(source)
    for end in (len(text), *(i for i in reversed(range(2, len(text))) if text[i] == ":")):
        if os.path.exists(text[:end]):  # noqa: PTH110  (Path.exists raises for a long name)
            return Path(text[:end]), text[end + 1 :] or None
    return Path(text), None


def choose_model(names: Sequence[str], choice: str | None, where: Location) -> int:
    """Return the position of the model that `choice` gives by name, or by position from 0."""
    positions = [i for i, name in enumerate(names) if choice in (None, name)]
    positions = positions or [i for i in range(len(names)) if choice == str(i)]
    if len(positions) == 1:
        return positions[0]
    listed, file = ", ".join(names), where.file or "FILE"
    fix = f"Choose one by name, as {file}:{names[0]}, or by position, as {file}:0"
    if positions:
        raise ModelError(f"holds {len(names)} models: {listed}", where, fix)
    raise ModelError(f"has no model {choice!r}, only: {listed}", where, fix)
