import subprocess
import sys

import numpy as np
import pytest

from microtwin import Interpreter, __version__
from microtwin.tools.cli.app import COMMANDS
from support.cli import microtwin
from support.digits import DIGITS, INT8
from support.networks import HOSTILE_NAMES, chain
from support.shared import SHARED, model_path, needs_shared


@pytest.mark.parametrize(
    "flags", [[], ["--allocator", "dynamic", "--inplace", "--target", "fallback"]]
)
def test_run_saves_the_outputs(tmp_path, flags):
    x = np.arange(64, dtype=np.int8).reshape(1, 8, 8, 1)
    np.save(tmp_path / "x.npy", x)
    result = microtwin("run", INT8, tmp_path / "x.npy", "-o", tmp_path / "out.npz", *flags)
    assert result.status == 0 and "2,048" in result.out
    with np.load(tmp_path / "out.npz") as saved:
        assert list(saved) == ["output_0"]
        np.testing.assert_array_equal(saved["output_0"], Interpreter(INT8).run(x)[0], strict=True)


def test_random_inputs_follow_the_seed():
    runs = [
        microtwin("run", INT8, "--random", 3, "--seed", s, "--json").json["runs"] for s in (1, 1, 2)
    ]
    assert len(runs[0]) == 3 and runs[0] == runs[1] != runs[2]


def test_a_wrong_shape_shows_what_is_expected(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((7, 7)))
    result = microtwin("run", INT8, tmp_path / "x.npy")
    assert (result.status, "takes int8[1, 8, 8, 1]" in result.err) == (2, True)


@needs_shared
@pytest.mark.parametrize(("picture", "is_person"), [("person.bmp", True), ("no_person.bmp", False)])
def test_person_detection(picture, is_person):
    result = microtwin(
        "run",
        model_path("person_detect"),
        SHARED / "samples" / picture,
        "--values",
        "quantized",
        "--json",
    )
    (((nobody, person),),) = result.json["runs"][0]["outputs"]
    assert (person > nobody) == is_person


@needs_shared
def test_run_says_in_one_line_that_tflm_would_refuse():
    result = microtwin("run", model_path("cnn_hybrid"), "--random", 1)
    (line,) = result.err.splitlines()
    assert result.status == 0 and "TFLM would refuse" in line and "hybrid" in line


def test_inspect_and_profile_describe_each_operator():
    target = "--target", "CONV_2D=fallback"
    listed = microtwin("inspect", INT8, *target, "--json").json["operators"]
    timed = microtwin("profile", INT8, *target, "--json").json["operators"]
    assert (listed[0]["multiply_adds"], listed[0]["weight_bytes"]) == (8 * 8 * 8 * 9, 8 * 9 + 8 * 4)
    variants = ["fallback" if op["name"] == "CONV_2D" else "native" for op in listed]
    assert [op["target"] for op in listed] == [op["variant"] for op in timed] == variants
    assert all(op["microseconds"] > 0 for op in timed)
    assert "CONV_2D" in microtwin("profile", INT8).out


def test_one_small_run_loads_neither_the_compiler_nor_the_rewrites():
    script = (
        "import sys; from microtwin.tools.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, "run", INT8, DIGITS / "two.png"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "microtwin.interpreter.core.graph" in loaded
    assert not {"llvmlite", "microtwin.passes.repair", "microtwin.passes.splitting"} & {*loaded}


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text_in_the_terminal(tmp_path, name):
    (tmp_path / "m.tflite").write_bytes(chain([name, "b"]))
    for command in (["inspect"], ["memory", "--detail"]):
        printed = microtwin(*command, tmp_path / "m.tflite").out
        assert name.replace("\x1b", "\\x1b") in printed and "\x1b" not in printed


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_bad_usage(command):
    words = ["golden", "check"] if command == "golden" else [command]
    assert "--json" in microtwin(*words, "--help").out
    assert microtwin(*words, "--no-such-flag").status == 2


def test_the_examples_never_replace_a_folder(tmp_path):
    assert microtwin("examples", "-o", tmp_path / "copy").status == 0
    labels = tmp_path / "copy" / "digits" / "labels.txt"
    assert labels.read_bytes() == (DIGITS / "labels.txt").read_bytes()
    labels.write_text("mine")
    again = microtwin("examples", "-o", tmp_path / "copy")
    assert (again.status, "-o" in again.err, labels.read_text()) == (2, True, "mine")


def test_version():
    assert microtwin("--version").out == f"microtwin {__version__}\n"


def test_the_shell_completes_commands_and_flags(monkeypatch):
    monkeypatch.setenv("_MICROTWIN_COMPLETE", "complete_bash")
    for words, expected in (("microtwin opt", "optimize"), ("microtwin check --dev", "--device")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert microtwin().out.split() == [expected]


@pytest.mark.parametrize("command", ["export", "memory", "latency", "optimize", "fix"])
def test_a_second_device_is_never_dropped(command, tmp_path):
    output = [] if command in ("memory", "latency") else ["-o", tmp_path / "out"]
    result = microtwin(command, INT8, *output, "--device", "esp32", "--device", "nrf52840")
    assert (result.status, "more than once: esp32, nrf52840" in result.err) == (2, True)
    assert not list(tmp_path.iterdir())


def test_the_help_groups_the_commands_and_cuts_no_summary():
    text = " ".join(microtwin("--help").out.split())
    assert "Will it run: check List everything" in text and "Ship it: export" in text
    assert "..." not in text.partition("Will it run")[2]
    assert [name for name in COMMANDS if f" {name} " not in text] == []
