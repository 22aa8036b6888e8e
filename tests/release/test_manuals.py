"""Programs that follow a release's manual keep working.

Each release's `manual.toml` lists what its manual showed: the `names` in a module or class, a
function's `keywords` (with `@N` for one that may be passed at position N), a command's `flags`,
and the paths of its `json` keys. Anything else may change.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from support.cli import microtwin
from support.digits import DIGITS, INT8, TEST_SET

HERE = Path(__file__).parent
MANUALS = [tomllib.loads(path.read_text("utf-8")) for path in HERE.glob("*/manual.toml")]

# Between them, these fill every list and optional record that the manuals show.
REPORTS = """
run digits_int8.tflite seven.png --labels labels.txt
inspect digits_int8.tflite
profile digits_int8.tflite --runs 1
check digits_int8.tflite --device nrf52840
check digits_float.tflite --ram 1K
check digits_int8.tflite digits_float.tflite --device esp32@esphome
fix digits_int8.tflite --device esp32@esphome -o fixed.tflite
latency digits_int8.tflite --device nrf52840
devices esp32
calibrate arduino_probe.log -o board.toml
memory digits_int8.tflite digits_float.tflite --shared
memory digits_float.tflite --baseline baseline.json
optimize digits_int8.tflite --time-limit 0 -o small.tflite
golden record digits_int8.tflite test_set.npz --layers -o golden.npz
golden check digits_int8.tflite golden.npz --arithmetic single-rounding
diff digits_float.tflite digits_int8.tflite --random 2
eval digits_int8.tflite test_set.npz --labels labels.txt --against digits_float.tflite
stream digits_int8.tflite scan.npy --sample-rate 100 --hop 80ms --watch 7 --truth 0.08
export digits_int8.tflite --device nrf52840 -o firmware
"""


def shown(kind):
    """Parametrise a test by each subject of a table, with the words that any manual had for it."""
    words = defaultdict(set)
    for manual in MANUALS:
        for subject, text in manual[kind].items():
            words[subject].update(text.split())
    return pytest.mark.parametrize(("subject", "words"), sorted(words.items()), ids=sorted(words))


@shown("names")
def test_names(subject, words):
    owner = resolve_name(subject)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    assert {word for word in words if not hasattr(owner, word)} <= {f.name for f in fields}


@shown("keywords")
def test_keywords(subject, words):
    parameters = inspect.signature(resolve_name(subject)).parameters.values()
    found = {p.name for p in parameters}
    found |= {f"{p.name}@{i}" for i, p in enumerate(parameters) if p.kind != p.KEYWORD_ONLY}
    assert words - found == set()


@shown("flags")
def test_flags(subject, words):
    assert words - set(microtwin(*subject.split(), "--help").out.replace(",", " ").split()) == set()


def key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from key_paths(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, prefix)


@pytest.fixture(scope="module")
def printed_keys(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("reports"), defaultdict(set)
    shutil.copytree(DIGITS, folder, dirs_exist_ok=True)
    shutil.copy(HERE / "c9fbbdc" / "baseline.json", folder)
    np.save(folder / "scan.npy", np.load(TEST_SET)["x"][:10].reshape(-1, 8))
    with contextlib.chdir(folder):
        for words in map(str.split, REPORTS.strip().splitlines()):
            result = microtwin(*words, "--json")
            assert result.status in (0, 1), f"{words}: {result.err}"
            keys[" ".join(words[: 1 + (words[0] == "golden")])].update(key_paths(result.json))
    return keys


@pytest.mark.xdist_group("release")
@shown("json")
def test_json_keys(subject, words, printed_keys):
    assert words - printed_keys[subject] == set()


def run_with(variables, *arguments):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MICROTWIN")}
    command = sys.executable, "-c", "import microtwin.tools.cli as cli; cli.main()", *arguments
    return json.loads(subprocess.check_output([*command, "--json"], env=environment | variables))


def test_the_variables_that_choose_kernels():
    variables = {"MICROTWIN_KERNEL": "fallback", "MICROTWIN_KERNEL_SOFTMAX": "native"}
    operators = run_with(variables, "inspect", INT8)["operators"]
    assert [operator["target"] for operator in operators] == ["fallback"] * 6 + ["native"]


def test_the_variable_that_places_the_cache(tmp_path):
    targets = "--target", "fallback", "--target", "SOFTMAX=native"
    run_with({"MICROTWIN_CACHE_DIR": str(tmp_path)}, "run", INT8, *targets)
    assert any(path.is_file() for path in (tmp_path / "microtwin").rglob("*"))
