"""Programs that some tests need. In CI, a test that misses one fails instead of skipping."""

import os
import shutil

import pytest


def needs(program):
    missing = shutil.which(program) is None and not os.environ.get("CI")
    return pytest.mark.skipif(missing, reason=f"{program} is not installed")


needs_posix = pytest.mark.skipif(
    os.name != "posix", reason="it needs POSIX: its signals, limits, links, pipes or shell"
)

STRICT_C = ["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
