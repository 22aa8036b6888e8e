"""`microtwin quantize`: the result is wholly integer, close to the original, and equal on TFLM."""

import numpy as np
import pytest

from microtwin import Interpreter, check_model, diff_models, quantize, quantize_model
from microtwin.passes.quantizing.converting import EQUALIZATION
from microtwin.passes.quantizing.weights import round_weights
from microtwin.schema import InputError, load_model
from support.builder import Builder
from support.cli import microtwin
from support.compare import assert_all_equal
from support.digits import FLOAT, INT8
from support.networks import lstm_network
from support.peers import needs_tflm, run_litert, run_tflm
from support.shared import SHARED, needs_shared
from support.small_layers import VALID, convolution, dense, ints

SHARED_MODELS = [
    *(f"keras/cnn_{kind}" for kind in ("float", "float16", "hybrid")),
    *(f"keras/{n}_float" for n in ("lstm_batch1", "lstm_unrolled", "tcn", "unet")),
    *("keras/transformer_batch1_float", "models/ad01_fp32", "models/cnn_hybrid"),
    *("models/hard_swish_float", "models/hello_world_float", "models/kws_ref_model_float32"),
    *("models/lstm_unrolled_float", "models/magic_wand", "models/mnist_resnet_float"),
    *("models/nano_u_float16", "models/pretrainedResnet", "models/trained_lstm"),
    "models/vww_96_float",
]


def samples_for(model, count=20):
    rng, tensors = np.random.default_rng(0), Interpreter(model).inputs
    return [[rng.uniform(0.1, 1, t.shape).astype(t.dtype) for t in tensors] for _ in range(count)]


def types_of(data):
    return {t.type for graph in load_model(data).subgraphs for t in graph.tensors if t.size}


def assert_sound(model, **options):
    """Return the result, once it is wholly integer, passes `check` and equals both runtimes."""
    samples = samples_for(model)
    result = quantize_model(model, samples, **options)
    assert not types_of(result.data) & {"float32", "float16"} and not result.report.still_float
    assert check_model(result.data).passed
    interpreter = Interpreter(result.data, target="fallback")
    runs = [list(map(quantize, sample, interpreter.inputs)) for sample in samples[:2]]
    for inputs, expected in zip(runs, run_tflm(result.data, runs).outputs, strict=True):
        assert_all_equal(interpreter.run(*inputs), expected)
    is_lstm = any("LSTM" in op.name for op in interpreter.model.main.operators)
    if not (is_lstm and options.get("activations") == "int16"):  # Only TFLM has that kernel.
        assert len(run_litert(result.data, runs).outputs) == len(runs)
    return result


@needs_shared
@needs_tflm
@pytest.mark.parametrize("name", SHARED_MODELS)
def test_a_real_model_comes_out_wholly_int8(name):
    assert_sound(SHARED / f"{name}.tflite")


def separable():
    """The first layer's channels differ a hundredfold in range."""
    b = Builder(3)
    x = convolution(b, b.input((1, 6, 6, 3)), (1, 1), 8, output=False)
    gains = np.geomspace(0.01, 1, 8, dtype=np.float32)

    def rescale(position, factors):
        tensor = b.graph.tensors[b.graph.operators[-1].inputs[position]]
        buffer = b.model.buffers[tensor.buffer]
        values = np.frombuffer(bytes(buffer.data), np.float32).reshape(tensor.shape) * factors
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)

    rescale(1, gains[:, None, None, None])
    rescale(2, gains)
    x = convolution(b, x, (3, 3), 8, depthwise=True, padding=VALID, output=False)
    rescale(1, 1 / gains)
    pooled = b.tensor((1, 1, 1, 8))
    window = {"filter_height": 4, "filter_width": 4, "stride_h": 1, "stride_w": 1}
    b.op("AVERAGE_POOL_2D", [x], [pooled], padding=VALID, **window)
    dense(b, pooled, 5)
    return b.build()


def unary(name, *constants):
    b = Builder()
    inputs = [b.input((1, 32)), *(b.constant(np.float32(c), "float32") for c in constants)]
    b.op(name, inputs, [b.output((1, 32))])
    return b.build()


def scores_beside_boxes():
    b = Builder()
    x, scores, boxes = b.input((1, 8)), b.tensor((1, 8)), b.tensor((1, 8))
    b.op("LOGISTIC", [x], [scores])
    b.op("MUL", [x, b.constant(np.float32(3), "float32")], [boxes])
    b.op("CONCATENATION", [scores, boxes], [b.output((1, 16))], axis=1)
    return b.build()


def partly_float():
    b = Builder()
    x, real, root = b.input((1, 32)), b.tensor((1, 32)), b.tensor((1, 32))
    stored = b.tensor((1, 32), "int8", 1 / 255, -128)
    b.op("QUANTIZE", [x], [stored])
    b.op("DEQUANTIZE", [stored], [real])
    b.op("SQUARE", [real], [root])
    b.op("RESHAPE", [root, ints(b, 4, 8)], [b.output((4, 8))])
    return b.build()


