"""TFLM's arena on a device, replayed allocation by allocation from its build's rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

from microtwin.devices.abi import Sizes
from microtwin.devices.build import Device
from microtwin.devices.findings import device_findings
from microtwin.devices.loading import DeviceSource, load_device
from microtwin.devices.rules import WORD, Views, int_array, layer_form, scale_count
from microtwin.devices.tail import Allocations, Tail, configured_nodes, node_allocations
from microtwin.interpreter import CONFIGURE_CUSTOM, Cause, Graph, Node, Verdict
from microtwin.schema import (
    DEFAULT_LIMITS,
    Limits,
    Location,
    Model,
    ModelError,
    ModelSource,
    Op,
    Tensor,
    load_model,
)
from microtwin.static_alloc import ALIGNMENT, Plan, TensorKey, align, find_buffers, plan_greedy

Phase = Literal["running", "planning", "preparing"]

SPARE_REQUESTS = 12
"""TFLM keeps room for this many more scratch requests, which is also the most for one node."""
HEAP_ALLOWANCE = ALIGNMENT
"""What an arena needs beyond `minimum` if it is aligned only to 4 bytes, as from malloc."""


@dataclass(frozen=True, slots=True)
class ArenaSize:
    """An arena's four figures, in bytes."""

    head: int
    """Activations and scratch."""
    tail: int
    """What persists: TFLM's structures, the kernels' data and the model's state."""
    used: int
    """What `arena_used_bytes()` returns."""
    minimum: int
    """The smallest arena in which `AllocateTensors` succeeds."""


@dataclass(frozen=True, slots=True)
class ArenaLayout(ArenaSize):
    minimum_set_by: Phase
    tail_parts: Mapping[str, int]
    """They add up to the tail; each includes the padding that it causes."""
    estimates: tuple[str, ...]
    """Why the figures may be off. They are exact if there is no reason."""
    plan: Plan = field(repr=False)

    @property
    def figures(self) -> ArenaSize:
        return ArenaSize(self.head, self.tail, self.used, self.minimum)


def as_graph(source: Graph | ModelSource, limits: Limits = DEFAULT_LIMITS) -> Graph:
    if isinstance(source, Graph):
        return source
    return Graph(load_model(source, limits=limits), limits=limits)


def _scratch(nodes: Mapping[Node, Allocations]) -> dict[tuple[int, int], list[int]]:
    return {(n.subgraph, n.operator.index): list(a.scratch) for n, a in nodes.items() if a.scratch}


def device_scratch(graph: Graph, device: DeviceSource = None) -> dict[tuple[int, int], list[int]]:
    """Return the scratch requests of the device's kernels, by (subgraph, operator)."""
    return _scratch(node_allocations(graph, device))


def _view(tensor: Tensor, sizes: Sizes) -> int:
    """Return the size of a temporary TfLiteTensor, with the copy of its zero points."""
    scales = scale_count(tensor)
    return sizes.view + (sizes.quantization + int_array(scales) if scales else 0)


def _borrowed(node: Node, views: Views, sizes: Sizes) -> int:
    """Return the bytes of the temporary TfLiteTensors for these operands."""
    tensors: list[Tensor | None] = []
    for entry in views:
        if isinstance(entry, str):
            tensors += node.inputs if entry == "inputs" else node.outputs
        else:
            tensors.append(node.optional_input(entry))
    return sum(_view(tensor, sizes) for tensor in tensors if tensor)


def view_bytes(node: Node, taken: Allocations, sizes: Sizes) -> int:
    """Return the bytes of temporary tensors that the node borrows while it is prepared."""
    return _borrowed(node, taken.views, sizes) if taken.view_bytes is None else taken.view_bytes


