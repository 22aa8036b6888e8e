"""`optimize --split` with its defaults, on every real model with a convolution and a large head."""

from functools import cache
from statistics import geometric_mean

import pytest

from measuring import peak_mebibytes, seconds
from microtwin.devices.arena import as_graph
from microtwin.devices.findings import device_findings
from microtwin.interpreter import Interpreter
from microtwin.tools.optimize import optimize_model
from support.compare import random_runs
from support.peers import needs_tflm
from support.shared import TFLM_MODELS, model_path, needs_shared
from support.splitting import assert_equal_on_the_wheel

pytestmark = [needs_shared, needs_tflm]

M4 = "cortex-m4-cmsis-nn"
DEVICES = M4, "cortex-m55-cmsis-nn", "esp32-s3"
NAMES = (
    *("ds_cnn_s", "hard_swish_float", "kws_ref_model", "magic_wand", "mcunet_vww"),
    *("mnist_resnet_float", "mobilenet_v2_quantized_1x3x224x224", "nano_u", "nanodet"),
    *("okay_nabu_v1", "person_detect", "pretrainedResnet", "pretrainedResnet_quant"),
    *("tenet_on_off", "transformer_csi", "unet_skips", "vww_96_float", "vww_96_int8"),
    "yolo_fastest_face",
)
LARGE = 64 * 1024


@cache
def split(name, device):
    """The result, and the seconds that it took."""
    results = []
    taken = seconds(
        lambda: results.append(optimize_model(model_path(name), split=True, device=device))
    )
    return results[0], taken


def ratio(name, device):
    report = split(name, device)[0].report
    return report.after.minimum / report.before.minimum


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_no_model_changes_grows_or_gains_a_finding(name, device):
    path, (result, _) = model_path(name), split(name, device)
    assert_equal_on_the_wheel(path.read_bytes(), result.data, random_runs(Interpreter(path), 2))
    assert ratio(name, device) <= 1
    old, new = (device_findings(as_graph(version), device) for version in (path, result.data))
    assert len(new) <= len(old)
    assert {(f.cause, f.defect) for f in new} <= {(f.cause, f.defect) for f in old}


def test_arenas(report):
    rows = []
    for name in NAMES:
        found = split(name, M4)[0].report
        before, after = found.costs_before, found.costs_after
        growth = (
            f"{getattr(after, cost) / getattr(before, cost) - 1:+.0%}"
            for cost in ("multiply_adds", "instructions", "flash")
        )
        sizes = f"{found.before.minimum:,}", f"{found.after.minimum:,}"
        ratios = (f"{ratio(name, device):.2f}" for device in DEVICES)
        rows.append((name, *sizes, *ratios, *growth, found.bound_by.kind))
    headers = "M4 before", "After", "M4", "M55", "S3", "Multiply-adds", "Instructions", "Flash"
    report("optimize --split", ("Model", *headers, "Bound by"), rows)

    large = [name for name in NAMES if split(name, M4)[0].report.before.minimum >= LARGE]
    means = {
        d: [geometric_mean(ratio(n, d) for n in names) for names in (NAMES, large)] for d in DEVICES
    }
    rows = [
        (
            device,
            *(f"{mean:.3f}" for mean in pair),
            f"{max(split(n, device)[1] for n in NAMES):.0f}",
        )
        for device, pair in means.items()
    ]
    headers = "Device", f"All {len(NAMES)}", f"The {len(large)} of 64 KiB or more", "Slowest, s"
    report("optimize --split: minimum after / before", headers, rows)
    assert all(every <= 0.60 and large <= 0.47 for every, large in means.values())


def test_time_and_memory(report, tmp_path):
    """On every model that TFLM runs. The slowest and the largest run again, as commands."""
    slowest = max(TFLM_MODELS, key=lambda name: split(name, M4)[1])
    largest = max(TFLM_MODELS, key=lambda name: split(name, M4)[0].report.before.minimum)
    rows, output = [], tmp_path / "split.tflite"
    for name in dict.fromkeys((slowest, largest)):
        flags = "--split", "--device", M4, "-o", output
        rows.append(
            (name, split(name, M4)[1], peak_mebibytes("optimize", model_path(name), *flags))
        )
        assert output.read_bytes() == split(name, M4)[0].data
    report(
        "optimize --split: cost",
        ("Model", "s", "MiB"),
        ((n, f"{s:.0f}", f"{m:.0f}") for n, s, m in rows),
    )
    assert all(taken < 60 and mebibytes < 1024 for _, taken, mebibytes in rows)
