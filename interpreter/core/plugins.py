"""Python code that registers kernels for the whole process. No model can cause any to load."""

import importlib
import importlib.util
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from microtwin.schema import MicrotwinError, UsageError

ENTRY_POINT_GROUP = "microtwin.plugins"

_loading = threading.RLock()
_started: set[str] = set()


@contextmanager
def _blame(plugin: str) -> Iterator[None]:
    try:
        yield
    except MicrotwinError as error:
        raise UsageError(f"the plugin {plugin} failed: {error}") from error
    except Exception as error:
        raise UsageError(f"the plugin {plugin} raised {type(error).__name__}: {error}") from error


def load_plugin(file_or_module: str | Path) -> None:
    """Import a `.py` file or a module, once in each process."""
    name = str(file_or_module)
    with _loading, _blame(name):
        if name.endswith(".py"):
            _import_file(Path(name).resolve())
        else:
            importlib.import_module(name)


def _import_file(path: Path) -> None:
    name = f"microtwin_plugin_{zlib.crc32(bytes(path)):08x}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


@cache
def load_installed_plugins() -> None:
    """Load every entry point of our group: a module to import, or a function to call."""
    from importlib.metadata import entry_points

    with _loading:
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.value in _started:
                continue
            _started.add(entry.value)
            try:
                with _blame(f"{entry.name} ({entry.value})"):
                    loaded = entry.load()
                    if callable(loaded):
                        loaded()
            except UsageError:
                _started.remove(entry.value)
                raise
