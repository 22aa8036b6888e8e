"""TFLM's arena on a device, replayed allocation by allocation from the profile's rules."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from microtwin.interpreter import Node, Verdict
from microtwin.interpreter.custom import is_shipped
from microtwin.interpreter.graph import Graph
from microtwin.schema import Limits, Model, ModelSource, Op, Tensor, load_model
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.static_alloc import Plan, find_buffers, plan_greedy
from microtwin.static_alloc.buffers import ALIGNMENT, align
from microtwin.tools.devices.formulas import FORMULAS, WORD, int_array, scale_count
from microtwin.tools.devices.loading import DeviceSource, load_device
from microtwin.tools.devices.profile import Allocations, Device, Rule, Sizes, find_rule
from microtwin.tools.devices.quirks import find_quirks

Phase = Literal["running", "planning", "preparing"]

TAIL_PARTS = (
    "allocator",
    "tensors",
    "nodes",
    "options",
    "operator_data",
    "prepared",
    "scratch_handles",
    "variables",
    "inputs_outputs",
)
SPARE_REQUESTS = 12
"""TFLM keeps room for this many more scratch requests, which is also the most for one node."""


@dataclass(frozen=True, slots=True)
class ArenaSize:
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


def count_resource_variables(model: Model) -> int:
    """What the firmware passes to `MicroResourceVariables::Create`."""
    handles = (op for s in model.subgraphs for op in s.operators if op.opcode == Op.VAR_HANDLE)
    return len({(op.options.container, op.options.shared_name) for op in handles})


def as_graph(source: Graph | ModelSource, limits: Limits = DEFAULT_LIMITS) -> Graph:
    if isinstance(source, Graph):
        return source
    return Graph(load_model(source, limits=limits), limits=limits)


def configured_nodes(graph: Graph) -> list[Node]:
    """The nodes that passed their kernel's checks. Formulas hold for no others."""
    unsupported = graph.findings_of(Verdict.UNSUPPORTED)
    failed = {(finding.location.subgraph, finding.location.operator) for finding in unsupported}
    return [n for n in graph.all_nodes if (n.subgraph, n.operator.index) not in failed]


def _node_rules(graph: Graph, device: Device) -> Iterator[tuple[Node, Rule]]:
    """Each node's rule, with its formulas replaced by their sizes."""
    configured = set(configured_nodes(graph))

    def evaluate(node: Node, allocations: Allocations) -> Iterator[int]:
        for entry in allocations:
            if isinstance(entry, int):
                yield entry
            elif node in configured:
                yield from FORMULAS[entry][1](node)

    for node in graph.all_nodes:
        rule = find_rule(device, node) or Rule()
        init, prepare, scratch = (
            tuple(evaluate(node, entries)) for entries in (rule.init, rule.prepare, rule.scratch)
        )
        yield node, replace(rule, init=init, prepare=prepare, scratch=scratch)


def _scratch(rules: Iterable[tuple[Node, Rule]]) -> dict[tuple[int, int], list[int]]:
    return {
        (node.subgraph, node.operator.index): list(map(int, rule.scratch))
        for node, rule in rules
        if rule.scratch
    }


def device_scratch(graph: Graph, device: DeviceSource = None) -> dict[tuple[int, int], list[int]]:
    """The requests of the device's kernels, by (subgraph, operator)."""
    return _scratch(_node_rules(graph, load_device(device)))


class _Tail:
    """It grows down from the arena's aligned end, so the padding depends on the order."""

    def __init__(self) -> None:
        self.size = 0
        self.parts = dict.fromkeys(TAIL_PARTS, 0)

    def take(self, part: str, *sizes: int | str, alignment: int = ALIGNMENT) -> None:
        for size in sizes:
            grown = align(self.size + int(size), alignment)
            self.parts[part] += grown - self.size
            self.size = grown


def _view(tensor: Tensor, sizes: Sizes) -> int:
    """A TfLiteTensor, with a copy of its zero points."""
    scales = scale_count(tensor)
    return sizes.view + (sizes.quantization + int_array(scales) if scales else 0)


def _viewed(node: Node, rule: Rule) -> Iterator[Tensor]:
    for entry in rule.views:
        if isinstance(entry, str):
            yield from node.inputs if entry == "inputs" else node.outputs
        elif tensor := node.optional_input(entry):
            yield tensor


