"""Each repair on small models: `check` then passes, and the wheel gives what was meant."""

import os

import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.interpreter import Interpreter
from microtwin.passes.repair.catalog import REPAIRS
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder, table
from support.peers import needs_tflm, run_litert, run_tflm
from support.repair_cases import CASES, NEW_S3, OLD_S3, sparse_weights
from support.small_layers import VALID, convolution, data, dense, ints, make_stale, weights_and_bias

pytestmark = needs_tflm
SEEDS = range(int(os.environ.get("MICROTWIN_SEEDS", "2")))


def assert_outputs(found, expected, steps=0):
    for ours, theirs in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            allowed = 1e-4 * np.abs(b).max() if a.dtype.kind == "f" else steps
            assert np.abs(a.astype(np.float64) - b).max() <= allowed


def repaired(model, device=None, **settings):
    """The new file and the names of the repairs, once `check` has nothing more to say."""
    fixed = fix_model(model, device, **settings)
    assert fixed.report.passed, fixed.report.remaining
    report = check_model(fixed.data, device)
    # A dated build always warns that its arena is an estimate.
    assert not report.blockers and len(report.warnings) == (not load_device(device).modelled)
    return fixed.data, {repair.name for repair in fixed.report.repairs}


def meant(model, runs):
    interpreter = Interpreter(model, target="fallback")
    return [interpreter.run(*inputs) for inputs in runs]


@pytest.mark.parametrize("name", CASES)
def test_an_exact_repair(name):
    case = CASES[name]
    for seed in SEEDS:
        b = Builder(seed)
        case.build(b)
        model, runs = b.build(b"CIR0" if "circle" in name else b"TFL3"), [b.sample(), b.sample()]
        new, names = repaired(model, case.device)
        assert case.repair in names
        tensors = [tensor.name for tensor in load_model(new).main.tensors]
        assert all(tensors) and len(set(tensors)) == len(tensors)
        assert_outputs(run_tflm(new, runs).outputs, meant(model, runs))


@pytest.mark.parametrize("device", [OLD_S3, NEW_S3, "esp32-p4"])
def test_random_layers_end_with_no_finding(device):
    """One cure leads into the next defect, and the first layer may overwrite the last's options."""
    seen = set()
    for seed in range(5 * len(SEEDS)):
        b = Builder(seed)
        latest = data(
            b, (b.choice(1, 1, 2), b.choice(1, 6, 9), b.integer(9, 14), b.choice(1, 3, 16))
        )
        for _ in range(2):
            depthwise, taps = b.choice(False, True), b.choice((1, 1), (3, 3), (1, 4), (2, 2))
            channels = latest.shape[3] * b.choice(1, 1, 4) if depthwise else b.choice(3, 16)
            kind = {"stride": b.integer(1, 3), "bias": b.choice(True, True, False)}
            latest = convolution(
                b, latest, taps, channels, depthwise=depthwise, output=False, **kind
            )
        dense(b, latest, 3, per_channel=b.choice(False, True))
        model, runs = b.build(), [b.sample()]
        new, names = repaired(model, device)
        assert_outputs(run_tflm(new, runs).outputs, meant(model, runs))
        seen |= names
    assert seen


def test_a_spare_tensor_comes_last_and_survives_stripping():
    spared = 0
    for more_inputs in range(4):
        b = Builder()
        for _ in range(more_inputs):
            b.input((1,))
        dense(b, data(b, (1, 16)), 4)
        b.op("NEG", [b.input((1,))], [b.output((1,))])
        b.op("ADD", [b.input((1,))] * 2, [b.output((1,))], fused_activation_function=1)
        new, names = repaired(b.build(), OLD_S3)
        spared += "spare-tensor" in names
        stripped = optimize_model(new, strip=True, device=OLD_S3, time_limit=0).data
        assert not check_model(stripped, OLD_S3).warnings
    assert spared == 1


