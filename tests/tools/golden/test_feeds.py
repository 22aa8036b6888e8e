"""Goldens of models whose state lies outside them."""

import json
import subprocess

import numpy as np
import pytest

from microtwin import export_firmware
from microtwin.schema import InputError
from microtwin.tools.golden import check_golden, check_log, load_golden, record_golden, save_golden
from support.cli import microtwin
from support.programs import STRICT_C, needs
from support.streams import accumulator

RUNS = [np.int8([[2 * n, -4]]) for n in range(1, 6)]

# The accumulator, on a device whose output lies on its second input. SKEW spoils run 0 by a step.
DEVICE = r"""#include <stdio.h>
#include "net_golden.h"
static signed char tensors[2][2];
static int runs;
static int reset(void) { return 0; }
static void* input(size_t at, size_t bytes) { return bytes == 2 ? tensors[at] : NULL; }
static const void* output(size_t at, size_t bytes) { return input(at + 1, bytes); }
static void print(const char* line) { fputs(line, stdout); }
static int invoke(void) {
  int i, skew = runs++ ? 0 : SKEW;
  for (i = 0; i < 2; ++i)
    tensors[1][i] = (signed char)((tensors[0][i] + 20) / STEPS + tensors[1][i] - 20 + skew);
  return 0;
}
int main(void) {
  const net_golden_port port = {reset, invoke, input, output, print};
  return net_golden_run(&port);
}
"""


def manifest(path):
    with np.load(path) as arrays:
        return json.loads(arrays["manifest"].tobytes())


def test_a_golden_keeps_its_feeds(tmp_path):
    model, path = tmp_path / "m.tflite", tmp_path / "g.npz"
    model.write_bytes(accumulator())
    np.save(tmp_path / "x.npy", RUNS)
    words = tmp_path / "x.npy", "--feed", "output_0=state", "--reset-every", 3, "--layers"
    assert microtwin("golden", "record", model, *words, "-o", path, "--json").json["sequences"] == 2
    assert manifest(path)["feeds"] == [{"output": 0, "input": 0}]
    golden = load_golden(path)
    assert (golden.outputs[0][:, 0, 0] + 20).tolist() == [2, 6, 12, 8, 18]
    assert (golden.inputs[0][:, 0, 0] + 20).tolist() == [0, 2, 6, 0, 8]
    assert microtwin("golden", "check", model, path).status == 0
    # Rounding to a coarser state errs by 4 steps at most. Only feeding adds such errors up.
    assert check_golden(accumulator(4.0), golden).first_difference.max_steps == 8


def test_a_feed_that_the_tensors_lack_is_damage(tmp_path):
    save_golden(record_golden(accumulator(), RUNS, feeds="0=0"), tmp_path / "g.npz")
    text = json.dumps(manifest(tmp_path / "g.npz") | {"feeds": [{"output": 0, "input": -1}]})
    with np.load(tmp_path / "g.npz") as arrays:
        np.savez(tmp_path / "bad.npz", **{**arrays, "manifest": np.frombuffer(text.encode(), "u1")})
    with pytest.raises(InputError, match="the feed output_0=input_-1"):
        load_golden(tmp_path / "bad.npz")


@needs("gcc")
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(("skew", "differences"), [(0, 0), (1, 3)])
def test_the_self_test_feeds_the_devices_own_outputs(tmp_path, steps, skew, differences):
    model = accumulator(0.5 / steps)
    golden = record_golden(model, RUNS, feeds="0=0", reset_every=3)
    for name, source in export_firmware([model], "cortex-m4", name="net", golden=golden).items():
        (tmp_path / name).write_text(source)
    (tmp_path / "device.c").write_text(DEVICE)
    sources = f"-DSTEPS={steps}", f"-DSKEW={skew}", "device.c", "net_golden.c"
    subprocess.run([*STRICT_C, *sources, "-o", "device"], cwd=tmp_path, check=True)
    result = subprocess.run([tmp_path / "device"], capture_output=True)
    assert result.returncode == differences
    assert check_log(result.stdout, golden).passed == (not skew)
