"""The checks that a new file must pass before anyone gets it."""

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.interpreter.graph import Graph
from microtwin.schema import ExecutionError, Location, MicrotwinError
from microtwin.schema.tensor import Array
from microtwin.static_alloc import plan_greedy
from microtwin.tools.devices import Device
from microtwin.tools.inputs import random_inputs
from microtwin.tools.optimize.audit import audit_plan

RUNS = 3
_FLOAT_TOLERANCE = 1e-6
"""Of a tensor's largest magnitude. A vectorised sum may depend on where its operands lie."""


def verify(old: Graph, new: Graph, device: Device) -> int:
    """Audit the new plan and run both models. Returns how many runs gave outputs to compare."""
    if faults := audit_plan(new, device):
        message = f"the new plan is unsafe: {faults[0].location}: {faults[0].message}"
        raise MicrotwinError(message, fix="This is a bug in microtwin; nothing was written")
    # The old file's own plan, if it has one, may be the very thing that needs mending.
    before = Interpreter(old.model, planner=plan_greedy, limits=old.limits, expected_runs=2 * RUNS)
    after = Interpreter(new.model, limits=new.limits, expected_runs=2 * RUNS)
    compared = 0
    for inputs in random_inputs(before.inputs, RUNS):
        try:
            expected = before.run(*inputs)
        except ExecutionError:  # Such as a random index that is out of range.
            before.reset()
            after.reset()
            continue
        for position, pair in enumerate(zip(after.run(*inputs), expected, strict=True)):
            if not _same(*pair):
                fix = "Unless a plugin's kernel is random, this is a bug in microtwin"
                message = f"the new plan changes output {position}, so it was not written"
                raise MicrotwinError(message, Location(old.model.source), fix)
        compared += 1
    return compared


def _same(found: Array, expected: Array) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, 0, _FLOAT_TOLERANCE * float(largest), equal_nan=True)
