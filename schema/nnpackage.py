"""The models of an nnpackage: a folder or zip with a metadata/MANIFEST that lists them."""

import io
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from microtwin.schema.archives import naming_damage, open_member
from microtwin.schema.choice import choose_model
from microtwin.schema.errors import Location, ModelError
from microtwin.schema.foreign import foreign_archive, foreign_folder
from microtwin.schema.limits import Limits

_MANIFEST = "metadata/MANIFEST"
_MANIFEST_IN_ZIP = re.compile(rf"([^/]+/)?{_MANIFEST}")
_LARGEST_MANIFEST = 1 << 20

_ReadMember = Callable[[str, int], bytes]
"""A function that returns a member's bytes, up to a limit."""


def read_folder(folder: Path, choice: str | None, limits: Limits) -> tuple[bytes, Path]:
    """Return the chosen model's bytes and path."""
    where = Location(str(folder))
    if not (folder / _MANIFEST).exists():
        raise foreign_folder(folder)

    def read(name: str, most: int) -> bytes:
        path = Path(os.path.realpath(folder / name))
        if not path.is_relative_to(os.path.realpath(folder)):
            raise _leaves_package(name, where)
        if not path.is_file():
            raise _missing(name, where)
        with path.open("rb") as file:
            return file.read(min(most, path.stat().st_size))

    data, name = _read_package(read, choice, limits, where)
    return data, folder / name


def read_zip(data: bytes, choice: str | None, limits: Limits, where: Location) -> bytes:
    def damaged(cause: Exception) -> ModelError:
        message = f"is a truncated or damaged zip archive: {cause}"
        return ModelError(message, where, "Download or export it again, or unpack it")

    with naming_damage(damaged):
        archive = zipfile.ZipFile(io.BytesIO(data))
    members = {_normalized(entry.filename): entry for entry in archive.infolist()}
    # Zipping the folder itself, rather than its content, puts everything one level down.
    roots = [match[1] or "" for name in members if (match := _MANIFEST_IN_ZIP.fullmatch(name))]
    if not roots:
        raise foreign_archive(list(members), where)
    if len(roots) > 1 and "" not in roots:
        raise ModelError(f"holds {len(roots)} packages", where, "Unpack it and name one")

    def read(name: str, most: int) -> bytes:
        entry = members.get(min(roots) + name)
        if entry is None:
            raise _missing(name, where)
        if name != _MANIFEST:
            limits.enforce("file_bytes", entry.file_size, f"the size of {name} in bytes", where)
        with naming_damage(damaged), open_member(archive, entry) as file:
            return file.read(min(most, entry.file_size + 1))

    return _read_package(read, choice, limits, where)[0]


def _read_package(
    read: _ReadMember, choice: str | None, limits: Limits, where: Location
) -> tuple[bytes, str]:
    names = _listed_models(read(_MANIFEST, _LARGEST_MANIFEST), where)
    stems = {posixpath.splitext(posixpath.basename(name))[0]: name for name in reversed(names)}
    wanted = choice if choice is None or choice in names else stems.get(choice, choice)
    name = names[0 if wanted is None else choose_model(names, wanted, where)]
    if name.endswith(".tvn"):
        fix = "Use the model as it was before the NPU's compiler"
        raise ModelError(f"{name} is a program compiled for an NPU", where, fix)
    return read(name, limits.file_bytes + 1), name


def _listed_models(manifest: bytes, where: Location) -> list[str]:
    try:
        fields = json.loads(manifest)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{_MANIFEST} is not JSON: {error}", where) from None
    models = fields.get("models") if isinstance(fields, dict) else None
    if not isinstance(models, list) or not models:
        raise ModelError(f'{_MANIFEST} has no list of "models"', where)
    for model in models:
        if not isinstance(model, str) or not model.isprintable():
            raise ModelError(f"{_MANIFEST} lists a model that is not a file name", where)
        name = _normalized(model)
        if name.split("/")[0] in ("", "..") or PureWindowsPath(name).drive:
            raise _leaves_package(model, where)
    return [_normalized(model) for model in models]


def _normalized(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _leaves_package(name: str, where: Location) -> ModelError:
    return ModelError(f"the path {name!r} leaves the package", where)


def _missing(name: str, where: Location) -> ModelError:
    return ModelError(f"the package has no file {name!r}", where)
