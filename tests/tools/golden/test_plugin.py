import subprocess
import sys

import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.tools.golden import load_golden
from microtwin.tools.golden.guarding import guard_model
from microtwin.tools.inputs import InputOptions
from support.builder import Builder
from support.digits import DIGITS, FLOAT, INT8
from support.networks import with_negated_weights
from support.streams import accumulator

SEVERAL = """import pytest

def test_calls(microtwin_golden):
    for model in {models}:
        microtwin_golden(model)

@pytest.mark.parametrize("model", {models} * 2, ids=["a+b", "a*b", "int8", "INT8"])
def test_ids(microtwin_golden, model):
    microtwin_golden(model)
"""


def pytest_in(folder, *flags):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:hypothesispytest", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout


@pytest.fixture
def project(tmp_path):
    (tmp_path / "model.tflite").write_bytes(INT8.read_bytes())

    def run(*flags, arguments=""):
        test = (
            f"def test_it(microtwin_golden):\n    microtwin_golden('model.tflite', {arguments})\n"
        )
        (tmp_path / "test_model.py").write_text(test)
        return pytest_in(tmp_path, *flags)

    return run


def test_from_a_missing_golden_to_a_caught_change(project, tmp_path):
    status, output = project()
    assert (status, "is missing" in output) == (1, True)
    assert project("--microtwin-update", arguments=f"inputs=[{str(DIGITS / 'two.png')!r}]")[0] == 0
    assert (tmp_path / "goldens" / "test_model.test_it.npz").exists()
    assert project()[0] == 0
    status, output = project(arguments=f"inputs=[{str(DIGITS / 'four.png')!r}]")
    assert (status, "other inputs" in output) == (1, True)
    (tmp_path / "model.tflite").write_bytes(with_negated_weights(INT8.read_bytes(), 2))
    status, output = project()
    assert (status, "first difference: operator 2 (CONV_2D)" in output) == (1, True)
    assert project("--microtwin-update")[0] == project()[0] == 0


def test_each_call_and_each_id_has_its_own_golden(tmp_path):
    (tmp_path / "test_model.py").write_text(SEVERAL.format(models=[str(INT8), str(FLOAT)]))
    assert pytest_in(tmp_path, "--microtwin-update")[0] == 0
    status, output = pytest_in(tmp_path)
    assert (status, "5 passed" in output) == (0, True)
    assert len({path.name.lower() for path in (tmp_path / "goldens").iterdir()}) == 6


def test_the_fixture_takes_a_device_feeds_resets_and_input_options(tmp_path):
    (tmp_path / "m.tflite").write_bytes(accumulator())
    np.save(tmp_path / "x.npy", np.full((4, 2), 10.0))
    settings = {"feeds": ["0=state"], "reset_every": 2, "device": "cortex-m4"}
    settings["options"] = InputOptions(std=(10,))

    def guard(update=False, inputs="x.npy", **changes):
        path = tmp_path / "g.npz"
        return guard_model("m.tflite", path, inputs, tmp_path, update=update, **settings | changes)

    for inputs, kept in (("x.npy", {}), (None, {"feeds": None, "reset_every": None})):
        assert guard(update=True, inputs=inputs, **kept) is None
        golden = load_golden(tmp_path / "g.npz")
        assert golden.outputs[0][:, 0, 0].tolist() == [-18, -16, -18, -16]
        assert golden.arithmetic == load_device("cortex-m4").build.arithmetic != "tflm"
        assert guard() is None
    assert "other feeds" in guard(feeds=[])
    assert "other resets" in guard(reset_every=3)
    assert "other inputs" in guard(options=InputOptions())


def test_the_fixture_warns_when_the_device_would_refuse(tmp_path):
    b = Builder()
    b.op("GELU", [b.input((2,))], [b.output((2,))])
    for update in (True, False):
        with pytest.warns(UserWarning, match="would refuse"):
            assert guard_model(b.build(), tmp_path / "g.npz", None, tmp_path, update=update) is None


def test_importing_it_loads_nothing_heavy():
    script = "import sys, microtwin.tools.pytest_plugin; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
