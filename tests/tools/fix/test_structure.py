"""Repairs of a model's structure: composites, loops, int64 indices and open input sizes."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.passes import simplify_model
from microtwin.schema import UsageError, load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from support.builder import Builder, table
from support.cli import microtwin
from support.peers import needs_tflm, run_litert, run_tflm
from support.shared import SHARED, needs_shared
from support.small_layers import convolution, ints

pytestmark = needs_tflm


def repaired(model, **settings):
    fixed = fix_model(model, **settings)
    assert fixed.report.passed, fixed.report.remaining
    assert check_model(fixed.data).passed
    return load_model(fixed.data), {repair.name for repair in fixed.report.repairs}


def names_of(model):
    return [op.name for subgraph in model.subgraphs for op in subgraph.operators]


def composite(b, callee, inputs, outputs):
    operator = b.op("STABLEHLO_COMPOSITE", inputs, outputs)
    operator.builtinOptions2Type = 21
    operator.builtinOptions2 = table(
        "StableHLOCompositeOptions", name="odml.example", decomposition_subgraph_index=callee.index
    )


def test_nested_composites_run_and_are_inlined():
    b = Builder()
    outer, inner = b.subgraph(), b.subgraph()
    inner.op("MUL", [inner.input((3,)), inner.constant([1, 2, 3], "float32")], [inner.output((3,))])
    given, scaled = outer.input((3,)), outer.tensor((3,))
    composite(outer, inner, [given], [scaled])
    outer.op("ADD", [given, scaled], [outer.output((3,))])
    middle = b.tensor((3,))
    composite(b, outer, [b.input((3,))], [middle])
    composite(b, outer, [middle], [b.output((3,))])
    model, ones = b.build(), np.ones(3, np.float32)
    assert Interpreter(model).run(ones)[0].tolist() == [4, 9, 16]
    assert not check_model(model).passed
    new, names = repaired(model)
    assert (names, names_of(new), len(new.subgraphs)) == ({"inline"}, ["MUL", "ADD"] * 2, 1)
    assert run_tflm(new.data, [[ones]]).outputs[0][0].tolist() == [4, 9, 16]
    assert names_of(simplify_model(load_model(model)).model) == ["MUL", "ADD"] * 2


def cumulative_loop(b, steps, limit=None):
    """Sums the rows of its input, and collects each partial sum as the converter does an RNN's."""
    condition, body = b.subgraph(), b.subgraph()
    kinds = [((), "int32"), ((), "int32"), ((1, 3),), ((steps, 3),), ((steps, 3),)]
    counter, end, *_ = (condition.input(*kind) for kind in kinds)
    condition.op("LESS", [counter, end], [condition.output((), "bool")])

    def apply(name, inputs, *kind, **options):
        fields = {"shape_signature": [-1, 3]} if name == "SLICE" else {}
        body.op(name, inputs, [result := body.tensor(*kind, **fields)], **options)
        return result

    counter, end, total, sums, rows = (body.input(*kind) for kind in kinds)
    following = apply("ADD", [counter, ints(body, 1)], (), "int32")
    row = apply("GATHER", [rows, counter], (3,), axis=0)
    total = apply("ADD", [total, row], (1, 3))
    size = apply("PACK", [counter, ints(body, -1)], (2,), "int32", values_count=2)
    begin = apply("PACK", [following, ints(body, 0)], (2,), "int32", values_count=2)
    head = apply("SLICE", [sums, ints(body, [0, 0]), size], (1, 3))
    tail = apply("SLICE", [sums, begin, ints(body, [-1, -1])], (1, 3))
    sums = apply("CONCATENATION", [head, total, tail], (steps, 3), axis=0)
    body.graph.outputs += [tensor.index for tensor in (following, end, total, sums, rows)]

    zeros = [b.constant(np.zeros(shape), "float32") for shape in ((1, 3), (steps, 3))]
    inputs = [ints(b, 0), limit or ints(b, steps), *zeros, b.input((steps, 3))]
    outputs = [b.tensor(*kind) for kind in kinds]
    b.op(
        "WHILE",
        inputs,
        outputs,
        cond_subgraph_index=condition.index,
        body_subgraph_index=body.index,
    )
    b.graph.outputs.append(outputs[3].index)


@pytest.mark.parametrize("steps", [1, 4, 25])
def test_a_loop_of_constant_length_is_unrolled(steps):
    b = Builder()
    cumulative_loop(b, steps)
    (new, names), runs = repaired(b.build()), [b.sample()]
    assert names == {"unroll"} and len(new.subgraphs) == 1
    assert len(new.main.operators) <= 2 * steps + 4  # No step copies the whole sequence.
    np.testing.assert_allclose(run_tflm(new.data, runs).outputs[0][0], runs[0][0].cumsum(0), 1e-5)


def test_a_subgraph_after_the_loops_keeps_working():
    b = Builder()
    cumulative_loop(b, 2)
    setup, handle = b.subgraph(), b.tensor((), "resource")
    setup.op("VAR_HANDLE", [], [inner := setup.tensor((), "resource")], shared_name="v")
    setup.op("ASSIGN_VARIABLE", [inner, setup.constant([7], "float32")], [])
    b.op("CALL_ONCE", [], [], init_subgraph_index=setup.index)
    b.op("VAR_HANDLE", [], [handle], shared_name="v")
    b.op("READ_VARIABLE", [handle], [b.output((1,))])
    (new, _), runs = repaired(b.build()), [b.sample()]
    for run in (run_tflm, run_litert):
        sums, seven = run(new.data, runs).outputs[0]
        assert seven.tolist() == [7] and np.array_equal(sums, runs[0][0].cumsum(0))


