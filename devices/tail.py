"""What each node takes from the arena, and the tail that grows from that while TFLM loads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from microtwin.devices.build import Build, Device
from microtwin.devices.firmware import count_resource_variables
from microtwin.devices.loading import DeviceSource, load_device
from microtwin.devices.rules import WORD, Requests, Rule, Views
from microtwin.interpreter import Graph, Node, Verdict
from microtwin.schema import Model
from microtwin.static_alloc import ALIGNMENT, align

TAIL_PARTS = (
    *("allocator", "tensors", "nodes", "options", "operator_data", "prepared"),
    *("scratch_handles", "variables", "inputs_outputs"),
)
_NO_RULE = Rule()


@dataclass(frozen=True, slots=True)
class Allocations:
    """A node's `Rule`, with its formulas evaluated to bytes."""

    options: int
    init: tuple[int, ...]
    prepare: tuple[int, ...]
    scratch: tuple[int, ...]
    views: Views
    overrun: int
    view_bytes: int | None = None
    invoke: Views = ()
    options_alignment: int = WORD

    @property
    def tail(self) -> int:
        """What the kernel adds to the tail, but for the padding that depends on its neighbours."""
        kept = sum(align(size) for size in (*self.init, *self.prepare))
        return self.options + kept + WORD * len(self.scratch)


def configured_nodes(graph: Graph) -> list[Node]:
    """Return the nodes that passed configure. Formulas and defects hold for no others."""
    unsupported = graph.findings_of(Verdict.UNSUPPORTED)
    failed = {(finding.location.subgraph, finding.location.operator) for finding in unsupported}
    return [n for n in graph.all_nodes if (n.subgraph, n.operator.index) not in failed]


def allocations_of(node: Node, build: Build, *, configured: bool = True) -> Allocations:
    def sizes(requests: Requests) -> Iterator[int]:
        for request in requests:
            if isinstance(request, int):
                yield request
            elif configured:
                yield from map(int, request(node))

    rule = build.rule_of(node) or _NO_RULE
    init, prepare, scratch = (tuple(sizes(r)) for r in (rule.init, rule.prepare, rule.scratch))
    # An options struct holds either bytes alone, or some word and so a multiple of words.
    alignment = 1 if rule.options % WORD or rule.packed_options else WORD
    temporaries = rule.views, rule.overrun, rule.view_bytes, rule.invoke
    return Allocations(rule.options, init, prepare, scratch, *temporaries, alignment)


def node_allocations(graph: Graph, device: DeviceSource = None) -> dict[Node, Allocations]:
    """Return each node's allocations, in the order in which TFLM prepares the nodes."""
    build, configured = load_device(device).build, set(configured_nodes(graph))
    return {n: allocations_of(n, build, configured=n in configured) for n in graph.all_nodes}


class Tail:
    """TFLM's persistent allocations. They grow down, so the padding depends on their order."""

    def __init__(self, end: int = 0) -> None:
        """Start below `end`, the address just past the arena. Only its alignment counts."""
        self.size = 0
        self.parts = dict.fromkeys(TAIL_PARTS, 0)
        self._end = end % ALIGNMENT

    def take(self, part: str, *sizes: int, alignment: int = ALIGNMENT) -> None:
        for size in sizes:
            grown = align(self.size + size - self._end, alignment) + self._end
            self.parts[part] += grown - self.size
            self.size = grown

    def load(self, model: Model, nodes: Mapping[Node, Allocations], device: Device) -> None:
        """Replay what TFLM allocates before the kernels' Init."""
        sizes, subgraphs = device.build.abi.sizes, model.subgraphs
        if not self.size:  # Interpreters that share an arena share its allocator.
            self.take("allocator", sizes.allocator, alignment=WORD)
        if not device.variables_apart and (variables := count_resource_variables(model)):
            self.take("variables", sizes.resource_variables, sizes.resource_variable * variables)
        self.take("allocator", sizes.model, sizes.subgraph * len(subgraphs), alignment=WORD)
        self.take("tensors", *(sizes.tensor * len(s.tensors) for s in subgraphs), alignment=WORD)
        self.take("nodes", sizes.node * len(nodes), alignment=WORD)
        for taken in nodes.values():
            if taken.options:
                self.take("options", taken.options, alignment=taken.options_alignment)
