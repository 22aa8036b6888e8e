import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.tools.diff import diff_models
from microtwin.tools.inputs import dequantize
from support import faults
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8, TEST_SET
from support.networks import chain, lstm_network, with_negated_weights
from support.shared import SHARED, needs_shared


@pytest.mark.parametrize(
    ("model", "operator"), [(INT8.read_bytes(), 2), (lstm_network(), 1)], ids=["cnn", "lstm"]
)
def test_one_changed_layer_owns_the_error_and_later_ones_inherit_it(model, operator):
    report = diff_models(
        model, with_negated_weights(model, operator), random_runs(Interpreter(model), 4)
    )
    assert report.first_difference.operator == report.worst_layer.operator == operator
    assert [layer.operator for layer in report.layers if layer.own.differing] == [operator]
    inheriting = [layer.operator for layer in report.layers if layer.inherited.differing]
    assert inheriting[0] == operator + 1


def test_float_against_quantised():
    result = microtwin("diff", FLOAT, INT8, TEST_SET, "--json")
    layers = result.json["layers"]
    assert (result.status, [layer["operator"] for layer in layers]) == (1, [None, *range(7)])
    real, quantized = Interpreter(FLOAT), Interpreter(INT8)
    x = np.load(TEST_SET)["x"].reshape(-1, *real.inputs[0].shape)
    expected = real.run_batch(x)[0].astype(float)
    stored = quantized.run_batch((np.rint(x * 255) - 128).astype(np.int8))[0]
    error = dequantize(stored, quantized.outputs[0]) - expected
    snr = 10 * np.log10(np.square(expected).sum() / np.square(error).sum())
    assert layers[-1]["total"]["snr_db"] == pytest.approx(snr, abs=0.01)
    statuses = [
        microtwin("diff", FLOAT, INT8, TEST_SET, "--min-snr", snr + d).status for d in (-1, 1)
    ]
    assert statuses == [0, 1]


def test_one_model_under_two_settings():
    assert microtwin("diff", INT8, "--target", "fallback", "--other-target", "native").status == 0
    result = microtwin("diff", INT8, TEST_SET, "--other-arithmetic", "single-rounding")
    assert (result.status, "First difference: operator 0" in result.out) == (1, True)


def test_what_cannot_be_compared(tmp_path):
    (tmp_path / "other.tflite").write_bytes(chain("ab"))
    assert "take different tensors" in microtwin("diff", INT8, tmp_path / "other.tflite").err
    assert "nothing to compare" in microtwin("diff", INT8).err


def network(scales=None, float_ports=False):
    """x + 0.001 * tanh(x), of which the second term hardly counts. `scales` make it int8."""
    b = Builder()

    def tensor(make, name):
        return make((1, 64), *(("int8", scales[name]) if scales else ()), name=name)

    data = tensor(b.tensor if float_ports else b.input, "x")
    if float_ports:
        b.op("QUANTIZE", [b.input((1, 64))], [data])
    small, squashed = tensor(b.tensor, "small"), tensor(b.tensor, "tanh")
    factor = b.constant([100], "int8", 1e-5) if scales else b.constant([0.001], "float32")
    b.op("TANH", [data], [squashed])
    b.op("MUL", [squashed, factor], [small], fused_activation_function=0)
    total = tensor(b.tensor if float_ports else b.output, "sum")
    b.op("ADD", [data, small], [total], fused_activation_function=0)
    if float_ports:
        b.op("DEQUANTIZE", [total], [b.output((1, 64))])
    return b.build()


SCALES = {"x": 1 / 127, "tanh": 1 / 128, "small": 1e-5, "sum": 1 / 126}
RUNS = np.random.default_rng(0).uniform(-1, 1, (20, 1, 64)).astype(np.float32)


def test_a_large_error_in_a_small_term_is_not_blamed():
    report = diff_models(network(), network(SCALES | {"small": 1e-3, "sum": 0.05}), RUNS)
    assert min(report.layers, key=lambda layer: layer.own.snr_db).opcode == "MUL"
    assert report.worst_layer.opcode == "ADD"
    # The last layer's own error reaches the output as it is.
    assert report.worst_layer.effect.snr_db == pytest.approx(
        report.worst_layer.own.snr_db, abs=0.01
    )


