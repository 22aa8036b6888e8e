"""What each release stored opens whole. Its folder has a file of each format that it wrote."""

from pathlib import Path

import numpy as np
import pytest

from microtwin import calibrate, check_models, export_firmware, predict_latency, record_golden
from microtwin.devices import ArenaSize, load_device
from microtwin.interpreter import Interpreter
from microtwin.tools.check import check_model
from microtwin.tools.golden import check_golden, check_log, load_golden
from microtwin.tools.memory import compare_to_baseline, measure_memory
from support.digits import FLOAT, INT8
from support.streams import accumulator

HERE = Path(__file__).parent
FIRST = HERE / "c9fbbdc"
SECOND = HERE / "1c5b430"


def test_a_golden():
    report = check_golden(INT8, FIRST / "golden.npz")
    assert (report.passed, report.layers_compared) == (True, 7)


def test_a_device_log():
    report = check_log((FIRST / "device.log").read_bytes(), load_golden(FIRST / "golden.npz"))
    assert (report.passed, report.layers_compared) == (True, 7)


def test_plan_metadata():
    """It was made with --overlap --keep-inputs for the reference kernels."""
    planned = FIRST / "planned.tflite"
    assert check_model(planned, "cortex-m4").passed
    assert [f.cause for f in check_model(planned, "cortex-m4-cmsis-nn").blockers] == ["plan"]
    assert measure_memory(planned).arena == ArenaSize(1616, 1620, 3236, 3248)
    picture = np.arange(64, dtype=np.int8).reshape(1, 8, 8, 1)
    assert np.array_equal(Interpreter(planned).run(picture), Interpreter(INT8).run(picture))


def test_a_profile():
    report = check_model(INT8, FIRST / "profile.toml")
    assert (report.device, report.ram_budget, report.flash_budget) == ("my-board", 2**18, 2**20)
    assert (report.arena, report.estimates) == (ArenaSize(2112, 1756, 3868, 3872), ())
    ours = [f.location.operator for f in report.warnings if f.fix == "Quantise per tensor"]
    assert ours == [0, 2, 5]


def test_every_name_that_a_profile_could_use():
    assert load_device(FIRST / "vocabulary.toml").name == "vocabulary"


def test_a_baseline():
    baseline = FIRST / "baseline.json"
    assert compare_to_baseline([measure_memory(INT8)], baseline) == []
    grown = compare_to_baseline([measure_memory(FLOAT)], baseline)
    assert {growth.figure: growth.before for growth in grown}["minimum"] == 3680


def test_a_golden_with_feeds():
    golden = load_golden(SECOND / "golden_with_feeds.npz")
    assert (list(map(str, golden.feeds)), golden.runs) == (["output_0=input_0"], 5)
    report = check_golden(accumulator(), golden)
    assert (report.passed, report.layers_compared) == (True, 1)


def test_plan_metadata_with_its_json():
    """It was made with --split --overlap --keep-inputs for the nrf52840."""
    split = SECOND / "split.tflite"
    assert check_model(split, "nrf52840").passed
    assert [f.cause for f in check_model(split, "cortex-m4").blockers] == ["plan"]
    assert measure_memory(split, "nrf52840").arena == ArenaSize(3584, 2336, 5920, 5920)
    assert "SPLIT_ARENA_SIZE 5920" in export_firmware([split])["split_model.h"]
    report = check_golden(split, record_golden(FLOAT, [], random=1, layers=True))
    assert (report.passed, report.layers_compared) == (True, 6)


def test_a_probe_log_and_its_calibrated_profile(tmp_path):
    (again := tmp_path / "again.toml").write_text(calibrate(SECOND / "probe.log", mhz=64).profile)
    for profile in SECOND / "calibrated.toml", again:
        report = check_model(INT8, profile)
        assert report.arena == ArenaSize(2048, 1540, 3588, 3600)
        assert [finding.defect for finding in report.blockers] == ["dense-per-channel"]
        time = predict_latency(INT8, profile)
        assert (time.calibrated, time.milliseconds.likely) == (True, pytest.approx(7.92, rel=0.01))


@pytest.mark.parametrize(
    ("file", "device", "arena"),
    [("check_baseline.json", "nrf52840", 3728), ("check_baseline_no_device.json", None, 3680)],
)
def test_a_baseline_of_check(file, device, arena):
    (report,) = check_models([INT8], device, baseline=SECOND / file).models
    assert (report.arena.minimum - report.change.arena, report.change.flash) == (arena, 0)
