"""Machine code on disk, in a folder for each version of the code that writes it."""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from platformdirs import user_cache_path

from microtwin import schema

_INTERPRETER = Path(__file__).parents[3]
_DIGEST_BYTES = hashlib.sha256().digest_size
_VERSION_DIGITS = 16
_MOST_VERSIONS = 16
_UNUSED_SECONDS = 30 * 24 * 3600
_UNFINISHED_SECONDS = 3600


def entry_name(description: str) -> str:
    return "k" + hashlib.sha256(f"{_version()} {description}".encode()).hexdigest()


def read(name: str) -> bytes | None:
    with suppress(OSError):
        stored = (_folder() / name).read_bytes()
        code = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == _digest(name, code):  # Other code would crash the process.
            _mark_as_used(_folder())
            return code
    return None


def write(name: str, code: bytes) -> None:
    """Store an entry. With nowhere to write, each process compiles for itself."""
    folder = _folder()
    temporary = folder / f"{os.urandom(8).hex()}.tmp"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _prune_beside(folder)
        try:
            temporary.write_bytes(_digest(name, code) + code)
            temporary.replace(folder / name)
        finally:
            temporary.unlink(missing_ok=True)


def _folder() -> Path:
    chosen = os.environ.get("MICROTWIN_CACHE_DIR")
    return (Path(chosen, "microtwin") if chosen else user_cache_path("microtwin")) / _version()


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@cache
def _version() -> str:
    """Return a digest of the tools and of all the source that kernels take constants from."""
    tools = f"{llvmlite.__version__} {np.__version__} {llvm.get_process_triple()}"
    digest = hashlib.sha256(tools.encode())
    for package in (_INTERPRETER, Path(schema.__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:_VERSION_DIGITS]


@cache
def _mark_as_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


@cache
def _prune_beside(folder: Path) -> None:
    """Remove the versions that have gone out of use, and what killed processes left unfinished."""
    now = time.time()
    with suppress(OSError):
        versions = folder.parent.glob("[0-9a-f]" * _VERSION_DIGITS)
        others = sorted((now - path.stat().st_mtime, path) for path in versions if path != folder)
        for rank, (age, path) in enumerate(others, 2):
            if age > _UNUSED_SECONDS or rank > _MOST_VERSIONS:
                shutil.rmtree(path, ignore_errors=True)
        for path in folder.glob("*.tmp"):
            if now - path.stat().st_mtime > _UNFINISHED_SECONDS:
                path.unlink()
