"""The logs are those of real TFLM on an emulated Cortex-M4, with the digits models."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from microtwin import calibrate, check_model, fix_model, measure_memory, predict_latency
from microtwin.devices import load_device
from microtwin.schema import InputError, UsageError, load_model
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.tools.calibration import calibrating
from microtwin.tools.common.model_outline import pack_outline, unpack_outline
from support.cli import microtwin
from support.digits import DIGITS, FLOAT, INT8
from support.networks import chain

CMSIS_NN = Path(__file__).with_name("cortex_m4_cmsis_nn.log")
ARDUINO = DIGITS / "arduino_probe.log"


def used_in(log):
    return [int(figure) for figure in re.findall(r" used (\d+)", log.read_text())]


def rewritten(log, old, new):
    """With other figures, under valid checksums."""
    lines = (re.sub(old, new, line.rpartition(b" *")[0]) for line in log.splitlines())
    return b"".join(b"%s *%08x\n" % (line, zlib.crc32(line)) for line in lines)


def test_a_known_build_is_named_and_its_arena_is_exact(tmp_path):
    board = tmp_path / "board.toml"
    report = microtwin("calibrate", CMSIS_NN, "--device", "nrf52840", "-o", board, "--json").json
    assert (report["extends"], report["differences"]) == ("nrf52840", [])
    for model, used in zip((INT8, FLOAT), used_in(CMSIS_NN), strict=True):
        found = measure_memory(model, board)
        assert (found.arena.used, found.estimates) == (used, ())
        assert found.arena == measure_memory(model, "cortex-m4-cmsis-nn").arena


def test_the_result_is_a_report_like_the_others(tmp_path):
    found = calibrate(ARDUINO)
    printed = microtwin("calibrate", ARDUINO, "-o", tmp_path / "b.toml", "--json")
    assert found.to_dict() == printed.json
    assert "<caption>arenas</caption>" in found._repr_html_()


def test_it_says_when_the_log_cannot_tell_builds_apart_or_contradicts_the_chip():
    found = calibrate(CMSIS_NN)
    assert set(found.matches) == {"cortex-m0-cmsis-nn", "cortex-m4-cmsis-nn"}
    assert "cannot tell them apart" in found.notes[0]
    assert "is not what stm32n657 stands for" in calibrate(CMSIS_NN, "stm32n657").notes[0]


def test_the_ticks_choose_the_core_and_time_the_model(tmp_path):
    board = tmp_path / "board.toml"
    assert (
        microtwin("calibrate", CMSIS_NN, "-o", board, "--json").json["extends"]
        == "cortex-m4-cmsis-nn"
    )
    log = CMSIS_NN.read_text()
    first = log[log.index(" clock ") :].partition(" end ")[0]
    runs, rate = map(int, first.split()[1:3])
    ticks = sum(map(int, re.findall(r" time \d+ (\d+)", first)))
    report = predict_latency(INT8, board)
    assert report.calibrated
    assert report.milliseconds.likely == pytest.approx(1e3 * ticks / runs / rate, 0.02)


def test_ticks_without_a_rate_need_a_clock():
    log = rewritten(CMSIS_NN.read_bytes(), rb"( clock \d+) \d+", rb"\1 0")
    assert not calibrate(log).timed_kernels and "pass --mhz" in calibrate(log).notes[-1]
    assert (
        calibrate(log, mhz=31.25).profile.replace("mhz = 31.25\n", "")
        == calibrate(CMSIS_NN).profile
    )


def test_an_unknown_build_is_exact_for_the_probed_layers_alone(tmp_path):
    board = tmp_path / "board.toml"
    result = microtwin("calibrate", ARDUINO, "-o", board)
    assert "matches no known build" in result.out
    assert "CONV_2D's options is 24, not 28" in result.out
    probed = measure_memory(INT8, board)
    assert ([probed.arena.used], probed.estimates) == (used_in(ARDUINO), ())
    assert probed.arena != measure_memory(INT8, "cortex-m4-cmsis-nn").arena
    # That library's self-test fails at this layer.
    assert [f.location.opcode for f in check_model(INT8, board).blockers] == ["FULLY_CONNECTED"]
    assert not check_model(fix_model(INT8, board).data, board).blockers
    assert measure_memory(FLOAT, board).estimates
    assert "no fit can be promised" in check_model(FLOAT, board, ram="1M").blockers[0].message


def test_a_kernel_that_borrows_other_bytes_gets_them_in_the_profile(tmp_path):
    log, board = tmp_path / "log", tmp_path / "board.toml"
    log.write_bytes(rewritten(CMSIS_NN.read_bytes(), rb"head 156 640", b"head 156 648"))
    result = microtwin("calibrate", log, "-o", board)
    assert result.status == 0, result.err
    assert "'s view_bytes is 648, not 640" in result.out
    assert "view_bytes = 648" in board.read_text()


def test_noise_and_an_earlier_cut_session_do_no_harm():
    lines = CMSIS_NN.read_bytes().splitlines()
    noisy = (b"[12:00] \x1b[0;32m%s\x1b[0m\r\nwifi: \xff up\r\n" % x for x in lines[:30] + lines)
    assert calibrate(b"".join(noisy)) == calibrate(CMSIS_NN)


def test_no_part_of_a_log_is_accepted():
    lines = CMSIS_NN.read_bytes().splitlines(keepends=True)
    ends = [number + 1 for number, line in enumerate(lines[:-1]) if b" end " in line]
    for cut in [*range(0, len(lines), 7), *ends]:
        garbled = lines[cut].replace(b" 0 ", b" 1 ").replace(b" 4 ", b" 8 ").replace(b"_ *", b"x *")
        for damaged in (lines[:cut], lines[:cut] + lines[cut + 1 :], [*lines[:cut], garbled]):
            with pytest.raises(InputError, match=r"no intact line|cut off|garbled|only 1 of"):
                calibrate(b"".join(damaged))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rb"begin 4", b"begin 8", "64-bit pointers"),
        (rb"end (\d+) 0 _", rb"failed \1 0 Invoke", "Invoke failed"),
        (rb"(used \d+) 1668", rb"\1 1700", "no profile gives these"),
        (rb" init ", b" other ", "no known TFLM"),
        (rb"(model 0 0) .", rb"\1 A", "no known TFLM"),
    ],
)
def test_a_log_that_cannot_be_explained_writes_nothing(tmp_path, old, new, message):
    (tmp_path / "log").write_bytes(rewritten(CMSIS_NN.read_bytes(), old, new))
    result = microtwin("calibrate", tmp_path / "log", "-o", tmp_path / "board.toml")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "board.toml").exists()


def test_the_log_holds_no_weights_or_names():
    outline, device = unpack_outline(pack_outline(load_model(INT8), "rp2040"), DEFAULT_LIMITS)
    weights = [t for t in outline.main.tensors if t.data is not None and t.size > 2]
    assert (device, len(weights)) == ("rp2040", 8)
    assert not any(tensor.values().any() or tensor.name for tensor in weights)
    assert (
        b"secret"
        not in unpack_outline(pack_outline(load_model(chain(["secret", "b"])), ""), DEFAULT_LIMITS)[
            0
        ].data
    )
    assert measure_memory(outline).arena == measure_memory(INT8).arena


def test_a_chips_highest_clock_is_never_taken_for_the_ticks_rate():
    log = rewritten(CMSIS_NN.read_bytes(), rb"( clock \d+) \d+", rb"\1 0")
    found = calibrate(log, "nrf52840")
    assert not found.timed_kernels and "pass --mhz" in found.notes[-1]


def test_builds_that_match_but_differ_in_their_defects_need_a_device(monkeypatch):
    known = load_device("cortex-m4-cmsis-nn")
    sound = replace(known, name="sound", build=replace(known.build, defects=()))
    monkeypatch.setattr(calibrating, "known_builds", lambda chip: [chip or known, sound])
    with pytest.raises(InputError, match=r"different defects: cortex-m4-cmsis-nn, sound. Pass"):
        calibrate(CMSIS_NN)
    assert calibrate(CMSIS_NN, "nrf52840").extends == "nrf52840"


def test_a_probe_does_not_calibrate_a_compiled_device():
    with pytest.raises(UsageError, match="a probe measures TFLM"):
        calibrate(CMSIS_NN, "nrf52840@compiled")
