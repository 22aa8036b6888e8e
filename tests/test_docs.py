"""The manual's commands and examples work, and print what it shows.

A page's `console` and `python` blocks run in order, beside a copy of examples/. A command ends in
`# exits N` unless it succeeds. In shown output, `...` stands for any lines and times may differ.
A `python` block may be followed by a `text` block of what it prints.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.api_page import api_page, undocumented
from support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?", re.M | re.S)
TIME = re.compile(r"[\d,.]+ ?(?:µs|ms|s|seconds|samples/s)\b")
KERAS = ".venv/keras/bin/python"
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def comparable(text):
    return [" ".join(TIME.sub("TIME", line).split()) for line in text.splitlines() if line.strip()]


def assert_shown(shown, printed):
    remaining = iter(comparable(printed))
    for line in comparable(shown):
        assert line == "..." or line in remaining, f"{line!r} is not in:\n{printed}"


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / ".venv").symlink_to(ROOT / ".venv")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=environment, **streams)


@pages
def test_examples(page, run):
    if KERAS in page.read_text() and not (ROOT / KERAS).exists() and not os.environ.get("CI"):
        pytest.skip("TensorFlow is not installed: run `make setup`")
    program, expected = "", ""
    for language, code, output in BLOCK.findall(page.read_text()):
        if language == "python":
            program, expected = program + code, expected + output
        elif language == "console":
            for step in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.M)[1:]:
                command, _, shown = step.partition("\n")
                status = re.search(r"# exits (\d)$", command)
                result = run("bash", "-c", command)
                assert result.returncode == int(status[1] if status else 0), result.stdout
                assert_shown(shown, result.stdout)
    if program:
        result = run(sys.executable, "-c", program)
        assert result.returncode == 0, result.stdout
        assert_shown(expected, result.stdout)


@pages
def test_links(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text())):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


def test_every_public_name_has_a_docstring():
    assert undocumented() == []


def test_the_reference_is_current():
    page = ROOT / "docs" / "api.md"
    if os.environ.get("MICROTWIN_RECORD"):
        page.write_text(api_page())
    assert page.read_text() == api_page(), "run `make docs`"
