"""The tutorial's conversion. It needs TensorFlow, so only `make test-keras` runs this file."""

import subprocess

from microtwin import check_model, evaluate, fix_model
from support.digits import TEST_SET
from support.shared import ROOT

TUTORIAL = ROOT / "examples" / "tutorial"


def test_the_script_makes_a_model_like_the_shipped_one(tmp_path):
    python = ROOT / ".venv" / "keras" / "bin" / "python"
    subprocess.run([python, TUTORIAL / "convert.py"], cwd=tmp_path, check=True)
    new, shipped = (check_model(f / "reader.tflite", "nrf52840") for f in (tmp_path, TUTORIAL))
    assert [f.defect for f in new.blockers] == [f.defect for f in shipped.blockers] != []
    fixed = fix_model(tmp_path / "reader.tflite", "nrf52840")
    assert evaluate(fixed.data, TEST_SET, require=["accuracy>=0.95"]).passed
