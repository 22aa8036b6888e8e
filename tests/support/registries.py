"""Keeping what one test registers for the process from the next."""

import sys

import pytest

from microtwin.interpreter.core.custom import CUSTOM_OPS
from microtwin.interpreter.core.registry import EXECUTE, FALLBACK, NATIVE


@pytest.fixture(autouse=True)
def own_registries():
    shipped = set(CUSTOM_OPS)
    yield
    for name in set(CUSTOM_OPS) - shipped:
        del CUSTOM_OPS[name]
    for variants in EXECUTE.values():
        for target in set(variants) - {FALLBACK, NATIVE}:
            del variants[target]
    for name in [name for name in sys.modules if name.startswith("microtwin_plugin_")]:
        del sys.modules[name]