def test_a_loop_whose_length_depends_on_the_data_stays_a_blocker():
    b = Builder()
    cumulative_loop(b, 4, b.input((), "int32"))
    assert fix_model(b.build()).data is None


def best_index(b, output):
    b.op("ARG_MAX", [b.input((1, 5)), b.constant(1, "int64")], [output], output_type=4)


def test_an_index_that_is_cast_becomes_one_arg_max():
    b = Builder()
    best_index(b, index := b.tensor((1,), "int64"))
    b.op("CAST", [index], [b.output((1,), "int32", name="class")])
    (new, _), runs = repaired(b.build()), [b.sample()]
    assert names_of(new) == ["ARG_MAX"] and new.main.tensors[new.main.outputs[0]].name == "class"
    assert run_tflm(new.data, runs).outputs[0][0].tolist() == [runs[0][0].argmax()]


@pytest.mark.parametrize("factor", [2, 2**30])
def test_arithmetic_on_indices_is_narrowed_only_if_it_fits(factor):
    b = Builder()
    best_index(b, index := b.tensor((1,), "int64"))
    b.op("MUL", [index, b.constant([factor], "int64")], [product := b.tensor((1,), "int64")])
    b.op("CAST", [product], [b.output((1,))])
    fixed, scores = fix_model(b.build()), np.float32([[0, 0, 0, 1, 0]])
    assert fixed.report.passed == (factor == 2)
    if fixed.data:
        assert run_tflm(fixed.data, [[scores]]).outputs[0][0].tolist() == [6]


def test_int64_inputs_and_outputs_change_only_with_consent():
    b = Builder()
    best_index(b, b.output((1,), "int64", name="class"))
    words = b.constant(np.arange(40_000), "float32")
    b.op("GATHER", [words, b.input((2,), "int64", name="tokens")], [b.output((2,))], axis=0)
    assert fix_model(b.build()).data is None
    inputs = [np.float32([[0, 0, 1, 0, 0]]), np.int64([3, 1])]
    fixed = fix_model(b.build(), inexact=True, inputs=[inputs])
    assert [note.split(",")[0] for note in fixed.report.notes if "is now" in note] == [
        "'tokens' is now int32",
        "'class' is now int32",
    ]
    found = run_tflm(fixed.data, [[inputs[0], np.int32([3, 1])]]).outputs[0]
    assert [values.tolist() for values in found] == [[2], [3, 1]]


def test_repairs_keep_to_the_operators_that_the_firmware_registers():
    b = Builder()
    b.op("SLICE", [b.input((3, 5)), ints(b, [1, 2]), ints(b, [-1, 2])], [b.output((2, 2))])
    fixed, runs = fix_model(b.build(), operators=["STRIDED_SLICE"]), [b.sample()]
    assert names_of(load_model(fixed.data)) == ["STRIDED_SLICE"]
    assert np.array_equal(run_tflm(fixed.data, runs).outputs[0][0], runs[0][0][1:, 2:4])


def open_network(size):
    b = Builder()
    image = b.input((1, size, size, 3), name="image")
    result = convolution(b, image, (3, 3), 4, stride=2)
    for tensor in (image, result) if size == 1 else ():
        b.graph.tensors[tensor.index].shapeSignature = [-1, -1, -1, tensor.shape[3]]
    return b


@pytest.mark.parametrize("shape", ["1,9,9,3", "image=1x9x9x3"])
def test_an_open_input_gets_its_size(shape, tmp_path):
    (tmp_path / "open.tflite").write_bytes(open_network(1).build())
    new, twin = tmp_path / "new.tflite", open_network(9)
    done = microtwin("fix", tmp_path / "open.tflite", "-o", new, "--input-shape", shape, "--json")
    assert [repair["name"] for repair in done.json["repairs"]] == ["input-shape", "shapes"]
    runs = [twin.sample()]
    np.testing.assert_equal(*(run_tflm(m, runs).outputs for m in (new.read_bytes(), twin.build())))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({0: (1, 9, 9, 4)}, "does not match"),
        ({0: (9, 9, 3)}, "does not match"),
        ({0: (1, 0, 9, 3)}, "invalid shape"),
        ({"sound": (1, 9, 9, 3)}, "has no input 'sound'"),
    ],
)
def test_a_wrong_input_shape_is_refused(shapes, message):
    with pytest.raises(UsageError, match=message):
        fix_model(open_network(1).build(), input_shapes=shapes)


@needs_shared
@pytest.mark.parametrize(
    "name", ["composite", "torch_indices", "fixed_size_advice", "deconv_unrepaired"]
)
def test_the_reported_models(name):
    model = load_model(SHARED / "open_faults" / f"{name}.tflite")
    tensor = model.main.tensors[model.main.inputs[0]]
    runs = [[(np.random.default_rng(0).normal(0, 30, tensor.shape) % 100).astype(tensor.dtype)]]
    peer = run_tflm if tensor.type == "int8" else run_litert
    expected = (
        Interpreter(model).run(*runs[0])
        if name == "composite"
        else peer(model.data, runs).outputs[0]
    )
    found = run_tflm(repaired(model, device="nrf52840")[0].data, runs).outputs[0]
    np.testing.assert_allclose(found, expected, 1e-5)
