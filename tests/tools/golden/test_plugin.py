import subprocess
import sys

import pytest

from support.digits import DIGITS, INT8
from support.networks import with_negated_weights


@pytest.fixture
def project(tmp_path):
    (tmp_path / "model.tflite").write_bytes(INT8.read_bytes())

    def run(*flags, arguments=""):
        test = (
            f"def test_it(microtwin_golden):\n    microtwin_golden('model.tflite', {arguments})\n"
        )
        (tmp_path / "test_model.py").write_text(test)
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:hypothesispytest", *flags]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, result.stdout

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


def test_importing_it_loads_nothing_heavy():
    script = "import sys, microtwin.tools.pytest_plugin; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
