"""Names, versions, lock files and profiles."""

import warnings

import pytest

from microtwin import optimize_model, predict_latency
from microtwin.devices import list_devices, load_device
from microtwin.devices.arena import HEAP_ALLOWANCE, fill_arena, measure_arena
from microtwin.schema import InputError, UsageError
from microtwin.tools.check import check_model
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8
from support.shared import ROOT

LOCK = """\
dependencies:
  espressif/esp-nn:
    component_hash: 0b0e
    source: {type: service}
    version: 1.1.2
  espressif/esp-tflite-micro:
    dependencies:
    - {name: espressif/esp-nn, version: ^1.1.0}
    version: 1.3.3~1
  idf:
    version: 5.10
target: esp32s3
version: 2.0.0
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="board.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_every_shipped_device_is_complete_and_exact():
    for name in list_devices():
        device = load_device(name)
        is_chip = not name.startswith("cortex-m")
        assert [bool(x) for x in (device.ram, device.flash, device.mhz)] == [is_chip] * 3, name
        is_arduino = device.tflm == "chirale"
        assert device.build.arithmetic == ("tflm-2023-01" if is_arduino else "tflm-2026-08")
        assert not measure_arena(INT8, device).estimates


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("ESP32S3", "esp32-s3@1.4.0+1.2.3"),
        ("esp32_s3@ESPHome", "esp32-s3@esphome"),
        ("esp32@v1.3.3~1+1.1.2", "esp32@1.3.3+1.1.2"),
        ("nRF52840", "nrf52840"),
        ("Teensy 4.1", "teensy-4.1"),
        ("rp2040@reference", "rp2040@reference"),
    ],
)
def test_spellings(typed, name):
    assert load_device(typed).name == load_device(name).name == name


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("stm32h743zi", "Did you mean stm32h743"),
        ("pico", "raspberry-pi-pico"),
        ("nrf52480", "nrf52840"),
        ("esp32-s3@1.3.3", r"esp32-s3@1\.3\.3\+1\.1\.2"),
        ("rp2040@esphome", "date of your TFLM"),
        (3, "must be a name"),
    ],
)
def test_an_unknown_name_gets_advice(typed, words):
    with pytest.raises(UsageError, match=words):
        load_device(typed)


@pytest.mark.parametrize(
    "name", ["esp32@1.4.0+1.3.0", "esp32-s3@1.4.1+1.2.3", "esp32@1.3.1+1.1.2", "rp2040@2025-01-01"]
)
def test_a_version_that_was_not_measured_promises_no_fit(name):
    free, budgeted = check_model(FLOAT, name), check_model(FLOAT, name, ram="1M")
    assert "not measured" in free.estimates[0]
    assert free.passed and "no fit can be promised" in free.warnings[0].message
    assert not budgeted.passed


def test_a_later_esp_nn_shares_no_address_and_counts_no_arm_instructions():
    b = Builder()
    b.op("RELU", [b.input((4096,))], [b.output((4096,))])
    known, later = (
        optimize_model(b.build(), inplace=True, device=name, time_limit=0).report.after.head
        for name in ("esp32", "esp32@1.4.0+1.5.0")
    )
    assert later == 2 * known
    assert predict_latency(INT8, "esp32@1.4.0+1.5.0").instructions is None


def test_versions_that_were_measured_apart_give_an_estimate():
    report = check_model(INT8, "esp32@1.4.0+1.1.2", ram="1M")
    assert report.passed and "not together" in report.estimates[0]


def test_a_chip_says_that_its_budget_is_all_of_its_ram():
    assert "whole chip" in microtwin("check", INT8, "--device", "rp2040").out
    assert not check_model(INT8, "rp2040", ram="100K").notes


def test_the_command_lists_devices(write):
    listed = {row["name"]: row for row in microtwin("devices", "--json").json["devices"]}
    assert sorted(listed) == list_devices()
    s3 = listed["esp32-s3"]
    assert (s3["ram"], s3["kernels_version"], s3["variant"]) == (2**19, "1.2.3", "s3")
    assert "esp32-s3@1.3.3+1.1.2" in microtwin("devices", write(LOCK, "dependencies.lock")).out


def test_an_arena_from_the_heap():
    minimum = measure_arena(INT8, "esp32").minimum
    (warning,) = check_model(INT8, "esp32", ram=minimum).warnings
    assert f"{minimum + HEAP_ALLOWANCE:,}" in warning.fix
    assert not check_model(INT8, "esp32", ram=minimum + HEAP_ALLOWANCE).warnings
    for start in (4, 8, 12):
        fill = fill_arena(INT8, "esp32", minimum + HEAP_ALLOWANCE, start)
        assert fill.skipped + fill.head + fill.tail <= minimum + HEAP_ALLOWANCE


def test_a_lock_file(write):
    lock = write("\ufeff" + LOCK.replace("\n", "\r\n"), "dependencies.lock")
    assert (load_device(lock).name, load_device(lock).mhz) == ("esp32-s3@1.3.3+1.1.2", 240)
    assert microtwin("memory", INT8, "--device", lock, "--json").json == (
        microtwin("memory", INT8, "--device", "esp32-s3@1.3.3+1.1.2", "--json").json
    )
    write("CONFIG_NN_ANSI_C=y\nCONFIG_ESP_DEFAULT_CPU_FREQ_MHZ=160\n", "sdkconfig")
    assert (load_device(lock).build.library.variant, load_device(lock).mhz) == ("ansi", 160)


def test_a_lock_file_for_one_target_and_a_setting_that_changes_the_rounding(write):
    write("CONFIG_NN_SKIP_NUDGE=y\n", "sdkconfig")
    lock = write(LOCK, "dependencies.lock.esp32s3")
    warnings = check_model(INT8, lock).warnings
    assert [f.location.operator for f in warnings if f.defect == "skip-nudge"] == [2]


def test_a_component_from_git_is_a_version_that_was_not_measured(write):
    text = LOCK.replace("espressif/esp-nn:", "esp-nn:").replace("1.1.2", "0123456789abcdef")
    assert not load_device(write(text, "dependencies.lock")).modelled


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "not valid YAML"),
        ("", "not an ESP-IDF lock file"),
        (LOCK.replace("esp32s3", "linux"), "'linux'"),
        (LOCK.replace("esp32s3", "rp2040"), "'rp2040'"),
        (LOCK.replace("esp-tflite-micro", "mdns"), "no version of esp-tflite-micro"),
    ],
)
def test_a_bad_lock_file(write, text, words):
    with pytest.raises(InputError, match=words):
        load_device(write(text, "dependencies.lock"))


def test_a_profile_inherits_from_a_chip(write):
    device = load_device(write('extends = "esp32-s3@1.3.3+1.1.2"\nram = "64K"\nmhz = 160'))
    assert (device.ram, device.flash, device.mhz, device.kernels) == (2**16, 2**23, 160, "esp-nn")
    assert "dense-per-channel" in {finding.defect for finding in check_model(INT8, device).blockers}


@pytest.mark.parametrize(
    "line",
    ['arithmetic = "exact"', "mhz = 0", "mhz = nan", 'ram = "lots"', "own_kernels = 'TILE'"],
)
def test_a_bad_profile(write, line):
    with pytest.raises(InputError, match=r"board\.toml"):
        load_device(write(f'extends = "cortex-m4"\n{line}'))


def test_a_misspelt_operator_gets_a_warning(write):
    profile = write('extends = "cortex-m4"\noperators.CONV2D.scratch = [64]')
    with pytest.warns(UserWarning, match="CONV2D .* Did you mean CONV_2D"):
        load_device(profile)
    assert "Did you mean CONV_2D?" in microtwin("memory", INT8, "--device", profile).err
    with warnings.catch_warnings(action="error"):
        load_device(write('extends = "cortex-m4"\noperators.MovingAverage.scratch = [64]'))


def test_the_firmware_may_have_kernels_of_its_own(write):
    b = Builder()
    data, tiled = b.input((2,)), b.tensor((4,))
    b.op("TILE", [data, b.constant([2], "int32")], [tiled])
    b.custom("Mine", [tiled], [b.output((4,))])
    assert len(check_model(b.build(), "nrf52840").blockers) == 2
    report = check_model(b.build(), write('extends = "nrf52840"\nown_kernels = ["TILE", "Mine"]'))
    assert report.passed and len(report.estimates) == 2


def test_an_own_kernel_lacks_the_librarys_defects_but_not_the_profiles(write):
    text = 'extends = "esp32@1.3.3+1.1.2"\nown_kernels = ["FULLY_CONNECTED"]\n'
    assert check_model(INT8, write(text)).passed
    text += '[[quirks]]\noperators = "FULLY_CONNECTED"\nverdict = "misbehaves"\ncertain = true\n'
    (blocker,) = check_model(INT8, write(text + 'message = "m"\nfix = "f"')).blockers
    assert blocker.message == "m"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_quirk_may_list_its_operators_in_any_usual_encoding(tmp_path, encoding):
    text = 'extends = "esp32"\n[[quirks]]\noperators = ["SOFTMAX", "RESHAPE"]\n'
    text += 'verdict = "refuses"\nmessage = "not in the café\'s resolver"\nfix = "add it"'
    (tmp_path / "board.toml").write_text(text, encoding)
    blockers = check_model(INT8, tmp_path / "board.toml").blockers
    assert [finding.location.opcode for finding in blockers] == ["RESHAPE", "SOFTMAX"]
    assert blockers[0].message == "not in the café's resolver"


def test_the_manual_lists_every_device_and_every_librarys_defect():
    page = (ROOT / "docs" / "devices.md").read_text("utf-8")
    builds = [load_device(name).build for name in (*list_devices(), "esp32-s3@1.3.3+1.1.2")]
    defects = {defect.name for build in builds for defect in build.library.defects}
    names = [name for name in list_devices() if not name.startswith("nucleo")]
    assert [name for name in (*names, *defects) if f"`{name}`" not in page] == []


def test_a_lock_file_beside_a_named_sdkconfig(write):
    lock = write(LOCK, "dependencies.lock")
    write("CONFIG_ESP_DEFAULT_CPU_FREQ_MHZ=80\n", "sdkconfig.defaults")
    write('CONFIG_IDF_TARGET="esp32"\nCONFIG_ESP_DEFAULT_CPU_FREQ_MHZ=80\n', "sdkconfig.other-chip")
    write('CONFIG_IDF_TARGET="esp32s3"\nCONFIG_ESP_DEFAULT_CPU_FREQ_MHZ=160\n', "sdkconfig.kitchen")
    assert load_device(lock).mhz == 160
    write("CONFIG_NN_ANSI_C=y\n", "sdkconfig.hall")
    with pytest.raises(InputError, match=r"sdkconfig\.hall and sdkconfig\.kitchen"):
        load_device(lock)


def test_a_quirk_may_list_its_operators(write):
    quirk = 'operators = ["SOFTMAX", "SLICE"]\nverdict = "refuses"\nmessage = "m"\nfix = "f"'
    (blocker,) = check_model(INT8, write(f'extends = "esp32"\n[[quirks]]\n{quirk}')).blockers
    assert blocker.location.opcode == "SOFTMAX"
