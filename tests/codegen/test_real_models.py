"""Every shared model that runs compiles and equals the interpreter, but for the kinds refused."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, execute_once
from microtwin.schema import MicrotwinError, load_model
from microtwin.tools.common.compiled import compile_for_device
from microtwin.tools.common.setup import Setup
from support.compare import assert_all_equal, assert_equal, random_runs
from support.compiled import assert_refusal_is_allowed, run_on_host
from support.programs import needs
from support.shared import SHARED, needs_shared

pytestmark = [needs_shared, needs("cc")]

PATTERNS = "models/*.tflite", "keras/*.tflite", "circle/**/*.circle"
PATHS = [path for pattern in PATTERNS for path in sorted(SHARED.glob(pattern))]
PATHS = [path for path in PATHS if "invalid" not in path.parts]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_shared_model_compiles_exactly(path):
    model, reference = load_model(path), Interpreter(path, target="fallback")
    try:
        runs = random_runs(reference, 2)
        traces = [reference.trace(*inputs) for inputs in runs]
    except MicrotwinError as error:
        if error.location.opcode in ("GATHER", "GATHER_ND", "DIV", "FLOOR_DIV", "FLOOR_MOD"):
            runs = [[values * 0 + 1 for values in inputs] for inputs in runs]
            traces = [reference.trace(*inputs) for inputs in runs]
        else:  # What does not run does not compile either.
            with pytest.raises(MicrotwinError):
                compile_for_device(model, Setup.of())
            return
    try:
        compiled = compile_for_device(model, Setup.of(), "net")
    except MicrotwinError as error:
        assert_refusal_is_allowed(error)
        return
    reference.reset()
    results = run_on_host(compiled.program, runs, flags=("-O1",))
    for inputs, trace, found in zip(runs, traces, results, strict=True):
        assert_all_equal(found.outputs, reference.run(*inputs))
        for index, values in found.tensors.items():
            expected = trace.get(compiled.origins.tensors[0][index])
            if expected is None:
                continue
            if values.dtype == np.float32 and 0 < np.abs(expected).max() < 1e-6:
                expected = _from_the_same_inputs(compiled.program.graph, index, found.tensors)
            assert_equal(values.ravel(), expected.ravel(), f"tensor {index}")


def _from_the_same_inputs(graph, index, tensors):
    """LayerNorm's mean of centred values is rounding error alone, so it is judged by itself."""
    node = graph.writer(0, graph.model.main.tensors[index])
    inputs = [tensors.get(t.index, node.known(k)) for k, t in enumerate(node.inputs)]
    expected = np.empty(node.output.shape, np.float32)
    execute_once(node, inputs, [expected])
    return expected
