"""The cache of machine code."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from microtwin.interpreter.backends.llvm.codegen import cache
from support.digits import INT8

DAY = 24 * 3600


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MICROTWIN_CACHE_DIR", str(tmp_path))
    return tmp_path / "microtwin" / cache._version()


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)
    return path


def test_kernels_are_compiled_once(folder):
    script = f"from microtwin.interpreter import Interpreter as I; I({str(INT8)!r}).prepare()"

    def compiles():
        run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
        return b"compiling" in run.stderr

    assert [compiles(), compiles()] == [True, False]
    next(folder.iterdir()).write_bytes(b"damaged")
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_run(folder):
    cache.write("first", b"code")
    shutil.copy(folder / "first", folder / "second")
    assert [cache.read("first"), cache.read("second")] == [b"code", None]


def test_the_version_follows_formulas_outside_the_native_target(tmp_path, monkeypatch):
    copy = shutil.copytree(cache._INTERPRETER, tmp_path / "interpreter")
    monkeypatch.setattr(cache, "_INTERPRETER", copy)
    before = cache._version.__wrapped__()
    with (copy / "core" / "fixed_point.py").open("a") as source:
        source.write("INT32_MAX -= 1\n")
    assert cache._version.__wrapped__() != before


def test_a_failed_write_leaves_nothing(folder):
    (folder / "taken").mkdir(parents=True)
    cache.write("taken", b"code")
    assert [path.name for path in folder.iterdir()] == ["taken"]


@pytest.mark.parametrize(("days", "kept"), [([1, 29, 31], 2), (range(20), 15)])
def test_versions_out_of_use_are_removed(folder, days, kept):
    others = [folder.with_name(f"{day:016x}") for day in days]
    for path, day in zip([*others, folder.with_name("notes")], [*days, 99], strict=True):
        path.mkdir(parents=True)
        aged(path, day * DAY)
    cache.write("entry", b"code")
    assert set(folder.parent.iterdir()) == {folder, folder.with_name("notes"), *others[:kept]}


def test_what_a_killed_process_left_is_removed(folder):
    folder.mkdir(parents=True)
    for name, seconds in (("old.tmp", DAY), ("being written.tmp", 1)):
        (folder / name).touch()
        aged(folder / name, seconds)
    cache.write("entry", b"code")
    assert {path.name for path in folder.iterdir()} == {"entry", "being written.tmp"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_a_relative_cache_home_is_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MICROTWIN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cache.write("entry", b"code")
    assert list(Path().rglob("entry")) == [Path("home/.cache/microtwin", cache._version(), "entry")]
