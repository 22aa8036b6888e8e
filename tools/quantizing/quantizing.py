"""The job behind `microtwin quantize`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from microtwin import schema
from microtwin.devices import DeviceSource, measure_arena
from microtwin.devices.latency import estimate_latency
from microtwin.interpreter import Graph, Verdict
from microtwin.passes.quantizing import Recipe, Statistics, prepare_float_graph, quantize_graph
from microtwin.passes.repair import Stage, allowed_repairs, repair_model
from microtwin.schema import DEFAULT_LIMITS, Array, Limits, Model, ModelSource, Op, Tensor
from microtwin.tools.common.batches import Runs
from microtwin.tools.common.encoding import reals, requantize
from microtwin.tools.common.on_device import gather_findings, library_title
from microtwin.tools.common.setup import Setup
from microtwin.tools.diff import LayerDiff, diff_models
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, require_choice
from microtwin.tools.inputs.reading import Notify
from microtwin.tools.io.sources import list_data
from microtwin.tools.quantizing.report import Quantized, QuantizedPort, QuantizeReport, score_output

Activations = Literal["int8", "int16"]
Sample = list[Array]
Outputs = list[list[Array]]
"""Each output's real values, for each sample."""

FEWEST_SAMPLES = 10
_ONE_HELD_BACK_IN = 5
_MOST_HELD_BACK, _MOST_HELD_BYTES = 256, 64 << 20
_SIGNIFICANCE = 1.65
"""The standard deviations of a one-sided sign test at 5%."""
_BLAMED_ON = 4
"""How many samples find the worst layer."""


@schema.names_wrong_arguments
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
        message = "has no float tensor, so there is nothing to quantise"
        raise schema.UsageError(message, schema.Location(original.source))
    statistics = Statistics(graph)
    runs = Runs(_with_folders_listed(samples), random, seed, options, note, warn)
    held, count = _calibrate(statistics, _each_sample(runs, original, graph))
    recipe = Recipe(activations, False, not keep_pools, float_io=float_io)
    candidates = _candidates(statistics, recipe, setup)
    unprepared = setup.graph(original)
    reference = graph.stored_model if unprepared.findings_of(Verdict.UNSUPPORTED) else original
    expected = _outputs(reference, held, graph, setup)
    sound = {name: s.graph.stored_model for name, s in candidates.items() if not s.blockers}
    results = {name: _outputs(candidate, held, graph, setup) for name, candidate in sound.items()}
    method = _better_method(results, expected)
    last = candidates[method]
    new = schema.as_tflite(last.graph.stored_model, limits)
    before, after = _on_device(unprepared, setup), _on_device(last.graph, setup)
    outputs = (new.main.tensors[index] for index in new.main.outputs)
    note_on_random = f"{random:,} of the samples are random, so real data may be clipped"
    report = QuantizeReport(
        device=setup.device_name,
        library=library_title(setup.device),
        passed=not last.blockers,
        activations=activations,
        method=method,
        samples=count,
        held_back=len(held),
        inputs=tuple(map(QuantizedPort.of, _inputs(new))),
        outputs=tuple(map(score_output, outputs, expected, results.get(method, ()))),
        worst_layer=None if last.blockers else _worst_layer(reference, new, held, graph, setup),
        still_float=tuple(_float_operators(new)),
        arena_before=before[0],
        arena_after=after[0],
        flash_before=len(original.data),
        flash_after=len(new.data),
        milliseconds_before=before[1],
        milliseconds_after=after[1],
        remaining=tuple(last.blockers),
        notes=(note_on_random,) if random else (),
    )
    return Quantized(new.data if report.passed else None, report)


def _inputs(model: Model) -> list[Tensor]:
    return [model.main.tensors[index] for index in model.main.inputs]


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
    theirs, ours = _inputs(original), _inputs(graph.model)
    for given in runs.each(theirs, original):
        yield list(map(requantize, given, theirs, ours))


def _calibrate(statistics: Statistics, samples: Iterable[Sample]) -> tuple[list[Sample], int]:
    """Run most of the samples, and return an even spread of them held back, and the count."""
    held: list[Sample] = []
    first, varies, stride, count = None, False, _ONE_HELD_BACK_IN, 0
    for count, sample in enumerate(samples, 1):
        if not all(np.isfinite(values).all() for values in sample):
            raise schema.InputError(f"sample {count - 1} has a value that is NaN or infinite")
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
        raise schema.InputError(message, fix="Give about 100 that cover what the device will meet")
    if not varies:
        raise schema.InputError(f"all {count:,} samples are the same, so they show no ranges")
    return held, count


def _candidates(statistics: Statistics, recipe: Recipe, setup: Setup) -> dict[str, Stage]:
    """Return the model as each method quantises it, after the repairs that the device needs."""

    def build(recipe: Recipe) -> list[Stage]:
        graph = setup.graph(schema.write_model(quantize_graph(statistics, recipe).model))
        examine = partial(gather_findings, device=setup.device)
        return repair_model(graph, setup.device, examine, allowed_repairs(inexact=True))

    plain = build(recipe)
    if any(f.location.opcode == Op.FULLY_CONNECTED.name for f in plain[0].findings):
        recipe = replace(recipe, dense_per_channel=False)  # Older libraries take only one scale.
        plain = build(recipe)
    return {"tuned": build(replace(recipe, is_tuned=True))[-1], "min/max": plain[-1]}


def _outputs(model: Model, samples: Sequence[Sample], graph: Graph, setup: Setup) -> Outputs:
    """Run a model on samples that are inputs of the graph."""
    interpreter = setup.interpreter(model, expected_runs=len(samples))
    ports, runs = _inputs(graph.model), []
    for sample in samples:
        if interpreter.graph.variables:
            interpreter.reset()
        outputs = interpreter.run(*map(requantize, sample, ports, interpreter.inputs))
        runs.append(list(map(reals, outputs, interpreter.outputs)))
    return list(map(list, zip(*runs, strict=True)))


def _better_method(results: dict[str, Outputs], expected: Outputs) -> str:
    """Return "tuned", unless it errs more in all, and on more samples than by chance.

    The total alone would not do: behind a softmax, one sample often has most of the error.
    """
    if len(results) < 2:
        return next(iter(results), "tuned")
    tuned, plain = (
        sum(
            np.square(np.subtract(a, b)).sum(1) / (np.square(b).sum() or 1)
            for a, b in zip(results[method], expected, strict=True)
        )
        for method in ("tuned", "min/max")
    )
    signs = np.sign(np.subtract(tuned, plain))
    is_significant = signs.sum() >= _SIGNIFICANCE * np.abs(signs).sum() ** 0.5
    return "min/max" if np.sum(tuned) > np.sum(plain) and is_significant else "tuned"


def _worst_layer(
    old: Model, new: Model, samples: Sequence[Sample], graph: Graph, setup: Setup
) -> LayerDiff | None:
    ports = _inputs(graph.model), _inputs(old)
    runs = [list(map(requantize, sample, *ports)) for sample in samples[:_BLAMED_ON]]
    first, second = (setup.interpreter(model, expected_runs=_BLAMED_ON) for model in (old, new))
    return diff_models(first, second, runs, limits=setup.limits).worst_layer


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
    device = setup.chip
    findings = gather_findings(graph, device)
    if any(f.blocks and f.verdict != Verdict.TFLM_MISBEHAVES for f in findings):
        return None, None
    time = estimate_latency(graph, device).milliseconds
    return measure_arena(graph, device).minimum, time.likely if time else None
