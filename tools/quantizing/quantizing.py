"""The job behind `microtwin quantize`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from microtwin.devices import Device, DeviceSource, measure_arena
from microtwin.devices.latency import estimate_latency
from microtwin.interpreter import Graph, Interpreter, Verdict
from microtwin.passes.quantizing import Recipe, Statistics, prepare_float_graph, quantize_graph
from microtwin.passes.repair import Stage, allowed_repairs, repair_model
from microtwin.schema import (
    DEFAULT_LIMITS,
    Array,
    InputError,
    Limits,
    Location,
    Model,
    ModelSource,
    Op,
    UsageError,
    as_tflite,
    names_wrong_arguments,
    write_model,
)
from microtwin.tools.common.batches import Runs
from microtwin.tools.common.encoding import requantize
from microtwin.tools.common.on_device import gather_findings
from microtwin.tools.common.setup import Setup
from microtwin.tools.diff import diff_models
from microtwin.tools.diff.report import reals
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, require_choice
from microtwin.tools.inputs.reading import Notify
from microtwin.tools.io.sources import list_data
from microtwin.tools.quantizing.report import Quantized, QuantizedPort, QuantizeReport, score_output

Activations = Literal["int8", "int16"]
Sample = list[Array]

FEWEST_SAMPLES = 10
_ONE_HELD_BACK_IN = 5
_MOST_HELD_BACK, _MOST_HELD_BYTES = 256, 64 << 20
_SIGNIFICANCE = 1.65
"""The standard deviations of a one-sided sign test at 5%."""
_BLAMED_ON = 4
"""How many samples find the worst layer."""


@names_wrong_arguments
def quantize_model(
    model: ModelSource,
    samples: Iterable[Any],
    device: DeviceSource = None,
    *,
    activations: Activations = "int8",
    float_io: bool = False,
    keep_pools: bool = False,
    random: int = 0,
    seed: int = 0,
    options: InputOptions = DEFAULT_OPTIONS,
    limits: Limits = DEFAULT_LIMITS,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
) -> Quantized:
    """Turn a float, float16, hybrid or partly float model into an integer one for a device.

    `samples` are files or folders, a stack of samples, or each sample's arrays. `random` adds so
    many random ones. `keep_pools` stops a global average pool from becoming a MEAN, which is
    closer to the float model but slower.
    """
    require_choice("activations", activations, Activations)
    setup = Setup.of(device, limits=limits)
    original = setup.load(model)
    graph, _ = prepare_float_graph(setup.graph(original))
    if not _float_operators(graph.model, conversions=True):
        raise UsageError(
            "has no float tensor, so there is nothing to quantise", Location(original.source)
        )
    statistics = Statistics(graph)
    runs = Runs(_with_folders_listed(samples), random, seed, options, note, warn)
    held, count = _calibrate(statistics, _each_sample(runs, original, graph))

    recipe = Recipe(activations, False, not keep_pools, float_io=float_io)
    plain = _build(statistics, recipe, setup)
    if any(f.location.opcode == Op.FULLY_CONNECTED.name for f in plain[0].findings):
        recipe = replace(recipe, dense_per_channel=False)  # Older libraries take only one scale.
        plain = _build(statistics, recipe, setup)
    candidates = {
        "tuned": _build(statistics, replace(recipe, is_tuned=True), setup),
        "min/max": plain,
    }
    reference = original if _runs(setup.graph(original)) else graph.stored_model
    expected = _outputs(setup.interpreter(reference, expected_runs=len(held)), held, graph)
    results = {
        name: _outputs(
            setup.interpreter(stages[-1].graph.stored_model, expected_runs=len(held)), held, graph
        )
        for name, stages in candidates.items()
        if not stages[-1].blockers
    }
    is_worse = len(results) == 2 and _is_clearly_worse(
        results["tuned"], results["min/max"], expected
    )
    method = "min/max" if is_worse or list(results) == ["min/max"] else "tuned"
    last = candidates[method][-1]
    new = as_tflite(last.graph.stored_model, limits)
    ports = [graph.model.main.tensors[index] for index in graph.model.main.inputs]
    theirs = [reference.main.tensors[index] for index in reference.main.inputs]
    blamed = [list(map(requantize, sample, ports, theirs)) for sample in held[:_BLAMED_ON]]
    first, second = (setup.interpreter(m, expected_runs=_BLAMED_ON) for m in (reference, new))
    worst = (
        diff_models(first, second, blamed, limits=limits).worst_layer if method in results else None
    )
    before, after = (_on_device(g, setup) for g in (setup.graph(original), last.graph))
    outputs = (new.main.tensors[index] for index in new.main.outputs)
    report = QuantizeReport(
        device=setup.device_name,
        passed=not last.blockers,
        activations=activations,
        method=method,
        samples=count,
        held_back=len(held),
        inputs=tuple(QuantizedPort.of(new.main.tensors[index]) for index in new.main.inputs),
        outputs=tuple(map(score_output, outputs, expected, results.get(method, ()))),
        worst_layer=worst,
        still_float=tuple(_float_operators(new)),
        arena_before=before[0],
        arena_after=after[0],
        flash_before=len(original.data),
        flash_after=len(new.data),
        milliseconds_before=before[1],
        milliseconds_after=after[1],
        remaining=tuple(last.blockers),
        notes=(f"{random:,} of the samples are random, so real data may be clipped",)
        * bool(random),
    )
    return Quantized(new.data if report.passed else None, report)


def _with_folders_listed(samples: Iterable[Any]) -> Iterable[Any]:
    if isinstance(samples, np.ndarray | dict):
        return samples

    def files(item: Any) -> Sequence[Any]:
        if isinstance(item, str | os.PathLike) and Path(item).is_dir():
            return [Path(item, name) for name in list_data(Path(item))]
        return [item]

    items = [samples] if isinstance(samples, str | os.PathLike) else samples
    return (file for item in items for file in files(item))


def _each_sample(runs: Runs, original: Model, graph: Graph) -> Iterator[Sample]:
    """Yield the inputs of the prepared graph, read as the original takes them."""
    theirs, ours = ([m.main.tensors[i] for i in m.main.inputs] for m in (original, graph.model))
    for given in runs.each(theirs, original):
        yield list(map(requantize, given, theirs, ours))


def _calibrate(statistics: Statistics, samples: Iterable[Sample]) -> tuple[list[Sample], int]:
    """Run most of the samples, and return an even spread of them held back, and the count."""
    held: list[Sample] = []
    first, varies, stride, count = None, False, _ONE_HELD_BACK_IN, 0
    for count, sample in enumerate(samples, 1):
        if not all(np.isfinite(values).all() for values in sample):
            raise InputError(f"sample {count - 1} has a value that is NaN or infinite")
        first = first or [values.copy() for values in sample]
        varies = varies or not all(map(np.array_equal, sample, first))
        if count % stride or statistics.graph.state.resources:  # A stream must not skip a step.
            statistics.add(sample)
        if count % stride == 0:
            held.append([values.copy() for values in sample])
            size = len(held) * sum(values.nbytes for values in sample)
            if len(held) % 2 == 0 and (len(held) > _MOST_HELD_BACK or size > _MOST_HELD_BYTES):
                for released in held[::2]:
                    statistics.add(released)
                held, stride = held[1::2], 2 * stride
    if count < FEWEST_SAMPLES:
        message = f"quantising needs at least {FEWEST_SAMPLES} samples, but there are {count}"
        raise InputError(message, fix="Give about 100 that cover what the device will meet")
    if not varies:
        raise InputError(f"all {count:,} samples are the same, so they show no ranges")
    return held, count


def _build(statistics: Statistics, recipe: Recipe, setup: Setup) -> list[Stage]:
    """Return the quantised model, and then the model after each repair that the device needs."""
    graph = setup.graph(write_model(quantize_graph(statistics, recipe).model))
    examine = partial(gather_findings, device=setup.device)
    return repair_model(graph, setup.device, examine, allowed_repairs(inexact=True))


def _runs(graph: Graph) -> bool:
    return not graph.findings_of(Verdict.UNSUPPORTED)


def _outputs(
    interpreter: Interpreter, samples: Sequence[Sample], graph: Graph
) -> list[list[Array]]:
    """Return each output's real values for each sample, which are inputs of the graph."""
    ports, runs = [graph.model.main.tensors[i] for i in graph.model.main.inputs], []
    for sample in samples:
        if interpreter.graph.variables:
            interpreter.reset()
        outputs = interpreter.run(*map(requantize, sample, ports, interpreter.inputs))
        runs.append(list(map(reals, outputs, interpreter.outputs)))
    return list(map(list, zip(*runs, strict=True)))


