"""Any bytes give a result or a MicrotwinError: no crash, hang, huge allocation or warning."""

import subprocess
import sys

import pytest

from support.shared import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")


@pytest.mark.parametrize(
    ("reader", "first", "count"),
    [
        ("model", 0, 5000),
        ("model", 5000, 5000),
        ("c_array", 0, 1000),
        ("golden", 0, 1000),
        ("log", 0, 1000),
    ],
)
def test_seeded_mutations(reader, first, count):
    command = [sys.executable, "-m", "fuzz.seeded", reader, str(first), str(count)]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *faults, accepted = result.stdout.splitlines()
    assert not faults
    assert count / 100 < int(accepted) < count, "the mutants are all refused, or none is damaged"
