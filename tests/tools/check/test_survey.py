"""Several models in one table."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from microtwin.devices.arena import measure_arena
from microtwin.tools.check import check_models
from support import faults
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8
from support.programs import needs, needs_posix
from support.shared import ROOT


def write(path, units):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(faults.dense(Builder(), units).build())
    return path


def save(path, *arguments):
    path.write_text(microtwin(*arguments, "--json").out)
    return path


def cells(markdown):
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in rows]


def test_ten_models_against_a_baseline_that_lacks_one(tmp_path):
    device = "--device", "nrf52840"
    old = [write(tmp_path / "base" / f"m{i}.tflite", 4) for i in (*range(9), "gone")]
    new = [write(tmp_path / "head" / f"m{i}.tflite", 2052 if i == 3 else 4) for i in range(10)]
    baseline = save(tmp_path / "old.json", "check", *old, *device)
    result = microtwin("check", *new, *device, "--baseline", baseline, "--markdown")
    headers, _, *rows = cells(result.out)
    table = [dict(zip(headers, row, strict=True)) for row in rows]
    assert result.status == 0 and len(table) == 11
    assert [row["verdict"] for row in table] == ["PASS"] * 10 + ["removed"]
    assert {(row["runs"], row["fits"]) for row in table[:10]} == {("yes", "yes")}
    changes = [row["arena change"] for row in table[:10]]
    growth = measure_arena(new[3], device[1]).minimum - measure_arena(old[3], device[1]).minimum
    assert changes == ["0", "0", "0", f"+{growth:,}", *["0"] * 5, "added"]
    assert table[3]["flash change"] == "+16,384"
    assert float(table[3]["ms"]) > float(table[2]["ms"]) > 0 < float(table[3]["ms change"])


def test_each_model_has_its_own_verdict(tmp_path):
    (stale := tmp_path / "stale.tflite").write_bytes(faults.stale_dilated())
    result = microtwin("check", INT8, FLOAT, stale, "--ram", "8K", "--json")
    found = [(model["runs"], model["fits"], model["passed"]) for model in result.json["models"]]
    assert found == [(True, True, True), (True, False, False), (False, True, False)]
    assert result.status == 1 and not result.json["passed"]
    text = microtwin("check", INT8, FLOAT, stale, "--ram", "8K").out
    assert "over the budget" in text and "(1 of 3 models pass)" in text


def test_an_unreadable_model_gets_a_row_and_status_2(tmp_path):
    (broken := tmp_path / "broken.tflite").write_bytes(b"\0" * 64)
    result = microtwin("check", INT8, broken, "--markdown")
    assert [row[1] for row in cells(result.out)[2:]] == ["PASS", "unreadable"]
    assert result.status == 2 and "broken.tflite" in result.err


def test_names_stay_text_in_markdown(tmp_path):
    model = write(tmp_path / "a|b <img src=x> *c* [d](e) `f` _g_ h_i\n.tflite", 4)
    headers, _, row = cells(microtwin("check", model, "--markdown").out)
    assert len(row) == len(headers)
    assert row[0].endswith(r"a\|b &lt;img src=x&gt; \*c\* \[d\](e) \`f\` \_g\_ h_i\\n.tflite")


def test_namesakes_pair_by_their_folders(tmp_path):
    for side in ("base", "head"):
        (tmp_path / side).mkdir()
    old = [write(tmp_path / "base" / name / "model.tflite", n) for name, n in (("a", 4), ("b", 36))]
    new = [write(tmp_path / "head" / name / "model.tflite", 36) for name in "cab"]
    survey = check_models(new, baseline=save(tmp_path / "old.json", "check", *old))
    assert [report.change and report.change.flash for report in survey.models] == [None, 256, 0]
    assert (survey.added, survey.removed) == ((str(new[0]),), ())


@pytest.mark.parametrize(("saves", "reads"), [("memory", "check"), ("check", "memory")])
def test_memory_and_check_read_each_others_baselines(tmp_path, saves, reads):
    baseline = save(tmp_path / "old.json", saves, INT8)
    result = microtwin(reads, FLOAT, "--baseline", baseline)
    assert "6,000" in result.out + result.err


def test_a_baseline_of_another_device_is_refused(tmp_path):
    baseline = save(tmp_path / "old.json", "check", INT8, "--device", "rp2040")
    result = microtwin("check", INT8, FLOAT, "--baseline", baseline)
    assert result.status == 2 and "is for the device 'rp2040'" in result.err


def manuals_job():
    page = (ROOT / "docs" / "check.md").read_text("utf-8")
    (job,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])["jobs"].values()
    return job, [step["run"] for step in job["steps"] if step.get("shell")]


# It lists the comments in comments.json as `gh api --jq` does, and logs any other call.
GH = """#!/bin/bash
if [ "$3" = --paginate ]; then jq -r "$5" comments.json; else echo "$@" >> calls; fi
"""


@needs_posix
@needs("jq")
@pytest.mark.parametrize("has_own", [False, True])
def test_the_job_replaces_only_its_own_comment(tmp_path, has_own):
    bot, mark = {"login": "github-actions[bot]"}, "<!-- microtwin: models -->"
    comments = [{"id": 1, "user": bot, "body": f"{mark}\nOld table"}] * has_own + [
        {"id": 2, "user": bot, "body": "Another workflow's report"},
        {"id": 3, "user": {"login": "someone"}, "body": f"{mark} quoted"},
    ]
    (tmp_path / "comments.json").write_text(json.dumps(comments))
    (tmp_path / "table.md").write_text("New table\n")
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PR": "7", "MARK": mark}
    command = "bash", "-eo", "pipefail", "-c", manuals_job()[1][1]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    target = "comments/1 -X PATCH" if has_own else "7/comments"
    expected = f"api repos/{{owner}}/{{repo}}/issues/{target} -F body=@comment.md\n"
    assert (tmp_path / "calls").read_text() == expected
    assert (tmp_path / "comment.md").read_text() == f"{mark}\nNew table\n"


@needs_posix
@pytest.mark.parametrize("known", [0, 2])
def test_the_manuals_job_for_pull_requests(tmp_path, known):
    job, (script, _) = manuals_job()
    (tmp_path / "base").mkdir()
    for number in range(2):
        write(tmp_path / "models" / f"m{number}.tflite", 4)
    for number in range(known):
        write(tmp_path / "base" / "models" / f"m{number}.tflite", 4)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | job["env"] | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=variables, check=True
    )
    rows = cells((tmp_path / "summary.md").read_text())[2:]
    assert [row[-3] for row in rows] == ["0" if known else "added"] * 2
