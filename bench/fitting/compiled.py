"""Fits the cost estimates of compiled models to the emulated cores, and rewrites costs.json.

    PYTHONPATH=tests:bench python -m fitting.compiled [CORE...]

It leaves out the models of `HELD_OUT`, on which bench/test_compiled_costs.py tries the result.
"""

import json
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import median

import numpy as np
from scipy.optimize import nnls

from microtwin.codegen.costs import code_counts, work_counts
from microtwin.interpreter import Interpreter, UnsupportedModelError
from support import branching
from support.bare_metal import BOARDS, measure
from support.compare import random_runs
from support.compiled import compiled
from support.shared import ROOT, SHARED, model_path

HELD_OUT = (
    *("ds_cnn_s", "dnn_s", "hard_swish_float", "lstm_fused_int8", "mnist_tiny", "okay_nabu_v2"),
    *("person_detect", "str_ww_ref_model", "conv1d_csi", "mnist_resnet_float"),
)
FITTED = (
    *("ad01_fp32", "ad01_int8", "cheby_kan", "dtln_noise_suppression", "hello_world_int8"),
    *("keyword_scrambled", "kws_ref_model", "lstm_unrolled_float", "magic_wand", "nano_u"),
    *("micro_speech_quantized", "pretrainedResnet_quant", "rnnoise_int8", "speech_enhance_16x8"),
    *("tenet_on_off", "trained_lstm", "trained_lstm_int8", "transformer_csi", "unet_skips"),
    *("vad_v2", "vww_96_int8", "vww_96_float", "anomaly_dynamic_batch", "okay_nabu_v1"),
    *("keyword_scrambled_8bit", "detection_postprocess_uint8"),
)
KERAS = (
    "cnn_float tcn_16x8 tcn_int8 lstm_unrolled_float unet_float unet_int8 dilated2d_batch1_int8 "
    "cnn_badly_calibrated_int8 two_inputs_int8 transformer_batch1_int8 "
    "gru_unrolled_batch1_16x8 lstm_unrolled_batch1_int8"
)
GENERATORS = (
    *(branching.narrow_network, branching.dense_network),
    *(branching.temporal_network, branching.resizing_network, branching.attention_network),
)
SMALL = "kws_ref_model", "pretrainedResnet_quant", "unet_skips"
TRACING = "tracing"
"""What timing each layer adds to an iteration. It is fitted, and no program counts it."""
STACK_MARGIN = 112


def measured(model, core, /, **changes):
    """Return the program for a core, and its costs there."""
    program = compiled(model, replace(BOARDS[core].target, **changes))
    reference = Interpreter(model, target="fallback")
    return program, measure(program, reference, random_runs(reference, 1), core)


def samples(core):
    models = [
        *map(model_path, FITTED),
        *(branching.branching_network(seed)[0] for seed in range(10)),
    ]
    models += [make(seed) for make in GENERATORS for seed in range(10)]
    models += [SHARED / "keras" / f"{name}.tflite" for name in KERAS.split()]
    jobs = [(model, {}) for model in models] + [(model_path(n), {"small": True}) for n in SMALL]
    if core == "m4":  # Without a device, `compile` reports portable C on this core.
        jobs += [(model_path(name), {"core": "portable"}) for name in SMALL]
    for model, changes in jobs:
        try:
            yield measured(model, core, **changes)
        except UnsupportedModelError as error:
            print(error, file=sys.stderr)


def fit(rows):
    """Return the coefficients with the least relative error, from (counts, value, weight)."""
    names = sorted({name for counts, *_ in rows for name in counts})
    scales = np.array([weight / max(value, 1) for _, value, weight in rows])
    matrix = np.array([[counts.get(name, 0) for name in names] for counts, *_ in rows])
    matrix = matrix * scales[:, None]
    norms = np.linalg.norm(matrix, axis=0) + 1e-30
    found = nnls(matrix / norms, scales * [row[1] for row in rows], maxiter=100_000)[0] / norms
    coefficients, alike = dict(zip(names, found, strict=True)), defaultdict(list)
    for name, value in coefficients.items():
        alike[name.partition(":")[2]].append(value)
    # A kernel that no model used gets what is usual for a count of the same name.
    coefficients |= {name: median(values) for name, values in alike.items() if name}
    return {name: float(f"{value:.4g}") for name, value in sorted(coefficients.items())}


def fit_stack(results):
    """Return a depth for each kernel, so that no program is deeper than its deepest kernel."""
    kernels = [{c.template for x in program.layers for c in x.calls} for program, _ in results]
    pairs = sorted(
        zip((found.stack for _, found in results), kernels, strict=True), key=lambda p: p[0]
    )
    least, depths = {}, Counter()
    for stack, names in pairs:
        least |= dict.fromkeys(names - least.keys(), stack)
    for stack, names in pairs:
        if names and max(depths[name] for name in names) < stack:
            depths[max(sorted(names), key=least.get)] = stack
    table = {name: max(depths[name], stack) + STACK_MARGIN for name, stack in sorted(least.items())}
    return table | {"other": max(table.values())}


def fit_core(core):
    results, layers, functions = list(samples(core)), [], []
    for program, found in results:
        for layer, instructions in zip(program.layers, found.by_layer, strict=True):
            weight = (instructions / found.instructions) ** 0.5 + 0.02
            layers.append(
                (work_counts(layer) | {TRACING: layer.loop.iterations}, instructions, weight)
            )
        whole = sum((Counter(work_counts(layer)) for layer in program.layers), Counter())
        layers.append((whole, found.instructions, 1))
        sizes = Counter()
        for symbol, size in found.sizes.items():
            sizes[symbol.partition(".")[0]] += size
        counts = code_counts(program)
        ours = {d.name for d in program.definitions if d.values is None} | {"run_layer"}
        others = (n for n in sizes if n in ours - counts.keys() or n.startswith("program0_"))
        sizes["other"] = sum(sizes[name] for name in list(others))
        sizes["library"] = found.code - sum(sizes[name] for name in counts if name != "library")
        weight = found.code / (found.code + 2000)  # Tiny programs would rule the fit.
        functions += [
            (counts[n], sizes[n], weight * (max(sizes[n], 1) / found.code) ** 0.75) for n in counts
        ]
        # Fitted one by one, functions come out too small in all.
        functions.append((sum(counts.values(), Counter()), found.code, 3 * weight))
    return {"instructions": fit(layers), "code": fit(functions), "stack": fit_stack(results)}


if __name__ == "__main__":
    path = ROOT / "codegen" / "costs.json"
    for core in sys.argv[1:] or BOARDS:
        fitted = fit_core(core)
        table = (json.loads(path.read_text()) if path.exists() else {}) | {core: fitted}
        path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
