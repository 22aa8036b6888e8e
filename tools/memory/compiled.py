"""The memory report of a compiled model. A step is one call on some rows of a layer."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from microtwin.devices import Device
from microtwin.tools.common.compiled import Compiled
from microtwin.tools.memory.report import (
    BufferKind,
    Flash,
    MemoryReport,
    PlacedBuffer,
    StepUse,
    Strategies,
)


def compiled_report(compiled: Compiled, source: str | None, device: Device) -> MemoryReport:
    program, buffers = compiled.program, tuple(_blocks(compiled))
    operators, held = [], np.zeros(len(program.schedule.calls) + 1, int)
    for buffer in buffers:
        held[buffer.first_step : buffer.last_step + 1] += buffer.size
    for step, call in enumerate(program.schedule.calls):
        if node := program.layers[call.loop].node:
            index = compiled.origin(node.subgraph, node.operator.index)
            # A call of several rows reuses bytes as it goes.
            live = int(min(held[step], program.schedule.live[call.loop]))
            operators.append(StepUse(step, node.subgraph, index, node.name, live))
    peak = max(operators, key=lambda use: use.live_bytes, default=None)
    at_peak = [b for b in buffers if peak and b.first_step <= peak.step <= b.last_step]
    apart, size = sum(storage.nbytes for storage in program.lowered.storages), program.arena
    return MemoryReport(
        model=source,
        device=device.name,
        arena=compiled.arena,
        minimum_set_by="running",
        estimates=(),
        tail_parts={},
        flash=Flash(program.constant_bytes, program.constant_bytes, 0),
        firmware=compiled.footprint,
        lower_bound=peak.live_bytes if peak else size,
        peak=peak,
        peak_buffers=tuple(sorted(at_peak, key=lambda buffer: -buffer.size)),
        shared=(),
        overwritten_inputs=tuple(range(len(program.lowered.inputs))),
        strategies=Strategies(apart, apart, size, size, size, size),
        operators=tuple(operators),
        buffers=buffers,
        basis=device.basis,
        ram_budget=device.ram,
        flash_budget=device.flash,
        is_compiled=True,
    )


def _blocks(compiled: Compiled) -> Iterator[PlacedBuffer]:
    """Yield each call's scratch, and each stretch of rows that has one lifetime."""
    program, schedule = compiled.program, compiled.program.schedule
    uses = defaultdict(list)
    for step, call in enumerate(schedule.calls):
        loop, rows = program.layers[call.loop].loop, slice(call.first, call.first + call.iterations)
        if loop.scratch:
            place = loop.scratch, call.scratch, step, step
            yield PlacedBuffer("scratch", 0, None, "scratch", "bytes", *place)
        for access in (*loop.reads, *loop.writes):
            if (touches := access.first[rows] < access.end[rows]).any():
                start, end = access.first[rows][touches].min(), access.end[rows][touches].max()
                span = start * access.row_bytes, end * access.row_bytes
                uses[access.storage].append((*span, step))
    for storage, offsets in schedule.offsets.items():
        block, is_state = schedule.block_bytes[storage], storage.initial is not None
        kind: BufferKind = "input" if storage.is_input else "activation"
        kind = "variable" if is_state else "output" if storage.is_output else kind
        starts, ends, steps = np.array(uses[storage], int).reshape(-1, 3).T
        edges = {*starts.tolist(), *ends.tolist(), *range(0, storage.nbytes, block or 1)}
        edges = {min(edge, storage.nbytes) for edge in (*edges, storage.nbytes)}
        for start, end in pairwise(sorted(edges)):
            touching = steps[(starts < end) & (ends > start)].tolist()
            touching += [0] * (is_state or storage.is_input)
            touching += [len(schedule.calls) - 1] * (is_state or storage.is_output)
            if touching:
                offset = int(offsets[start // block]) + start % block
                place = end - start, offset, min(touching), max(touching)
                yield PlacedBuffer(kind, 0, None, storage.name, "bytes", *place)
