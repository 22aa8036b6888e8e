import re
import subprocess

import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import Op, load_model
from microtwin.tools.devices.arena import measure_arena
from microtwin.tools.export import export_firmware
from microtwin.tools.export.resolver import resolver_method
from microtwin.tools.golden import record_golden
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import HOSTILE_NAMES
from support.programs import STRICT_C, needs
from support.shared import model_path, needs_shared, shared_json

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
