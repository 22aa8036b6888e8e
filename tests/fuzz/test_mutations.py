"""Any bytes give a result or a MicrotwinError: no crash, hang, huge allocation or warning."""

import os
import subprocess
import sys

import pytest

from support.shared import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")


QUICK = {"model": 2000, "c_array": 1000, "golden": 400, "log": 1000}
QUICK |= dict.fromkeys(("table", "truth", "npy", "picture", "clip"), 300)


@pytest.mark.parametrize("reader", QUICK)
def test_seeded_mutations(reader):
    count = int(os.environ.get("MICROTWIN_MUTANTS", QUICK[reader]))
    command = [sys.executable, "-m", "fuzz.seeded", reader, "0", str(count)]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *faults, accepted = result.stdout.splitlines()
    assert not faults
    assert count / 100 < int(accepted) < count, "the mutants are all refused, or none is damaged"
