"""A model's memory report, found without running it, and its growth since a baseline.

All sizes are in bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from microtwin.devices import (
    Basis,
    DeviceSource,
    SharedArena,
    as_graph,
    load_device,
    measure_arena,
    measure_footprint,
    measure_shared_arena,
    was_probed,
)
from microtwin.interpreter import Graph
from microtwin.passes.planning import recorded_origins
from microtwin.schema import (
    DEFAULT_LIMITS,
    InputError,
    Limits,
    Location,
    Model,
    ModelSource,
    UsageError,
    names_wrong_arguments,
)
from microtwin.static_alloc import (
    Buffer,
    Plan,
    TensorKey,
    align,
    find_timeline,
    live_bytes,
    merge_aliases,
    occupied_bytes,
    plan_greedy,
    plan_shared,
)
from microtwin.tools.common.baselines import SAVE_AGAIN, pair_entries, read_baseline
from microtwin.tools.common.setup import Setup
from microtwin.tools.io.files import PathLike
from microtwin.tools.memory.report import (
    BufferKind,
    Flash,
    MemoryReport,
    PlacedBuffer,
    SharedBytes,
    StepUse,
    Strategies,
)


@names_wrong_arguments
def measure_memory(
    model: ModelSource, device: DeviceSource = None, *, limits: Limits = DEFAULT_LIMITS
) -> MemoryReport:
    """Size the arena, the flash and the other RAM that a model takes, without running it."""
    graph, device = as_graph(model, limits), load_device(device)
    if device.compiled:  # The compiler is slow to load.
        from microtwin.tools.common.compiled import compile_for_device
        from microtwin.tools.memory.compiled import compiled_report

        compiled = compile_for_device(graph.stored_model, Setup.of(device, limits=limits))
        return compiled_report(compiled, graph.model.source, device)
    layout, model = measure_arena(graph, device), graph.model
    # A split model's slices lie within their parents, and must not count twice.
    live = (
        occupied_bytes(layout.plan) if recorded_origins(model) else live_bytes(layout.plan.buffers)
    )
    buffers = tuple(_placed(model, layout.plan))
    operators = tuple(_operator_uses(model, live))
    peak = max(operators, key=lambda use: use.live_bytes, default=None)
    at_peak = [b for b in buffers if peak and b.first_step <= peak.step <= b.last_step]
    ports = {buffer.tensor: buffer for buffer in buffers if not buffer.subgraph}
    inputs, outputs = (
        {position: ports[index] for position, index in enumerate(indices) if index in ports}
        for indices in (model.main.inputs, model.main.outputs)
    )
    return MemoryReport(
        model=model.source,
        device=device.name,
        arena=layout.figures,
        minimum_set_by=layout.minimum_set_by,
        estimates=layout.estimates,
        tail_parts=layout.tail_parts,
        flash=measure_flash(model),
        firmware=measure_footprint(graph, device),
        lower_bound=max(live),
        peak=peak,
        peak_buffers=tuple(sorted(at_peak, key=lambda buffer: -buffer.size)),
        shared=tuple(
            SharedBytes(i, o, size)
            for i, source in inputs.items()
            for o, result in outputs.items()
            if (size := _common_bytes(source, result))
        ),
        overwritten_inputs=tuple(
            position
            for position, source in inputs.items()
            if any(
                b is not source and b.first_step > 0 and _common_bytes(source, b) for b in buffers
            )
        ),
        strategies=_strategies(graph, layout.plan),
        operators=operators,
        buffers=buffers,
        basis=Basis.USER if was_probed(graph, device) else device.basis,
        notes=device.notes,
        ram_budget=device.ram,
        flash_budget=device.flash,
    )


@names_wrong_arguments
def measure_shared_memory(
    models: Sequence[ModelSource], device: DeviceSource = None, *, limits: Limits = DEFAULT_LIMITS
) -> SharedArena:
    """Size one arena for models that take turns, and are allocated in this order."""
    if isinstance(models, str | bytes):
        raise UsageError("models must be a list", fix="Use measure_memory for one")
    if not models:
        raise UsageError("there are no models to share an arena")
    Setup.of(device).require_tflm("a shared arena")
    return measure_shared_arena([as_graph(model, limits) for model in models], device)


def measure_flash(model: Model) -> Flash:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    weights = sum({t.buffer: len(t.data) for t in tensors if t.data is not None}.values())
    weights = min(weights, len(model.data))  # Buffers may share their bytes.
    return Flash(len(model.data), weights, len(model.data) - weights)


def _common_bytes(a: PlacedBuffer, b: PlacedBuffer) -> int:
    return max(min(a.offset + a.size, b.offset + b.size) - max(a.offset, b.offset), 0)


def _placed(model: Model, plan: Plan) -> Iterator[PlacedBuffer]:
    roles: dict[object, BufferKind] = {(0, index): "input" for index in model.main.inputs}
    roles |= {(0, index): "output" for index in model.main.outputs}
    for buffer, offset in zip(plan.buffers, plan.offsets, strict=True):
        key, place = buffer.key, (buffer.size, offset, buffer.first, buffer.last)
        subgraph = model.subgraphs[key.subgraph]
        if isinstance(key, TensorKey):
            tensor = subgraph.tensors[key.tensor]
            kind = "variable" if tensor.is_variable else roles.get(key, "activation")
            yield PlacedBuffer(kind, *key, tensor.name, tensor.describe(), *place)
        else:
            name = f"scratch of operator {key.operator} ({subgraph.operators[key.operator].name})"
            yield PlacedBuffer("scratch", key.subgraph, None, name, "bytes", *place)


def _operator_uses(model: Model, live: Sequence[int]) -> Iterator[StepUse]:
    for (subgraph, index), (step, _) in sorted(find_timeline(model).operators.items(), key=_step):
        name = model.subgraphs[subgraph].operators[index].name
        yield StepUse(step, subgraph, index, name, live[step] if step < len(live) else 0)


def _step(entry: tuple[object, tuple[int, int]]) -> int:
    return entry[1][0]


def _strategies(graph: Graph, plan: Plan) -> Strategies:
    aliases = graph.inplace_aliases()
    free = [Buffer(b.key, b.size, b.first, b.last) for b in plan.buffers]
    merged = merge_aliases(free, aliases)[0]
    return Strategies(
        no_reuse=sum(align(buffer.size) for buffer in free),
        no_reuse_inplace=sum(align(buffer.size) for buffer in merged),
        dynamic=max(live_bytes(free, alignment=1)),
        dynamic_inplace=max(live_bytes(merged, alignment=1)),
        static=plan.size,
        static_inplace=plan_shared(plan.buffers, aliases, plan_greedy).size,
    )


@dataclass(frozen=True, slots=True)
class Growth:
    """One figure of one model's arena that is larger than in the baseline."""

    model: str | None
    figure: str
    """A key of the report's `arena`."""
    before: int
    after: int

    def __str__(self) -> str:
        change = f"{self.after - self.before:,} bytes, from {self.before:,} to {self.after:,}"
        return f"{self.model}: the arena's {self.figure} grew by {change}"


def compare_to_baseline(reports: Sequence[MemoryReport], baseline: PathLike) -> list[Growth]:
    """Return each figure of an arena that grew. Models pair by the end of their paths."""
    entries = read_baseline(baseline, reports[0].device) if reports else []
    pairs = pair_entries([report.model for report in reports], entries)
    grown: list[Growth] = []
    for position, report in enumerate(reports):
        before, after = position in pairs and pairs[position].arena, asdict(report.arena)
        if not before or not before.keys() >= after.keys():
            message = f"has no arena for exactly one model named {Path(report.model or '').name!r}"
            raise InputError(message, Location(str(baseline)), SAVE_AGAIN)
        figures = (name for name in after if after[name] > before[name])
        grown += (Growth(report.model, name, before[name], after[name]) for name in figures)
    return grown
