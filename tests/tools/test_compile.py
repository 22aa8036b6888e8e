"""`microtwin compile`, from the command line to a running program."""

import re
import subprocess

import numpy as np
import pytest

from microtwin import Interpreter, compile_model, record_golden
from microtwin.tools.golden import save_golden
from support.builder import Builder
from support.cli import microtwin
from support.compiled import STRICT, call, compiled, run_on_host
from support.digits import FLOAT, INT8
from support.networks import HOSTILE_NAMES, chain
from support.programs import needs
from support.shared import ROOT
from support.small_layers import data, dense, ints

pytestmark = needs("cc")

SELF_TEST = """#include <stdio.h>
#include "net_golden.h"
static void print(const char *line) { fputs(line, stdout); }
static double arena[NET_ARENA_SIZE / sizeof(double) + 1];
int main(void) { return net_self_test(arena, print) != 0; }
"""


def test_the_report_sets_each_figure_beside_tflms(tmp_path):
    result = microtwin("compile", INT8, "-o", tmp_path, "--device", "nrf52840", "--json")
    report, name = result.json, "digits_int8"
    assert result.status == 0
    assert report["files"] == [str(tmp_path / f"{name}.{end}") for end in "hc"]
    for figure in ("arena", "stack", "flash", "instructions"):
        assert 0 < report[figure]["compiled"] < report[figure]["tflm"]
    assert report["instructions"]["compiled"] > 25_344  # No fewer than its multiply-adds.
    assert (
        report["arena"]["tflm"]
        == microtwin("memory", INT8, "--device", "nrf52840", "--json").json["arena"]["minimum"]
    )
    header = (tmp_path / f"{name}.h").read_text()
    assert f"#define DIGITS_INT8_ARENA_SIZE {report['arena']['compiled']} " in header
    assert "#define DIGITS_INT8_INPUT0_SHAPE {1, 8, 8, 1}" in header
    assert "ESP-NN" in microtwin("compile", INT8, "-o", tmp_path, "--device", "esp32-s3").out


def test_the_same_input_gives_the_same_files_and_check_finds_stale_ones(tmp_path):
    arguments = "compile", INT8, "-o", tmp_path / "out"
    assert microtwin(*arguments, "--check").status == 1 and not (tmp_path / "out").exists()
    assert microtwin(*arguments).status == 0
    assert microtwin(*arguments, "--check").status == 0
    assert microtwin(*arguments, "--check", "--input-rows").status == 1


def test_comments_number_the_operators_as_the_file_does():
    b = Builder()
    x = b.input((4,))
    b.op("ABS", [x], [b.tensor((4,))])
    b.op("NEG", [x], [b.output((4,))])
    code = compile_model(b.build(), name="net").sources["net.c"]
    assert re.findall(r"/\* Operator (\d+, \w+)", code) == ["1, NEG"]


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    result = microtwin("compile", INT8, "-o", tmp_path / "out", "--ram", "64", "--json")
    assert (result.status, result.json["fits"], result.json["files"]) == (1, False, [])
    assert not (tmp_path / "out").exists()


@needs("clang")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_names_stay_text_and_nothing_is_writable_or_allocated(compiler, tmp_path):
    for name, text in compile_model(chain(HOSTILE_NAMES), name="a */ b").sources.items():
        (tmp_path / name).write_text(text, "ascii")
    for name, text in compile_model(INT8, name="math").sources.items():
        (tmp_path / name).write_text(text, "ascii")
    call(compiler, *STRICT, "-O2", "-I.", "-c", "a_b.c", "math_model.c", cwd=tmp_path)
    symbols = call("nm", "a_b.o", "math_model.o", cwd=tmp_path).decode()
    assert set(re.findall(r" (\w) ", symbols)) <= set("TtRrU")
    assert all(name.startswith(("mem", "__stack")) for name in re.findall(r" U (\w+)", symbols))
    (tmp_path / "main.cc").write_text(
        '#include "a_b.h"\n#include "math_model.h"\nalignas(16) char arena[A_B_ARENA_SIZE];\n'
        "int main() { a_b_reset(arena); return a_b_run(arena) || a_b_output(arena, 1); }\n"
    )
    call("g++", "-Wall", "-Wextra", "-Werror", "main.cc", "a_b.o", "-o", "main", cwd=tmp_path)
    call(tmp_path / "main")


def self_test(folder, model, *flags, damage=lambda code: code):
    save_golden(record_golden(model, [], random=2, layers=True), folder / "golden.npz")
    arguments = "-o", folder, "--name", "net", "--golden", folder / "golden.npz", *flags
    assert microtwin("compile", model, *arguments).status == 0
    (folder / "net.c").write_text(damage((folder / "net.c").read_text()))
    (folder / "main.c").write_text(SELF_TEST)
    call("cc", *STRICT, "-O1", "main.c", "net.c", "net_golden.c", "-lm", "-o", "test", cwd=folder)
    ended = subprocess.run([folder / "test"], capture_output=True)
    (folder / "log").write_bytes(ended.stdout)
    checked = microtwin("golden", "check", folder / "golden.npz", "--log", folder / "log", "--json")
    assert checked.status == ended.returncode
    return checked.json


