"""The pytest plugin for golden files. It loads the rest of microtwin only when a test asks."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest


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
    default = Path("goldens", re.sub(r"[^\w.-]+", "_", f"{request.path.stem}.{test}") + ".npz")
    update = request.config.getoption("--microtwin-update")

    def guard(model: Any, golden: str | Path = default, inputs: Any = None, **options: Any) -> None:
        __tracebackhide__ = True
        from microtwin.tools.golden.guarding import guard_model

        if failure := guard_model(model, folder / golden, inputs, folder, update=update, **options):
            pytest.fail(failure, pytrace=False)

    return guard
