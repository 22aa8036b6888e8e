"""Ctrl-C, a full disk and a closed pipe leave no half-written file and no traceback."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import microtwin
from support.digits import INT8

COMMAND = Path(sys.executable).with_name("microtwin")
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


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk(old_file, writer):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "MICROTWIN_KERNEL": "fallback"}
    command = [COMMAND, *WRITERS[writer], old_file]
    result = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_files, env=environment
    )
    assert result.returncode == 2 and "cannot be written" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_ctrl_c_while_writing(old_file, monkeypatch, writer):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert microtwin(*WRITERS[writer], old_file).status == 130
    finally:
        signal.signal(signal.SIGINT, previous)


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


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_standard_output_on_a_full_disk():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([COMMAND, "memory", INT8], stdout=full, stderr=subprocess.PIPE)
    assert (
        result.returncode == 2
        and result.stderr.startswith(b"error:")
        and result.stderr.count(b"\n") == 1
    )