def _is_clearly_worse(
    found: list[list[Array]], other: list[list[Array]], expected: list[list[Array]]
) -> bool:
    """Tell whether one model errs more than another in all, and on more samples than by chance.

    The total alone would not do: behind a softmax, one sample often has most of the error.
    """
    ours, theirs = (
        sum(
            np.square(np.subtract(a, b)).sum(1) / (np.square(b).sum() or 1)
            for a, b in zip(side, expected, strict=True)
        )
        for side in (found, other)
    )
    signs = np.sign(np.subtract(ours, theirs))
    return bool(
        np.sum(ours) > np.sum(theirs) and signs.sum() >= _SIGNIFICANCE * np.abs(signs).sum() ** 0.5
    )


def _float_operators(model: Model, *, conversions: bool = False) -> list[str]:
    """Return the names of the operators with a float operand."""
    found = (
        op.name
        for graph in model.subgraphs
        for op in graph.operators
        if any(t and t.type == "float32" for t in (*graph.inputs_of(op), *graph.outputs_of(op)))
        and (conversions or op.opcode not in (Op.QUANTIZE, Op.DEQUANTIZE))
    )
    return sorted(set(found))


def _on_device(graph: Graph, setup: Setup) -> tuple[int | None, float | None]:
    """Return the arena and the likely time, if the device loads the model."""
    device: Device = setup.chip
    findings = gather_findings(graph, device)
    if any(f.blocks and f.verdict != Verdict.TFLM_MISBEHAVES for f in findings):
        return None, None
    time = estimate_latency(graph, device).milliseconds
    return measure_arena(graph, device).minimum, time.likely if time else None
