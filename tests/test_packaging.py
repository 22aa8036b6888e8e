"""Installed from a wheel or a git URL, the package works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.shared import ROOT

DIGITS = ROOT / "examples" / "digits"
FOLDERS = ["schema", "static_alloc", "interpreter", "devices", "passes", "codegen", "tools"]
PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def files(root, folders=FOLDERS):
    paths = (path for folder in folders for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}


def wheel(source):
    call(*PIP, "wheel", *OFFLINE, source, "--wheel-dir", source / "dist")
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call("git", *author, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installation(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    )
    call(*PIP, "install", *OFFLINE, "--target", site, package(source))
    shutil.rmtree(source)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "microtwin"}
    assert files(site / "microtwin") == files(ROOT)
    # -S leaves out the editable installation; the dependencies come through the path.
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"}
    arguments = "run", DIGITS / "digits_int8.tflite", DIGITS / "seven.png"
    command = sys.executable, "-S", site / "bin" / "microtwin", *arguments
    program = f"import microtwin; print(microtwin.check_model({str(arguments[1])!r}).passed)"
    assert call(sys.executable, "-S", "-c", program, cwd=tmp_path, env=environment) == "True\n"
    # Python looks in the current folder first, so nothing in the checkout may be named microtwin.
    assert call(sys.executable, "-S", "-c", program, cwd=ROOT, env=environment) == "True\n"
    assert (site / "microtwin" / "py.typed").exists()
    assert "seven" in call(*command, "--labels", DIGITS / "labels.txt", cwd=site, env=environment)
    call(*command[:3], "examples", cwd=tmp_path, env=environment)
    copied = files(tmp_path, ["examples"]) | {Path("examples/__init__.py")}
    assert copied == files(ROOT, ["examples"])