def test_upsampling_becomes_one_resize():
    b = Builder(1)
    CASES["upsampling"].build(b)
    operators = load_model(repaired(b.build())[0]).main.operators
    assert [op.name for op in operators] == ["RESIZE_NEAREST_NEIGHBOR"]


def test_weights_outside_the_flatbuffer():
    b = Builder()
    b.op("ADD", [b.input((2,)), b.constant([0.0, 0.0], "float32")], [b.output((2,))])
    b.model.buffers[1] = table("Buffer", offset=4096, size=8)
    new, names = repaired(b.build().ljust(4096, b"\0") + np.float32([1, 2]).tobytes())
    assert names == {"inside-bytes"}
    assert run_tflm(new, [[np.float32([10, 20])]]).outputs[0][0].tolist() == [11, 22]


@pytest.mark.parametrize("densify", [False, True])
def test_sparse_weights(densify):
    b = Builder()
    values = np.float32(b.rng.normal(size=(3, 8)) * np.repeat(b.rng.random((3, 4)) < 0.5, 2, 1))
    weights = sparse_weights(b, values, 2)
    if densify:
        b.op("DENSIFY", [weights], [weights := b.tensor((3, 8))])
    b.op(
        "FULLY_CONNECTED", [b.input((1, 8)), weights, None], [b.output((1, 3))], keep_num_dims=True
    )
    (new, names), runs = repaired(b.build()), [b.sample()]
    assert names == {"dense-weights"}
    assert_outputs(run_tflm(new, runs).outputs, [[runs[0][0] @ values.T]])


def rescaling_relu6(b):
    source = b.input((256,), "int8", 0.1, 3, values=np.arange(-128, 128))
    b.op("RELU6", [source], [b.output((256,), "int8", b.choice(6 / 255, 0.04), -128)])


def int32_sum_with_relu(b):
    operands = [b.input((40,), "int32"), b.random_constant((40,), "int32")]
    b.op("ADD", operands, [b.output((40,), "int32")], fused_activation_function=1)


@pytest.mark.parametrize(
    ("build", "name"), [(rescaling_relu6, "relu6"), (int32_sum_with_relu, "ignored-activation")]
)
def test_a_quirk_is_corrected_to_what_litert_gives(build, name):
    for seed in range(4):
        b = Builder(seed)
        build(b)
        model, runs = b.build(), [b.sample()]
        new, names = repaired(model)
        expected = run_litert(model, runs).outputs
        assert names == {name}
        assert_outputs(run_tflm(new, runs).outputs, expected)
        assert not np.array_equal(run_tflm(model, runs).outputs, expected)


def hybrid(b):
    weights = b.random_constant((4, 30), "int8", np.float32([0.01, 0.02, 0.03, 0.04]))
    operands = [b.input((2, 30)), weights, b.random_constant((4,))]
    b.op("FULLY_CONNECTED", operands, [b.output((2, 4))], keep_num_dims=True)


def legacy_uint8(b):
    kind = {"type": "uint8", "per_channel": False}
    source = b.input((1, 6, 6, 3), "uint8", 0.05, 120)
    first = convolution(b, source, (3, 3), 4, **kind)  # An output that is also read.
    dense(b, convolution(b, first, (3, 3), 4, depthwise=True, output=False, **kind), 5, **kind)


def exact_gelu(b):
    b.op("GELU", [b.input((200,))], [b.output((200,))], approximate=False)


def narrow_bias(b):
    convolution(b, data(b, (1, 5, 5, 4), "int16"), (3, 3), 4, depthwise=True, bias="int32")


def int16_exp(b):
    b.op("EXP", [b.input((50,), "int16", 1e-4, 0)], [b.output((50,), "int16", 1e-3, 0)])


