"""Predicted instructions and times beside those counted on an emulator and published for boards."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from fitting.fit import BUILDS
from measuring import interleaved
from microtwin.devices import load_device
from microtwin.devices.esp_nn.cycles import FORMULA, cycle_counts
from microtwin.devices.latency import timing
from microtwin.devices.latency.calibration import fit_timing
from microtwin.devices.latency.costs import model_costs
from microtwin.devices.latency.estimating import count_instructions, describe_time, estimate_latency
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import load_model
from support.shared import model_path, needs_shared, shared_json

pytestmark = needs_shared

COUNTED = {Path(p).stem: row for p, row in shared_json("cortex_m/instructions.json").items()}
COUNTED_BUILDS = "m4-ref", "m4-cmsis", "m55-cmsis", "m0-cmsis"
BOARD_DEVICES = {
    "Arduino Nano 33 BLE (nRF52840)": ("nrf52840", "nrf52840"),
    "NUCLEO-L4R5ZI": ("stm32l4r5", "stm32l4r5"),
    "Renesas EK-RA6M4": ("cortex-m33-cmsis-nn", "ra6m4"),
    "Renesas EK-RA8D1": ("cortex-m85-cmsis-nn", "ra8d1"),
    "Raspberry Pi Pico (RP2040), one core": ("rp2040", "rp2040"),
}
ESP_SUFFIXES = {"optimised": "", "ANSI C": "-ansi"}
CALIBRATED_ON = "kws_ref_model", "ad01_int8", "pretrainedResnet_quant"
PREDICTED = (
    *("person_detect", "micro_speech_quantized", "okay_nabu_v2", "transformer_csi", "conv1d_csi"),
    *("trained_lstm_int8", "magic_wand", "speech_enhance_16x8", "unet_skips", "yolo_fastest_face"),
)


@cache
def graph_of(name):
    return Graph(load_model(model_path(name)))


def test_instructions(report):
    """The formulas are fitted to generated layers alone, so every real model is left out."""
    rows, results = [], []
    for build in COUNTED_BUILDS:
        errors = {
            name: abs(count_instructions(graph_of(name), BUILDS[build]) / row[build]["total"] - 1)
            for name, row in COUNTED.items()
            if build in row
        }
        values, worst = np.array(list(errors.values())), max(errors, key=errors.get)
        results.append((np.median(values), np.mean(values <= 0.1)))
        median, within = f"{results[-1][0]:.1%}", f"{results[-1][1]:.0%}"
        rows.append((BUILDS[build], len(values), median, within, f"{errors[worst]:.0%}, {worst}"))
    headers = "Device", "Models", "Median error", "Within 10%", "Worst"
    report("Instructions of real models that are not in the fit", headers, rows)
    assert all(median <= 0.03 and within >= 0.9 for median, within in results)


def published_runs():
    """(model, device, MHz, milliseconds). Espressif's times without ESP-NN fit no device."""
    for board in shared_json("cortex_m/boards.json")["boards"]:
        name, chip = BOARD_DEVICES[board["board"]]
        device = replace(load_device(name), chip=chip)
        yield from ((m, device, board["mhz"], run["ms"]) for m, run in board["models"].items())
    for run in esp_runs():
        if run["kernels"] in ESP_SUFFIXES:
            device = load_device(run["chip"] + ESP_SUFFIXES[run["kernels"]])
            yield run["name"], device, run["mhz"], run["ms"]


def esp_runs():
    for run in shared_json("esp32/boards.json")["latency"]:
        name = Path(run.get("shared", run["model"])).stem
        if "shared" in run or name == "person_detect":
            yield run | {"name": name}


def esp_formula_without(model):
    """Fitted anew to the other models' times, by operator where those were published."""
    terms, rows = list(FORMULA["cycles"]), []
    for run in esp_runs():
        if run["name"] == model or "formula_ms" not in run:
            continue
        costs = model_costs(graph_of(run["name"]), load_device("esp32"))
        for operator, microseconds in run.get("us_by_operator", {"": run["ms"] * 1e3}).items():
            chosen = [cost for cost in costs if operator in ("", cost.node.name)]
            counts = [sum(cycle_counts(c.node).get(term, 0) for c in chosen) for term in terms]
            flash = sum(cost.flash_bytes for cost in chosen) / 1e3
            rows.append(np.array([*np.divide(counts, run["mhz"]), flash, microseconds]) / run["ms"])
    *cycles, flash = nnls(np.array(rows)[:, :-1], np.array(rows)[:, -1])[0]
    return {"cycles": dict(zip(terms, cycles, strict=True)), "flash_nanoseconds": flash}


def leave_out(model, device, monkeypatch):
    """Return the device without any time of this model on its chip."""
    chip, library = device.chip, device.build.library
    boards = [
        board | {"models": others}
        for board in timing.published()["boards"]
        if (
            others := {
                m: x for m, x in board["models"].items() if (m, board["chip"]) != (model, chip)
            }
        )
    ]
    monkeypatch.setitem(timing.published(), "boards", boards)
    if not library.cycles:
        return device
    fitted = esp_formula_without(model)
    monkeypatch.setitem(FORMULA, "cycles", fitted["cycles"])
    cycles = replace(library.cycles, flash_nanoseconds=fitted["flash_nanoseconds"])
    return replace(device, build=replace(device.build, library=replace(library, cycles=cycles)))


