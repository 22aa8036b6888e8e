"""Simplifications of dead operators, constants, activations and padding."""

from microtwin.interpreter import Trait
from microtwin.passes.builder import DONE, GraphBuilder, Result, has_effects
from microtwin.passes.calls import shaped
from microtwin.passes.folding import folded_outputs
from microtwin.passes.tiling.layers import TilePadding
from microtwin.passes.tiling.windows import WindowedLayer, is_own_padding
from microtwin.schema import Activation, Op, affine

_ACTIVATIONS: dict[int, Activation] = {Op.RELU: Activation.RELU, Op.RELU6: Activation.RELU6}
_FUSING = (Op.ADD, Op.SUB, Op.MUL, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D)
"""Besides the layers with weights, these apply a fused activation in every TFLM."""


def drop_dead(b: GraphBuilder) -> Result:
    """Accept a node whose outputs nothing reads. Finishing the edit removes it."""
    node = b.node
    used = any(b.readers(t) or t.index in b.edit.lasting[node.subgraph] for t in node.outputs)
    return None if used or has_effects(node.operator, node.graph.tensors[node.subgraph]) else DONE


def fold_constant(b: GraphBuilder) -> Result:
    is_inner = b.edit.lasting[b.node.subgraph].isdisjoint(b.node.operator.outputs)
    return folded_outputs(b) if is_inner else None


def fuse_activation(b: GraphBuilder) -> Result:
    """Fuse a RELU or RELU6 into its layer, also through reshapes and transposes.

    One that has another scale than its input rounds a second time, and so must stay.
    """
    node, fused = b.node, b.node.options.get("fused_activation_function")
    can_fuse = node.operator.opcode in _FUSING or (node.weights and node.operator.opcode != Op.SVDF)
    if not can_fuse or node.output.type not in ("float32", "int8") or node.folded:
        return None
    moves = list(b.followers(Op.TRANSPOSE, traits=Trait.RESHAPES))
    last = next(b.followers(*_ACTIVATIONS, after=(node, *moves)[-1]), None)
    if last is None or any(affine(n.output) != affine(node.output) for n in (*moves, last)):
        return None
    activation = _ACTIVATIONS[last.operator.opcode]
    if fused not in (Activation.NONE, Activation.RELU, Activation.RELU6):
        return None
    result = b.clone_op([], fused_activation_function=max(fused, activation))
    for move in moves:
        result = b.emit(move.operator, [result, *move.operands[1:]], move.output)
    b.absorbed = [*moves, last]
    return result


def pool_first(b: GraphBuilder) -> Result:
    """Run a RELU after the MAX_POOL_2D that reads it, where there are fewer values."""
    node = b.node
    if node.operator.opcode != Op.RELU or not (pool := b.sole_reader(node)):
        return None
    if pool.operator.opcode != Op.MAX_POOL_2D or pool.options.fused_activation_function:
        return None
    if pool.output.size >= node.output.size or affine(pool.output) != affine(node.output):
        return None
    b.absorbed = [pool]
    pooled = b.emit(pool.operator, [node.data], shaped(node.data, pool.output.shape))
    return b.clone_op([pooled], pool.output.shape)


def fold_pad(b: GraphBuilder, padding: TilePadding = TilePadding.TRIM) -> Result:
    """Make PAD and a VALID convolution one SAME convolution, if that pads alike."""
    pad = b.writer(b.node.data) if Trait.WINDOWED in b.node.traits else None
    layer = WindowedLayer(pad, b.node) if pad and is_own_padding(pad, b.node) else None
    if layer is None or padding not in layer.padding:
        return None
    call, *others = next(layer.whole(padding))
    return None if others else b.add(call)


def grow_kernel(b: GraphBuilder) -> Result:
    """Fold a PAD that SAME matches once the kernel has a row and a column of zeros more.

    That is so for PyTorch's strided convolutions. It adds multiply-adds.
    """
    return fold_pad(b, TilePadding.GROW)
