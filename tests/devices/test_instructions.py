"""Instruction formulas, the script that fits them, and how often each layer runs."""

import numpy as np
import pytest

from fitting.fit import BUILDS, fit_kernel
from microtwin.devices import load_device
from microtwin.devices.findings import device_findings
from microtwin.devices.latency.costs import UNMEASURED, model_costs
from microtwin.devices.latency.estimating import count_instructions, estimate_latency
from microtwin.devices.work import Work
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import Limits, load_model
from support.builder import Builder
from support.generated import all_cases
from support.shared import SHARED, needs_shared, shared_json


def graph_of(model, **arguments):
    return Graph(load_model(model), **arguments)


@needs_shared
def test_real_models_take_the_counted_instructions():
    errors = {build: [] for build in ("m4-ref", "m4-cmsis", "m55-cmsis", "m0-cmsis")}
    for path, builds in shared_json("cortex_m/instructions.json").items():
        graph = graph_of(SHARED / path)
        for build, counted in builds.items():
            errors[build].append(count_instructions(graph, BUILDS[build]) / counted["total"] - 1)
    for build, found in errors.items():
        median, most = np.quantile(np.abs(found), [0.5, 0.9])
        assert median <= 0.03 and most <= 0.1, build


def test_whatever_a_build_runs_has_a_formula():
    """And whatever it does not run still gets a figure."""
    devices, missing = [load_device(name) for name in (*BUILDS.values(), "esp32-s3")], set()
    for case in all_cases():
        if case.seed == 0:
            graph = graph_of(case.build()[0])
            for device in devices:
                unmeasured = {c.kernel for c in model_costs(graph, device) if c.guess == UNMEASURED}
                if (
                    unmeasured
                    and device.core.startswith("cortex")
                    and not device_findings(graph, device)
                ):
                    missing |= {(device.name, kernel) for kernel in unmeasured}
    assert not missing


def test_the_fit_finds_a_known_formula_and_owns_up_to_noise():
    rng = np.random.default_rng(0)
    shapes = rng.integers(1, 60, (200, 2)).tolist()
    works = [Work((({"rows": r}, {"depth": d, "depth % 4": d % 4}),)) for r, d in shapes]
    counts = np.array([300 + 40 * r + 7 * r * d for r, d in shapes])
    exact = fit_kernel(list(zip(works, counts, strict=True)))
    assert exact == {"error": 0, "terms": {"call": 300, "rows": 40, "rows * depth": 7}}
    noisy = fit_kernel(list(zip(works, counts * rng.uniform(0.8, 1.2, 200), strict=True)))
    assert 0.1 < noisy["error"] < 0.3


def dense(b, source, result):
    weights = b.random_constant((result.shape[1], source.shape[1]))
    b.op("FULLY_CONNECTED", [source, weights, None], [result], keep_num_dims=False)


def add_loop(b, counter, data, turn=dense, step=1):
    """Applies `turn` to the data, and takes `step` from the counter while that is above 0."""
    condition, body, shapes = b.subgraph(), b.subgraph(), [((1,), "int32"), (data.shape,)]
    left, _ = (condition.input(*shape) for shape in shapes)
    going = condition.output((1,), "bool")
    condition.op("GREATER", [left, condition.constant([0], "int32")], [going])
    left, carried = (body.input(*shape) for shape in shapes)
    body.op("SUB", [left, body.constant([step], "int32")], [body.output(*shapes[0])])
    turn(body, carried, body.output(data.shape))
    outputs = [b.tensor(*shape) for shape in shapes]
    callees = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    b.op("WHILE", [counter, data], outputs, **callees)
    return outputs[1]


def looping(turns=None, **loop):
    b = Builder()
    data = b.input((1, 8))
    counter = b.input((1,), "int32") if turns is None else b.constant([turns], "int32")
    b.graph.outputs.append(add_loop(b, counter, data, **loop).index)
    return b.build()


def runs_of(latency):
    return {operator.name: operator.runs for operator in latency.operators}


def test_a_loop_is_counted_by_running_it():
    latency = estimate_latency(graph_of(looping(7)))
    assert runs_of(latency) == {"WHILE": 8, "GREATER": 8, "SUB": 7, "FULLY_CONNECTED": 7}
    assert (latency.multiply_adds, latency.unbounded) == (7 * 64, None)


def test_loops_within_loops_multiply():
    def inner_loop(b, source, result):
        b.op("NEG", [add_loop(b, b.constant([3], "int32"), source)], [result])

    runs = runs_of(estimate_latency(graph_of(looping(5, turn=inner_loop))))
    assert (runs["NEG"], runs["FULLY_CONNECTED"]) == (5, 15)


def test_turns_that_depend_on_the_input_are_a_guess_until_one_is_given():
    graph = graph_of(looping())
    assert "depend on the input" in estimate_latency(graph).unbounded
    given = estimate_latency(graph, inputs=[np.zeros((1, 8), np.float32), np.int32([4])])
    assert (runs_of(given)["FULLY_CONNECTED"], given.unbounded) == (4, None)


def test_a_loop_that_does_not_end_is_a_guess():
    latency = estimate_latency(graph_of(looping(1, step=0), limits=Limits(iterations=20)))
    assert any("looped over 20 times" in estimate for estimate in latency.estimates)


@pytest.mark.parametrize("costly", [0, 1])
def test_a_branch_counts_as_its_costlier_side(costly):
    b = Builder()
    sides = b.subgraph(), b.subgraph()
    dense(sides[costly], sides[costly].input((1, 8)), sides[costly].output((1, 8)))
    cheap = sides[1 - costly]
    cheap.op("NEG", [cheap.input((1, 8))], [cheap.output((1, 8))])
    inputs = [b.input((1,), "bool"), b.input((1, 8))]
    b.op("IF", inputs, [b.output((1, 8))], then_subgraph_index=1, else_subgraph_index=2)
    assert runs_of(estimate_latency(graph_of(b.build()))) == {"IF": 1, "FULLY_CONNECTED": 1}


def test_a_layer_after_an_operator_without_operands_is_counted():
    b = Builder()
    joined = b.tensor((1, 8))
    b.op("CONCATENATION", [], [joined], axis=1)
    dense(b, joined, b.output((1, 8)))
    latency = estimate_latency(graph_of(b.build()), load_device("cortex-m0-cmsis-nn"))
    assert latency.multiply_adds == 64
