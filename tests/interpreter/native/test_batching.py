"""A long batch runs several samples at once, and must give what single runs do."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.backends.llvm import program
from microtwin.static_alloc import Plan
from support.builder import Builder
from support.compare import random_runs


def perceptron(type, depth):
    """With two inputs, two outputs, a constant addend, and layers of awkward widths."""
    b = Builder()
    activations, weights = ((type, 0.1, 3), (type, 0.002)) if type == "int8" else ((type,),) * 2
    first, second = (b.input((1, width), *activations) for width in (depth, 24))
    hidden, total, shifted = (b.tensor((1, 24), *activations) for _ in range(3))
    logits, doubled = b.output((1, 5), *activations), b.output((1, 24), *activations)
    b.op("FULLY_CONNECTED", [first, b.random_constant((24, depth), *weights), None], [hidden])
    b.op("ADD", [hidden, second], [total])
    b.op("ADD", [total, b.random_constant((24,), *activations)], [shifted])
    b.op("FULLY_CONNECTED", [shifted, b.random_constant((5, 24), *weights), None], [logits])
    b.op("ADD", [hidden, hidden], [doubled])
    return b.build()


def all_on_one_spot(buffers):
    return Plan(tuple(buffers), (0,) * len(buffers))


@pytest.mark.parametrize(("type", "depth"), [("int8", 50), ("int8", 128), ("float32", 50)])
@pytest.mark.parametrize("planner", [None, all_on_one_spot])
def test_a_long_batch_equals_its_single_runs(type, depth, planner, monkeypatch):
    stacked, original = [], program.StackedArena
    monkeypatch.setattr(program, "StackedArena", lambda *a: stacked.append(a) or original(*a))
    interpreter = Interpreter(perceptron(type, depth), target="native", planner=planner)
    runs = random_runs(interpreter, 700)
    found = interpreter.run_batch(*map(np.array, zip(*runs, strict=True)), workers=1)
    expected = zip(*(interpreter.run(*inputs) for inputs in runs), strict=True)
    for stack, singles in zip(found, expected, strict=True):
        np.testing.assert_array_equal(stack, singles)
    assert len(stacked) == (planner is None)
