"""The generated operator cases as compiled C, under the sanitisers."""

import os

import pytest

from microtwin.interpreter import UnsupportedModelError
from support.compiled import assert_compiles_exactly, assert_refusal_is_allowed, compiled
from support.generated import all_cases
from support.programs import needs

pytestmark = needs("cc")

SEEDS = int(os.environ.get("MICROTWIN_SEEDS", 1))


@pytest.mark.parametrize("case", [c for c in all_cases() if c.seed < SEEDS], ids=lambda c: c.id)
def test_generated(case):
    model, runs, _ = case.build()
    try:
        compiled(model)
    except UnsupportedModelError as error:
        assert_refusal_is_allowed(error)
    else:
        assert_compiles_exactly(model, runs)
