"""Boards are judged by the library that they ship, and dated builds by their own day."""

import pytest

from microtwin import check_model, fix_model, predict_latency
from microtwin.devices import load_device
from microtwin.devices.arm_builds import all_releases
from microtwin.schema import Op, UsageError
from support.arena_cases import CASES
from support.builder import Builder
from support.cli import microtwin
from support.digits import INT8
from support.rank_cases import RANK_CASES
from support.shared import SHARED, model_path, needs_shared


def blockers(name, device):
    report = check_model(SHARED / "open_faults" / f"{name}.tflite", device)
    return {finding.defect for finding in report.blockers}


@needs_shared
@pytest.mark.parametrize(
    ("name", "device", "defect"),
    [
        ("board_library", "arduino-nano-33-ble", "dense-per-channel"),
        ("board_library", "nrf52840@arduino", "dense-per-channel"),
        ("board_library", "nrf52840", None),
        ("deconv_relu", "nrf52840@2023-01-13", "transposed-activation"),
        ("deconv_relu", "raspberry-pi-pico", "transposed-activation"),
        ("deconv_relu", "nrf52840@reference", None),
        ("deconv_4x4", "nrf52840@2023-01-13", None),
        ("deconv_4x4", "raspberry-pi-pico", "transposed-shape"),
        ("resize_half_pixel", "raspberry-pi-pico", "nearest-half-pixel"),
        ("resize_half_pixel", "rp2040", None),
        ("older_cmsis", "nrf52840@2025-03-19", None),
        ("older_cmsis", "nrf52840@2025-03-20", "pad-rank"),
        ("older_cmsis", "nrf52840@2026-01-01", "pad-rank"),
        ("older_cmsis", "nrf52840@2026-05-27", None),
        ("minmax_rank5", "nrf52840", "minmax-rank"),
        ("minmax_rank5", "nrf52840@reference", None),
    ],
)
def test_a_verdict(name, device, defect):
    assert blockers(name, device) == ({defect} if defect else set())
    if defect:
        assert fix_model(SHARED / "open_faults" / f"{name}.tflite", device).report.passed


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("arduino-nano-33-ble-sense", "Chirale_TensorFlowLite 2.0.0, which is TFLM of 2023-01-13"),
        ("teensy-4.1@ArduTFLite", "Chirale_TensorFlowLite"),
        ("raspberry-pi-pico-2", "pico-tflmicro, which is TFLM of 2024-12-23 with CMSIS-NN"),
        ("nrf5340@zephyr-4.2", "TFLM of 2025-02-07 with its reference kernels"),
        ("nrf5340@zephyr-4.2+cmsis-nn", "TFLM of 2025-02-07 with CMSIS-NN"),
        ("raspberry-pi-pico@90b983c2", "TFLM of 2026-08-20 with CMSIS-NN"),
    ],
)
def test_a_verdict_names_its_library(name, title):
    assert title in microtwin("check", INT8, "--device", name).out


@pytest.mark.parametrize("version", ["2021-12-31", "zephyr-9", "chirale+fast"])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(UsageError, match=r"too old|unknown library"):
        load_device(f"nrf52840@{version}")


@pytest.mark.parametrize("name", all_releases())
def test_a_row_names_real_operators_and_says_if_it_was_not_run(name):
    release, device = all_releases()[name], load_device(f"nrf52840@{name}+cmsis-nn")
    assert {*release.lacks} <= device.build.rules.keys() and {*release.reference} <= {
        *Op.__members__
    }
    estimates = check_model(CASES["fill"](), device).estimates
    assert any("was not run" in reason for reason in estimates) == ("dsp" not in release.measured)


def test_an_operator_that_a_library_does_not_link_is_a_blocker():
    (blocker,) = check_model(CASES["delay"](), "nrf52840@zephyr-3.7").blockers
    assert blocker.defect == "missing-operator" and "Zephyr 3.7" in blocker.message


def test_an_assertion_counts_as_the_library_compiles_it():
    model = RANK_CASES["dense-FULLY_CONNECTED-int8-5"]().build()
    for version, counts in {
        "zephyr-3.7+cmsis-nn": (1, 0),
        "2024-01-01": (0, 1),
        "chirale": (0, 0),
    }.items():
        report = check_model(model, f"nrf52840@{version}")
        found = [
            [f for f in fs if f.defect == "dense-rank"] for fs in (report.blockers, report.warnings)
        ]
        assert tuple(map(len, found)) == counts, version
        assert bool(report.oldest_tflm) == any(counts)


@needs_shared
def test_the_oldest_tflm_agrees_with_the_verdict():
    path = SHARED / "open_faults" / "older_cmsis.tflite"
    assert check_model(path, "nrf52840").oldest_tflm.day == "2026-05-27"
    assert check_model(path, "nrf52840@2025-03-19").oldest_tflm is None


@needs_shared
def test_the_pico_shares_pointwise_convolutions_between_its_cores():
    def milliseconds(device):
        return predict_latency(model_path("person_detect"), device, mhz=125).milliseconds.likely

    saved = milliseconds("rp2040") - milliseconds("raspberry-pi-pico")
    assert saved == pytest.approx(516 - 400, rel=0.1)  # The library's own benchmark.
    assert milliseconds("rp2350") == milliseconds("raspberry-pi-pico-2")


def test_an_activation_that_clamps_everything_to_the_top_is_repaired():
    b, shape = Builder(), (1, 2, 2, 1)
    inputs = [b.constant(shape, "int32"), b.constant([[[[3]]]], "int8", 0.1)]
    inputs.append(b.input(shape, "int8", 0.1))
    options = {"stride_h": 1, "stride_w": 1, "fused_activation_function": 1}
    b.op("TRANSPOSE_CONV", inputs, [b.output(shape, "int8", 0.1, 127)], **options)
    (repair,) = fix_model(b.build(), "nrf52840").report.repairs  # It verifies the outputs.
    assert repair.name == "own-activation"
