"""Each real model's arena, beside the TFLM wheel's head, and what each level of optimize saves."""

from functools import cache
from statistics import geometric_mean

import pytest

from measuring import seconds
from microtwin.tools.memory import measure_memory
from microtwin.tools.optimize import optimize_model
from support.peers import needs_tflm, run_tflm
from support.shared import MODELS, TFLM_MODELS, model_path, needs_shared

pytestmark = [needs_shared, needs_tflm]

LEVELS = {
    "default": {},
    "--inplace": {"inplace": True},
    "--overlap": {"overlap": True, "device": "cortex-m4"},
}


@pytest.mark.benchmark(group="measure_memory", max_time=0.2)
@pytest.mark.parametrize("name", ["kws_ref_model", "nanodet"])
def test_measuring(benchmark, name):
    assert benchmark(measure_memory, model_path(name)).arena.head == MODELS[name]["tflm_head"]


def test_footprints(report):
    rows, ratios = [], set()
    for name in TFLM_MODELS:
        reference, cmsis = (
            measure_memory(model_path(name), d) for d in (None, "cortex-m4-cmsis-nn")
        )
        ratio = reference.arena.head / run_tflm(model_path(name).read_bytes()).head
        sizes = reference.strategies.no_reuse, reference.strategies.dynamic, reference.arena.head
        sizes += reference.arena.minimum, cmsis.arena.minimum, reference.flash.total
        rows.append((name, *(f"{size:,}" for size in sizes), f"{ratio:.3f}"))
        ratios.add(ratio)
    headers = "No reuse", "Dynamic", "Head", "Minimum", "With CMSIS-NN", "Flash", "Head / wheel's"
    report("Footprint in bytes", ("Model", *headers), rows)
    assert ratios == {1}


@cache
def optimized(name, level):
    """The report and the seconds that it took, with every other setting at its default."""
    results = []
    taken = seconds(lambda: results.append(optimize_model(model_path(name), **LEVELS[level])))
    return results[0].report, taken


def test_optimize(report):
    rows = (
        (
            name,
            *(
                f"{n:,}"
                for n in (
                    MODELS[name]["tflm_head"],
                    *(optimized(name, x)[0].after.head for x in LEVELS),
                )
            ),
        )
        for name in TFLM_MODELS
    )
    report("Head in bytes", ("Model", "TFLM", *LEVELS), rows)
    large, summary = [name for name in TFLM_MODELS if MODELS[name]["tflm_head"] >= 10_000], {}
    for level in LEVELS:
        summary[level] = (
            geometric_mean(
                optimized(n, level)[0].after.head / MODELS[n]["tflm_head"] for n in large
            ),
            sum(optimized(name, level)[0].optimal for name in TFLM_MODELS),
            max(optimized(name, level)[1] for name in TFLM_MODELS),
        )
    headers = f"Head / TFLM's, {len(large)} models of 10 kB or more", "Optimal of 44", "Slowest, s"
    report(
        "optimize",
        ("Level", *headers),
        ((k, f"{a:.3f}", b, f"{c:.1f}") for k, (a, b, c) in summary.items()),
    )
    assert summary["--overlap"][0] <= 0.75
    assert max(slowest for *_, slowest in summary.values()) <= 30
