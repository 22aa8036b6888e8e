"""TFLM's and ONE's own test models, with their expected outputs."""

import numpy as np
import pytest
from circle_schema.v0_10.circle.Model import ModelT

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError, load_model
from support.builder import Builder
from support.compare import CONFIGURATIONS, assert_all_equal, assert_equal, random_runs
from support.peers import run_litert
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
FLOAT64_SCALES = {"sub0": {(0, 0, 8, 21): -20182, (0, 0, 10, 6): 16970}}
"""TFLM 90b983c2 misses these of its own goldens, which its test allows to be 1 off. They are what
it gave on an emulated Cortex-M4. The pinned wheel's arithmetic gives the golden."""
ONE_STEP_OFF = {
    "onert_micro/om_squared_difference__squared_difference_int8": "onert-micro truncates",
    "onert_micro/om_squared_difference__squared_difference_int8_with_broadcasting": "likewise",
    "tico/quant_cnn_uint8": "the expectation is PyTorch's fake-quantised float result",
    "tico/quant_mlp_int16": "likewise",
}
FOLLOWS_LITERT = {
    "onert_micro/om_fully_connected__s16_fully_connected": "onert-micro reads int16 as int8",
}


def pooled(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2)).max((-2, -1))


# The invalid models that break only onert-micro's own limits, with what they must compute.
# Their shapes differ by axes of length 1, they lack scales, or they have a type that it lacks.
RUNNABLE = {
    "om_abs__neg_abs_input_output_shape_mismatch": np.abs,
    "om_add__neg_add_no_quant_params": np.add,
    "om_arg_max__neg_arg_max_axis_output_type_mismatch": np.argmax,
    "om_arg_min__neg_arg_min_axis_output_type_mismatch": np.argmin,
    "om_cast__neg_input_output_shape_mismatch_cast_kernel": lambda x: x.astype(np.int32),
    "om_floor__neg_invalid_input_output_shape_floor_kernel": np.floor,
    "om_fully_connected__neg_fully_connected_no_zero_points": None,
    "om_gather__neg_gather_scale_mismatch": lambda x: x[:, :, 1:3],
    "om_maxpool2d__neg_no_quant_params_maxpool2d_kernel": pooled,
    "om_mul__unsupported_type": np.multiply,
    "om_neg__neg_invalid_input_shape_neg_kernel": np.negative,
    "om_reshape__neg_reshape_kernel": lambda x, *_: x,
    "om_sub__neg_no_quant_params_sub_kernel": np.subtract,
    "luci_dequantize__neg_invalid_input_output_shape_mismatch_dequantize_kernel": (
        lambda x: x * np.float32(1.31)
    ),
}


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
    if name in FLOAT64_SCALES:
        assert_equal(Interpreter(model).run(*inputs)[0], expected)
        for index, value in FLOAT64_SCALES[name].items():
            assert expected[index] != value
            expected[index] = value
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(model, arithmetic="tflm-2026-08", **configuration)
        assert_equal(interpreter.run(*inputs)[0], expected, str(configuration))


def circle_path(name):
    return SHARED / "circle" / f"{name}.circle"


def stored(name, prefix):
    with np.load(circle_path(name).with_suffix(".npz")) as arrays:
        count = sum(key.startswith(prefix) for key in arrays)
        return [arrays[f"{prefix}_{position}"] for position in range(count)]


def litert_outputs(name, inputs):
    """These files use nothing of Circle's own, so a new identifier makes them TFLite."""
    model = ModelT.InitFromPackedBuf(circle_path(name).read_bytes())
    b = Builder()
    b.model, model.version = model, 3
    for tensor in model.subgraphs[0].tensors:
        found = tensor.quantization
        if found and found.scale is not None and not np.any(found.zeroPoint):
            found.zeroPoint = [0] * len(found.scale)
    return run_litert(b.build(), [inputs]).outputs[0]


@pytest.mark.parametrize("name", VALID)
def test_circle_case(name):
    inputs, expected = stored(name, "input"), stored(name, "output")
    if name in FOLLOWS_LITERT:
        expected = litert_outputs(name, inputs)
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
    if (case := name.rpartition("/")[2]) not in RUNNABLE:
        with pytest.raises(ModelError, match=r"(?s)\.circle: .*(operator|tensor) \d"):
            Interpreter(circle_path(name)).prepare()
        return
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(circle_path(name), **configuration)
        (inputs,) = random_runs(interpreter, 1)
        formula = RUNNABLE[case] or (lambda *x: litert_outputs(name, x)[0])
        assert_equal(interpreter.run(*inputs)[0], formula(*inputs))