def test_published_times(report, monkeypatch):
    rows, within, spans = [], [], []
    for model, device, mhz, published in published_runs():
        shipped = estimate_latency(graph_of(model), device, mhz).milliseconds
        with monkeypatch.context() as patch:
            blind = estimate_latency(
                graph_of(model), leave_out(model, device, patch), mhz
            ).milliseconds
        if shipped and device.chip not in (
            "esp32-s3",
            "esp32-p4",
            "esp32-c3",
        ):  # Their ranges are made to fit.
            within.append(blind is not None and blind.low <= published <= blind.high)
            spans += [time.high / time.low for time in (shipped, blind) if time]
        ours = (
            f"{t.likely:.4g} ({t.low:.3g} to {t.high:.4g})" if t else "none"
            for t in (shipped, blind)
        )
        verdict = "" if not blind else "yes" if blind.low <= published <= blind.high else "no"
        rows.append(
            (
                device.chip + "-ansi" * ("ansi" in device.name),
                mhz or "",
                model,
                published,
                *ours,
                verdict,
            )
        )
    title = (
        f"Published times: {sum(within)} of {len(within)} in a range of {max(spans):.2f} at most"
    )
    report(title, ("Chip", "MHz", "Model", "Published ms", "Ours", "Left out", "Within"), rows)
    assert np.mean(within) >= 0.8
    assert max(spans) <= 2.5


def calibration_errors(device, build):
    """On an emulated core whose instructions take 10 ns each."""
    runs = [
        (
            graph_of(name),
            {(0, i): n * 1e-8 for i, n in enumerate(COUNTED[name][build]["per_operator"])},
        )
        for name in CALIBRATED_ON
    ]
    device = replace(device, timing=fit_timing(runs, device))
    times = {name: estimate_latency(graph_of(name), device).milliseconds for name in PREDICTED}
    return [abs(t.likely / (COUNTED[name][build]["total"] * 1e-5) - 1) for name, t in times.items()]


def test_calibration(report):
    """The last row shows what a calibration makes of a profile that names the wrong core."""
    rows, worst = [], []
    for build, profile in (
        *zip(COUNTED_BUILDS, COUNTED_BUILDS, strict=True),
        ("m0-cmsis", "m4-cmsis"),
    ):
        errors = calibration_errors(load_device(BUILDS[profile]), build)
        worst += [max(errors)] * (build == profile)
        rows.append(
            (BUILDS[build], BUILDS[profile], f"{np.median(errors):.1%}", f"{max(errors):.1%}")
        )
    headers = "Emulated", "Profile", "Median error", "Worst"
    report("Ten models, after a calibration on three others", headers, rows)
    assert max(worst) <= 0.15


def spread_over_layers(run, device):
    """Times were published by operator. Each one's is shared out as the formula has it."""
    graph = graph_of(run["name"])
    layers, totals = estimate_latency(graph, device).operators, Counter()
    for layer in layers:
        totals[layer.name] += layer.milliseconds
    each = {
        name: us / 1e6 / totals[name] for name, us in run["us_by_operator"].items() if totals[name]
    }
    return graph, {
        (0, layer.index): layer.milliseconds * each.get(layer.name, 0) for layer in layers
    }


def test_calibration_on_a_real_chip(report):
    device, rows, errors = load_device("esp32"), [], []
    runs = [run for run in esp_runs() if "us_by_operator" in run]
    for run in runs:
        others = [spread_over_layers(other, device) for other in runs if other is not run]
        calibrated = replace(device, timing=fit_timing(others, device))
        time = estimate_latency(graph_of(run["name"]), calibrated).milliseconds
        errors.append(time.likely / run["ms"] - 1)
        rows.append((run["name"], run["ms"], describe_time(time), f"{errors[-1]:+.0%}"))
    report(
        "An ESP32, calibrated on the three other models",
        ("Model", "Published ms", "Ours", "Error"),
        rows,
    )
    assert np.abs(errors).max() <= 0.25


def test_the_command_is_quick(report):
    most_operators = max(COUNTED, key=lambda name: len(graph_of(name).all_nodes))
    command = Path(sys.executable).with_name("microtwin"), "latency", model_path(most_operators)
    run = partial(subprocess.run, check=True, capture_output=True)
    calls = {name: partial(run, [*command, "--device", name]) for name in ("cortex-m4", "esp32")}
    times = interleaved(calls | {"numpy": partial(run, [sys.executable, "-c", "import numpy"])}, 5)
    rows = [(name, f"{times[name]:.2f}", f"{times[name] / times['numpy']:.1f}") for name in calls]
    report(f"`latency` on {most_operators}", ("Device", "Seconds", "/ importing NumPy"), rows)
    assert max(times.values()) < 1
