"""The allocations of the reference kernels whose size depends on the node."""

from weakref import WeakKeyDictionary

from microtwin.devices.rules import WORD, int_array, scale_count, stored_output
from microtwin.interpreter import GraphContext, Node
from microtwin.schema import Op

_EVAL_TENSOR = 3 * WORD


def output_shape(node: Node) -> list[int]:
    return [int_array(len(stored_output(node).shape))] if node.outputs else []


def open_output_shape(node: Node) -> list[int]:
    return output_shape(node) if -1 in stored_output(node).shape else []


def input_pointers(node: Node) -> list[int]:
    """ADD_N's own request is for the wheel, whose pointers are twice as long."""
    return [WORD * len(node.inputs)]


def channel_rescales(node: Node) -> list[int]:
    """A multiplier and a shift for each output channel, whatever the weights' type and scales."""
    return [WORD * node.output.shape[-1]] * 2


def scale_rescales(node: Node) -> list[int]:
    count = scale_count(node.input(1))
    return [WORD * count] * 2 if count > 1 else []


def softmax_tables(node: Node) -> list[int]:
    return [2 * 513] * 2 if node.input(0).type == "int16" else []


def transposed_operands(node: Node) -> list[int]:
    transposed = (node.options.adj_x, not node.options.adj_y)
    return [
        size
        for tensor, needed in zip(node.inputs, transposed, strict=False)
        if needed
        for size in (_EVAL_TENSOR, int_array(len(tensor.shape)), tensor.nbytes)
    ]


_FIRST_ASSIGNMENTS: WeakKeyDictionary[GraphContext[Node], set[tuple[int, int]]] = (
    WeakKeyDictionary()
)


def variable_storage(node: Node) -> list[int]:
    """The first assignment that is prepared allocates the variable."""
    graph = node.graph
    if graph not in _FIRST_ASSIGNMENTS:
        firsts = {
            handle.tobytes(): (other.subgraph, other.operator.index)
            for other in reversed(graph.all_nodes)
            if other.operator.opcode == Op.ASSIGN_VARIABLE
            and (handle := other.known(0)) is not None
        }
        _FIRST_ASSIGNMENTS[graph] = set(firsts.values())
    first = (node.subgraph, node.operator.index) in _FIRST_ASSIGNMENTS[graph]
    return [node.input(1).nbytes] if first else []


def decoders(node: Node) -> list[int]:
    lookup, huffman, pruning = range(3)
    sizes = [WORD * len(node.outputs)]
    for position, output in enumerate(node.outputs):
        scheme = bytes(node.input(2 * position + 1).data or b"\0")[0]
        sizes.append({lookup: 36, huffman: 28, pruning: 40}.get(scheme, 0))
        channels = scale_count(output)
        if scheme == pruning and channels > 1 and output.quantization:
            sizes += [channels] if output.quantization.zero_points.any() else []
    return sizes
