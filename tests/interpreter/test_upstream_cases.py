"""TFLM's and ONE's own test models, with their expected outputs."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError, load_model
from support.compare import CONFIGURATIONS, assert_all_equal, assert_equal, random_runs
from support.shared import SHARED, needs_shared, shared_json

pytestmark = needs_shared

LAYERS = sorted(path.stem for path in SHARED.glob("layers/*.tflite"))
CIRCLE = [
    f"{folder}/{name}"
    for folder in ("onert_micro", "public", "tico")
    for name in shared_json(f"circle/{folder}/index.json").get("models", ())
]
INVALID = [name for name in CIRCLE if "/invalid/" in name]
LOADER_ONLY = "public/vscode_while_000"
VALID = [name for name in CIRCLE if name not in (*INVALID, LOADER_ONLY)]

# Every case whose expected output we do not give, and why. Each is checked another way below.
ONE_STEP_OFF = {
    "onert_micro/om_squared_difference__squared_difference_int8": "onert-micro truncates",
    "onert_micro/om_squared_difference__squared_difference_int8_with_broadcasting": "likewise",
    "tico/quant_mlp_int16": "the expectation is PyTorch's fake-quantised float result",
}
FOLLOWS_LITERT = {
    "onert_micro/om_fully_connected__s16_fully_connected": "onert-micro reads int16 as int8",
    "onert_micro/om_fully_connected__fully_connected_float_weights_quantized_int8": (
        "onert-micro does not quantise a hybrid layer's input"
    ),
}

# The invalid models that break only onert-micro's own limits, with what they must compute.
RUNNABLE = {}


def test_the_collections_are_complete():
    assert (len(LAYERS), len(VALID), len(INVALID)) == (66, 193, 147)


def read_csv(pattern, tensor):
    (path,) = (SHARED / "layers").glob(pattern)
    return np.loadtxt(path, tensor.dtype, delimiter=",").reshape(tensor.shape)


@pytest.mark.parametrize("name", LAYERS)
def test_tflm_layer(name):
    model = load_model(SHARED / "layers" / f"{name}.tflite")
    probe = Interpreter(model)
    inputs = [read_csv(f"{name}_input{i}_*.csv", tensor) for i, tensor in enumerate(probe.inputs)]
    expected = read_csv(f"{name}_golden_*.csv", probe.outputs[0])
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(model, arithmetic="tflm-2026-08", **configuration)
        assert_equal(interpreter.run(*inputs)[0], expected, str(configuration))


def circle_path(name):
    return SHARED / "circle" / f"{name}.circle"


def stored(name, prefix):
    with np.load(circle_path(name).with_suffix(".npz")) as arrays:
        count = sum(key.startswith(prefix) for key in arrays)
        return [arrays[f"{prefix}_{position}"] for position in range(count)]


@pytest.mark.parametrize("name", VALID)
def test_circle_case(name):
    inputs, expected = stored(name, "input"), stored(name, "output")
    for configuration in CONFIGURATIONS:
        outputs = Interpreter(circle_path(name), **configuration).run(*inputs)
        if name in ONE_STEP_OFF:
            assert np.abs(outputs[0].astype(int) - expected[0]).max() == 1
        else:
            assert_all_equal(outputs, expected, str(configuration))


def test_the_model_without_outputs_loads_and_names_its_custom_operator():
    with pytest.raises(ModelError, match="BatchMatMulV2"):
        Interpreter(load_model(circle_path(LOADER_ONLY))).prepare()


@pytest.mark.parametrize("name", INVALID)
def test_invalid_circle_model(name):
    if name not in RUNNABLE:
        with pytest.raises(ModelError, match=r"\.circle: .*(operator|tensor) \d"):
            Interpreter(circle_path(name)).prepare()
        return
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(circle_path(name), **configuration)
        (inputs,) = random_runs(interpreter, 1)
        assert_equal(interpreter.run(*inputs)[0], RUNNABLE[name](interpreter, *inputs))