@pytest.mark.parametrize(("model", "flags"), [(INT8, []), (FLOAT, []), (INT8, ["--input-rows"])])
def test_the_self_test_passes_with_its_layers(model, flags, tmp_path):
    report = self_test(tmp_path, model, *flags)
    assert report["passed"] and report["layers_compared"] >= 4


def test_the_self_test_names_a_damaged_layer(tmp_path):
    operator = [n.operator.index for n in Interpreter(FLOAT).graph.all_nodes if n.weights][1]

    def damage(code):
        return re.sub(rf"(layer{operator}_\w*weights\[\d+\] = \{{\s*)[^,]+", r"\g<1>50.0f", code)

    report = self_test(tmp_path, FLOAT, damage=damage)
    assert report["first_difference"]["operator"] == operator


def test_a_golden_of_another_model_is_refused(tmp_path):
    b = Builder(1)
    dense(b, data(b, (1, 8)), 4)
    other = Builder(2)
    dense(other, data(other, (1, 8)), 4)
    (tmp_path / "net.tflite").write_bytes(b.build())
    save_golden(record_golden(other.build(), [], random=1), tmp_path / "golden.npz")
    arguments = "-o", tmp_path / "out", "--golden", tmp_path / "golden.npz"
    result = microtwin("compile", tmp_path / "net.tflite", *arguments)
    assert result.status == 2 and "golden" in result.err and not (tmp_path / "out").exists()


def test_the_tutorials_model_needs_no_repair():
    report = compile_model(ROOT / "examples" / "tutorial" / "reader.tflite", "nrf52840")
    assert report.arena.tflm is None and "does not run" in report.notes[0] and report.sources


def test_hybrid_weights_are_refused_with_the_way_out(tmp_path):
    b = Builder()
    weights = b.random_constant((4, 8), "int8", 0.01, 0)
    b.op("FULLY_CONNECTED", [b.input((1, 8)), weights, None], [b.output((1, 4))])
    (tmp_path / "hybrid.tflite").write_bytes(b.build())
    result = microtwin("compile", tmp_path / "hybrid.tflite", "-o", tmp_path / "out")
    assert result.status == 2 and not (tmp_path / "out").exists()
    assert "operator 0 (FULLY_CONNECTED)" in result.err and "microtwin quantize" in result.err


def test_a_custom_operator_calls_the_firmwares_function():
    b = Builder()
    scaled = b.tensor((2, 3))
    b.custom("Scale*/", [b.input((2, 3))], [scaled], raw=b"\x03")
    b.op("NEG", [scaled], [b.output((2, 3))])
    kernel = """
    int net_custom_Scale(const net_tensor *inputs, int input_count, const net_tensor *outputs,
                         int output_count, const uint8_t *options, size_t options_size) {
      const float *x = inputs->data;
      for (int i = 0; i < inputs->shape[0] * inputs->shape[1]; ++i)
        ((float *)outputs->data)[i] = x[i] * options[0];
      return x[0] < 0 || input_count != 1 || output_count != 1 || options_size != 1;
    }"""
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert (
        "NET_ERROR_A_CUSTOM_OPERATOR_FAILED 1"
        in compile_model(b.build(), name="net").sources["net.h"]
    )
    good, bad = run_on_host(compiled(b.build()), [[values], [values - 1]], extra=kernel)
    np.testing.assert_array_equal(good.outputs[0], -3 * values)
    assert (good.status, bad.status) == (0, 1)


def test_an_index_out_of_range_fails_the_run():
    b = Builder()
    b.op("GATHER", [ints(b, 5, 6, 7), b.input((2,), "int32")], [b.output((2,), "int32")], axis=0)
    good, bad = run_on_host(compiled(b.build()), [[[2, 0]], [[1, 3]]])
    assert (good.outputs[0].tolist(), bad.status) == ([7, 5], 1)


def test_a_reset_forgets_state():
    b = Builder()
    x, history = data(b, (1, 1, 1, 2)), b.tensor((1, 3, 1, 2), "int8", 1.0, 0)
    b.custom("CIRCULAR_BUFFER", [x], [history])
    b.op("RESHAPE", [history, ints(b, 3, 2)], [b.output((3, 2), "int8", 1.0, 0)])
    runs = [[np.full((1, 1, 1, 2), value)] for value in (1, 2, 3, 4, 5)]
    results = run_on_host(compiled(b.build()), runs, resets=[3])
    assert [run.outputs[0][:, 0].tolist() for run in results] == [
        [0, 0, 0], [0, 1, 2], [0, 1, 2], [0, 0, 0], [0, 4, 5],
    ]  # fmt: skip