SMALL = {
    "separable": separable(),
    "lstm": lstm_network(),
    "fixed scale in a concatenation": scores_beside_boxes(),
    "partly float": partly_float(),
    **{name: unary(name) for name in ("SQRT", "NEG", "GELU", "SQUARE", "EXP", "TANH")},
    **{name: unary(name, 0.5) for name in ("DIV", "MAXIMUM")},
}


@needs_tflm
@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_stays_close(name):
    assert assert_sound(SMALL[name]).report.outputs[0].snr_db > 25


@needs_tflm
@pytest.mark.parametrize("model", [FLOAT, SMALL["separable"]], ids=["digits", "separable"])
def test_16x8_is_closer(model):
    wide, narrow = (assert_sound(model, activations=kind).report for kind in ("int16", "int8"))
    assert wide.inputs[0].type == "int16" and wide.outputs[0].snr_db > narrow.outputs[0].snr_db


@needs_tflm
def test_16x8_keeps_an_lstm_fused():
    """Its int8 weights, not its activations, bound the error of so short a sequence."""
    assert assert_sound(SMALL["lstm"], activations="int16").report.outputs[0].snr_db > 35


def test_16x8_leaves_a_prelu_with_computed_slopes_float():
    b = Builder()
    b.op("PRELU", [b.input((1, 32)), b.input((1, 32))], [b.output((1, 32))])
    result = quantize_model(b.build(), [], random=20, activations="int16")
    assert result.report.still_float and result.report.outputs[0].snr_db > 60
    assert check_model(result.data).passed


def test_diff_blames_no_layer_for_being_equalised():
    model = SMALL["separable"]
    result = quantize_model(model, samples_for(model))
    assert EQUALIZATION in load_model(result.data).metadata
    report = diff_models(model, result.data, samples_for(model, 4))
    assert len(report.layers) >= 4 and min(layer.own.snr_db for layer in report.layers) > 25


def test_gptq_cancels_error_where_inputs_are_correlated():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(500, 4)) @ rng.normal(size=(4, 32)) + rng.normal(0, 0.1, (500, 32))
    steps = rng.uniform(-100, 100, (1, 8, 32))
    plain, tuned = round_weights(steps), round_weights(steps, np.cov(inputs.T)[None])
    assert np.array_equal(tuned, np.rint(tuned))
    assert np.std(inputs @ (tuned - steps)[0].T) < 0.5 * np.std(inputs @ (plain - steps)[0].T)


def test_a_library_without_per_channel_dense_layers_gets_one_scale():
    def dense_scales(device):
        main = load_model(quantize_model(FLOAT, samples_for(FLOAT), device).data).main
        layers = [op for op in main.operators if op.name == "FULLY_CONNECTED"]
        return {len(main.tensors[op.inputs[1]].quantization.scales) for op in layers}

    assert dense_scales("arduino-nano-33-ble") == {1} and min(dense_scales("nrf52840")) > 1


def test_the_command_reports_scales_error_and_savings(tmp_path):
    np.savez(
        tmp_path / "data.npz", x=np.concatenate([s[0] for s in samples_for(FLOAT)]), y=[0] * 20
    )
    arguments = "quantize", FLOAT, tmp_path / "data.npz", "-o", tmp_path / "new.tflite"
    report = microtwin(*arguments, "--device", "nrf52840", "--json").json
    (source,), (result,) = Interpreter(tmp_path / "new.tflite").inputs, report["outputs"]
    assert (report["samples"], report["held_back"]) == (20, 4)
    assert report["inputs"][0]["scale"] == source.quantization.scale
    assert result["agreement"] == 1 and result["snr_db"] > 20 and report["worst_layer"]
    for figure in ("arena", "flash", "milliseconds"):
        assert report[f"{figure}_after"] < report[f"{figure}_before"]
    assert "same top class in 100%" in microtwin(*arguments, "--float-io").out
    floating = Interpreter(tmp_path / "new.tflite")
    assert {t.type for t in (*floating.inputs, *floating.outputs)} == {"float32"}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.random.default_rng(0).random((9, 1, 8, 8, 1), np.float32), "at least 10 samples"),
        (np.ones((12, 1, 8, 8, 1), np.float32), "are the same"),
        (np.full((12, 1, 8, 8, 1), np.nan, np.float32), "NaN"),
    ],
)
def test_useless_samples_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        quantize_model(FLOAT, samples)


def test_it_never_calibrates_on_random_data_unasked(tmp_path):
    result = microtwin("quantize", FLOAT, "-o", tmp_path / "new.tflite")
    assert result.status == 2 and "needs samples" in result.err and not [*tmp_path.iterdir()]
    result = microtwin("quantize", INT8, "--random", 20, "-o", tmp_path / "new.tflite")
    assert result.status == 2 and "nothing to quantise" in result.err
