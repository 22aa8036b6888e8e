"""Start-up, workers, memory over many runs, and large graphs and files."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE

import numpy as np
import psutil
import pytest

from measuring import interleaved, peak_mebibytes, seconds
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
    call = process(sys.executable, "-c", script, *paths, MICROTWIN_CACHE_DIR=str(tmp_path))
    cold, warm = seconds(call), seconds(call)
    title = f"Preparing {len(names)} of the models on native"
    report(title, ["First, s", "Later, s"], [[f"{cold:.1f}", f"{warm:.2f}"]])
    assert warm < cold < 30


HALF_A_BATCH = """
import sys, numpy
from microtwin import Interpreter
interpreter, samples = Interpreter(sys.argv[1]), numpy.load(sys.argv[2])
for _ in sys.stdin:
    interpreter.run_batch(samples, workers=1)
    print(flush=True)
"""


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model", "vww_96_int8"])
def test_two_workers(report, tmp_path, name):
    """Two processes show what the host's two cores give at the time, which may be just one."""
    interpreter = Interpreter(model_path(name))
    samples = np.array([inputs[0] for inputs in random_runs(interpreter, 4000)])
    np.save(tmp_path / "half.npy", samples[:2000])
    command = [sys.executable, "-c", HALF_A_BATCH, model_path(name), tmp_path / "half.npy"]
    start = partial(subprocess.Popen, command, stdin=PIPE, stdout=PIPE, bufsize=0)
    with start() as first, start() as second:

        def in_processes():
            for child in (first, second):
                child.stdin.write(b"\n")
            assert first.stdout.readline() and second.stdout.readline()

        calls = {f"{n} workers": partial(interpreter.run_batch, samples, workers=n) for n in (1, 2)}
        found = interleaved(calls | {"2 processes": in_processes}, rounds=21)
    alone = found["1 workers"]
    rows = [(runner, f"{t * 1e3:.0f}", f"{alone / t:.2f}") for runner, t in found.items()]
    report(f"run_batch of 4,000 samples, {name}", ["Runner", "ms", "Speed-up"], rows)
    assert found["2 processes"] / found["2 workers"] >= 0.8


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


def test_large_weights(report, tmp_path):
    b = Builder()
    latest = b.input((1, 4000), "int8", 0.1, 0)
    for depth, channels, make in ((4000, 8000, b.tensor), (8000, 1000, b.output)):
        values = b.rng.integers(-127, 128, (channels, depth), np.int8)
        weights, result = b.constant(values, "int8", 1e-4), make((1, channels), "int8", 0.1, 0)
        b.op("FULLY_CONNECTED", [latest, weights, None], [result])
        latest = result
    path = tmp_path / "large.tflite"
    path.write_bytes(b.build())
    Interpreter(path).prepare()  # Compiling would raise the first peak.
    run, diff = (peak_mebibytes(*job, path, "--random", 2) for job in (["run"], ["diff", path]))
    row = [f"{mebibytes * 2**20 / 1e6:.0f}" for mebibytes in (run, diff)]
    report("Peak memory with 40 MB of weights", ["run, MB", "diff, MB"], [row])
    assert int(row[0]) <= 250 and int(row[1]) <= 500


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
    Interpreter(INT8).prepare()  # Compiling would raise the first peak.
    peaks = []
    for count in (100_000, 10_000):
        data = write_dataset(tmp_path / f"{count}_{form}", count)
        values = ["--values", "quantized"] if form == "folder" else []
        peaks.append(peak_mebibytes("eval", INT8, data, "--workers", "2", *values))
    row = [*(f"{peak:.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]
    report(f"Peak memory of eval, {form}", ["100,000 samples, MiB", "10,000, MiB", "Ratio"], [row])
    assert peaks[0] <= 1.2 * peaks[1]
