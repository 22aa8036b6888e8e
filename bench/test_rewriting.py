"""What stripping and simplifying save, and how long `fix` takes."""

from statistics import geometric_mean

import numpy as np
import pytest

from measuring import seconds
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.inputs import random_inputs
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.peers import needs_tflm, run_tflm
from support.shared import MODELS, SHARED, TFLM_MODELS, model_path, needs_shared


@needs_shared
@needs_tflm
def test_stripping(report):
    before, after = [], []
    for name in TFLM_MODELS:
        model = load_model(model_path(name))
        data = optimize_model(model, strip=True, time_limit=0).data
        runs = random_inputs([model.main.tensors[i] for i in model.main.inputs], 2)
        np.testing.assert_equal(run_tflm(data, runs).outputs, run_tflm(model.data, runs).outputs)
        before.append(len(model.data))
        after.append(len(data))
    ratios = np.divide(after, before)
    figures = geometric_mean(ratios), min(ratios), max(ratios)
    headers = "Models", "File after / before, geometric mean", "Least", "Most"
    report("optimize --strip", headers, [(len(ratios), *(f"{ratio:.3f}" for ratio in figures))])
    assert geometric_mean(ratios) <= 0.83  # The scales of biases, which LiteRT needs, take 0.02.


@needs_shared
def test_fix_on_real_models(report):
    rows = []
    for device in (None, "esp32-s3@1.3.3+1.1.2", "cortex-m55-cmsis-nn"):
        paths = [*map(model_path, MODELS), *SHARED.glob("keras/*.tflite")]
        times = {p: seconds(lambda p=p, d=device: fix_model(p, d, inexact=True)) for p in paths}
        slowest = max(times, key=times.get)
        checking = seconds(lambda p=slowest, d=device: check_model(p, d))
        rows.append((device or "none", slowest.stem, times[slowest], checking))
    formatted = [(*row[:2], f"{row[2]:.2f}", f"{row[3]:.2f}") for row in rows]
    report("fix --inexact", ("Device", "Slowest model", "Seconds", "`check` of it"), formatted)
    assert max(row[2] for row in rows) < 5


def gelu_chain(length):
    b = Builder()
    latest = b.input((1, 8), "int8", 0.05, 0)
    for step in range(1, length + 1):
        result = (b.output if step == length else b.tensor)((1, 8), "int8", b.scale(0.02, 0.08), 0)
        b.op("GELU", [latest], [latest := result], approximate=False)
    return b.build()


def test_fix_grows_linearly(report):
    models = {length: gelu_chain(length) for length in (250, 1000, 4000)}
    each = {n: min(seconds(lambda m=m: fix_model(m)) for _ in "12") / n for n, m in models.items()}
    rows = [(f"{length:,}", f"{1e3 * time:.2f}") for length, time in each.items()]
    report("fix on a chain of int8 GELUs", ("Operators", "ms for each"), rows)
    assert each[4000] < 2 * each[250]


@needs_shared
@pytest.mark.parametrize("device", ["cortex-m4", "nrf52840"])
def test_the_default_never_costs_arena_or_instructions(device, report):
    rows = []
    for name in TFLM_MODELS:
        found = optimize_model(model_path(name), device=device, time_limit=0).report
        arena = found.after.minimum / found.before.minimum
        work = found.costs_after.instructions / found.costs_before.instructions
        assert arena <= 1 and work <= 1, name
        if steps := [change.name for change in found.changes if change.name != "reorder"]:
            rows.append((name, f"{arena:.3f}", f"{work:.3f}", ", ".join(steps)))
    report(
        f"optimize on {device}: after / before", ("Model", "Arena", "Instructions", "Steps"), rows
    )