def _prepare(tail: Tail, nodes: Mapping[Node, Allocations], sizes: Sizes) -> int:
    """Replay Init and Prepare, and return the most that they need at once."""
    for taken in nodes.values():
        tail.take("operator_data", *taken.init)
    needed, requests = 0, SPARE_REQUESTS
    for node, taken in nodes.items():
        before = tail.size
        part = "variables" if node.operator.opcode == Op.ASSIGN_VARIABLE else "prepared"
        tail.take(part, *taken.prepare)
        views = view_bytes(node, taken, sizes)
        overrun = min(taken.overrun, tail.size - before, views)
        needed = max(needed, tail.size + sizes.scratch_request * requests + views - overrun)
        requests += len(taken.scratch)
    return align(needed)


def _plan(tail: Tail, model: Model, plan: Plan, requests: int, sizes: Sizes) -> int:
    """Return what is needed while the planner keeps its records where the head will be."""
    if requests:
        tail.take("scratch_handles", WORD * requests, alignment=WORD)
    planned = {buffer.key for buffer in plan.buffers}
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.is_variable and (subgraph.index, tensor.index) not in planned:
                tail.take("variables", tensor.nbytes)
    records = (
        sizes.scratch_request * (SPARE_REQUESTS + requests)
        + WORD * len(model.subgraphs)
        + sizes.lifetime * (requests + sum(len(s.tensors) for s in model.subgraphs))
    )
    return align(records) + align(sizes.planned_buffer * len(plan.buffers)) + align(tail.size)


def _as_tflm_reads(graph: Graph) -> Model:
    """Return the model with its stored shapes: TFLM infers none, and only fills in a -1."""
    subgraphs = []
    for stored, inferred in zip(graph.stored_model.subgraphs, graph.model.subgraphs, strict=True):
        pairs = zip(stored.tensors, inferred.tensors, strict=True)
        tensors = tuple(ours if -1 in theirs.shape else theirs for theirs, ours in pairs)
        subgraphs.append(replace(stored, tensors=tensors))
    return replace(graph.model, subgraphs=tuple(subgraphs))


@dataclass(frozen=True, slots=True)
class _Replay:
    plan: Plan
    tail: Tail
    needs: Mapping[Phase, int]
    planned_tail: int
    """The tail's size when the head is laid out, before the inputs and outputs are opened."""


def _replay(graph: Graph, device: Device, tail: Tail, plan: Plan | None = None) -> _Replay:
    model, sizes = _as_tflm_reads(graph), device.build.abi.sizes
    nodes = node_allocations(graph, device)
    scratch = _scratch(nodes)
    plan = plan or plan_greedy(find_buffers(model, scratch))
    tail.load(model, nodes, device)
    preparing = _prepare(tail, nodes, sizes)
    planning = _plan(tail, model, plan, sum(map(len, scratch.values())), sizes)
    planned_tail = tail.size
    for ports in (model.main.inputs, model.main.outputs):
        tail.take("inputs_outputs", WORD * len(ports))
        views = (_view(model.main.tensors[index], sizes) for index in ports)
        tail.take("inputs_outputs", *views, alignment=WORD)
    borrowed = max((_borrowed(n, t.invoke, sizes) for n, t in nodes.items() if t.invoke), default=0)
    running = align(plan.size + tail.size + borrowed)
    needs: dict[Phase, int] = {"running": running, "planning": planning, "preparing": preparing}
    return _Replay(plan, tail, needs, planned_tail)


def measure_arena(
    model: Graph | ModelSource, device: DeviceSource = None, *, plan: Plan | None = None
) -> ArenaLayout:
    """Size the arena that a plain MicroInterpreter needs, without running the model.

    `plan` stands in for the layout that TFLM's planner gives the head.
    """
    graph, device = as_graph(model), load_device(device)
    replay = _replay(graph, device, Tail(), plan)
    head, tail, needs = replay.plan.size, replay.tail, replay.needs
    phase, estimates = max(needs, key=needs.__getitem__), tuple(_estimates(graph, device))
    return ArenaLayout(
        head, tail.size, head + tail.size, needs[phase], phase, tail.parts, estimates, replay.plan
    )


@dataclass(frozen=True, slots=True)
class SharedArena(ArenaSize):
    """One arena for interpreters that take turns: the largest head, and every tail."""

    estimates: tuple[str, ...]
    """Why the figures may be off. They are exact if there is no reason."""


