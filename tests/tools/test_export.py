import os
import re
import subprocess
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
import tflite
import yaml

from microtwin import measure_shared_memory, optimize_model
from microtwin.devices.arena import measure_arena
from microtwin.interpreter import Interpreter, UnsupportedModelError
from microtwin.schema import ModelError, Op, as_tflite, load_model
from microtwin.tools.export import export_firmware
from microtwin.tools.export.firmware import resolver_method
from microtwin.tools.golden import record_golden
from support import arena_cases
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import HOSTILE_NAMES, edited, with_negated_weights
from support.peers import needs_tflm, run_tflm
from support.programs import STRICT_C, needs
from support.shared import ROOT, SHARED, model_path, needs_shared, shared_json

DUMP = """#include <stdint.h>
#include <stdio.h>
#include "net_model.h"
int main(void) {
  fwrite(net_model, 1, sizeof net_model, stdout);
  fprintf(stderr, "%d %d", (int)((uintptr_t)net_model % 16), NET_ARENA_SIZE);
  return 0;
}
"""


@needs("gcc")
def test_the_array_gives_back_the_model(tmp_path):
    device = "cortex-m4-cmsis-nn"
    assert (
        microtwin("export", INT8, "--name", "net", "--device", device, "-o", tmp_path).status == 0
    )
    (tmp_path / "main.c").write_text(DUMP)
    subprocess.run([*STRICT_C, "main.c", "net_model.c", "-o", "dump"], cwd=tmp_path, check=True)
    result = subprocess.run([tmp_path / "dump"], capture_output=True, check=True)
    assert result.stdout == INT8.read_bytes() == load_model(tmp_path / "net_model.c").data
    assert result.stderr.decode() == f"0 {measure_arena(INT8, device).minimum}"


@needs_shared
def test_the_methods_are_tflms():
    for entry in shared_json("notes/tflm_operators.json"):
        opcode = Op.CUSTOM if entry["custom"] else Op[entry["name"]]
        assert resolver_method(opcode, entry["name"]) == entry["resolver_method"]
    assert resolver_method(Op.TILE, "TILE") is resolver_method(Op.CUSTOM, "BroadcastTo") is None


@needs_shared
def test_one_resolver_serves_several_models():
    models = [model_path("vad_v2"), model_path("micro_speech_quantized")]
    header = export_firmware(models, "cortex-m4")["models_ops.h"]
    methods = {
        entry["name"]: entry["resolver_method"]
        for entry in shared_json("notes/tflm_operators.json")
    }
    used = {
        op.name for model in map(load_model, models) for s in model.subgraphs for op in s.operators
    }
    assert re.findall(r"resolver\.(Add\w+)\(\)", header) == sorted(methods[name] for name in used)
    assert f"MicroMutableOpResolver<{len(used)}>" in header
    assert re.findall(r"Variables::Create\(allocator, (\d+)\)", header) == ["4"]


@needs_shared
def test_the_self_test_leaves_out_bytes_that_tflm_never_writes():
    model = model_path("audio_preprocessor_int8")
    golden = record_golden(model, random_runs(Interpreter(model), 1), layers=True)
    source = export_firmware([model], "cortex-m4", name="net", golden=golden)["net_golden.c"]
    checked = {int(number) for number in re.findall(r"/\* operator (\d+)", source)}
    assert set(range(22)) - checked == {4, 5}


