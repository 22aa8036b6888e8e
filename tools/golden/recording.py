"""Recording a golden."""

import hashlib
import warnings
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from microtwin import schema
from microtwin.devices import DeviceSource, measure_arena
from microtwin.interpreter import Interpreter, TargetChoice
from microtwin.schema import ABSENT, DEFAULT_LIMITS, Limits, Location, Model, UsageError
from microtwin.tools.common.batches import Runs, Stacks
from microtwin.tools.common.feeding import Feeds
from microtwin.tools.common.layers import CONVERSIONS, outline_of
from microtwin.tools.common.on_device import loses_state, on_device
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.golden.storage import Golden
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.inputs.reading import Notify

ARENA_DEVICE = "cortex-m4"


@schema.names_wrong_arguments
def record_golden(
    model: Subject,
    runs: Iterable[Any],
    *,
    layers: bool = False,
    reset_every: int | None = None,
    feeds: Feeds = (),
    random: int | None = 0,
    seed: int = 0,
    options: InputOptions = DEFAULT_OPTIONS,
    device: DeviceSource = None,
    arithmetic: str | None = None,
    target: TargetChoice = None,
    limits: Limits = DEFAULT_LIMITS,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
) -> Golden:
    """Run each of `runs`, which are files or one run's arrays, then `random` random ones.

    With state or `feeds`, the runs form one sequence from a reset, or sequences of `reset_every`
    runs. Fed inputs are not among a run's arrays.
    """
    if reset_every is not None and reset_every < 1:
        raise UsageError(f"a sequence cannot have {reset_every} runs")
    setup = Setup.of(device, arithmetic, limits=limits)
    if not isinstance(model, Interpreter):
        model = schema.load_model(model, limits=limits)
        target = portable_target(model, target)
    given = Runs(runs, random, seed, options, note, warn)
    feeder, batches = given.start(model, feeds, setup, target=target)
    outline, graph = outline_of(feeder.interpreter), feeder.interpreter.graph
    outline = outline if layers else replace(outline, layers=())
    groups = outline.inputs, outline.layers, outline.outputs
    inputs, values, outputs = (Stacks(layer.tensor for layer in group) for group in groups)
    run_bytes = sum(layer.tensor.nbytes for group in groups for layer in group)
    if reset_every is None and loses_state(graph, setup.device):
        reset_every = 1
        if note:
            note(f"every run starts from a reset, as {setup.device.name} keeps no LSTM state")
    period = reset_every if feeder.is_stateful else 1
    reached, where = array("i"), Location(graph.model.source)
    for batch in batches:
        size = max(len(reached) + batch.runs, random or 0) * run_bytes
        limits.enforce("file_bytes", size, "its golden's size in bytes", where)
        if not (feeder.is_stateful or outline.layers):
            inputs.add(batch.stacks)
            outputs.add(feeder.run_batch(batch.stacks, batch.runs))
            reached.extend([0] * batch.runs)
            continue
        for run in batch.each_run():
            if not reached or (period and len(reached) % period == 0):
                feeder.reset()
            inputs.add(feeder.arguments(run))
            results, written = feeder.trace(run) if outline.layers else (feeder.run(run), {})
            outputs.add(results)
            # The layers that a run does not reach are stored as zeros.
            found = [written[x.tensor.index] for x in outline.layers if x.tensor.index in written]
            values.add(found + [np.zeros(x.tensor.shape) for x in outline.layers[len(found) :]])
            reached.append(len(found))

    count, arena = len(reached), measure_arena(graph, ARENA_DEVICE)
    resets = np.zeros(count, bool)
    resets[:: period or count] = True
    return Golden(
        model_sha256=hashlib.sha256(graph.model.data).hexdigest(),
        arithmetic=graph.arithmetic.name,
        arena_head=arena.head,
        arena_minimum=arena.minimum,
        resets=resets,
        inputs=inputs.arrays(count),
        outputs=outputs.arrays(count),
        layers=values.arrays(count),
        layers_reached=np.array(reached, np.int32),
        _outline=outline,
        feeds=feeder.feeds,
        on_device=on_device(graph, setup.device),
    )


def portable_target(model: Model, chosen: TargetChoice = None) -> TargetChoice:
    """Return the target to record on. Only NumPy's float sums are the same on every processor."""
    computes_floats = any(
        subgraph.tensors[index].dtype.kind in "fc"
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if operator.name not in CONVERSIONS
        for index in (*operator.inputs, *operator.outputs)
        if index != ABSENT
    )
    if computes_floats and isinstance(chosen, Mapping | None):
        return {"*": "fallback", **(chosen or {})}
    return chosen
