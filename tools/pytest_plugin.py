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
_LONGEST_FILE_STEM = 251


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

        names = [golden] if golden else _golden_names(request.path.stem, test, next(calls), update)
        paths = [folder / name for name in names]
        if failure := guard_model(model, paths, inputs, folder, update=update, **options):
            pytest.fail(failure, pytrace=False)

    return guard


def _golden_names(module: str, test: str, call: int, update: bool) -> list[str | Path]:
    """This call's own name, then the one that version 0.1 shared among calls and similar ids."""
    own = shared = re.sub(r"[^\w.-]+", "_", f"{module}.{test}")
    is_long = len(shared.encode()) > _LONGEST_NAME
    if is_long or not _PLAIN_ID.fullmatch(test):
        kept = shared.encode()[:_LONGEST_NAME].decode(errors="ignore")
        own = f"{kept}{zlib.crc32(test.encode()):08x}"
    names = [own if call == 1 else f"{own}.{call}"]
    is_rewritten = update and call > 1  # By the first call, just now.
    if len(shared.encode()) <= _LONGEST_FILE_STEM and not is_rewritten:
        names.append(shared)
    return [Path("goldens", f"{name}.npz") for name in names]