@needs("gcc")
def test_names_stay_text(tmp_path):
    b, name = Builder(), '"\\\n??/ é ' + " ".join(HOSTILE_NAMES)
    b.custom(name, [b.input((4,))], [b.output((4,))])
    (tmp_path / "9 lives*.tflite").write_bytes(b.build())
    assert (
        microtwin(
            "export", tmp_path / "9 lives*.tflite", "--device", "esp32", "-o", tmp_path
        ).status
        == 0
    )
    literal = re.search(
        r'AddCustom\((".*"), ::\w+\(\)', (tmp_path / "model_9_lives_ops.h").read_text()
    )[1]
    program = f"#include <stdio.h>\nint main(void) {{ return fputs({literal}, stdout) < 0; }}\n"
    (tmp_path / "main.c").write_text(program)
    subprocess.run([*STRICT_C, "main.c", "model_9_lives_model.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == name


@pytest.mark.parametrize("arguments", [[INT8, INT8], [INT8, FLOAT, "--golden", INT8]])
def test_bad_requests_write_nothing(tmp_path, arguments):
    assert microtwin("export", *arguments, "--device", "esp32", "-o", tmp_path).status == 2
    assert not list(tmp_path.iterdir())


def compiler_errors(folder, files, program, *flags, compiler="g++"):
    for name, source in files.items():
        (folder / name).write_text(source)
        for header in re.findall(r'#include "(tensorflow/.*)"', source):
            add_header(folder, header)
    (folder / "main.cc").write_text(program)
    strict = "-std=c++11", "-Wall", "-Wextra", "-Werror", "-fno-rtti", "-fno-exceptions"
    command = compiler, *strict, *flags, "-I.", "-fsyntax-only", "main.cc"
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.returncode and result.stderr


def add_header(folder, header):
    (folder / header).parent.mkdir(parents=True, exist_ok=True)
    (folder / header).write_text(f'#include "{ROOT}/tests/support/tflm_stand_in.h"\n')


libraries = pytest.mark.parametrize("flags", [[], ["-DARDUINO_ERA"]], ids=["today", "arduino"])


@needs("g++")
@libraries
def test_the_self_test_and_the_probe_compile(tmp_path, flags):
    golden = record_golden(INT8, random_runs(Interpreter(INT8), 1), layers=True)
    program = """#include "net_golden_tflm.h"
        #include "net_probe.h"
        uint8_t arena[NET_ARENA_SIZE];
        int run(void (*print)(const char*)) {
          return net_golden::Run(arena, sizeof arena, print) + net_probe::Run(arena, 64, print);
        }"""
    files = export_firmware([INT8], "cortex-m4", name="net", golden=golden, probe=True)
    assert not compiler_errors(tmp_path, files, program, *flags)


@needs("g++")
@libraries
def test_a_shared_arena_and_a_custom_kernel_compile(tmp_path, flags):
    models = [INT8, ROOT / "examples" / "extending" / "moving_average.tflite"]
    program = f"""#include "models_ops.h"
        static_assert(MODELS_SHARED_ARENA_SIZE == {measure_shared_memory(models).minimum}, "");
        KERNEL* Register_MovingAverage() {{ return nullptr; }}
        bool run(models_ops::Resolver& resolver, uint8_t* arena) {{
          models_ops::Register(resolver);
          models_ops::Shared models(resolver, arena, MODELS_SHARED_ARENA_SIZE);
          return models.ready() && models.moving_average_interpreter().Invoke() == kTfLiteOk;
        }}"""
    assert not compiler_errors(tmp_path, export_firmware(models, "cortex-m4"), program, *flags)


def test_the_function_refuses_a_plan_for_other_kernels_unless_forced(tmp_path):
    planned = ROOT / "tests" / "release" / "c9fbbdc" / "planned.tflite"
    header = export_firmware([planned], "cortex-m4")["planned_model.h"]
    assert "safe for the build 90b983c2, reference only" in header
    with pytest.raises(UnsupportedModelError) as refusal:
        export_firmware([planned], "cortex-m4-cmsis-nn")
    assert {finding.cause for finding in refusal.value.findings} == {"plan"}
    command = "export", planned, "--device", "cortex-m4-cmsis-nn", "-o", tmp_path
    assert (microtwin(*command).status, list(tmp_path.iterdir())) == (1, [])
    assert microtwin(*command, "--force").status == 0
    assert "Forced in spite of a blocker: " in (tmp_path / "planned_model.h").read_text()


def test_a_golden_that_a_sound_device_would_fail_is_refused():
    runs = random_runs(Interpreter(INT8), 20)
    other = record_golden(Interpreter(INT8, arithmetic="single-rounding"), runs, layers=True)
    with pytest.raises(UnsupportedModelError, match="Record it again with --device rp2040"):
        export_firmware([INT8], "rp2040", golden=other)
    alike = record_golden(INT8, runs, layers=True)
    assert "net_golden.c" in export_firmware([INT8], "rp2040", golden=alike, name="net")


@needs_shared
def test_the_default_golden_of_a_16x8_model_is_refused_and_the_devices_is_not(tmp_path):
    model, golden = SHARED / "keras" / "gru_unrolled_batch1_16x8.tflite", tmp_path / "g.npz"
    for flags, status in (([], 1), (["--device", "cortex-m4"], 0)):
        microtwin("golden", "record", model, "--random", 8, "--layers", "-o", golden, *flags)
        result = microtwin(
            "export", model, "--golden", golden, "--device", "cortex-m4", "-o", tmp_path
        )
        assert result.status == status, result.err


def arena_in(header):
    return int(re.search(r"_ARENA_SIZE (\d+)", header)[1])


@pytest.mark.parametrize(
    "device", ["nrf52840", "stm32n657", "rp2040@reference", "esp32-s3@1.3.5+1.1.2", "esp32-ansi"]
)
def test_without_a_device_the_recorded_build_sizes_the_arena(device):
    planned = optimize_model(INT8, device=device, time_limit=0).data
    stripped = optimize_model(planned, strip=True, time_limit=0).data
    for model in planned, stripped:
        header = export_firmware([model])["model_model.h"]
        assert arena_in(header) == measure_arena(model, device).minimum


def test_without_a_device_or_a_recorded_build_it_asks(tmp_path):
    (profile := tmp_path / "nrf52840.toml").write_text(
        'extends = "nrf52840"\n[operators]\nSOFTMAX = { init = [640] }'
    )
    plans = [optimize_model(INT8, device=each, time_limit=0).data for each in (None, profile)]
    for model in INT8.read_bytes(), *plans:
        (path := tmp_path / "m.tflite").write_bytes(model)
        result = microtwin("export", path, "-o", tmp_path / "out")
        assert (result.status, "Pass --device" in result.err) == (2, True)
    assert not (tmp_path / "out").exists()
    assert "ARENA_SIZE" not in export_firmware([INT8], name="net", probe=True)["net_model.h"]


def built(make, *arguments):
    make(b := Builder(), *arguments)
    return b.build()


def test_an_int8_lstm_gets_no_self_test_that_needs_state_under_cmsis_nn():
    model = built(arena_cases.lstm, "int8")
    runs = random_runs(Interpreter(model), 3)
    carried = record_golden(model, runs, device="nrf52840@reference")
    assert carried.resets.tolist() == [True, False, False]
    assert export_firmware([model], "nrf52840@reference", golden=carried)
    with pytest.raises(UnsupportedModelError, match=r"LSTM's state.*again with --device nrf52840"):
        export_firmware([model], "nrf52840", golden=carried)
    golden = record_golden(model, runs, device="nrf52840")
    source = export_firmware([model], "nrf52840", name="net", golden=golden)["net_golden.c"]
    assert "resets[RUNS] = {1, 1, 1}" in source
    assert golden.outputs[0][2].tobytes() == Interpreter(model).run(*runs[2])[0].tobytes()
    assert golden.outputs[0][2].tobytes() != carried.outputs[0][2].tobytes()


def test_a_golden_of_other_weights_is_refused():
    golden = record_golden(with_negated_weights(INT8.read_bytes(), 5), [], random=2, layers=True)
    with pytest.raises(UnsupportedModelError, match="does not give the golden's numbers"):
        export_firmware([INT8], "esp32", golden=golden)


@pytest.mark.parametrize("future_frames", [0, 1])
def test_a_golden_with_bytes_that_tflm_leaves_unwritten_is_refused(future_frames):
    b = Builder()
    outputs = [b.output((4 * (1 + future_frames),), "int16"), b.output((), "bool")]
    context = {"stacker_left_context": 0, "stacker_right_context": future_frames}
    inputs = [b.input((4,), "int16")]
    b.custom("SignalStacker", inputs, outputs, num_channels=4, stacker_step=1, **context)
    golden = record_golden(b.build(), [], random=2)
    refused = pytest.raises(UnsupportedModelError, match="in run 0, TFLM's SignalStacker leaves")
    with refused if future_frames else nullcontext():
        assert export_firmware([b.build()], "cortex-m4", golden=golden)


@pytest.fixture
def circle(tmp_path):
    """The digits model as Circle's tools write it, with the version 0."""

    def clear_version(b):
        b.model.version = 0

    data = edited(INT8.read_bytes(), clear_version)
    (path := tmp_path / "net.circle").write_bytes(data[:4] + b"CIR0" + data[8:])
    return path


@needs_tflm
@pytest.mark.parametrize("command", ["export", "fix", "optimize"])
def test_circle_is_written_as_tflite(circle, command):
    output = circle.with_name("out" if command == "export" else "out.tflite")
    assert microtwin(command, circle, "--device", "cortex-m4", "-o", output).status == 0
    data = load_model(output / "net_model.c" if command == "export" else output).data
    assert (data[4:8], tflite.Model.GetRootAs(data).Version()) == (b"TFL3", 3)
    runs = random_runs(Interpreter(INT8), 2)
    assert np.array_equal(run_tflm(data, runs).outputs, run_tflm(INT8.read_bytes(), runs).outputs)


@needs_shared
def test_real_circle_models_convert_or_name_what_only_circle_has():
    refusals, converted = [], 0
    for path in sorted((SHARED / "circle").rglob("*.circle")):
        try:
            old = load_model(path)
            new = as_tflite(old)
        except ModelError as error:
            refusals.append(error.message)
            continue
        converted += 1
        for ours, theirs in zip(new.main.operators, old.main.operators, strict=True):
            assert (ours.name, ours.options) == (theirs.name, theirs.options), path
    assert converted > len(refusals) > 0
    assert all("only in Circle" in text or "only Circle" in text for text in refusals)


def test_an_esp_idf_component_pins_the_versions_and_spares_the_users_own(tmp_path):
    component, command = tmp_path / "idf_component.yml", ("export", FLOAT, "-o", tmp_path)
    for versions in ("1.3.3+1.1.2", "1.4.0+1.2.3"):
        assert microtwin(*command, "--device", f"esp32@{versions}").status == 0
        pins = yaml.safe_load(component.read_text())["dependencies"]
        assert list(pins) == ["espressif/esp-tflite-micro", "espressif/esp-nn"]
        assert "+".join(pins.values()).replace("==", "") == versions
    own = "dependencies:\n  espressif/mdns: '*'\n"
    component.write_text(own)
    assert 'esp-nn: "==1.2.3"' in microtwin(*command, "--device", "esp32").err
    assert component.read_text() == own


INCLUDE = '#include "net_ops.h"\n'


@needs("arm-none-eabi-g++")
@pytest.mark.parametrize(
    ("device", "size", "other"), [("nrf52840", 32, 64), ("teensy-4.1", 64, 32)]
)
def test_other_structure_sizes_stop_the_build(tmp_path, device, size, other):
    def errors(*flags):
        files = export_firmware([FLOAT], device, name="net")
        return compiler_errors(tmp_path, files, INCLUDE, *flags, compiler="arm-none-eabi-g++")

    assert not errors(f"-DTENSOR_BYTES={size}")
    assert "other sizes than the arena was computed for" in errors(f"-DTENSOR_BYTES={other}")
    assert not errors(f"-DTENSOR_BYTES={other}", "-DNET_SKIP_BUILD_CHECKS")


@needs("g++")
@pytest.mark.parametrize(
    ("device", "day", "header"),
    [("nrf52840", "2024-09-27", "batch_matmul.h"), ("esp32", "2025-09-01", "transpose.h")],
)
def test_a_tflm_that_miscomputes_the_model_stops_the_build(tmp_path, device, day, header):
    add_header(tmp_path, "tensorflow/lite/micro/kernels/kernel_util.h")
    files = export_firmware([INT8], device, name="net")  # Its dense layer is per channel.
    assert f"must be from {day} or later" in compiler_errors(tmp_path, files, INCLUDE)
    add_header(tmp_path, f"tensorflow/lite/micro/kernels/{header}")
    assert not compiler_errors(tmp_path, files, INCLUDE)


@needs("g++")
def test_kernels_for_which_the_plan_is_unsafe_stop_the_build(tmp_path):
    planned = ROOT / "tests" / "release" / "c9fbbdc" / "planned.tflite"
    files = export_firmware([planned], "cortex-m4", name="net")
    assert not compiler_errors(tmp_path, files, INCLUDE)
    for flag, kernels in (("-DCMSIS_NN", "CMSIS-NN"), ("-DESP_PLATFORM", "ESP-NN")):
        assert f"wrong outputs under {kernels}" in compiler_errors(tmp_path, files, INCLUDE, flag)
    unplanned = export_firmware([INT8], "cortex-m4", name="net")
    assert not compiler_errors(tmp_path, unplanned, INCLUDE, "-DCMSIS_NN")


def test_int8_kernels_are_registered_only_where_every_layer_allows_it():
    def typed(device, *models):
        source = export_firmware(models, device, name="net", force=True)["net_ops.h"]
        return set(re.findall(r"Register_(\w+)_INT8", source))

    assert typed("nrf52840", INT8) == typed("nrf52840@chirale", INT8) > {"CONV_2D", "SOFTMAX"}
    assert not typed("nrf52840", INT8, FLOAT) | typed("cortex-m4", INT8) | typed("esp32", INT8)


@needs("gcc")
def test_the_header_describes_the_inputs_outputs_and_labels(tmp_path):
    labels = [*"abcdefghi", 'say "é" */']
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    flags = "--device", "rp2040", "--labels", tmp_path / "labels.txt", "--name", "net"
    assert microtwin("export", INT8, *flags, "-o", tmp_path).status == 0
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include "net_model.h"
        int main(void) {
          const char* labels[NET_LABEL_COUNT] = NET_LABELS;
          const int shape[NET_INPUT0_RANK] = NET_INPUT0_SHAPE;
          printf("%s|%d|%g|%d|%u", labels[9], shape[1], NET_OUTPUT0_SCALE, NET_OUTPUT0_ZERO_POINT,
                 NET_MODEL_CRC32);
          return sizeof(NET_INPUT0_TYPE) != 1;
        }"""
    )
    subprocess.run([*STRICT_C, "main.c"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"]).decode()
    assert printed == f"{labels[9]}|8|0.00390625|-128|{zlib.crc32(INT8.read_bytes())}"


def test_unchanged_sources_keep_their_timestamps_and_check_finds_stale_ones(tmp_path):
    def export(model, *flags):
        return microtwin("export", model, "--name", "net", "-o", tmp_path / "out", *flags)

    assert export(FLOAT, "--device", "cortex-m4", "--check").status == 1
    assert not (tmp_path / "out").exists()
    assert export(FLOAT, "--device", "cortex-m4").status == 0
    array, header = (tmp_path / "out" / f"net_model.{suffix}" for suffix in "ch")
    array.write_bytes(array.read_bytes().replace(b"\n", b"\r\n"))
    for path in (array, header):
        os.utime(path, (1, 1))
    assert export(FLOAT, "--device", "cortex-m4", "--check").status == 0
    stale = export(FLOAT, "--device", "teensy-4.1", "--check")
    assert (stale.status, header.stat().st_mtime) == (1, 1)
    assert "net_model.h" in stale.out and "net_model.c" not in stale.out
    assert export(FLOAT, "--device", "teensy-4.1").status == 0
    assert array.stat().st_mtime == 1 != header.stat().st_mtime
    assert "<Chirale_TensorFlowLite.h>" in (tmp_path / "out" / "net_ops.h").read_text()
