"""Which operators may change places, and the order that needs the least memory."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from microtwin import static_alloc
from microtwin.interpreter import CONFIGURE, Graph, Node
from microtwin.passes.planning.sharing import SharingNeeds
from microtwin.schema import ABSENT, OPERATOR_METADATA, Model, Op
from microtwin.static_alloc import OperatorTask, TensorKey, align, shared_size

Orders = Mapping[int, Sequence[int]]
"""For the subgraphs that change: their operators' indices in the new order."""

_VARIABLE_ACCESSES = (Op.READ_VARIABLE, Op.ASSIGN_VARIABLE)


def find_orders(graph: Graph, needs: SharingNeeds, effort: float = 1) -> Orders:
    model, kept = graph.model, needs.kept
    if any(name in model.metadata for name in OPERATOR_METADATA):
        return {}
    sizes: list[dict[int, int]] = [{} for _ in model.subgraphs]
    for buffer in static_alloc.find_buffers(model, offline=False):
        if isinstance(buffer.key, TensorKey):
            sizes[buffer.key.subgraph][buffer.key.tensor] = align(buffer.size)
    orders = {}
    for subgraph, nodes, size in zip(model.subgraphs, graph.nodes, sizes, strict=True):
        predecessors = zip(nodes, _predecessors(nodes), strict=True)
        tasks = [_task(node, after, size, needs) for node, after in predecessors]
        lasting = {*subgraph.outputs, *(() if subgraph.index else kept)}
        order = static_alloc.find_order(tasks, size, lasting, effort)
        if order != sorted(order):
            orders[subgraph.index] = order
    return orders


def reordered(model: Model, orders: Orders) -> Model:
    """Reorder for planning only: each operator keeps its index, by which its scratch is known."""
    subgraphs = list(model.subgraphs)
    for index, order in orders.items():
        old = subgraphs[index]
        subgraphs[index] = replace(old, operators=tuple(old.operators[i] for i in order))
    return replace(model, subgraphs=tuple(subgraphs))


def _task(
    node: Node, after: frozenset[int], sizes: Mapping[int, int], needs: SharingNeeds
) -> OperatorTask:
    place = node.subgraph, node.operator.index
    savings: dict[int, int] = {}
    for overlap in needs.candidates.get(place, ()):
        output, source = overlap.output[1], overlap.source[1]
        shared = shared_size(sizes[output], sizes[source], align(overlap.safe_offset or 0))
        savings[source] = min(savings.get(source, 0) + shared, sizes[source])
    return OperatorTask(
        reads=frozenset(node.operator.inputs) - {ABSENT},
        writes=frozenset(node.operator.outputs),
        after=after,
        scratch=sum(map(align, needs.scratch.get(place, ()))),
        savings=savings,
    )


def _predecessors(nodes: Sequence[Node]) -> Iterator[frozenset[int]]:
    """Yield what must precede each node: writers, earlier users of its state, and fences."""
    writers: dict[int, int] = {}
    last_users: dict[Hashable, int] = {}
    fence = None
    for index, node in enumerate(nodes):
        after = {writers[i] for i in node.operator.inputs if i in writers}
        for state in _state(node):
            after.add(last_users.get(state, index))
            last_users[state] = index
        if fence is not None:
            after.add(fence)
        if _is_fence(node):
            after.update(range(fence or 0, index))
            fence = index
        writers |= dict.fromkeys(node.operator.outputs, index)
        yield frozenset(after - {index})


def _state(node: Node) -> set[Hashable]:
    used: set[Hashable] = {t.index for t in (*node.inputs, *node.outputs) if t.is_variable}
    if node.operator.opcode in _VARIABLE_ACCESSES and (handle := node.known(0)) is not None:
        used.add(("resource", handle.item()))
    return used


def _is_fence(node: Node) -> bool:
    """Return whether it may have effects that we cannot see, so that nothing may move across it.

    A call may touch any variable. Among the custom operators, CIRCULAR_BUFFER can end the run, and
    TFLM_DECODE may reuse one buffer for all its results.
    """
    opcode = node.operator.opcode
    if opcode in _VARIABLE_ACCESSES:
        return node.known(0) is None
    if opcode == Op.CUSTOM:
        return True
    return not (CONFIGURE[opcode].pure or opcode == Op.VAR_HANDLE or _state(node))
