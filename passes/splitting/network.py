"""The main subgraph as a sequence of layers, with the memory that is live between them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from microtwin.interpreter import Graph, Node
from microtwin.passes.planning.protection import state_tensors
from microtwin.passes.planning.schedule import reordered
from microtwin.passes.planning.sharing import Needs
from microtwin.passes.splitting.layers import (
    KEEPING_LAYOUT,
    Layer,
    SplitOff,
    handles_its_layout,
    plain_layer,
)
from microtwin.passes.splitting.orientation import oriented
from microtwin.passes.splitting.windows import Windowed, is_own_padding, slides_down_rows
from microtwin.schema import Tensor
from microtwin.static_alloc import ALIGNMENT, TensorKey, align, find_timeline


class Network:
    """Border i lies before layer i. With `move_pads`, a PAD may wait for its convolution."""

    def __init__(
        self, graph: Graph, needs: Needs, order: Sequence[int], *, move_pads: bool = True
    ) -> None:
        self.graph = graph = oriented(graph, KEEPING_LAYOUT)
        model = graph.model
        state = {key.tensor for key in state_tensors(model) if key.subgraph == 0}
        signed = {i for s in model.signatures if not s.subgraph for i in s.outputs.values()}
        self.lasting = {*model.main.outputs, *needs.kept, *state, *signed}
        faulty = {f.location.operator for f in graph.findings if f.location.subgraph == 0}
        nodes, stored = [graph.nodes[0][index] for index in order], graph.stored_model.main.tensors
        self.fixed = {
            node.operator.index
            for node in nodes
            if node.operator.index in faulty
            or node.folded
            or (len(node.outputs) > 1 and not handles_its_layout(node))
            or any(
                t.index in state or not t.size or t.shape != stored[t.index].shape
                for t in (*node.inputs, *node.outputs)
            )
            or not (len(node.outputs) == 1 or SplitOff.suits(node))
        }
        """The operators that must stay as they are."""
        self.layers = list(self._layers(nodes, move_pads))
        operators = (node.operator.index for layer in self.layers for node in layer.nodes)
        self.order = list(dict.fromkeys(operators))
        self.is_reordered = self.order != sorted(self.order)
        self.last_reader = {
            t.index: i for i, layer in enumerate(self.layers) for t in layer.sources
        }

        ordered = reordered(model, {0: self.order})
        problem, steps = needs.problem(ordered), find_timeline(ordered).operators
        spans = [
            (steps[0, layer.nodes[0].operator.index][0], steps[0, layer.node.operator.index][1])
            for layer in self.layers
        ]
        self.loads = [ALIGNMENT * max(problem.loads[first : last + 1]) for first, last in spans]
        """While each layer runs as it is."""
        tensors = [b for b in problem.buffers if isinstance(b.key, TensorKey)]
        self.borders = [
            sum(align(b.size) for b in tensors if b.first < first <= b.last) for first, _ in spans
        ]
        """The live bytes at each."""
        self.borders.append(sum(align(b.size) for b in tensors if b.key[1] in self.lasting))

    def is_border(self, border: int) -> bool:
        """Not between the outputs of one operator."""
        neighbours = self.layers[max(border - 1, 0) : border + 1]
        return len({layer.node for layer in neighbours}) == len(neighbours)

    def _layers(self, nodes: Sequence[Node], move_pads: bool) -> Iterator[Layer]:
        readers: dict[int, list[Node]] = {}
        for node in nodes:
            for tensor in node.inputs:
                readers.setdefault(tensor.index, []).append(node)
        pads: dict[Node, Node] = {}
        for node in nodes:
            if node.operator.index in self.fixed:
                yield Layer(node)
                continue
            if len(node.outputs) > 1:
                yield from (SplitOff(node, position) for position in range(len(node.outputs)))
                continue
            reader, *others = readers.get(node.output.index, [node])
            private = not others and node.output.index not in self.lasting
            movable = move_pads or reader.operator.index == node.operator.index + 1
            joins = private and movable and reader.operator.index not in self.fixed
            if joins and is_own_padding(node, reader):
                pads[reader] = node
            elif node in pads:
                yield Windowed(pads[node], node)
            elif slides_down_rows(node, node.input(0)):
                yield Windowed(node)
            else:
                yield plain_layer(node)


class Region:
    """The layers from one border to another."""

    def __init__(self, network: Network, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.layers = network.layers[start:end]
        self._made = {layer.result.index for layer in self.layers}

        def outlives(tensor: Tensor) -> bool:
            return (
                tensor.index in network.lasting or network.last_reader.get(tensor.index, end) >= end
            )

        sources = {t.index: t for layer in self.layers for t in layer.sources}
        inputs = [tensor for index, tensor in sources.items() if index not in self._made]
        self.outputs = [layer.result for layer in self.layers if outlives(layer.result)]
        self.dying = {tensor.index: tensor.nbytes for tensor in inputs if not outlives(tensor)}
        """The inputs that it is the last to read, and their sizes."""
        self.bystanders = network.borders[start] - sum(tensor.nbytes for tensor in inputs)
        """The bytes that are live throughout, and that it does not touch."""

    @cached_property
    def has_stripes(self) -> bool:
        return all(
            layer.has_stripes
            and all(t in layer.striped for t in layer.sources if t.index in self._made)
            for layer in self.layers
        )
