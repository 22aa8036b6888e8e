"""A head that no rewrite and no plan goes below."""

from microtwin.passes.planning.sharing import Needs
from microtwin.passes.splitting.channels import keeps_channels, makes_channels
from microtwin.passes.splitting.layers import Layer
from microtwin.passes.splitting.network import Network
from microtwin.static_alloc import ALIGNMENT, Buffer, Problem, TensorKey


def least_head(network: Network, needs: Needs) -> int:
    """The inputs, an output, or a layer that must stay whole."""
    main = network.graph.model.main
    whole = (layer for layer in network.layers if _stays_whole(layer, network))
    outputs = (main.tensors[index].nbytes for index in main.outputs)
    return max(network.borders[0], *outputs, *(_least_load(layer, needs) for layer in whole), 0)


def _stays_whole(layer: Layer, network: Network) -> bool:
    if layer.node.operator.index in network.fixed:
        return True
    by_channel = makes_channels(layer) or keeps_channels(layer, (layer.result.shape or (0,))[-1])
    return not (layer.has_stripes or by_channel)


def _least_load(layer: Layer, needs: Needs) -> int:
    """In any order of the operators, with all that may lie on each other doing so."""
    node, place = layer.node, (0, layer.node.operator.index)
    operands = {t.index: t for t in (*layer.sources, *node.outputs) if not t.is_variable}
    buffers = [Buffer(TensorKey(0, index), t.nbytes, 0, 0) for index, t in operands.items()]
    problem = Problem(buffers, needs.candidates.get(place, ()), contents=needs.contents)
    return problem.peak * ALIGNMENT + sum(needs.scratch.get(place, ()))
