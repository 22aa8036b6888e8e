"""The estimates for compiled models beside the emulated cores, on models that the fit left out."""

import pytest

from fitting.compiled import HELD_OUT, measured
from microtwin.codegen import estimate_cost
from support.bare_metal import needs_emulators
from support.shared import model_path, needs_shared

pytestmark = [needs_shared, needs_emulators]

CORES = {"m0": "cortex-m0plus", "m4": "cortex-m4", "m55": "cortex-m55", "rv32": "risc-v"}


@pytest.mark.parametrize("core", CORES)
def test_estimates_are_near_the_harness(core, report):
    errors = {}
    for name in HELD_OUT:
        program, found = measured(model_path(name), core)
        cost = estimate_cost(program, CORES[core])
        ratios = cost.instructions / found.instructions, cost.code / found.code
        errors[name] = *(ratio - 1 for ratio in ratios), cost.stack - found.stack
    rows = [(name, f"{a:+.1%}", f"{b:+.1%}", f"{c:+}") for name, (a, b, c) in errors.items()]
    report(f"Errors of the estimates on {core}", ["Model", "Instructions", "Code", "Stack"], rows)
    assert all(abs(a) <= 0.10 and abs(b) <= 0.15 and c >= 0 for a, b, c in errors.values())
