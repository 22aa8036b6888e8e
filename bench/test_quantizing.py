"""`quantize` on real samples, beside plain min/max and the converter's own int8 file."""

from statistics import fmean

import numpy as np

from measuring import seconds
from microtwin import Interpreter, dequantize, quantize, quantize_model
from microtwin.interpreter import Graph
from microtwin.passes.quantizing import Recipe, Statistics, prepare_float_graph, quantize_graph
from microtwin.schema import load_model, write_model
from support.shared import SHARED, needs_shared

pytestmark = needs_shared

SAMPLES = 100
MODELS = {
    "KWS": ("models/kws_ref_model_float32", "models/kws_ref_model", "calibration/kws"),
    "ResNet": ("models/pretrainedResnet", "models/pretrainedResnet_quant", "calibration/cifar10"),
    "VWW": ("models/vww_96_float", "models/vww_96_int8", "calibration/coco96_*"),
    "Anomaly": ("models/ad01_fp32", "models/ad01_int8", "calibration/toycar"),
    "CNN": ("keras/cnn_float", None, "keras/pictures"),
    "TCN": ("keras/tcn_float", "keras/tcn_int8", "keras/sequences"),
    "Transformer": (
        "keras/transformer_batch1_float",
        "keras/transformer_batch1_int8",
        "keras/sequences",
    ),
    "LSTM": ("keras/lstm_batch1_float", "keras/lstm_unrolled_batch1_int8", "keras/sequences"),
}
"""The float model, the converter's int8 twin, and the samples."""


def real_outputs(model, samples):
    interpreter = Interpreter(model)
    (source,), (result,) = interpreter.inputs, interpreter.outputs
    return np.array([dequantize(interpreter.run(quantize(x, source))[0], result) for x in samples])


def compare(name, draw):
    """Return the dB of the converter's file, of min/max and of `quantize`, and its seconds."""
    original, twin, pattern = (part and SHARED / part for part in MODELS[name])
    model = load_model(f"{original}.tflite")
    stacks = [np.load(path)["x"] for path in sorted(pattern.parent.glob(f"{pattern.name}.npz"))]
    samples = np.concatenate(stacks).reshape(-1, *model.main.tensors[model.main.inputs[0]].shape)
    # The anomaly detector's windows overlap, so it calibrates on one clip and is tried on the rest.
    pool = 196 if name == "Anomaly" else len(samples)
    chosen = np.random.default_rng(draw).choice(pool, SAMPLES, replace=False)
    given, others = (
        samples[chosen],
        np.delete(samples, chosen if pool == len(samples) else range(pool), 0),
    )
    results = []
    taken = seconds(lambda: results.append(quantize_model(model, given)))
    statistics = Statistics(prepare_float_graph(Graph(model))[0])
    for sample in given:
        statistics.add([sample])
    plain = write_model(quantize_graph(statistics, Recipe(is_tuned=False)).model)
    # The keyword spotter's file is hybrid, and would add rounding noise of its own.
    truth = real_outputs(statistics.graph.stored_model, others).astype(np.float64)

    def decibels(quantized):
        return 10 * np.log10(
            np.sum(truth**2) / np.sum((real_outputs(quantized, others) - truth) ** 2)
        )

    return (
        decibels(f"{twin}.tflite") if twin else np.nan,
        decibels(plain),
        decibels(results[0].data),
        taken,
    )


def test_quantize_beats_min_max_and_the_converter(report):
    found = {name: np.mean([compare(name, draw) for draw in range(3)], axis=0) for name in MODELS}
    rows = [(name, *(f"{x:.1f}" for x in figures)) for name, figures in found.items()]
    headers = ["Model", "Converter, dB", "Min/max, dB", "quantize, dB", "Seconds"]
    report(f"Output SNR on held-out samples, mean of three draws of {SAMPLES}", headers, rows)
    assert not [name for name, (twin, _, ours, _) in found.items() if ours < twin - 2]
    assert fmean(ours - plain for _, plain, ours, _ in found.values()) >= 2
    assert found["ResNet"][2] >= 26 and found["VWW"][2] >= 32
    assert max(figures[3] for figures in found.values()) < 5
