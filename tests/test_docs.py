"""The manual's commands and examples work, and print what it shows.

A page's `console` and `python` blocks run in order, beside a copy of examples/. A command ends in
`# exits N` unless it succeeds. In shown output, `...` stands for any lines and times may differ.
A `python` block may be followed by a `text` block of what it prints. A block that follows
"Save this as `NAME`:" is written to that file. Commands run in the system's shell, cmd on Windows.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

from support.api_page import api_page, undocumented
from support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?:[Ss]ave this as `([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?",
    re.M | re.S,
)
TIME = re.compile(r"[\d,.]+ ?(?:µs|ms|s|seconds|samples/s)\b")
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def comparable(text):
    text = text.replace(os.sep, "/")
    return [" ".join(TIME.sub("TIME", line).split()) for line in text.splitlines() if line.strip()]


def assert_shown(shown, printed):
    remaining = iter(comparable(printed))
    for line in comparable(shown):
        assert line == "..." or line in remaining, f"{line!r} is not in:\n{printed}"


@pytest.fixture
def run(page, tmp_path):
    if page.stem != "tutorial":  # It starts in an empty folder.
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join(
        [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return partial(subprocess.run, cwd=tmp_path, env=environment, **streams)


@pages
def test_examples(page, run, tmp_path):
    program, expected = "", ""
    for file, language, code, output in BLOCK.findall(page.read_text("utf-8")):
        if file:
            (tmp_path / file).write_bytes(code.encode())
        elif language == "python":
            program, expected = program + code, expected + output
        elif language == "console":
            for step in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.M)[1:]:
                command, _, shown = step.partition("\n")
                command, _, status = command.partition("  # exits ")
                if command.startswith("cc ") and not shutil.which("cc"):
                    pytest.skip("the rest of this page needs a C compiler")
                result = run(command, shell=True)
                assert result.returncode == int(status or 0), result.stdout
                assert_shown(shown, result.stdout)
    if program:
        result = run([sys.executable, "-c", program])
        assert result.returncode == 0, result.stdout
        assert_shown(expected, result.stdout)


@pages
def test_links(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


def test_every_public_name_has_a_docstring():
    assert undocumented() == []


def test_the_reference_is_current():
    page = ROOT / "docs" / "api.md"
    if os.environ.get("MICROTWIN_RECORD"):
        page.write_text(api_page(), "utf-8")
    assert page.read_text("utf-8") == api_page(), "run `make docs`"
