"""What a plan must leave room for on one device, and which tensors it may alias."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from microtwin import static_alloc
from microtwin.devices import Aliasing, Device, configured_nodes, device_scratch, state_tensors
from microtwin.interpreter import Graph, Node, Trait, Verdict
from microtwin.interpreter.core.primitives import Concatenation
from microtwin.passes.planning.levels import Level
from microtwin.passes.rewrite import nodes_with
from microtwin.schema import ABSENT, Location, Model, Op, Tensor, UsageError
from microtwin.static_alloc import ALIGNMENT, Buffer, BufferKey, Content, Overlap, TensorKey, units

Candidates = dict[tuple[int, int], list[Overlap]]
"""By (subgraph, operator): the overlaps that are safe if the input dies there."""


@dataclass(frozen=True, slots=True)
class SharingNeeds:
    """What a plan must respect and may use, in any order of the operators."""

    scratch: static_alloc.ScratchRequests
    candidates: Candidates
    contents: static_alloc.Contents
    kept: Collection[int]

    def buffers(self, model: Model) -> list[Buffer]:
        """Return the buffers, with the lifetimes that TFLM gives them."""
        called = {i for s in model.subgraphs for op in s.operators for i in op.callees}
        other_entries = [s.index for s in model.subgraphs[1:] if s.index not in called]
        return static_alloc.find_buffers(model, self.scratch, offline=False, then=other_entries)

    def overlaps(self, model: Model) -> list[Overlap]:
        lasting = state_tensors(model) | {TensorKey(0, index) for index in self.kept}
        return [o for o in _dying(model, self.candidates) if o.source not in lasting]

    def problem(self, model: Model) -> static_alloc.Problem:
        protected = protect(model, self.buffers(model), self.kept)
        return static_alloc.Problem(protected, self.overlaps(model), contents=self.contents)

    def loads(self, model: Model) -> dict[int, int]:
        """Return the live bytes while each operator of the main subgraph runs."""
        loads, steps = self.problem(model).loads, static_alloc.find_timeline(model).operators
        spans = ((op.index, *steps[0, op.index]) for op in model.main.operators)
        return {index: ALIGNMENT * max(loads[a : b + 1], default=0) for index, a, b in spans}


def find_needs(
    graph: Graph, device: Device, level: Level, kept: Collection[int] = (), *, copies: bool = False
) -> SharingNeeds:
    """Return the needs. With `copies`, slices and concatenations may alias what they copy."""
    aliasing = aliasing_by_node(graph, device) if level > Level.PACK else {}
    candidates = {
        (node.subgraph, node.operator.index): list(overlaps_of(node, rules, level))
        for node, rules in aliasing.items()
    }
    contents = find_contents(graph, aliasing) if copies and aliasing else {}
    return SharingNeeds(device_scratch(graph, device), candidates, contents, kept)


def aliasing_by_node(graph: Graph, device: Device) -> Mapping[Node, Aliasing]:
    """Return each node's aliasing rules. A node that the device may miscompute gets none."""
    faults = (finding for finding in graph.findings if finding.verdict != Verdict.TFLM_REFUSES)
    unpredictable, build = nodes_with(graph, faults), device.build
    return dict.fromkeys(graph.all_nodes, Aliasing()) | {
        node: build.library_of(node).aliasing
        for node in configured_nodes(graph)
        if node not in unpredictable
        and all(defect.verdict == Verdict.TFLM_REFUSES for defect in build.defects_of(node))
    }


def overlaps_of(node: Node, aliasing: Aliasing, level: Level) -> Iterator[Overlap]:
    positions: dict[int, list[int]] = {}
    for position, index in enumerate(node.operator.inputs):
        if index != ABSENT and node.input(position).data is None:
            positions.setdefault(index, []).append(position)
    safe_offset = aliasing.safe_offset if level == Level.OVERLAP else None
    for index, places in positions.items():
        source = node.input(places[0])
        for output in node.outputs:
            if source.is_variable or output.is_variable or not (source.size and output.size):
                continue
            keys = TensorKey(node.subgraph, output.index), TensorKey(node.subgraph, index)
            found = (safe_offset(node, p, output) for p in places) if safe_offset else ()
            offsets = [offset for offset in found if offset is not None]
            if len(offsets) == len(places):
                yield Overlap(*keys, max(offsets))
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