def measure_shared_arena(graphs: Sequence[Graph], device: DeviceSource = None) -> SharedArena:
    """Size the arena of interpreters on one MicroAllocator, which are allocated in turn."""
    device, tail = load_device(device), Tail()
    replays = [_replay(graph, device, tail) for graph in graphs]
    for graph, replay in zip(graphs, replays, strict=True):
        if state_tensors(graph.model) & {buffer.key for buffer in replay.plan.buffers}:
            message = "keeps state among its activations, where another model would overwrite it"
            raise ModelError(message, Location(graph.model.source), "Give it an arena of its own")
    head = max(replay.plan.size for replay in replays)
    minimum = max(align(head + tail.size), *(n for r in replays for n in r.needs.values()))
    estimates = dict.fromkeys(reason for graph in graphs for reason in _estimates(graph, device))
    return SharedArena(head, tail.size, head + tail.size, minimum, tuple(estimates))


def state_tensors(model: Model) -> set[TensorKey]:
    """Return the tensors that carry values from one run to the next."""
    found = set()
    for subgraph in model.subgraphs:
        histories = (op.outputs for op in subgraph.operators if op.name == "CIRCULAR_BUFFER")
        variables = (tensor.index for tensor in subgraph.tensors if tensor.is_variable)
        found |= {TensorKey(subgraph.index, index) for index in chain(variables, *histories)}
    return found


@dataclass(frozen=True, slots=True)
class ArenaFill:
    """How a model fills one given arena."""

    skipped: int
    """The bytes before the first multiple of 16, where the head starts."""
    head: int
    tail: int
    available: int
    """The room that TFLM finds for the head."""
    log: str | None
    """What TFLM prints if that room is the first thing to run out."""


def fill_arena(
    model: Graph | ModelSource, device: DeviceSource, size: int, start: int = 0
) -> ArenaFill:
    """Replay loading in an arena of `size` bytes at the address `start`, aligned or not."""
    replay = _replay(as_graph(model), load_device(device), Tail(start + size))
    skipped, head = -start % ALIGNMENT, replay.plan.size
    available = size - skipped - replay.planned_tail
    plans = max(replay.needs["preparing"], replay.needs["planning"]) <= size - skipped
    log = f"Failed to resize buffer. Requested: {head}, available {available}"
    is_logged = plans and head > available
    return ArenaFill(skipped, head, replay.tail.size, available, log if is_logged else None)


def was_probed(graph: Graph, device: Device) -> bool:
    """Return whether a probe measured every layer of this model on the device itself."""
    rules = ((node, device.build.rules.get(node.name)) for node in graph.all_nodes)
    return all(rule and rule.layers and layer_form(node) in rule.layers for node, rule in rules)


def _estimates(graph: Graph, device: Device) -> Iterator[str]:
    if graph.all_nodes and was_probed(graph, device):
        return
    build = device.build
    if build.estimate:
        yield build.estimate
    for name, node in {node.name: node for node in graph.all_nodes}.items():
        rule, kernel = build.rules.get(name), graph.custom_op(name)
        if rule and rule.measured:
            continue
        if node.operator.opcode == Op.CUSTOM and (kernel or name not in CONFIGURE_CUSTOM):
            yield f"{name} is a custom operator, whose needs on the device were not measured"
        else:
            yield f"{name} has no measured rule"
    for node in configured_nodes(graph):
        if any(defect.hides_scratch for defect in build.defects_of(node)):
            yield f"the scratch of operator {node.operator.index} ({node.name}) is undefined"
    findings = device_findings(graph, device)
    refused = [f for f in findings if f.verdict != Verdict.TFLM_MISBEHAVES]
    if any(f.cause not in (Cause.CUSTOM, Cause.RESOLVER) for f in refused):
        yield "TFLM does not run this model as it is: see `microtwin check`"
    elif any(finding.cause == Cause.SHAPE for finding in findings):
        yield "the shapes in the file are not those that follow from its inputs"