def _load(tail: _Tail, model: Model, rules: list[tuple[Node, Rule]], sizes: Sizes) -> None:
    """Everything up to the kernels' Init."""
    tail.take("allocator", sizes.allocator, alignment=WORD)
    if variables := count_resource_variables(model):
        tail.take("variables", sizes.resource_variables, sizes.resource_variable * variables)
    tail.take("allocator", sizes.model, sizes.subgraph * len(model.subgraphs), alignment=WORD)
    tail.take("tensors", *(sizes.tensor * len(s.tensors) for s in model.subgraphs), alignment=WORD)
    tail.take("nodes", sizes.node * len(rules), alignment=WORD)
    for _, rule in rules:
        # An options struct holds either bytes alone, or some word and so a multiple of words.
        if rule.options:
            tail.take("options", rule.options, alignment=1 if rule.options % WORD else WORD)
    for _, rule in rules:
        tail.take("operator_data", *rule.init)


def _prepare(tail: _Tail, rules: list[tuple[Node, Rule]], sizes: Sizes) -> int:
    """The most that is needed while a node holds its views, above the scratch requests so far."""
    needed, requests = 0, SPARE_REQUESTS
    for node, rule in rules:
        tail.take("variables" if node.name == "ASSIGN_VARIABLE" else "prepared", *rule.prepare)
        views = sum(_view(tensor, sizes) for tensor in _viewed(node, rule))
        overrun = rule.overrun if rule.prepare else 0
        needed = max(needed, tail.size + sizes.scratch_request * requests + views - overrun)
        requests += len(rule.scratch)
    return align(needed)


def _plan(tail: _Tail, model: Model, plan: Plan, requests: int, sizes: Sizes) -> int:
    """What is needed while the planner keeps its records where the head will be."""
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
    """TFLM infers no shapes: it fills in a -1, and otherwise goes by the file."""
    subgraphs = []
    for stored, inferred in zip(graph.stored_model.subgraphs, graph.model.subgraphs, strict=True):
        pairs = zip(stored.tensors, inferred.tensors, strict=True)
        tensors = tuple(ours if -1 in theirs.shape else theirs for theirs, ours in pairs)
        subgraphs.append(replace(stored, tensors=tensors))
    return replace(graph.model, subgraphs=tuple(subgraphs))


def measure_arena(
    model: Graph | ModelSource, device: DeviceSource = None, *, plan: Plan | None = None
) -> ArenaLayout:
    """The arena that a plain MicroInterpreter needs, found without running the model.

    `plan` stands in for the layout that TFLM's planner gives the head.
    """
    graph, device = as_graph(model), load_device(device)
    model, sizes = _as_tflm_reads(graph), device._sizes
    rules = list(_node_rules(graph, device))
    scratch = _scratch(rules)
    plan = plan or plan_greedy(find_buffers(model, scratch))
    tail = _Tail()
    _load(tail, model, rules, sizes)
    preparing = _prepare(tail, rules, sizes)
    planning = _plan(tail, model, plan, sum(map(len, scratch.values())), sizes)
    for ports in (model.main.inputs, model.main.outputs):
        tail.take("inputs_outputs", WORD * len(ports))
        views = (_view(model.main.tensors[index], sizes) for index in ports)
        tail.take("inputs_outputs", *views, alignment=WORD)
    used = plan.size + tail.size
    needs: dict[Phase, int] = {"running": align(used), "planning": planning, "preparing": preparing}
    phase = max(needs, key=needs.__getitem__)
    estimates = tuple(_estimates(graph, device))
    return ArenaLayout(plan.size, tail.size, used, needs[phase], phase, tail.parts, estimates, plan)


def _estimates(graph: Graph, device: Device) -> Iterator[str]:
    if not device.modelled:
        yield f"the kernel library {device.kernels} is not modelled, and may need far more"
    elif not device.measured:
        yield f"the profile {device.name} was not measured for its TFLM version and ABI"
    for name, node in {node.name: node for node in graph.all_nodes}.items():
        rule, kernel = find_rule(device, node), graph.custom_op(name)
        if rule and rule.measured:
            continue
        if node.operator.opcode == Op.CUSTOM and not (kernel and is_shipped(kernel)):
            yield f"{name} is a custom operator, whose needs on the device were not measured"
        else:
            yield f"{name} has no measured rule"
    findings = [*graph.findings, *find_quirks(configured_nodes(graph), device)]
    if any(f.verdict != Verdict.TFLM_MISBEHAVES and f.cause != "custom" for f in findings):
        yield "TFLM does not run this model as it is: see `microtwin check`"
    elif any(finding.cause == "shape" for finding in findings):
        yield "the shapes in the file are not those that follow from its inputs"