@pytest.mark.parametrize("float_ports", [False, True])
def test_a_clipped_input_is_blamed_and_not_its_reader(float_ports):
    report = diff_models(network(), network(SCALES | {"x": 0.25 / 127}, float_ports), RUNS)
    worst = report.worst_layer
    assert worst.operator is None and worst.clipped.holds[1] == pytest.approx(0.25)
    assert worst.clipped.count == pytest.approx((np.abs(RUNS) > 0.253).sum(), abs=8)
    assert all(layer.own.snr_db > 35 for layer in report.layers[1:])


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("float_ports", [False, True])
def test_a_saturated_activation_is_blamed_whichever_model_comes_first(swapped, float_ports):
    models = [network(), network(SCALES | {"sum": 0.002}, float_ports)][:: -1 if swapped else 1]
    report = diff_models(*models, (), random=20)
    assert report.worst_layer.opcode == "ADD" and report.worst_layer.clipped


def test_nothing_after_unmatched_layers_is_blamed():
    def ending_in_tanh(*operators):
        b = Builder()
        latest = b.input((1, 64))
        for operator in operators:
            b.op(operator, [latest], [latest := b.tensor((1, 64), name=operator)])
        b.op("TANH", [latest], [b.output((1, 64))])
        return b.build()

    report = diff_models(ending_in_tanh("SIN"), ending_in_tanh("NEG", "COS"), RUNS)
    assert report.unmatched == (1, 2) and report.layers[-1].follows_unmatched
    assert not report.same and report.worst_layer is None


def test_feeds_carry_an_error_but_not_the_blame():
    def accumulator(step):
        b = Builder()
        data, state, scaled = b.input((1, 4)), b.input((1, 4)), b.tensor((1, 4))
        b.op("MUL", [data, b.constant([step], "float32")], [scaled], fused_activation_function=0)
        b.op("ADD", [scaled, state], [b.output((1, 4))], fused_activation_function=0)
        return b.build()

    ones = np.ones((10, 1, 4), np.float32)
    report = diff_models(accumulator(1), accumulator(1.5), ones, feeds=["output_0=input_1"])
    assert report.layers[-1].total.largest == report.worst_layer.effect.largest == 5
    assert [layer.opcode for layer in report.layers if layer.own.differing] == ["MUL"]
    assert report.first_difference.opcode == "MUL"


def test_it_says_whose_numbers_these_are(tmp_path):
    (stale := tmp_path / "stale.tflite").write_bytes(faults.stale_dilated())
    result = microtwin("diff", stale, stale, "--json")
    assert result.json["on_device"]["outcome"] == "differs" and "not the device's" in result.err
    for arithmetic, outcome in ("tflm-2026-08", "same"), ("single-rounding", "may-differ"):
        settings = "--device", "cortex-m4", "--other-arithmetic", arithmetic
        assert microtwin("diff", INT8, *settings, "--json").json["on_device"]["outcome"] == outcome


@needs_shared
@pytest.mark.parametrize(
    ("first", "second", "data", "worst", "words"),
    [
        ("transformer_batch1_float", "transformer_batch1_int8", "sequences", ..., "397 of 397"),
        ("lstm_batch1_float", "lstm_unrolled_batch1_int8", "sequences", None, "unmatched layers"),
        ("cnn_float", "cnn_badly_calibrated_int8", "pictures", "input", "Clipped: "),
    ],
)
def test_keras_pairs(first, second, data, worst, words):
    paths = [SHARED / "keras" / f"{name}.tflite" for name in (first, second)]
    text = microtwin("diff", *paths, SHARED / "keras" / f"{data}.npz").out
    assert words in text
    blamed = diff_models(
        *paths, np.load(SHARED / "keras" / f"{data}.npz")["x"][:40, None]
    ).worst_layer
    if worst is ...:
        assert blamed.opcode != "MEAN" and blamed.effect.snr_db > 40
    else:
        assert (blamed and (blamed.opcode or "input")) == worst