def offset_weights(b):
    source = data(b, (2, 30))
    weights, bias, scale = weights_and_bias(b, source, (4, 30), per_channel=False)
    b.graph.tensors[weights.index].quantization.zeroPoint = [20]
    b.op(
        "FULLY_CONNECTED",
        [source, weights, bias],
        [b.output((2, 4), "int8", *scale)],
        keep_num_dims=True,
    )


INEXACT = {
    "hybrid": (hybrid, 0.02),
    "uint8": (legacy_uint8, 0.03),
    "gelu": (exact_gelu, 2e-4),
    "wide-bias": (narrow_bias, 1e-4),
    "float": (int16_exp, 1e-3),
    "symmetric-weights": (offset_weights, 0.03),
}


@pytest.mark.parametrize("name", INEXACT)
def test_an_inexact_repair_needs_consent_and_reports_its_error(name):
    build, share = INEXACT[name]
    b = Builder()
    build(b)
    model, runs = b.build(), [b.sample() for _ in range(4)]
    assert not fix_model(model).report.repairs
    fixed = fix_model(model, inexact=True, inputs=runs)
    assert [(r.name, r.fidelity) for r in fixed.report.repairs] == [(name, "inexact")]
    assert check_model(fixed.data).passed
    assert any("microtwin quantize" in note for note in fixed.report.notes) == (name == "hybrid")
    found, expected = run_tflm(fixed.data, runs).outputs, meant(model, runs)
    for position, error in enumerate(fixed.report.errors):
        a, b = (np.array([run[position] for run in side]) for side in (found, expected))
        largest = np.abs(a.astype(np.float64) - b).max()
        assert a.dtype == b.dtype and error.largest <= share * error.magnitude
        reported = error.largest if error.steps is None else error.steps
        assert largest == pytest.approx(reported, abs=1e-5 * error.magnitude)
    assert len(fixed.report.errors) == len(expected[0])


def test_a_hybrid_dilated_conv1d_becomes_one_float_convolution():
    b = Builder()
    source, spread, row = b.input((1, 16, 8)), b.tensor((2, 10, 8)), b.tensor((2, 1, 10, 8))
    convolved, flat, block = b.tensor((2, 1, 8, 4)), b.tensor((2, 8, 4)), ints(b, [2])
    steps, scales = b.rng.integers(-127, 128, (4, 1, 3, 8)), np.float32([1, 2, 3, 4]) / 100
    operands = [row, b.constant(steps, "int8", scales), b.constant(np.zeros(4), "float32")]
    b.op("SPACE_TO_BATCH_ND", [source, block, ints(b, [[4, 0]])], [spread])
    b.op("EXPAND_DIMS", [spread, ints(b, 1)], [row])
    b.op("CONV_2D", operands, [convolved], padding=VALID, stride_h=1, stride_w=1)
    b.op("RESHAPE", [convolved, ints(b, [-1, 8, 4])], [flat])
    b.op("BATCH_TO_SPACE_ND", [flat, block, ints(b, [[0, 0]])], [b.output((1, 16, 4))])
    make_stale(b, spread, row, convolved, flat)
    (new, names), runs = repaired(b.build(), inexact=True), [b.sample()]
    assert {"hybrid", "dilation"} <= names
    assert "SPACE_TO_BATCH_ND" not in [op.name for op in load_model(new).main.operators]
    padded, weights = np.pad(runs[0][0], [(0, 0), (4, 0), (0, 0)]), steps[:, 0].T * scales
    expected = sum(padded[:, 2 * k : 2 * k + 16] @ weights[:, k] for k in range(3))
    assert_outputs(run_tflm(new, runs).outputs, [[np.float32(expected)]])


def test_every_repair_is_tried_somewhere():
    elsewhere = {"inside-bytes", "dense-weights", "relu6", "ignored-activation", "spare-tensor"}
    elsewhere |= {"plan", "inline", "unroll", "int32", "strided-slice"}
    tried = {case.repair for case in CASES.values()} | set(INEXACT) | elsewhere
    assert {repair.name for repair in REPAIRS} <= tried
