"""One inference, input to output on one thread, beside the TFLM wheel and LiteRT with XNNPACK."""

from functools import cache, partial
from statistics import geometric_mean

import pytest
from ai_edge_litert.interpreter import Interpreter as LiteRT

from measuring import interleaved
from microtwin.interpreter import Interpreter
from support.compare import assert_all_equal, random_runs
from support.peers import needs_tflm
from support.shared import TFLM_MODELS, model_path, needs_shared

pytestmark = [needs_shared, needs_tflm]

MLPERF = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "str_ww_ref_model"]
MLPERF_FLOAT = ["ad01_fp32", "pretrainedResnet", "vww_96_float"]
STREAMING = ["okay_nabu_v2", "vad_v2"]


def wheel_call(path, inputs, output_count):
    from tflite_micro.python.tflite_micro import runtime

    wheel = runtime.Interpreter.from_file(str(path), arena_size=96 << 20)

    def call():
        for position, values in enumerate(inputs):
            wheel.set_input(values, position)
        wheel.invoke()
        return [wheel.get_output(position) for position in range(output_count)]

    return call


def xnnpack_call(path, inputs):
    """None for a model that LiteRT refuses, such as one with TFLM's custom operators."""
    if path.stem == "keyword_scrambled_8bit":  # LiteRT's SVDF overruns its state and crashes.
        return None
    try:
        peer = LiteRT(str(path), num_threads=1)
        peer.allocate_tensors()
    except (RuntimeError, ValueError):
        return None
    sources = [details["index"] for details in peer.get_input_details()]
    results = [details["index"] for details in peer.get_output_details()]

    def call():
        for index, values in zip(sources, inputs, strict=True):
            peer.set_tensor(index, values)
        peer.invoke()
        return [peer.get_tensor(index) for index in results]

    return call


def our_call(name, target):
    interpreter = Interpreter(model_path(name), target=target)
    return partial(interpreter.run, *random_runs(interpreter, 1)[0])


@cache
def times(name):
    calls = {target: our_call(name, target) for target in ("native", "fallback")}
    inputs, outputs = calls["native"].args, Interpreter(model_path(name)).outputs
    wheel = wheel_call(model_path(name), inputs, len(outputs))
    for _ in range(3):
        expected = wheel()
        for target, call in calls.items():
            assert_all_equal(call(), expected, f"{name} on {target}")
    calls |= {"tflm": wheel, "xnnpack": xnnpack_call(model_path(name), inputs)}
    return interleaved({runner: call for runner, call in calls.items() if call})


def is_int8(name):
    """Whether most of the weights' bytes, and of the activations', are."""
    tensors = Interpreter(model_path(name)).model.main.tensors
    parts = ([t for t in tensors if (t.data is None) == computed] for computed in (True, False))
    return all(
        2 * sum(t.size for t in part if t.type == "int8") > sum(t.size for t in part)
        for part in parts
    )


def other_int8():
    return [n for n in TFLM_MODELS if n not in MLPERF and is_int8(n) and times(n)["tflm"] > 1e-3]


GROUPS = {
    "The five int8 MLPerf Tiny models": (lambda: MLPERF, "native", 20, 1.0),
    "Other int8 models that take TFLM over 1 ms": (other_int8, "native", 15, 0.8),
    "The three float MLPerf Tiny models": (lambda: MLPERF_FLOAT, "native", 15, 0.5),
    "Streaming wake-word steps": (lambda: STREAMING, "native", 2, 0),
    "`fallback` alone, int8 MLPerf Tiny": (lambda: MLPERF, "fallback", 2, 0),
}


def speed_up(names, target, peer):
    return geometric_mean(times(n)[peer] / times(n)[target] for n in names if peer in times(n))


@pytest.mark.benchmark(group="native", max_time=0.2)
@pytest.mark.parametrize("name", MLPERF + MLPERF_FLOAT + STREAMING)
def test_native(benchmark, name):
    benchmark.extra_info["interleaved_seconds"] = times(name)
    benchmark(our_call(name, "native"))


def test_no_model_over_50_microseconds_is_slower_than_the_wheel(report):
    def row(name):
        found = times(name)
        runners = "tflm", "xnnpack", "fallback", "native"
        microseconds = (f"{found[r] * 1e6:,.1f}" if r in found else "refused" for r in runners)
        ratios = (f"{found[r] / found['native']:.2f}" if r in found else "" for r in runners[:2])
        return name, *microseconds, *ratios

    headers = "Model", "TFLM µs", "XNNPACK µs", "fallback µs", "native µs", "/TFLM", "/XNNPACK"
    report("Each model", headers, map(row, TFLM_MODELS))
    assert not [n for n in TFLM_MODELS if 50e-6 < times(n)["tflm"] < times(n)["native"]]


def test_geometric_means(report):
    rows, missed = [], []
    for title, (names, target, *wanted) in GROUPS.items():
        found = [speed_up(names(), target, peer) for peer in ("tflm", "xnnpack")]
        rows.append((title, len(names()), *(f"{ratio:.3g}" for ratio in found)))
        missed += [title for ratio, least in zip(found, wanted, strict=True) if ratio < least]
    report("Speed-up", ("Work", "Models", "Against TFLM", "Against XNNPACK"), rows)
    assert not missed
