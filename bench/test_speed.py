"""One inference, input to output on one thread, beside the TFLM wheel and LiteRT with XNNPACK."""

from functools import cache
from statistics import geometric_mean

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter as LiteRT

from measuring import call_times
from microtwin.interpreter import Interpreter
from microtwin.interpreter.backends.llvm.codegen import isa
from peak import peak_rate
from support.compare import assert_all_equal, random_runs
from support.peers import needs_tflm
from support.shared import TFLM_MODELS, model_path, needs_shared

pytestmark = [needs_shared, needs_tflm]

MLPERF = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "str_ww_ref_model"]
MLPERF_FLOAT = ["ad01_fp32", "pretrainedResnet", "vww_96_float"]
STREAMING = ["okay_nabu_v2", "vad_v2"]
INPUTS = 8


def wheel_call(path, output_count):
    from tflite_micro.python.tflite_micro import runtime

    wheel = runtime.Interpreter.from_file(str(path), arena_size=96 << 20)

    def call(inputs):
        for position, values in enumerate(inputs):
            wheel.set_input(values, position)
        wheel.invoke()
        return [wheel.get_output(position) for position in range(output_count)]

    return call


def xnnpack_call(path, batch=None):
    """None for a model that LiteRT refuses, such as one with TFLM's custom operators."""
    if path.stem == "keyword_scrambled_8bit":  # LiteRT's SVDF overruns its state and crashes.
        return None
    try:
        peer = LiteRT(str(path), num_threads=1)
        for details in peer.get_input_details() if batch else ():
            peer.resize_tensor_input(details["index"], [batch, *details["shape"][1:]])
        peer.allocate_tensors()
    except (RuntimeError, ValueError):
        return None
    sources = [details["index"] for details in peer.get_input_details()]
    results = [details["index"] for details in peer.get_output_details()]

    def call(inputs):
        for index, values in zip(sources, inputs, strict=True):
            peer.set_tensor(index, values)
        peer.invoke()
        return [peer.get_tensor(index) for index in results]

    return call


def our_call(name, target):
    run = Interpreter(model_path(name), target=target).run
    return lambda inputs: run(*inputs)


@cache
def subject(name):
    return Interpreter(model_path(name), target="fallback")


@cache
def beside_tflm(name):
    calls = {target: our_call(name, target) for target in ("native", "fallback")}
    wheel = wheel_call(model_path(name), len(subject(name).outputs))
    runs = random_runs(subject(name), INPUTS)
    for inputs in runs[:3]:
        expected = wheel(inputs)
        for target, call in calls.items():
            assert_all_equal(call(inputs), expected, f"{name} on {target}")
    return call_times(calls | {"tflm": wheel}, runs, rounds=5)


@cache
def beside_xnnpack(name):
    """Apart from the slow runners, so that the two take many more turns."""
    calls = {"native": our_call(name, "native"), "xnnpack": xnnpack_call(model_path(name))}
    runs = random_runs(subject(name), INPUTS)
    return call_times({runner: call for runner, call in calls.items() if call}, runs, rounds=150)


def is_int8(name):
    """Whether most of the weights' bytes, and of the activations', are."""
    tensors = subject(name).model.main.tensors
    parts = ([t for t in tensors if (t.data is None) == computed] for computed in (True, False))
    return all(
        2 * sum(t.size for t in part if t.type == "int8") > sum(t.size for t in part)
        for part in parts
    )


def is_cnn(name):
    """Whether convolutions do most of the work, which they do in no recurrent model."""
    nodes = subject(name).graph.all_nodes
    convolved = sum(node.multiply_adds for node in nodes if "CONV" in node.name)
    return 2 * convolved > sum(node.multiply_adds for node in nodes)


def slow_int8():
    return [n for n in TFLM_MODELS if is_int8(n) and beside_tflm(n)["tflm"].median > 1e-3]


def other_cnns():
    return [name for name in slow_int8() if name not in MLPERF and is_cnn(name)]


def share_of_peak(name):
    multiply_adds = sum(node.multiply_adds for node in subject(name).graph.all_nodes)
    return multiply_adds / beside_xnnpack(name)["native"].best / peak_rate(not is_int8(name))


def speed_ups(names, target, peer):
    """The geometric means by the best times and by the medians, of the models that `peer` runs."""
    found = [(beside_tflm if peer == "tflm" else beside_xnnpack)(name) for name in names]
    pairs = [(times[peer], times[target]) for times in found if peer in times]
    return [geometric_mean(theirs[i] / ours[i] for theirs, ours in pairs) for i in (0, 1)]


@pytest.mark.benchmark(group="native", max_time=0.2)
@pytest.mark.parametrize("name", MLPERF + MLPERF_FLOAT + STREAMING)
def test_native(benchmark, name):
    benchmark(our_call(name, "native"), *random_runs(subject(name), 1))


