"""A SLICE whose start is one of the model's inputs, as compiled C."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError
from support.builder import Builder
from support.compiled import assert_compiles_exactly, compiled, run_on_host
from support.programs import needs

pytestmark = needs("cc")


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_the_start_moves_and_is_checked(index_type):
    b, size = Builder(), (1, 2, 3)
    inputs = [b.input((2, 5, 3), "int8"), b.input((3,), index_type), b.constant(size, index_type)]
    b.op("SLICE", inputs, [b.output(size, "int8")])
    model, values = b.build(), b.sample()[0]
    starts = np.array([[0, 0, 0], [1, 3, 0], [0, 4, 0], [-1, 0, 0]], index_type)
    runs = [[values, start] for start in starts]
    assert_compiles_exactly(model, runs[:2])
    assert all(run.status for run in run_on_host(compiled(model), runs[2:]))
    with pytest.raises(ExecutionError, match="reach outside"):
        Interpreter(model).run(*runs[2])
