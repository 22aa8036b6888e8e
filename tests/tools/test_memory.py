import csv
import html
import json
import os
import re
import subprocess

import pytest

from microtwin.interpreter import Interpreter
from microtwin.tools.memory import measure_memory
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import HOSTILE_NAMES, branchy, chain
from support.programs import needs
from support.shared import model_path, needs_shared


def test_the_figures_of_a_chain():
    report = measure_memory(chain("abcd", width=10))
    assert vars_of(report.strategies) == [192, 48, 80, 40, 96, 48]
    assert [use.live_bytes for use in report.operators] == [96] * 3
    assert (report.lower_bound, report.peak.operator) == (96, 0)
    assert [buffer.name for buffer in report.peak_buffers] == ["a", "b"]
    assert (report.shared, report.overwritten_inputs) == ((), (0,))
    (shared,) = measure_memory(chain("abc", width=10)).shared
    assert vars_of(shared) == [0, 0, 40]


def vars_of(record):
    return [getattr(record, name) for name in record.__slots__]


@pytest.mark.parametrize("model", [INT8, branchy()], ids=["digits", "branchy"])
@pytest.mark.parametrize("allocator", ["static", "dynamic"])
@pytest.mark.parametrize("inplace", [False, True])
def test_strategies_are_what_the_allocators_use(model, allocator, inplace):
    interpreter = Interpreter(model, allocator=allocator, inplace=inplace)
    interpreter.run(*random_runs(interpreter, 1)[0])
    strategy = allocator + "_inplace" * inplace
    assert getattr(measure_memory(model).strategies, strategy) == interpreter.arena_bytes


def test_json():
    report = microtwin("memory", INT8, "--json").json
    arena, flash = report["arena"], report["flash"]
    assert list(arena) == ["head", "tail", "used", "minimum"]
    assert sum(report["tail_parts"].values()) == arena["tail"]
    assert flash["weights"] + flash["structure"] == flash["total"] == INT8.stat().st_size
    assert flash["weights"] == microtwin("inspect", INT8, "--json").json["weight_bytes"]
    assert report["estimates"] == []


def test_a_custom_operator_makes_an_estimate():
    b = Builder()
    b.custom("Mine", [b.input((4,))], [b.output((4,))])
    assert "Mine is a custom operator" in measure_memory(b.build()).estimates[0]


def test_a_profile_from_a_file(tmp_path):
    profile = tmp_path / "board.toml"
    profile.write_text('extends = "cortex-m4"\n[operators]\nSOFTMAX = { init = [216] }\n')
    usual, own = measure_memory(INT8), measure_memory(INT8, profile)
    assert (own.device, own.arena.tail - usual.arena.tail) == ("board", 160)
    assert own.estimates == ("SOFTMAX has no measured rule",)
    profile.write_text('extends = "cortex-m4"\nrom = 1\n')
    assert "unknown key 'rom'" in microtwin("memory", INT8, "--device", profile).err


@pytest.mark.parametrize("models", [[INT8], [INT8, FLOAT]], ids=["one", "two"])
def test_baseline(tmp_path, models):
    saved, baseline = microtwin("memory", *models, "--json").json, tmp_path / "old.json"
    baseline.write_text(json.dumps(saved), "utf-16")  # As PowerShell redirects.
    assert microtwin("memory", *models[::-1], "--baseline", baseline).status == 0
    saved.get("models", [saved])[-1]["arena"]["minimum"] -= 16
    baseline.write_text(json.dumps(saved))
    result = microtwin("memory", *models, "--baseline", baseline)
    assert (result.status, "minimum grew by 16 bytes" in result.err) == (1, True)
    assert (
        microtwin(
            "memory", *models, "--baseline", baseline, "--device", "cortex-m4-cmsis-nn"
        ).status
        == 2
    )


@pytest.mark.parametrize("content", ["", "[]", '{"arena": {}}', '{"models": []}'])
def test_an_unusable_baseline(tmp_path, content):
    (tmp_path / "old.json").write_text(content)
    assert microtwin("memory", INT8, "--baseline", tmp_path / "old.json").status == 2


def test_csv_keeps_a_formula_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=1+1,.tflite").write_bytes(INT8.read_bytes())
    assert microtwin("memory", "=1+1,.tflite", FLOAT, "--csv", "out.csv").status == 0
    first, second = csv.DictReader((tmp_path / "out.csv").read_text("utf-8").splitlines())
    assert first["model"] == "'=1+1,.tflite"
    assert int(second["minimum"]) == measure_memory(FLOAT).arena.minimum


HOVER = """<script>
const seen = [...document.querySelectorAll(".map .mark:not(.band)")].map(mark => {
  const box = mark.getBoundingClientRect();
  const [clientX, clientY] = [box.x + box.width / 2, box.y + box.height / 2];
  const event = new PointerEvent("pointermove", { bubbles: true, clientX, clientY });
  document.elementFromPoint(clientX, clientY).dispatchEvent(event);
  return tip.checkVisibility() && tip.textContent;
});
document.title = JSON.stringify([seen, document.querySelectorAll("#x, [src], [href]").length]);
</script>"""


@needs("chromium")
def test_the_page_in_a_browser(tmp_path):
    model, page = tmp_path / "model.tflite", tmp_path / "page.html"
    model.write_bytes(chain(HOSTILE_NAMES))
    assert microtwin("memory", model, "--html", page).status == 0
    page.write_text(page.read_text("utf-8") + HOVER)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    tips, foreign = json.loads(html.unescape(re.search("<title>(.*?)</title>", document)[1]))
    assert [tip.split("\n")[0] for tip in tips] == [
        name.replace("\x1b", "\\x1b") for name in HOSTILE_NAMES
    ]
    assert all("32 bytes at offset" in tip for tip in tips)
    assert foreign == 0


def test_the_answer_comes_first_and_the_detail_on_request():
    brief, whole = (microtwin("memory", INT8, *flags).out for flags in ([], ["--detail"]))
    assert brief.splitlines()[0].endswith("needs an arena of 3,680 bytes.")
    assert ("live bytes" in brief, "live bytes" in whole) == (False, True)


@needs_shared
@pytest.mark.parametrize(
    ("device", "names", "used", "minimum"),
    [
        ("cortex-m4-cmsis-nn", "audio_preprocessor_int8 micro_speech_quantized", 12116, 12128),
        ("cortex-m55-cmsis-nn", "okay_nabu_v2 vad_v2 kws_ref_model", 49220, 49232),
        ("cortex-m4", "ad01_int8 keyword_scrambled hello_world_int8", 15172, 16896),
    ],
)
def test_a_shared_arena_is_that_of_real_tflm(device, names, used, minimum):
    """On an emulated core, the exported set-up allocated in `minimum`, and not in 16 less."""
    models = map(model_path, names.split())
    shared = microtwin("memory", *models, "--shared", "--device", device, "--json").json["shared"]
    assert (shared["used"], shared["minimum"]) == (used, minimum)


def test_a_shared_arena_has_the_largest_head_and_one_allocator():
    report = microtwin("memory", INT8, FLOAT, "--shared", "--json").json
    first, second = (model["arena"] for model in report["models"])
    assert report["shared"]["head"] == second["head"] > first["head"]
    assert abs(first["tail"] + second["tail"] - 116 - report["shared"]["tail"]) < 16
    assert report["shared"].keys() >= microtwin("memory", INT8, "--json").json["arena"].keys()