def test_each_model(report):
    def row(name):
        slow, fast = beside_tflm(name), beside_xnnpack(name)
        times = slow["tflm"], slow["fallback"], fast.get("xnnpack"), fast["native"]
        runs = "xnnpack" in fast
        return (
            name,
            *(f"{found.best * 1e6:,.1f}" if found else "refused" for found in times),
            f"{slow['native'].speed_up_over(slow['tflm']):.3g}",
            *(f"{ratio:.2f}" for ratio in (speed_ups([name], "native", "xnnpack") if runs else ())),
            *([] if runs else ["", ""]),
            f"{share_of_peak(name):.0%}",
        )

    times = [f"{runner} µs" for runner in ("TFLM", "fallback", "XNNPACK", "native")]
    ratios = "/TFLM", "/XNNPACK, best", "/XNNPACK, median", "Of peak"
    report("Each model", ("Model", *times, *ratios), map(row, TFLM_MODELS))
    peaks = [f"{peak_rate(is_float) / 1e9:.0f}" for is_float in (False, True)]
    report("Peak, billions of multiply-adds a second", ["int8", "float32"], [peaks])
    slow = [name for name in TFLM_MODELS if beside_tflm(name)["tflm"].median > 50e-6]
    assert not [name for name in slow if min(speed_ups([name], "native", "tflm")) < 1]
    shared = [name for name in slow_int8() if "xnnpack" in beside_xnnpack(name)]
    assert not [name for name in shared if min(speed_ups([name], "native", "xnnpack")) < 1]


GROUPS = {
    # The models, and the least speed-ups over TFLM and over XNNPACK.
    "The five int8 MLPerf Tiny models": (lambda: MLPERF, 20, 1.5),
    "Other int8 CNNs that take TFLM over 1 ms": (other_cnns, 15, 1.3),
    "The three float MLPerf Tiny models": (lambda: MLPERF_FLOAT, 15, 1.2),
    "Streaming wake-word steps": (lambda: STREAMING, 2, 0),
}


def test_geometric_means(report):
    rows, missed = [], []
    for title, (names, *wanted) in GROUPS.items():
        tflm, xnnpack = (speed_ups(names(), "native", peer) for peer in ("tflm", "xnnpack"))
        rows.append((title, len(names()), *(f"{ratio:.3g}" for ratio in (min(tflm), *xnnpack))))
        missed += [title] * (min(tflm) < wanted[0] or min(xnnpack) < wanted[1])
    fallback = min(speed_ups(MLPERF, "fallback", "tflm"))
    rows.append(("`fallback` alone, int8 MLPerf Tiny", len(MLPERF), f"{fallback:.3g}", "", ""))
    report("Speed-up", ("Work", "Models", "/TFLM", "/XNNPACK, best", "/XNNPACK, median"), rows)
    assert not missed and fallback >= 2


def test_a_batch_on_one_thread(report):
    name, count = "ad01_int8", 1024
    ours, peer = Interpreter(model_path(name)), xnnpack_call(model_path(name), count)
    runs = random_runs(ours, count)
    stack, wheel = np.concatenate([inputs[0] for inputs in runs]), wheel_call(model_path(name), 1)
    assert_all_equal(ours.run_batch(stack, workers=1), [[wheel(inputs)[0] for inputs in runs]])
    calls = {"run_batch": lambda inputs: ours.run_batch(*inputs, workers=1), "XNNPACK": peer}
    times = call_times(calls, [[stack]], rounds=100, turn_seconds=0.01)
    rows = [(runner, *(f"{t / count * 1e6:.3f}" for t in found)) for runner, found in times.items()]
    rows.append(("Speed-up", *(f"{a / b:.2f}" for b, a in zip(*times.values(), strict=True))))
    report(f"{count:,} samples of {name}, µs for each", ("Runner", "Best", "Median"), rows)
    assert times["run_batch"].speed_up_over(times["XNNPACK"]) >= 1


LESSER_PROCESSORS = {
    # The name, the features that this processor must have, and the least speed-up over TFLM.
    "AVX2": ("haswell", ["avx2", "fma"], 20),
    "AVX-VNNI": ("alderlake", ["avx2", "fma", "avxvnni"], 40),
}


@pytest.mark.parametrize("kind", LESSER_PROCESSORS)
def test_other_instruction_sets(report, monkeypatch, kind):
    """Beside the wheel, since LiteRT's build has no switch that holds XNNPACK to a set."""
    cpu, features, least = LESSER_PROCESSORS[kind]
    if not all(map(isa.host().has, features)):
        pytest.skip(f"this processor cannot execute {kind}")
    lesser = isa.describe(cpu, ",".join(f"+{feature}" for feature in features))
    monkeypatch.setattr(isa, "host", lambda: lesser)
    found = {name: beside_tflm.__wrapped__(name) for name in MLPERF + MLPERF_FLOAT}
    ratios = {name: times["native"].speed_up_over(times["tflm"]) for name, times in found.items()}
    rows = [(n, f"{found[n]['native'].best * 1e6:.1f}", f"{ratios[n]:.3g}") for n in found]
    report(f"Held to {kind}", ("Model", "native µs", "/TFLM"), rows)
    assert geometric_mean(ratios[name] for name in MLPERF) >= least
