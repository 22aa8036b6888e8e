"""Writing generated sources into a folder, or checking that those in it are current."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from microtwin.schema import Location, UsageError
from microtwin.tools.cli.options import OUTPUT, Flag
from microtwin.tools.io.files import PathLike, refuse_overwrite, write_files

FolderOption = Annotated[Path, Flag("Where to write the sources.", "FOLDER", OUTPUT)]
CheckOption = Annotated[bool, Flag("Write nothing, and exit 1 if the sources are stale.")]
GOLDEN = Flag("Also write this golden as a self-test.", "G.npz")


def update_sources(
    folder: Path, sources: Mapping[str, str], inputs: Iterable[PathLike | None], *, check: bool
) -> list[str]:
    """Write the sources that are missing or differ, and return their paths.

    The others keep their timestamps, so that a build does not compile them again. With `check`,
    nothing is written.
    """
    files = {str(folder / name): source for name, source in sources.items()}
    refuse_overwrite(files, inputs)
    stale = {path: source for path, source in files.items() if not _holds(Path(path), source)}
    if stale and not check:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"cannot be a folder: {error.strerror}"
            raise UsageError(message, Location(str(folder))) from None
        write_files(stale)
    return list(stale)


def describe_stale(stale: Iterable[str]) -> str:
    """Return the verdict of `--check`."""
    return "\n".join(f"stale: {path}" for path in stale) or "The sources are up to date."


def _holds(path: Path, source: str) -> bool:
    """Compare as text, since a checkout on Windows may have changed the line endings."""
    try:
        return path.is_file() and path.read_text("utf-8") == source
    except (OSError, UnicodeError):
        return False
