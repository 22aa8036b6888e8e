"""The arena of compiled models beside TFLM's, and the time that compiling takes."""

from dataclasses import replace
from functools import cache
from statistics import geometric_mean

import pytest
from test_splitting import M4, NAMES, split

from measuring import seconds
from microtwin import compile_model
from microtwin.devices import as_graph, load_device, measure_arena
from microtwin.schema import MicrotwinError
from microtwin.tools.compiling import Figure
from support.builder import Builder
from support.shared import SHARED, model_path, needs_shared
from support.small_layers import convolution, data

pytestmark = needs_shared

MLPERF = "ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"


@cache
def arena(name, input_rows=False):
    """TFLM's figure is that of `memory`, which gives one for a model that it miscomputes too."""
    compiled = compile_model(model_path(name), M4, input_rows=input_rows).arena.compiled
    return Figure(compiled, measure_arena(as_graph(model_path(name)), load_device(M4)).minimum)


def test_the_arena_is_about_a_quarter_of_tflms(report):
    ratios = [[arena(n, rows).compiled / arena(n).tflm for n in NAMES] for rows in (False, True)]
    means = list(map(geometric_mean, ratios))
    rows = [
        (
            name,
            arena(name).tflm,
            arena(name).compiled,
            f"{whole:.2f}",
            arena(name, True).compiled,
            f"{fed:.2f}",
        )
        for name, whole, fed in zip(NAMES, *ratios, strict=True)
    ]
    rows.append(("Geometric mean", "", "", f"{means[0]:.3f}", "", f"{means[1]:.3f}"))
    report(f"Arena on {M4}", ["Model", "TFLM", "Compiled", "Ratio", "--input-rows", "Ratio"], rows)
    assert means[0] <= 0.27 and means[1] <= 0.17


@pytest.mark.parametrize("name", NAMES)
def test_no_model_needs_more_than_after_splitting(name):
    assert arena(name).compiled <= split(name, M4)[0].report.after.minimum


def test_compiling_is_quick(report):
    def taken(path):
        try:
            return seconds(lambda: compile_model(path, M4))
        except MicrotwinError:
            return 0

    paths = [*SHARED.glob("models/*.tflite"), *SHARED.glob("keras/*.tflite")]
    times = {path.stem: taken(path) for path in paths}
    slowest = max(times, key=times.get)
    report(
        "Seconds to compile",
        ["Model", "Seconds"],
        [(n, f"{times[n]:.1f}") for n in (*MLPERF, slowest)],
    )
    assert max(times[name] for name in MLPERF) < 10 and times[slowest] < 60


def test_compiling_grows_linearly(report):
    def taken(blocks):
        b = Builder()
        x = data(b, (1, 24, 24, 4))
        for _ in range(blocks):
            x = convolution(b, x, (1, 1), 16, output=False)
            x = convolution(b, x, (3, 3), 16, depthwise=True, output=False)
            x = convolution(b, x, (1, 1), 4, output=False)
            b.graph.tensors[x.index].quantization.scale = [0.05]  # Else it grows without end.
            x = replace(x, scale=0.05)
        convolution(b, x, (1, 1), 1)
        model = b.build()
        return seconds(lambda: compile_model(model, M4))

    _, few, many = map(taken, (1, 20, 200))
    report(
        "Seconds to compile a chain", ["61 layers", "601 layers"], [(f"{few:.1f}", f"{many:.1f}")]
    )
    assert many < 13 * few