def find_tensors(model: Model, wanted: Iterable[str | int]) -> set[int]:
    """Return the indices of these tensors of the main subgraph, each given by name or by index."""
    tensors, found = model.main.tensors, set()
    for name in wanted:
        matches = [tensor.index for tensor in tensors if tensor.name == name]
        if not matches and str(name).isdecimal() and int(name) < len(tensors):
            matches = [int(name)]
        if len(matches) != 1:
            message = f"has {len(matches) or 'no'} tensors named {name!r} in its main subgraph"
            indices = matches or f"0 to {len(tensors) - 1}"
            raise UsageError(message, Location(model.source), f"Give an index: {indices}")
        found.add(matches[0])
    return found


def protect(model: Model, buffers: Sequence[Buffer], kept: Collection[int]) -> list[Buffer]:
    """Extend the lifetimes: state is always live, and a kept tensor lives to the end."""
    state, end = state_tensors(model), max((buffer.last for buffer in buffers), default=0)
    lasting = {TensorKey(0, index) for index in kept}

    def extended(buffer: Buffer) -> Buffer:
        if buffer.key in state:
            return replace(buffer, first=0, last=max(end, 0))
        return replace(buffer, last=end) if buffer.key in lasting and buffer.last >= 0 else buffer

    return [extended(buffer) for buffer in buffers]


def find_contents(graph: Graph, aliasing: Mapping[Node, Aliasing]) -> dict[BufferKey, Content]:
    """Find the tensors of the main subgraph that are plain copies of stretches of others."""
    state, numbered = state_tensors(graph.model), 0
    contents: dict[BufferKey, Content] = {}

    def fresh(nbytes: int) -> Content:
        nonlocal numbered
        numbered += units(nbytes)
        return (range(numbered - units(nbytes), numbered),)

    for node in graph.nodes[0]:
        if not aliasing[node].copies_onto_itself(node) or TensorKey(0, node.output.index) in state:
            continue
        runs: list[range] = []
        written = 0
        for source, start, nbytes in _stretches(node):
            key, end = TensorKey(0, source.index), written + nbytes
            # A last unit that is not full would be shared with the next stretch.
            ends_well = end == node.output.nbytes or not end % ALIGNMENT
            aligned = ends_well and not start % ALIGNMENT and not written % ALIGNMENT
            if aligned and source.data is None and key not in state:
                runs += fresh(written - ALIGNMENT * sum(map(len, runs)))
                whole = contents[key] = contents.get(key) or fresh(source.nbytes)
                runs += static_alloc.excerpt(whole, units(start), units(start + nbytes))
            written = end
        if runs:
            runs += fresh(max(written - ALIGNMENT * sum(map(len, runs)), 0))
            contents[TensorKey(0, node.output.index)] = static_alloc.joined(runs)
    return contents


def _stretches(node: Node) -> Iterator[tuple[Tensor, int, int]]:
    """Yield the source, start and size in bytes of each part of an output, unless interleaved."""
    source, shape, primitive = node.data, node.output.shape, node.primitive
    if Trait.RESHAPES in node.traits:
        yield source, 0, node.output.nbytes
    elif isinstance(primitive, Concatenation):
        if prod(shape[: primitive.axis]) == 1 and not primitive.requantizes:
            yield from ((part, 0, part.nbytes) for part in node.inputs)
    elif node.operator.opcode == Op.SLICE and (begin := node.known(1)) is not None:
        cut_axes = [axis for axis, extent in enumerate(shape) if extent != source.shape[axis]]
        if prod(shape[: max(cut_axes, default=0)]) == 1:
            skipped = sum(at * prod(source.shape[i + 1 :]) for i, at in enumerate(begin.tolist()))
            yield source, skipped * source.dtype.itemsize, node.output.nbytes
