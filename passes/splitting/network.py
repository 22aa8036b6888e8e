"""The main subgraph as a sequence of layers, with the memory that is live between them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from microtwin.devices import state_tensors
from microtwin.interpreter import Graph, Node
from microtwin.passes.planning.schedule import reordered
from microtwin.passes.planning.sharing import SharingNeeds
from microtwin.passes.rewrite import nodes_with
from microtwin.passes.splitting.channels import keeps_channels, makes_channels
from microtwin.passes.tiling.layers import RowLayer, SplitOff, handles_its_layout, plain_layer
from microtwin.passes.tiling.orientation import oriented
from microtwin.passes.tiling.windows import WindowedLayer, is_own_padding, slides_down_rows
from microtwin.schema import Tensor
from microtwin.static_alloc import ALIGNMENT, Buffer, Problem, TensorKey, align, find_timeline


class Network:
    """Layers in order. Border i lies before layer i. `move_pads` lets a PAD wait for its reader."""

    def __init__(
        self, graph: Graph, needs: SharingNeeds, order: Sequence[int], move_pads: bool = True
    ) -> None:
        self.graph = graph = oriented(graph)
        model = graph.model
        state = {key.tensor for key in state_tensors(model) if key.subgraph == 0}
        signed = {i for s in model.signatures if not s.subgraph for i in s.outputs.values()}
        self.lasting = {*model.main.outputs, *needs.kept, *state, *signed}
        faulty = nodes_with(graph, graph.findings)
        nodes, stored = [graph.nodes[0][index] for index in order], graph.stored_model.main.tensors
        self.fixed = {
            node.operator.index
            for node in nodes
            if node in faulty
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
        self.last_reader = {t.index: i for i, each in enumerate(self.layers) for t in each.sources}

        ordered = reordered(model, {0: self.order})
        problem, steps = needs.problem(ordered), find_timeline(ordered).operators
        spans = [
            (steps[0, layer.nodes[0].operator.index][0], steps[0, layer.node.operator.index][1])
            for layer in self.layers
        ]
        self.loads = [ALIGNMENT * max(problem.loads[first : last + 1]) for first, last in spans]
        """The live bytes while each layer runs unsplit."""
        tensors = [b for b in problem.buffers if isinstance(b.key, TensorKey)]
        self.borders = [
            sum(align(b.size) for b in tensors if b.first < first <= b.last) for first, _ in spans
        ]
        """The live bytes at each border."""
        self.borders.append(sum(align(b.size) for b in tensors if b.key[1] in self.lasting))

    def is_border(self, border: int) -> bool:
        """Return False between two outputs of one operator."""
        neighbours = self.layers[max(border - 1, 0) : border + 1]
        return len({layer.node for layer in neighbours}) == len(neighbours)

    def _layers(self, nodes: Sequence[Node], move_pads: bool) -> Iterator[RowLayer]:
        pads: dict[Node, Node] = {}
        for node in nodes:
            if node.operator.index in self.fixed:
                yield RowLayer(node)
                continue
            if len(node.outputs) > 1:
                yield from (SplitOff(node, position) for position in range(len(node.outputs)))
                continue
            reader, *others = self.graph.readers(0, node.output) or [node]
            private = not others and node.output.index not in self.lasting
            movable = move_pads or reader.operator.index == node.operator.index + 1
            joins = private and movable and reader.operator.index not in self.fixed
            if joins and is_own_padding(node, reader):
                pads[reader] = node
            elif node in pads:
                yield WindowedLayer(pads[node], node)
            elif slides_down_rows(node, node.input(0)):
                yield WindowedLayer(node)
            else:
                yield plain_layer(node)


class LayerRun:
    """The layers from one border to another."""

    def __init__(self, network: Network, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.layers = network.layers[start:end]
        self._made = {layer.result.index for layer in self.layers}

        def outlives(t: Tensor) -> bool:
            return t.index in network.lasting or network.last_reader.get(t.index, end) >= end

        sources = {t.index: t for layer in self.layers for t in layer.sources}
        self.inputs = inputs = [t for index, t in sources.items() if index not in self._made]
        self.outputs = [layer.result for layer in self.layers if outlives(layer.result)]
        self.dying = {tensor.index: tensor.nbytes for tensor in inputs if not outlives(tensor)}
        """The inputs that it is the last to read, and their sizes."""
        self.live_through = network.borders[start] - sum(tensor.nbytes for tensor in inputs)
        """The bytes that are live throughout, and that it does not touch."""

    @cached_property
    def can_tile(self) -> bool:
        return all(
            layer.can_tile and all(t in layer.tiled for t in layer.sources if t.index in self._made)
            for layer in self.layers
        )


def least_head(network: Network, needs: SharingNeeds) -> int:
    """Return a head that no rewrite goes below: the inputs, an output or an unsplittable layer."""
    main = network.graph.model.main
    whole = (layer for layer in network.layers if _stays_whole(layer, network))
    outputs = (main.tensors[index].nbytes for index in main.outputs)
    return max(network.borders[0], *outputs, *(_least_load(layer, needs) for layer in whole), 0)


def _stays_whole(layer: RowLayer, network: Network) -> bool:
    if layer.node.operator.index in network.fixed:
        return True
    by_channel = makes_channels(layer) or keeps_channels(layer, (layer.result.shape or (0,))[-1])
    return not (layer.can_tile or by_channel)


def _least_load(layer: RowLayer, needs: SharingNeeds) -> int:
    """Return the least bytes that a layer needs in any order, with all aliasing in use."""
    node, place = layer.node, (0, layer.node.operator.index)
    operands = {t.index: t for t in (*layer.sources, *node.outputs) if not t.is_variable}
    buffers = [Buffer(TensorKey(0, index), t.nbytes, 0, 0) for index, t in operands.items()]
    problem = Problem(buffers, needs.candidates.get(place, ()), contents=needs.contents)
    return problem.peak * ALIGNMENT + sum(needs.scratch.get(place, ()))
