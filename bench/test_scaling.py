"""Start-up, workers, memory over many runs, and large graphs."""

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
from support.builder import Builder
from support.compare import random_runs
from support.shared import ROOT, model_path, needs_shared

DIGITS = ROOT / "examples" / "digits" / "digits_int8.tflite"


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


def test_first_compilation(report, tmp_path):
    script = f"from microtwin.interpreter import Interpreter as I; I({str(DIGITS)!r}).prepare()"
    call = process(sys.executable, "-c", script, NUMBA_CACHE_DIR=str(tmp_path))
    cold, warm = seconds(call), seconds(call)
    report("Loading the native kernels", ["First, s", "Later, s"], [[f"{cold:.1f}", f"{warm:.2f}"]])
    assert 2 * warm < cold < 30


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model", "vww_96_int8"])
def test_two_workers(report, name):
    interpreter = Interpreter(model_path(name))
    samples = np.array([inputs[0] for inputs in random_runs(interpreter, 2000)])
    calls = {f"{n} workers": partial(interpreter.run_batch, samples, workers=n) for n in (1, 2)}
    assert compare(report, f"run_batch of 2,000 samples, {name}", calls) >= 1.6


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_memory_stays_flat(report, allocator):
    interpreter = Interpreter(DIGITS, allocator=allocator)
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
