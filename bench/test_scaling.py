"""Start-up, workers, memory over many runs, and large graphs and files."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from measuring import interleaved, seconds
from microtwin.interpreter import Interpreter
from microtwin.schema import load_model
from support.builder import Builder
from support.c_source import xxd
from support.compare import random_runs
from support.digits import INT8, TEST_SET
from support.shared import TFLM_MODELS, model_path, needs_shared


def process(*command, **environment):
    options = {"check": True, "capture_output": True, "env": os.environ | environment}
    return partial(subprocess.run, command, **options)


def compare(report, title, calls, **options):
    """The time of the first call over that of the second."""
    found = interleaved(calls, **options)
    first, second = found.values()
    report(
        title,
        [*(f"{name}, ms" for name in found), "Ratio"],
        [[f"{first * 1e3:,.0f}", f"{second * 1e3:,.0f}", f"{first / second:.2f}"]],
    )
    return first / second


@needs_shared
def test_start_up(report):
    command = Path(sys.executable).with_name("microtwin")
    calls = {
        "microtwin run": process(command, "run", model_path("kws_ref_model"), "--random", "1"),
        "import numpy": process(sys.executable, "-c", "import numpy"),
    }
    assert compare(report, "Start-up", calls) <= 5


@needs_shared
@pytest.mark.parametrize("names", [["kws_ref_model"], TFLM_MODELS], ids=["one model", "all models"])
def test_first_compilation(report, tmp_path, names):
    script = "import sys; from microtwin.interpreter import Interpreter as I\n"
    script += "for path in sys.argv[1:]: I(path).prepare()"
    paths = map(model_path, names)
    call = process(sys.executable, "-c", script, *paths, NUMBA_CACHE_DIR=str(tmp_path))
    cold, warm = seconds(call), seconds(call)
    title = f"Preparing {len(names)} of the models on native"
    report(title, ["First, s", "Later, s"], [[f"{cold:.1f}", f"{warm:.2f}"]])
    assert warm < cold < 30


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model", "vww_96_int8"])
def test_two_workers(report, name):
    interpreter = Interpreter(model_path(name))
    samples = np.array([inputs[0] for inputs in random_runs(interpreter, 2000)])
    calls = {f"{n} workers": partial(interpreter.run_batch, samples, workers=n) for n in (1, 2)}
    assert compare(report, f"run_batch of 2,000 samples, {name}", calls) >= 1.6


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_memory_stays_flat(report, allocator):
    interpreter = Interpreter(INT8, allocator=allocator)
    call = partial(interpreter.run, *random_runs(interpreter, 1)[0])
    resident = []
    for runs in (1000, 100_000):
        seconds(call, runs)
        resident.append(psutil.Process().memory_info().rss)
    growth = resident[1] - resident[0]
    report(f"Memory over 100,000 runs, {allocator}", ["Growth, bytes"], [[f"{growth:,}"]])
    assert growth < 100_000  # Under a byte a run.


def residual_chain(operators):
    b = Builder()
    quantization = "int8", 0.1, 0
    earlier = latest = b.input((1, 16), *quantization)
    for step in range(operators):
        result = (b.output if step == operators - 1 else b.tensor)((1, 16), *quantization)
        if step % 2:
            b.op("ADD", [earlier, latest], [result])
        else:
            weights = b.random_constant((16, 16), "int8", 0.01)
            b.op("FULLY_CONNECTED", [latest, weights, None], [result])
        earlier, latest = latest, result
    return b.build()


def test_large_graphs(report):
    def prepare(model):
        Interpreter(model).prepare()

    calls = {f"{n:,} operators": partial(prepare, residual_chain(n)) for n in (10_000, 1000)}
    assert compare(report, "Loading and preparing", calls, rounds=3) <= 15


def test_large_c_arrays(report):
    def source(megabytes):
        b = Builder()
        b.random_constant((megabytes * 162_000,), "int8")
        text = xxd(b.build()).encode()
        assert len(text) >= megabytes * 990_000
        return text

    calls = {f"{n} MB": partial(load_model, source(n)) for n in (20, 2)}
    assert compare(report, "Loading a C array", calls, rounds=3) <= 15
    assert seconds(calls["20 MB"]) < 5


def write_dataset(path, count):
    with np.load(TEST_SET) as arrays:
        x, y = np.resize(arrays["x"], (count, 64)), np.resize(arrays["y"], count)
    if path.suffix == ".npz":
        np.savez(path, x=x, y=y)
    elif path.suffix == ".csv":
        np.savetxt(path, np.column_stack([y, x]), "%.4g", ",")
    else:
        for index, (sample, label) in enumerate(zip(x, y, strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            (sample * 255 - 128).astype(np.int8).tofile(path / str(label) / f"{index}.bin")
    return path


@pytest.mark.parametrize("form", ["set.npz", "set.csv", "folder"])
def test_eval_streams(report, tmp_path, form):
    script = "import sys; from microtwin.tools.cli import main; assert not main(sys.argv[1:])\n"
    script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    Interpreter(INT8).prepare()  # Compiling would raise the first peak.
    peaks = []
    for count in (100_000, 10_000):
        data = write_dataset(tmp_path / f"{count}_{form}", count)
        result = process(sys.executable, "-c", script, "eval", INT8, data, "--workers", "2")()
        peaks.append(int(result.stdout.split()[-1]))
    row = [*(f"{peak / 1024:.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]
    report(f"Peak memory of eval, {form}", ["100,000 samples, MiB", "10,000, MiB", "Ratio"], [row])
    assert peaks[0] <= 1.2 * peaks[1]
