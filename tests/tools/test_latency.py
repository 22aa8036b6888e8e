"""`latency`, the time budget of `check`, and calibrated profiles."""

from dataclasses import replace

import numpy as np
import pytest

from microtwin import check_model, predict_latency
from microtwin.devices import list_devices, load_device
from microtwin.devices.arena import as_graph
from microtwin.devices.latency.calibration import fit_timing
from microtwin.devices.latency.costs import model_costs
from microtwin.devices.latency.timing import published
from microtwin.schema import InputError, Padding, UsageError
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8
from support.shared import SHARED, needs_shared, shared_json
from support.weights import draw_layer


def layer(operator, depth, channels, side=8, taps=3):
    b, depthwise = Builder(), operator == "DEPTHWISE_CONV_2D"
    weights = (1, taps, taps, channels) if depthwise else (channels, taps, taps, depth)
    shapes = (1, side, side, depth), weights, (1, side, side, channels)
    made = draw_layer(b, "int8 int8 int32", shapes, 3 * depthwise, computed=False)
    options = {"depth_multiplier": channels // depth} if depthwise else {}
    options |= {"stride_h": 1, "stride_w": 1, "padding": Padding.SAME}
    b.op(operator, made.inputs, [made.output], **options)
    return b.build()


def test_the_answer_comes_first_and_the_layers_add_up():
    text = microtwin("latency", INT8, "--device", "nrf52840").out
    assert text.startswith("about ") and "on nrf52840 at 64 MHz" in text.splitlines()[0]
    report = microtwin("latency", INT8, "--device", "nrf52840", "--json").json
    time, operators = report["milliseconds"], report["operators"]
    assert time["low"] < time["likely"] < time["high"] <= 2.5 * time["low"]
    assert sum(op["milliseconds"] for op in operators) == pytest.approx(time["likely"])
    assert sum(op["instructions"] for op in operators) == report["instructions"]
    assert time["likely"] == pytest.approx(report["instructions"] * 2.17 / 64e3, 0.01)
    halved = predict_latency(INT8, "nrf52840", mhz=32).milliseconds
    assert halved.likely == pytest.approx(2 * time["likely"])


def test_every_device_gives_a_time_or_says_how_to_get_one():
    for name in list_devices():
        report, device = predict_latency(INT8, name), load_device(name)
        assert (report.instructions is None) == (device.kernels == "esp-nn")
        assert report.multiply_adds > 0
        assert report.milliseconds if device.mhz else "--mhz" in report.basis


@needs_shared
def test_the_range_of_the_s3_p4_and_c3_holds_their_published_times():
    runs = [
        run
        for run in shared_json("esp32/boards.json")["latency"]
        if run["chip"] != "esp32" and run["kernels"] == "optimised"
    ]
    runs = [r for r in runs if (SHARED / r.setdefault("shared", f"models/{r['model']}")).exists()]
    assert {run["chip"] for run in runs} == {"esp32-s3", "esp32-p4", "esp32-c3"}
    for run in runs:
        report = predict_latency(SHARED / run["shared"], run["chip"], mhz=run["mhz"])
        assert report.milliseconds.low < run["ms"] < report.milliseconds.high
        assert "as wide as" in report.basis
    assert "esp32-c3 stands in" in predict_latency(INT8, "esp32-c6").estimates[0]


def test_a_core_without_published_times_is_a_guess():
    assert (
        "no time was published for a cortex-m7" in predict_latency(INT8, "stm32h743").estimates[0]
    )
    assert predict_latency(layer("CONV_2D", 4, 4), "stm32l4r5").estimates == ()


def test_float_has_no_time_on_an_esp32():
    assert predict_latency(FLOAT, "esp32").milliseconds is None


@needs_shared
def test_the_published_figures_are_those_of_their_sources():
    boards = shared_json("cortex_m/boards.json")["boards"]
    theirs = [{m: run["cycles_per_instruction"] for m, run in b["models"].items()} for b in boards]
    assert [board["models"] for board in published()["boards"]] == theirs
    runs = [
        r for r in shared_json("esp32/boards.json")["latency"] if {"shared", "formula_ms"} <= set(r)
    ]
    assert runs
    for run in runs:
        time = predict_latency(SHARED / run["shared"], "esp32", mhz=run["mhz"]).milliseconds
        assert time.likely == pytest.approx(run["formula_ms"], 0.03)
        assert time.low < run["ms"] < time.high


@pytest.mark.parametrize(
    ("model", "device", "advice"),
    [
        (FLOAT, "rp2040", "no FPU"),
        (FLOAT, "nrf52840", "cmsis-nn has no float32 kernels"),
        (INT8, "cortex-m4", "with CMSIS-NN's kernels"),
        (layer("DEPTHWISE_CONV_2D", 8, 16), "nrf52840", "depth multiplier is 2"),
        (layer("CONV_2D", 64, 64), "esp32", "each output position reads them again"),
        (layer("DEPTHWISE_CONV_2D", 8, 8), "nrf52840", None),
        (layer("CONV_2D", 32, 32), "esp32", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_advice(model, device, advice):
    found = predict_latency(model, device).advice
    assert any(advice in line for line in found) if advice else found == ()


def test_an_unknown_operator_is_a_guess_that_no_budget_passes_unseen():
    b = Builder()
    b.custom("Mystery", [b.input((1, 64))], [b.output((1, 64))])
    (estimate,) = predict_latency(b.build(), "nrf52840").estimates
    assert "Mystery float32 (100.0% of the total)" in estimate
    warnings = check_model(b.build(), "nrf52840", max_ms=1000).warnings
    assert [finding.cause for finding in warnings] == ["time"]


def test_the_time_budget():
    time = predict_latency(INT8, "nrf52840").milliseconds
    for budget, blockers, warnings in (
        (time.low * 0.99, 1, 0),
        (time.likely, 0, 1),
        (time.high, 0, 0),
    ):
        result = microtwin("check", INT8, "--device", "nrf52840", "--max-ms", budget, "--json")
        found = result.status, len(result.json["blockers"]), len(result.json["warnings"])
        assert found == (blockers, blockers, warnings)
    (blocker,) = check_model(INT8, "cortex-m4", max_ms=1e6).blockers
    assert "--mhz" in blocker.fix


@pytest.mark.parametrize("number", [0, -1, float("nan"), float("inf"), "fast"])
def test_clocks_and_budgets_must_be_positive(number):
    with pytest.raises(UsageError, match="positive"):
        predict_latency(INT8, mhz=number)
    with pytest.raises(UsageError, match="positive"):
        check_model(INT8, "nrf52840", max_ms=number)


def seconds_on_a_chip(model, device):
    """Its depthwise kernel is slow, and it waits 40 ns for a byte of flash."""
    graph = as_graph(model)
    return graph, {
        (0, cost.node.operator.index): 1e-9
        * (cost.units * (9 if "DEPTHWISE" in cost.kernel else 2) + 40 * cost.flash_bytes)
        for cost in model_costs(graph, device)
    }


@pytest.mark.parametrize("name", ["esp32-s3", "stm32h743"])
def test_a_calibration_carries_over_to_other_models(name, tmp_path):
    device, profile = load_device(name), tmp_path / "board.toml"
    timed = [layer("CONV_2D", depth, 64) for depth in (16, 32, 64)]
    timed.append(layer("DEPTHWISE_CONV_2D", 32, 32, side=32))
    timing = fit_timing([seconds_on_a_chip(model, device) for model in timed], device, 100)
    profile.write_text(f'extends = "{name}"\n' + timing.as_toml())
    for model in (layer("CONV_2D", 96, 96, side=5), layer("DEPTHWISE_CONV_2D", 64, 64, side=20)):
        report, (_, seconds) = predict_latency(model, profile), seconds_on_a_chip(model, device)
        assert (report.calibrated, report.mhz, report.estimates) == (True, 100, ())
        assert report.milliseconds.likely == pytest.approx(1e3 * sum(seconds.values()), 0.05)
    faster = predict_latency(model, profile, mhz=200).milliseconds
    assert faster.likely == pytest.approx(report.milliseconds.likely / 2)
    guessed = predict_latency(INT8, profile)
    assert guessed.milliseconds and "did not time this kernel" in guessed.estimates[0]


def test_a_calibration_with_no_ticks_or_no_clock():
    device = load_device("cortex-m4")
    graph, seconds = seconds_on_a_chip(INT8, device)
    assert fit_timing([(graph, dict.fromkeys(seconds, 0.0))], device) is None
    calibrated = replace(device, timing=fit_timing([(graph, seconds)], device))
    assert np.isfinite(predict_latency(INT8, calibrated).milliseconds.likely)
    with pytest.raises(UsageError, match="at which clock"):
        predict_latency(INT8, calibrated, mhz=80)


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "true", '"2"'])
def test_a_damaged_timing_table_is_refused(rate, tmp_path):
    profile = tmp_path / "board.toml"
    table = f"[timing]\nspread = 1.2\nother_kernels = 2\nkernels = {{ ADD = {rate} }}"
    profile.write_text(f'extends = "rp2040"\n{table}')
    with pytest.raises(InputError, match=r"invalid key .*ADD"):
        load_device(profile)
