"""Compiled models on emulated cores, over TFLM with CMSIS-NN on the same emulators.

Every run is checked to be exact. To tune, select runs and see their layers, as in
`pytest bench/test_compiled_speed.py -k "layers and m55 and kws" -s`.
"""

from functools import cache
from statistics import geometric_mean

import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import load_model
from support.bare_metal import BOARDS, measure, needs_emulators
from support.compare import random_runs
from support.compiled import compiled
from support.shared import model_path, needs_shared, shared_json

pytestmark = [needs_shared, needs_emulators]

INSTRUCTIONS = {
    path.removeprefix("models/").removesuffix(".tflite"): builds
    for path, builds in shared_json("cortex_m/instructions.json").items()
}
FIRMWARE = shared_json("cortex_m/firmware.json")
LOADS = {
    "ad01_int8": 0.128e6,
    "kws_ref_model": 1.67e6,
    "pretrainedResnet_quant": 7.51e6,
    "vww_96_int8": 5.25e6,
}
"""The registers that TFLM loads on the M4."""


def has_int8_convolution(name):
    graph = load_model(model_path(name)).main
    return any(
        operator.name in ("CONV_2D", "DEPTHWISE_CONV_2D")
        and graph.tensors[operator.inputs[0]].type == "int8"
        for operator in graph.operators
    )


SIX = *LOADS, "person_detect", "mcunet_vww"
CONVOLUTIONAL = tuple(filter(has_int8_convolution, INSTRUCTIONS))
FLOATS = "ad01_fp32", "pretrainedResnet", "vww_96_float"
OTHERS = "speech_enhance_16x8", "trained_lstm_int8", "dtln_noise_suppression"
INTEGER = tuple(dict.fromkeys((*SIX, *CONVOLUTIONAL, *OTHERS)))
GROUPS = {"six": SIX, "convolutional": CONVOLUTIONAL, "floats": FLOATS, "four": tuple(LOADS)}

# The core, the cost, the models, and the limits of the geometric mean and of the worst model.
TARGETS = [
    ("m4", "instructions", "six", 0.42, 0.60),
    ("m4", "instructions", "convolutional", 0.50, 0.9),
    ("m4", "instructions", "floats", 0.5, None),
    ("m4", "loads", "four", 0.65, None),
    ("m55", "instructions", "six", 0.45, None),
    ("m55", "instructions", "convolutional", 0.55, None),
    ("m0", "instructions", "six", 0.62, None),
    ("m0", "instructions", "convolutional", 0.70, None),
    ("m4", "flash", "six", 0.67, None),
    ("m4", "flash", "convolutional", 0.72, 1),
]
RUNS = [
    *((core, name) for core in ("m4", "m55", "m0") for name in INTEGER),
    *(("m4", name) for name in FLOATS),
    *(("rv32", name) for name in SIX),
]


@cache
def program(core, name, drop_channels):
    return compiled(model_path(name), BOARDS[core].target, drop_channels=drop_channels)


@cache
def measured(core, name, drop_channels=False):
    ours = program(core, name, drop_channels)
    if drop_channels and ours.files() == program(core, name, False).files():
        return measured(core, name)
    reference = Interpreter(model_path(name), target="fallback")
    loads = core == "m4" and name in LOADS
    return measure(ours, reference, random_runs(reference, 1), core, loads=loads)


def baseline(core, name, cost):
    """None where TFLM was not measured."""
    if cost == "instructions":
        return INSTRUCTIONS[name].get(f"{core}-cmsis", {}).get("total")
    if cost == "loads":
        return LOADS.get(name)
    code = FIRMWARE["builds"].get(f"cortex-{core}-cmsis-nn", {}).get("models", {}).get(name)
    return code and FIRMWARE["models"][name]["file"] + code.get("flash_int8", code["flash"])


def ratio(core, name, cost, drop_channels=False):
    theirs = baseline(core, name, cost)
    return theirs and getattr(measured(core, name, drop_channels), cost) / theirs


def shown(value):
    return f"{value:.3f}" if value else ""


@pytest.fixture(scope="module")
def tables(report):
    found = {"runs": [], "targets": []}
    yield found
    headers = "Core", "Model", "Instructions", "Over TFLM", "Flash", "Over TFLM", "Code", "Stack"
    report("compile: each model, with all its channels", headers, found["runs"])
    headers = "Core", "Cost", "Models", "Target", "Mean", "Worst", "Mean, channels dropped"
    report("compile: geometric means over TFLM with CMSIS-NN", headers, found["targets"])


@pytest.mark.parametrize(("core", "name"), RUNS)
def test_layers(core, name, tables):
    found, layers = measured(core, name), program(core, name, False).layers
    theirs = INSTRUCTIONS[name].get(f"{core}-cmsis", {}).get("per_operator")
    for layer, count in zip(layers, found.by_layer, strict=True):
        index = layer.node.operator.index
        kernels = " ".join(dict.fromkeys(call.function for call in layer.calls))
        share = shown(theirs and index < len(theirs) and count / theirs[index])
        print(f"{index:3} {layer.output.tensor.describe():26} {count:11,} {share:7} {kernels}")
    costs = (
        text
        for cost in ("instructions", "flash")
        for text in (f"{getattr(found, cost):,}", shown(ratio(core, name, cost)))
    )
    tables["runs"].append((core, name, *costs, f"{found.code:,}", found.stack))
    assert (ratio(core, name, "instructions") or 0) < 1


@pytest.mark.parametrize(("core", "cost", "group", "mean_limit", "worst_limit"), TARGETS)
def test_ratios(core, cost, group, mean_limit, worst_limit, tables):
    names = [name for name in GROUPS[group] if baseline(core, name, cost)]
    whole, dropped = ([ratio(core, name, cost, drop) for name in names] for drop in (False, True))
    figures = map(shown, (geometric_mean(whole), max(whole), geometric_mean(dropped)))
    tables["targets"].append((core, cost, f"{group} ({len(names)})", mean_limit, *figures))
    assert geometric_mean(whole) <= mean_limit
    assert max(whole) <= (worst_limit or float("inf"))


@pytest.mark.parametrize("core", ["m4", "m55", "m0"])
@pytest.mark.parametrize(("group", "limit"), [("six", 320), ("convolutional", 512)])
def test_stack(core, group, limit, tables):
    worst = max(measured(core, name).stack for name in GROUPS[group])
    tables["targets"].append((core, "stack, bytes", group, limit, "", worst, ""))
    assert worst <= limit
