"""A model's memory report, found without running it, and its growth since a baseline.

All sizes are in bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from microtwin import devices, schema, static_alloc
from microtwin.devices import DeviceSource, SharedArena
from microtwin.interpreter import Graph
from microtwin.passes.planning import recorded_origins
from microtwin.schema import DEFAULT_LIMITS, Limits, Model, ModelSource, UsageError
from microtwin.static_alloc import Buffer, Plan, TensorKey, plan_greedy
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


@schema.names_wrong_arguments
def measure_memory(
    model: ModelSource, device: DeviceSource = None, *, limits: Limits = DEFAULT_LIMITS
) -> MemoryReport:
    """Size the arena, the flash and the other RAM that a model takes, without running it."""
    graph, device = devices.as_graph(model, limits), devices.load_device(device)
    if device.compiled:  # The compiler is slow to load.
        from microtwin.tools.common.compiled import compile_for_device
        from microtwin.tools.memory.compiled import compiled_report

        compiled = compile_for_device(graph.stored_model, Setup.of(device, limits=limits))
        return compiled_report(compiled, graph.model.source, device)
    layout, model = devices.measure_arena(graph, device), graph.model
    # A split model's slices lie within their parents, and must not count twice.
    is_split, plan = bool(recorded_origins(model)), layout.plan
    live = static_alloc.occupied_bytes(plan) if is_split else static_alloc.live_bytes(plan.buffers)
    buffers = tuple(_placed(model, plan))
    operators = tuple(_operator_uses(model, live))
    peak = max(operators, key=lambda use: use.live_bytes, default=None)
    at_peak = [b for b in buffers if peak and b.first_step <= peak.step <= b.last_step]
    inputs, outputs = (_ports(side, buffers) for side in (model.main.inputs, model.main.outputs))
    common = {(i, o): _common_bytes(inputs[i], outputs[o]) for i in inputs for o in outputs}
    return MemoryReport(
        model=model.source,
        device=device.name,
        arena=layout.figures,
        minimum_set_by=layout.minimum_set_by,
        estimates=layout.estimates,
        tail_parts=layout.tail_parts,
        flash=_flash(model),
        firmware=devices.measure_footprint(graph, device),
        lower_bound=max(live),
        peak=peak,
        peak_buffers=tuple(sorted(at_peak, key=lambda buffer: -buffer.size)),
        shared=tuple(SharedBytes(*pair, size) for pair, size in common.items() if size),
        overwritten_inputs=tuple(i for i in inputs if _is_overwritten(inputs[i], buffers)),
        strategies=_strategies(graph, plan),
        operators=operators,
        buffers=buffers,
        basis=devices.Basis.USER if devices.was_probed(graph, device) else device.basis,
        library=device.build.title,
        notes=device.notes,
        ram_budget=device.ram,
        flash_budget=device.flash,
    )


@schema.names_wrong_arguments
def measure_shared_memory(
    models: Sequence[ModelSource], device: DeviceSource = None, *, limits: Limits = DEFAULT_LIMITS
) -> SharedArena:
    """Size one arena for models that take turns, and are allocated in this order."""
    if isinstance(models, str | bytes):
        raise UsageError("models must be a list", fix="Use measure_memory for one")
    if not models:
        raise UsageError("there are no models to share an arena")
    Setup.of(device).require_tflm("a shared arena")
    graphs = [devices.as_graph(model, limits) for model in models]
    return devices.measure_shared_arena(graphs, device)


def _flash(model: Model) -> Flash:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    weights = sum({t.buffer: len(t.data) for t in tensors if t.data is not None}.values())
    weights = min(weights, len(model.data))  # Buffers may share their bytes.
    return Flash(len(model.data), weights, len(model.data) - weights)


def _ports(tensors: Sequence[int], buffers: Sequence[PlacedBuffer]) -> dict[int, PlacedBuffer]:
    """Return the buffers of the main subgraph's inputs or outputs, by their position."""
    main = {buffer.tensor: buffer for buffer in buffers if not buffer.subgraph}
    return {position: main[index] for position, index in enumerate(tensors) if index in main}


def _is_overwritten(source: PlacedBuffer, buffers: Sequence[PlacedBuffer]) -> bool:
    return any(b is not source and b.first_step > 0 and _common_bytes(source, b) for b in buffers)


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
    steps = static_alloc.find_timeline(model).operators
    for subgraph, index in sorted(steps, key=lambda place: steps[place][0]):
        step, name = steps[subgraph, index][0], model.subgraphs[subgraph].operators[index].name
        yield StepUse(step, subgraph, index, name, live[step] if step < len(live) else 0)


def _strategies(graph: Graph, plan: Plan) -> Strategies:
    aliases = graph.inplace_aliases()
    free = [Buffer(b.key, b.size, b.first, b.last) for b in plan.buffers]
    merged = static_alloc.merge_aliases(free, aliases)[0]
    return Strategies(
        no_reuse=sum(static_alloc.align(buffer.size) for buffer in free),
        no_reuse_inplace=sum(static_alloc.align(buffer.size) for buffer in merged),
        dynamic=max(static_alloc.live_bytes(free, alignment=1)),
        dynamic_inplace=max(static_alloc.live_bytes(merged, alignment=1)),
        static=plan.size,
        static_inplace=static_alloc.plan_shared(plan.buffers, aliases, plan_greedy).size,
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
            raise schema.InputError(message, schema.Location(str(baseline)), SAVE_AGAIN)
        figures = (name for name in after if after[name] > before[name])
        grown += (Growth(report.model, name, before[name], after[name]) for name in figures)
    return grown
