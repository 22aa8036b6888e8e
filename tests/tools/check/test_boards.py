"""RAM in one piece, PSRAM, the table of devices, and warnings that hold on any of them."""

import re
from itertools import combinations

import pytest

from microtwin import (
    check_devices,
    check_model,
    compile_model,
    inspect_model,
    list_devices,
    measure_memory,
    predict_latency,
    run_model,
)
from microtwin.tools.memory import render_page
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8
from support.shared import SHARED, needs_shared


def needing(nbytes):
    """A model whose tensors take so many bytes."""
    b = Builder()
    b.op("RELU", [b.input((nbytes // 8,))], [b.output((nbytes // 8,))])
    return b.build()


def ids(findings):
    return [finding.defect for finding in findings]


def test_an_arena_lies_in_one_piece():
    assert check_model(needing(180_000), "esp32").passed
    for ram in (None, "300K"):
        (blocker,) = check_model(needing(180_736), "esp32", ram=ram).blockers
        assert "180,736" in blocker.message and "--inplace" in blocker.fix
    assert check_model(needing(180_736), "esp32", ram="4M").passed


def test_a_chips_ram_also_holds_static_data_and_the_stack():
    model = needing(65_536 - 1024)
    assert check_model(model, "nrf52832", ram="64K").passed
    assert "static RAM and stack" in check_model(model, "nrf52832").blockers[0].message


def test_a_model_that_needs_psram_is_told_so():
    assert not check_model(needing(100_000), "xiao-esp32-s3").warnings
    report = check_model(needing(1_000_000), "xiao-esp32-s3")
    assert report.passed and ids(report.warnings) == ["needs-psram"]
    assert not check_model(needing(1_000_000), "xiao-esp32-s3", ram="100K").passed
    assert not check_model(needing(1_000_000), "esp32-s3").passed
    assert not check_model(needing(5_000_000), "esp32-cam").passed


def test_the_boards_that_fit_come_first():
    model = needing(300_000)
    survey = check_devices(model)
    assert survey.passed and len(survey.devices) == len(list_devices())
    fitting = [bool(report.passed and report.fits) for report in survey.devices]
    assert fitting == sorted(fitting, reverse=True) and not fitting[-1]
    for report in survey.devices[::9]:
        alone = check_model(model, report.device)
        assert (report.passed, report.arena, report.firmware) == (
            alone.passed,
            alone.arena,
            alone.firmware,
        )
    assert not check_devices(needing(20_000_000)).passed


def test_named_devices_must_all_pass():
    command = "check", INT8, "--device", "nrf52840@chirale", "--device", "nrf52840"
    result = microtwin(*command, "--json")
    verdicts = [(report["device"], report["passed"]) for report in result.json["devices"]]
    assert result.status == 1 and [passed for _, passed in verdicts] == [True, False]
    assert "dense-per-channel" in microtwin(*command).out
    assert "| nrf52840 | PASS | yes | yes |" in microtwin(*command, "--markdown").out
    assert microtwin(*command, INT8).status == 2


@pytest.mark.parametrize(("scale", "warned"), [(1.3, True), (1 / 200, False)])
def test_scores_that_are_joined_to_boxes(scale, warned):
    b = Builder()
    scores, coarse = b.tensor((1, 2), "int8", 1 / 256, -128), b.tensor((1, 2), "int8", scale, -128)
    b.op("LOGISTIC", [b.input((1, 2), "int8", 0.1, 0)], [scores])
    b.op("QUANTIZE", [scores], [coarse])
    boxes, joined = b.input((1, 4), "int8", scale, -128), b.output((1, 6), "int8", scale, -128)
    b.op("CONCATENATION", [boxes, coarse], [joined], axis=1)
    assert ids(check_model(b.build()).warnings) == ["crushed-scores"] * warned


@needs_shared
def test_a_detector_whose_scores_are_crushed():
    (warning,) = check_model(SHARED / "open_faults/crushed_scores.tflite", "esp32").warnings
    assert "from 0 to 1" in warning.message and "1.3" in warning.message


def test_a_report_is_plain_data_and_a_table(tmp_path):
    (path := tmp_path / "<b>.tflite").write_bytes(INT8.read_bytes())
    report = check_model(path, "nrf52840", ram=1000)
    command = "check", path, "--device", "nrf52840", "--ram", 1000, "--json"
    assert report.to_dict() == microtwin(*command).json
    page = report._repr_html_()
    assert "<td>arena.minimum</td><td>3,728</td>" in page and "<caption>blockers" in page
    assert "&lt;b&gt;.tflite" in page and "<b>" not in page


@needs_shared
def test_a_loop_whose_shapes_change_is_to_be_unrolled():
    blockers = check_model(SHARED / "open_faults/fixed_size_advice.tflite").blockers
    assert "unroll" in blockers[0].fix
    assert not any("every input size fixed" in blocker.fix for blocker in blockers)


def test_a_compiled_device_has_the_compilers_figures():
    made = compile_model(INT8, "nrf52840")
    report = check_model(INT8, "nrf52840@compiled", ram=made.arena.compiled, max_ms=1000)
    assert report.passed and report.arena.minimum == made.arena.compiled
    assert report.flash_bytes + report.firmware.code == made.flash.compiled
    assert not check_model(INT8, "nrf52840@compiled", ram=made.arena.compiled - 1).passed
    assert predict_latency(INT8, "nrf52840@compiled").instructions == made.instructions.compiled
    assert "no compiled model was timed" in predict_latency(INT8, "esp32@compiled").estimates[0]


def test_the_plan_of_a_compiled_model_keeps_live_blocks_apart():
    report = measure_memory(INT8, "nrf52840@compiled")
    assert 0 <= report.arena.minimum - max(b.offset + b.size for b in report.buffers) < 4
    for a, b in combinations(report.buffers, 2):
        together = max(a.first_step, b.first_step) < min(a.last_step, b.last_step)
        assert not (
            together and max(a.offset, b.offset) < min(a.offset + a.size, b.offset + b.size)
        )
    assert "TFLM" not in render_page([report])


def test_check_says_when_compiling_would_do(tmp_path):
    arena = compile_model(INT8, "nrf52840@chirale").arena.compiled
    blocked = microtwin("check", INT8, "--device", "nrf52840@chirale")
    assert blocked.status == 1 and f"would do, with an arena of {arena:,} bytes" in blocked.out
    assert "would do" not in microtwin("check", INT8, "--ram", 100).out
    assert check_model(INT8, "nrf52840").compiled is None
    for command in ("fix", "optimize", "export"):
        result = microtwin(
            command, INT8, "-o", tmp_path / "m.tflite", "--device", "nrf52840@compiled"
        )
        assert result.status == 2 and "microtwin compile" in result.err


def test_other_jobs_reports_are_their_commands_json():
    for report, command in (
        (inspect_model(INT8), ["inspect", INT8]),
        (run_model(INT8, random=2), ["run", INT8, "--random", 2]),
        (measure_memory(INT8), ["memory", INT8]),
        (predict_latency(INT8), ["latency", INT8]),
    ):
        untimed = {"seconds_per_run": 0}
        assert report.to_dict() | untimed == microtwin(*command, "--json").json | untimed
        assert "<td>" in report._repr_html_()


@pytest.mark.parametrize("command", ["check", "fix", "optimize", "quantize", "memory"])
def test_a_verdict_names_its_library_and_date(command, tmp_path):
    output = "-o", tmp_path / "new.tflite"
    arguments = {
        "fix": (INT8, *output),
        "optimize": (INT8, *output, "--time-limit", 0),
        "quantize": (FLOAT, *output, "--random", 10),
    }
    words = command, *arguments.get(command, [INT8]), "--device", "arduino-nano-33-ble-sense"
    library = microtwin(*words, "--json").json["library"]
    assert re.search(r"Chirale.* TFLM of 2023-\d\d-\d\d with CMSIS-NN", library)
    assert library in microtwin(*words).out


def test_every_form_of_the_memory_report_names_its_library():
    library = measure_memory(INT8, "rp2040@pico-tflmicro").library
    assert "pico-tflmicro" in library
    assert library in microtwin("memory", INT8, FLOAT, "--device", "rp2040@pico-tflmicro").out
    assert library in render_page([measure_memory(INT8, "rp2040@pico-tflmicro")])
    assert "Library" not in microtwin("memory", INT8, "--device", "rp2040@compiled").out


def test_a_compiled_row_is_that_of_the_device_alone():
    """The library of 2023 averages in float, which takes other code than today's integers."""
    b = Builder()
    image, axes = b.input((1, 4, 4, 8), "int8", 0.1, 0), b.constant([1, 2], "int32")
    b.op("MEAN", [image, axes], [b.output((1, 8), "int8", 0.07, 3)], keepDims=False)
    names = "rp2040", "rp2040@chirale", "nrf52840", "nrf52840@chirale", "esp32-c3", "esp32-p4"
    for model in (b.build(), FLOAT):
        together = {report.device: report for report in check_devices(model, names).devices}
        for name in names:
            (alone,) = check_devices(model, [name]).devices
            assert together[alone.device].compiled == alone.compiled
