import re
import subprocess

import pytest

from microtwin import measure_shared_memory
from microtwin.devices.arena import measure_arena
from microtwin.interpreter import Interpreter, UnsupportedModelError
from microtwin.schema import Op, load_model
from microtwin.tools.export import export_firmware
from microtwin.tools.export.resolver import resolver_method
from microtwin.tools.golden import record_golden
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import HOSTILE_NAMES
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
    header = export_firmware(models)["models_ops.h"]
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
    source = export_firmware([model], name="net", golden=golden)["net_golden.c"]
    checked = {int(number) for number in re.findall(r"/\* operator (\d+)", source)}
    assert set(range(22)) - checked == {4, 5}


@needs("gcc")
def test_names_stay_text(tmp_path):
    b, name = Builder(), '"\\\n??/ é ' + " ".join(HOSTILE_NAMES)
    b.custom(name, [b.input((4,))], [b.output((4,))])
    (tmp_path / "9 lives*.tflite").write_bytes(b.build())
    assert microtwin("export", tmp_path / "9 lives*.tflite", "-o", tmp_path).status == 0
    literal = re.search(
        r'AddCustom\((".*"), ::\w+\(\)', (tmp_path / "model_9_lives_ops.h").read_text()
    )[1]
    program = f"#include <stdio.h>\nint main(void) {{ return fputs({literal}, stdout) < 0; }}\n"
    (tmp_path / "main.c").write_text(program)
    subprocess.run([*STRICT_C, "main.c", "model_9_lives_model.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == name


@pytest.mark.parametrize("arguments", [[INT8, INT8], [INT8, FLOAT, "--golden", INT8]])
def test_bad_requests_write_nothing(tmp_path, arguments):
    assert microtwin("export", *arguments, "-o", tmp_path).status == 2
    assert not list(tmp_path.iterdir())


def compiles(folder, files, program, *flags):
    for name, source in files.items():
        (folder / name).write_text(source)
        for header in re.findall(r'#include "(tensorflow/.*)"', source):
            (folder / header).parent.mkdir(parents=True, exist_ok=True)
            (folder / header).write_text(f'#include "{ROOT}/tests/support/tflm_stand_in.h"\n')
    (folder / "main.cc").write_text(program)
    strict = "-std=c++11", "-Wall", "-Wextra", "-Werror", "-fno-rtti", "-fno-exceptions"
    subprocess.run(["g++", *strict, *flags, "-I.", "-c", "main.cc"], cwd=folder, check=True)
    return (folder / "main.o").exists()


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
    files = export_firmware([INT8], name="net", golden=golden, probe=True)
    assert compiles(tmp_path, files, program, *flags)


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
    assert compiles(tmp_path, export_firmware(models), program, *flags)


def test_the_function_refuses_a_plan_for_other_kernels_unless_forced(tmp_path):
    planned = ROOT / "tests" / "release" / "c9fbbdc" / "planned.tflite"
    header = export_firmware([planned], "cortex-m4")["planned_model.h"]
    assert "safe for the reference kernels only" in header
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
