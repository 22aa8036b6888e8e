"""What a plan must leave room for, and what it may lay over what, on one device."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from microtwin.devices import Aliasing, Device, configured_nodes, device_scratch
from microtwin.interpreter import Graph, Node, Verdict
from microtwin.passes.planning.copies import find_contents
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.protection import protect, state_tensors
from microtwin.schema import ABSENT, Model
from microtwin.static_alloc import (
    ALIGNMENT,
    Buffer,
    Contents,
    Overlap,
    Problem,
    ScratchRequests,
    TensorKey,
    find_buffers,
    find_timeline,
)

Candidates = dict[tuple[int, int], list[Overlap]]
"""By (subgraph, operator): the overlaps that are safe if the input dies there."""


@dataclass(frozen=True, slots=True)
class Needs:
    """What a plan must respect and may use, in any order of the operators."""

    scratch: ScratchRequests
    candidates: Candidates
    contents: Contents
    kept: Collection[int]

    def buffers(self, model: Model) -> list[Buffer]:
        """With TFLM's lifetimes."""
        called = {i for s in model.subgraphs for op in s.operators for i in op.callees}
        other_entries = [s.index for s in model.subgraphs[1:] if s.index not in called]
        return find_buffers(model, self.scratch, offline=False, then=other_entries)

    def overlaps(self, model: Model) -> list[Overlap]:
        lasting = state_tensors(model) | {TensorKey(0, index) for index in self.kept}
        return [o for o in _dying(model, self.candidates) if o.source not in lasting]

    def problem(self, model: Model) -> Problem:
        protected = protect(model, self.buffers(model), self.kept)
        return Problem(protected, self.overlaps(model), contents=self.contents)

    def loads(self, model: Model) -> dict[int, int]:
        """Return the live bytes while each operator of the main subgraph runs."""
        loads, steps = self.problem(model).loads, find_timeline(model).operators
        spans = {op.index: steps[0, op.index] for op in model.main.operators}
        return {
            index: ALIGNMENT * max(loads[a : b + 1], default=0) for index, (a, b) in spans.items()
        }


def find_needs(
    graph: Graph, device: Device, level: Level, kept: Collection[int] = (), *, copies: bool = False
) -> Needs:
    """With `copies`, slices and concatenations may lie on what they copy."""
    aliasing = aliasing_by_node(graph, device) if level > Level.PACK else {}
    candidates = {
        (node.subgraph, node.operator.index): list(overlaps_of(node, rules, level))
        for node, rules in aliasing.items()
    }
    contents = find_contents(graph, aliasing) if copies and aliasing else {}
    return Needs(device_scratch(graph, device), candidates, contents, kept)


def aliasing_by_node(graph: Graph, device: Device) -> Mapping[Node, Aliasing]:
    """Nothing is safe where the kernel may not do what the configured node describes."""
    unpredictable = {
        (finding.location.subgraph, finding.location.operator)
        for finding in graph.findings
        if finding.verdict != Verdict.TFLM_REFUSES
    }
    build = device.build
    return dict.fromkeys(graph.all_nodes, Aliasing()) | {
        node: build.library_of(node).aliasing
        for node in configured_nodes(graph)
        if (node.subgraph, node.operator.index) not in unpredictable
        and all(defect.verdict == Verdict.TFLM_REFUSES for defect in build.defects_of(node))
    }


def overlaps_of(node: Node, aliasing: Aliasing, level: Level) -> Iterator[Overlap]:
    positions: dict[int, list[int]] = {}
    for position, index in enumerate(node.operator.inputs):
        if index != ABSENT and node.input(position).data is None:
            positions.setdefault(index, []).append(position)
    lead = aliasing.lead if level == Level.OVERLAP else None
    for index, places in positions.items():
        source = node.input(places[0])
        for output in node.outputs:
            if source.is_variable or output.is_variable or not (source.size and output.size):
                continue
            keys = TensorKey(node.subgraph, output.index), TensorKey(node.subgraph, index)
            leads = [at for p in places if lead and (at := lead(node, p, output)) is not None]
            if len(leads) == len(places):
                yield Overlap(*keys, max(leads))
            elif all(aliasing.same_address(node, p, output) for p in places):
                yield Overlap(*keys)


def _dying(model: Model, candidates: Candidates) -> Iterator[Overlap]:
    for subgraph in model.subgraphs:
        last_reader = {index: op.index for op in subgraph.operators for index in op.inputs}
        results = set(subgraph.outputs)
        for op in subgraph.operators:
            for overlap in candidates.get((subgraph.index, op.index), ()):
                source = overlap.source[1]
                if last_reader[source] == op.index and source not in results:
                    yield overlap
