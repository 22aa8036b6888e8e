"""Ctrl-C, a full disk and a closed pipe leave no half-written file and no traceback."""

import json
import os
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.cli import microtwin
from support.digits import INT8
from support.programs import needs_posix

COMMAND = Path(sysconfig.get_path("scripts"), "microtwin")
WRITERS = {
    "run": ["run", INT8, "--random", "200", "-o"],
    "golden": ["golden", "record", INT8, "--random", "9", "--layers", "-o"],
    "optimize": ["optimize", INT8, "-o"],
    "memory": ["memory", INT8, "--html"],
}


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    yield path
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@needs_posix
@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk(old_file, writer):
    import resource

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "MICROTWIN_KERNEL": "fallback"}
    command = [COMMAND, *WRITERS[writer], old_file]
    result = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_files, env=environment
    )
    assert result.returncode == 2 and "cannot be written" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def interruptible():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("writer", WRITERS)
def test_ctrl_c_while_writing(old_file, monkeypatch, interruptible, writer):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    assert microtwin(*WRITERS[writer], old_file).status == 130


@needs_posix
def test_ctrl_c_while_running(old_file):
    def allow_interrupt():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    picture = INT8.with_name("two.png")
    command = [
        COMMAND,
        "run",
        INT8,
        picture,
        "--random",
        "99999",
        "--target",
        "fallback",
        "-o",
        old_file,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=allow_interrupt) as process:
        assert process.stderr.readline().startswith(b"note:")
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read().strip()) == (130, b"")


@pytest.mark.parametrize(
    "arguments", [["memory", INT8], ["run", INT8, "--random", "999", "--json"]]
)
def test_a_closed_pipe(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"MICROTWIN_KERNEL": "fallback"}
    result = subprocess.run(
        [COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (2, b"")


def shell(line, *arguments, **environment):
    command = ["bash", "-c", line, COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@needs_posix
def test_standard_output_as_a_file_adds_to_the_log(tmp_path):
    (log := tmp_path / "ci.log").write_text("earlier\n")
    assert shell('"$0" memory "$1" --csv /dev/stdout >> "$2"', INT8, log).returncode == 0
    assert microtwin("memory", INT8, "--csv", tmp_path / "t.csv").status == 0
    table = (tmp_path / "t.csv").read_text()
    assert log.read_text() == "earlier\n" + table + microtwin("memory", INT8).out


def test_output_is_utf_8_whatever_the_locale(tmp_path):
    (model := tmp_path / "数.tflite").write_bytes(INT8.read_bytes())
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = COMMAND, "check", model, tmp_path / "é.tflite", "--markdown"
    result = subprocess.run(command, capture_output=True, env=environment)
    assert "数.tflite" in result.stdout.decode() and "é.tflite" in result.stderr.decode()


def test_wildcards_are_expanded():
    """By the shell, or on Windows by the command itself."""
    line = f'"{COMMAND}" memory *.tflite --json'
    printed = subprocess.check_output(line, shell=True, cwd=INT8.parent)
    assert len(json.loads(printed)["models"]) == 2


@needs_posix
def test_closed_streams():
    result = shell('"$0" check "$1" >&-', INT8)
    assert (result.returncode, result.stderr) == (2, "error: standard output is closed\n")
    result = shell('"$0" check nothing.tflite 2>&-')
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize("fault", [KeyError("x"), MemoryError(), EOFError(), SystemExit(1)])
def test_no_failure_passes_for_a_negative_answer(monkeypatch, fault):
    def fail(*arguments, **keywords):
        raise fault

    monkeypatch.setattr("microtwin.schema.loading.split_choice", fail)
    assert microtwin("check", INT8).status == 2


@needs_posix
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_standard_output_on_a_full_disk():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([COMMAND, "memory", INT8], stdout=full, stderr=subprocess.PIPE)
    assert (
        result.returncode == 2
        and result.stderr.startswith(b"error:")
        and result.stderr.count(b"\n") == 1
    )
