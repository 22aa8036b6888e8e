"""The pytest plugin for golden files. It loads the rest of microtwin only when a test asks."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import pytest

_PLAIN_ID = re.compile(r"\w+(::\w+)*(\[[\w.-]*\])?")
_LONGEST_NAME = 200


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("microtwin").addoption(
        "--microtwin-update",
        action="store_true",
        help="record the goldens of microtwin_golden instead of checking them",
    )


@pytest.fixture
def microtwin_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """microtwin_golden(model, golden=None, inputs=None, ...) fails the test on any difference.

    Relative paths start at the test's folder. The golden is goldens/MODULE.TEST.npz by default.
    """
    folder, test = request.path.parent, request.node.nodeid.partition("::")[2]
    update, calls = request.config.getoption("--microtwin-update"), count(1)

    def guard(
        model: Any, golden: str | Path | None = None, inputs: Any = None, **options: Any
    ) -> None:
        __tracebackhide__ = True
        from microtwin.tools.golden.guarding import guard_model

        path = folder / golden if golden else _golden_path(request.path, test, next(calls))
        if failure := guard_model(model, path, inputs, folder, update=update, **options):
            pytest.fail(failure, pytrace=False)

    return guard


def _golden_path(module: Path, test: str, call: int) -> Path:
    """Return a call's own file. Where two ids could share a name, it gets the id's checksum."""
    name = re.sub(r"[^\w.-]+", "_", f"{module.stem}.{test}")
    folder, suffix = module.with_name("goldens"), ".npz" if call == 1 else f".{call}.npz"
    kept = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
    plain, unique = name + suffix, f"{kept}{zlib.crc32(test.encode()):08x}{suffix}"
    stored = {path.name for path in folder.glob("*.npz")}
    # Windows and macOS take names that differ only in case for the same file.
    is_taken = plain not in stored and plain.casefold() in map(str.casefold, stored)
    is_plain = kept == name and _PLAIN_ID.fullmatch(test)
    return folder / (plain if is_plain and not is_taken and unique not in stored else unique)
