"""Reading zip archives, which may be damaged or expand without bound."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from microtwin.schema.errors import MicrotwinError

# What zipfile raises for a damaged, encrypted or exotic archive.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError),
    *(OSError, RuntimeError, ValueError, OverflowError),
)


@contextmanager
def naming_damage(error: Callable[[Exception], MicrotwinError]) -> Iterator[None]:
    """Raise `error(cause)` if the body meets a damaged archive or raises a ValueError."""
    try:
        yield
    except _DAMAGE as cause:
        raise error(cause) from None


def open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member. Give each read a size, or zipfile inflates all of it before counting."""
    # zipfile cannot bound what the other methods expand to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{entry.filename} is neither stored nor deflated")
    return archive.open(entry)
