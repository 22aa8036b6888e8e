import pytest

from microtwin.devices.arena import measure_arena
from microtwin.tools.check import check_model
from support.builder import Builder
from support.cli import microtwin
from support.digits import INT8
from support.generated import all_cases
from support.shared import MODELS, ROOT, TFLM_MODELS, model_path, needs_shared

CAUSES = {
    "cnn_hybrid": {"hybrid"},
    "detection_postprocess_uint8": {"uint8", "shape"},
    "fomo_efficientnet": {"operator"},
    "kws_ref_model_float32": {"hybrid"},
    "cheby_kan": {"types", "shape"},
    "lstm_unrolled_int8": {"shape"},
    "mdrnn_flex": {"flex", "types"},
    "mobilenet_v1_uint8": {"uint8"},
    "nano_u_float16": {"float16"},
    "person_detect_vela": {"npu"},
}


@needs_shared
@pytest.mark.parametrize("name", MODELS)
def test_real_models(name):
    result = microtwin("check", model_path(name), "--json")
    assert result.status == (name not in TFLM_MODELS)
    assert {blocker["cause"] for blocker in result.json["blockers"]} == CAUSES.get(name, set())
    assert all(blocker["fix"] for blocker in result.json["blockers"])


@needs_shared
@pytest.mark.parametrize(
    ("name", "operator"),
    [("nanodet", "TRANSPOSE"), ("dtln_noise_suppression", "UNIDIRECTIONAL_SEQUENCE_LSTM")],
)
def test_cmsis_nn_findings(name, operator):
    reference, cmsis = (
        check_model(model_path(name), d) for d in ("cortex-m4", "cortex-m4-cmsis-nn")
    )
    assert not reference.warnings
    assert cmsis.passed == (operator != "TRANSPOSE")  # That output is never written.
    assert {found.location.opcode for found in cmsis.blockers + cmsis.warnings} == {operator}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("conv-int16_int8_int32-0", "grouped"),
        ("conv-int16_int8_--0", "no bias"),
        ("dense-int16_int8_int32-0", "as int64"),
        ("depthwise-int8_int4_int32-3", "int4"),
        ("matmul-int8-0", "at most rank 4"),
        ("pad-PAD-int8-1", "last four axes"),
        ("svdf-int8_int8_int8-1", "wraps"),
        ("transposed-int8_int8_int32-0", "int8 TRANSPOSE_CONV"),
        ("transposed-int16_int8_int64-3", "fused activation"),
    ],
)
def test_cases_that_went_wrong_under_real_cmsis_nn(case, words):
    (model,) = (known.build()[0] for known in all_cases() if known.id == case)
    reference, cmsis = check_model(model), check_model(model, "cortex-m4-cmsis-nn")
    assert reference.passed and all(warning.reproduced for warning in reference.warnings)
    own = [finding for finding in cmsis.blockers + cmsis.warnings if finding.cause == "device"]
    assert any(words in finding.message for finding in own)


def test_every_blocker_is_listed_at_once(tmp_path):
    b = Builder()
    data, tiled, flexed = b.input((2,)), b.tensor((4,)), b.tensor((4,))
    b.op("TILE", [data, b.constant([2], "int32")], [tiled])
    b.custom("FlexErf", [tiled], [flexed])
    b.custom("Mine", [flexed], [b.output((4,))])
    report = check_model(b.build(), ram=100, flash="0.1K")
    found = [(blocker.cause, blocker.location.operator) for blocker in report.blockers]
    assert found == [("operator", 0), ("flex", 1), ("custom", 2), ("ram", None), ("flash", None)]


def test_a_narrow_bias_is_a_blocker():
    b = Builder()
    inputs = [b.input((1, 2, 2, 2), "int16", 0.1), b.random_constant((1, 1, 1, 2), "int8", 0.1)]
    inputs.append(b.random_constant((2,), "int32", 0.01))
    options = {"stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
    b.op("DEPTHWISE_CONV_2D", inputs, [b.output((1, 2, 2, 2), "int16", 1.0)], **options)
    report = check_model(b.build())
    assert not report.passed and "reads it as int64" in report.blockers[0].message


def test_budgets_hold_to_the_byte():
    ram, flash = measure_arena(INT8).minimum, INT8.stat().st_size + check_model(INT8).firmware.code
    budgets = (ram, flash), (ram - 1, flash), (ram, flash - 1), ("256K", "1M"), ("lots", "1M")
    statuses = [microtwin("check", INT8, "--ram", r, "--flash", f).status for r, f in budgets]
    assert statuses == [0, 1, 1, 0, 2]


def test_no_fit_is_claimed_for_an_unmodelled_library(tmp_path):
    profile = tmp_path / "esp32.toml"
    profile.write_text('extends = "cortex-m4"\nkernels = "esp-nn"\n')
    result = microtwin("check", INT8, "--device", profile, "--ram", "1M")
    assert (result.status, "esp-nn is not modelled" in result.out) == (1, True)
    assert microtwin("check", INT8, "--device", "esp8266").status == 2


def test_a_registered_custom_operator_is_only_a_warning():
    folder = ROOT / "examples" / "extending"
    model, plugin = folder / "moving_average.tflite", folder / "moving_average.py"
    assert microtwin("check", model).status == 1
    result = microtwin("check", model, "--plugin", plugin)
    assert (result.status, "AddCustom" in result.out) == (0, True)
