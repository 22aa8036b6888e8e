"""Recording a golden."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from microtwin.schema import Limits, Location, UsageError
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array
from microtwin.tools.devices.arena import measure_arena
from microtwin.tools.golden.layers import Layer
from microtwin.tools.golden.running import (
    Subject,
    graph_of,
    interpreter_for,
    match_runs,
    outline_of,
    run_watched,
)
from microtwin.tools.golden.storage import Golden

ARENA_DEVICE = "cortex-m4"


def record_golden(
    model: Subject,
    runs: Iterable[Any],
    *,
    layers: bool = False,
    reset_every: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Golden:
    """Run each of `runs`: an array, or a list or dict of arrays, as for `Interpreter.run`.

    A stateful model's runs form one sequence from a reset, or sequences of `reset_every` runs.
    """
    if reset_every is not None and reset_every < 1:
        raise UsageError(f"a sequence cannot have {reset_every} runs")
    # The fallback's floats do not depend on the processor's vector width.
    interpreter = interpreter_for(model, limits, target="fallback")
    outline, graph = outline_of(interpreter), graph_of(interpreter)
    outline = outline if layers else replace(outline, layers=())
    inputs = match_runs(interpreter, runs)
    count, groups = len(inputs), (outline.inputs, outline.layers, outline.outputs)
    size = count * sum(layer.tensor.nbytes for group in groups for layer in group)
    limits.enforce("file_bytes", size, "its golden's size in bytes", Location(graph.model.source))

    stacks = stacked_inputs, stacked_layers, stacked_outputs = [_stacks(g, count) for g in groups]
    resets, reached = np.zeros(count, bool), np.zeros(count, np.int32)
    resets[:: (reset_every or count) if interpreter.is_stateful else 1] = True
    for run, arguments in enumerate(inputs):
        if resets[run]:
            interpreter.reset()
        outputs, written = run_watched(interpreter, arguments)
        values = [written[x.tensor.index] for x in outline.layers if x.tensor.index in written]
        reached[run] = len(values)
        for group, arrays in zip(stacks, (arguments, values, outputs), strict=True):
            for stack, array in zip(group, arrays, strict=False):
                stack[run] = array.reshape(stack.shape[1:])

    arena = measure_arena(graph, ARENA_DEVICE)
    return Golden(
        model_sha256=hashlib.sha256(graph.model.data).hexdigest(),
        arithmetic=graph.arithmetic.name,
        arena_head=arena.head,
        arena_minimum=arena.minimum,
        resets=resets,
        inputs=stacked_inputs,
        outputs=stacked_outputs,
        layers=stacked_layers,
        layers_reached=reached,
        _outline=outline,
    )


def _stacks(layers: Sequence[Layer], runs: int) -> tuple[Array, ...]:
    return tuple(np.zeros((runs, *layer.tensor.shape), layer.tensor.dtype) for layer in layers)
