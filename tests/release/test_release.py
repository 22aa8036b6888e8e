"""Programs written against a release keep working, and what it stored opens whole."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.tools.check import check_model
from microtwin.tools.devices import ArenaSize, load_device
from microtwin.tools.golden import check_golden, check_log, load_golden
from microtwin.tools.memory import compare_to_baseline, measure_memory
from release.surface import surface
from support.digits import FLOAT, INT8

HERE = Path(__file__).parent
FIRST = HERE / "c9fbbdc"


def test_nothing_released_is_lost():
    released = {
        line for file in HERE.glob("*/surface.txt") for line in file.read_text().splitlines()
    }
    assert len(released) > 1000
    assert sorted(released - surface()) == []


def printed(program, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MICROTWIN", "NUMBA"))}
    command = sys.executable, "-c", program, INT8
    return subprocess.check_output(command, env=environment | variables, text=True)


def test_the_variables_that_choose_kernels():
    program = "import sys, microtwin.tools.cli as c; c.main(['inspect', sys.argv[1], '--json'])"
    report = printed(program, MICROTWIN_KERNEL="fallback", MICROTWIN_KERNEL_SOFTMAX="native")
    targets = [operator["target"] for operator in json.loads(report)["operators"]]
    assert targets == ["fallback"] * 6 + ["native"]


@pytest.mark.parametrize("variable", ["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
def test_the_variables_that_place_the_cache(variable, tmp_path):
    program = (
        "import sys; from microtwin.interpreter import Interpreter as I;"
        "i = I(sys.argv[1], target={'*': 'fallback', 'SOFTMAX': 'native'});"
        "import numpy; i.run(numpy.zeros((1, 8, 8, 1), 'int8'))"
    )
    printed(program, **{variable: str(tmp_path)})
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_the_variables_that_name_the_processor():
    program = "from microtwin.interpreter.backends.llvm.codegen.isa import host; print(host())"
    found = printed(program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
    assert "'haswell'" in found
    assert "'+avx2,+fma'" in found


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
