"""Which findings hold on a device."""

from collections.abc import Iterator
from dataclasses import replace

from microtwin.devices.build import Build, Device
from microtwin.devices.loading import DeviceSource, load_device
from microtwin.devices.reference import REFERENCE
from microtwin.devices.tail import Tail, configured_nodes, node_allocations
from microtwin.interpreter import Cause, Finding, Graph, Node, Verdict
from microtwin.schema import Op

_FAULTS_OF_THE_FILE = (Cause.INVALID, Cause.ENCODING, Cause.RESOLVER)


def device_findings(graph: Graph, device: DeviceSource) -> list[Finding]:
    """Return the findings that hold on a device: the pinned TFLM's that apply, and its own."""
    device = load_device(device)
    if device.compiled:  # It keeps the errors that microtwin reproduces, and none of TFLM's limits.
        return [f for f in graph.findings if f.reproduced or f.verdict == Verdict.UNSUPPORTED]
    defects = [found for node in configured_nodes(graph) for found in node_defects(node, device)]
    restated = set(map(_subject, defects))
    build, firmware = device.build, device.build.firmware
    held = (_as_built(f, graph, build) for f in graph.findings if _subject(f) not in restated)
    demanded = firmware.demands(graph.stored_model) if firmware and firmware.demands else ()
    return [*filter(None, held), *defects, *_spills(graph, device), *demanded]


def node_defects(node: Node, device: Device) -> list[Finding]:
    """Return the build's own defects that a configured node meets."""
    return [defect.finding(node) for defect in device.build.defects_of(node)]


def _subject(finding: Finding) -> tuple[object, ...]:
    return finding.location.subgraph, finding.location.operator, finding.defect


def _as_built(finding: Finding, graph: Graph, build: Build) -> Finding | None:
    """Return the pinned TFLM's finding as it holds for this build, or None if it does not."""
    where = finding.location
    if where.subgraph is None or where.operator is None:
        return finding
    node = graph.nodes[where.subgraph][where.operator]
    if node.name in build.own_kernels:
        wrong_shape = finding.cause == Cause.SHAPE and finding.verdict != Verdict.TFLM_REFUSES
        return finding if wrong_shape or finding.cause in _FAULTS_OF_THE_FILE else None
    if build.tflm.predates(finding) or not (settled := build.tflm.settle_assertion(finding)):
        return None
    finding = settled
    library = build.library_of(node)
    if library is REFERENCE or any(tensor.type == "float32" for tensor in node.outputs):
        return finding
    # microtwin copies the errors of the reference kernels, but another kernel errs in its own way.
    return None if finding.defect in library.lifts else replace(finding, reproduced=False)


def _spills(graph: Graph, device: Device) -> Iterator[Finding]:
    """Yield a finding if the first operator's data overruns the options right above it."""
    rules = ((node, device.build.rule_of(node)) for node in graph.all_nodes)
    first, rule = next(((node, rule) for node, rule in rules if rule and rule.init), (None, None))
    if not (first and rule and rule.spill):
        return
    nodes, tail = node_allocations(graph, device), Tail()
    victim = next((node for node in reversed(nodes) if nodes[node].options), None)
    if victim is None or victim.operator.opcode == Op.RESHAPE:  # Which never reads its options.
        return
    tail.load(graph.model, nodes, device)
    size = sum(nodes[first].init[:1])
    tail.take("operator_data", size)
    if tail.parts["operator_data"] < size + rule.spill:
        yield Finding(
            Verdict.TFLM_MISBEHAVES,
            Cause.DEVICE,
            first.location(),
            f"{device.tflm} allocates {rule.spill} bytes too few for this layer, which then "
            f"overwrites the options of operator {victim.operator.index} ({victim.name})",
            "Update it, or add an unused tensor to the model, which moves them",
            doubt="it depends on where the arena ends, and on what those options hold",
            defect="operator-data-spill",
        )
