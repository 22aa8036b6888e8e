"""A dilated convolution, which the converter spreads over batches if the batch size is open."""

from collections.abc import Sequence

from microtwin.interpreter import Node, affine
from microtwin.passes.builder import RESHAPES, GraphBuilder, Result
from microtwin.passes.calls import Pads, shaped
from microtwin.passes.repair.editing import at_each_node
from microtwin.schema import Op, Padding, Shape, Tensor

_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
_NO_MARGINS = ((0, 0), (0, 0))


@at_each_node
def fuse_dilation(b: GraphBuilder) -> Result:
    """SPACE_TO_BATCH_ND, VALID convolutions and BATCH_TO_SPACE_ND, with reshapes between."""
    start = b.node
    chain = list(b.followers(lambda n: n.operator.opcode in (*RESHAPES, *_CONVOLUTIONS)))
    convolutions = [node for node in chain if node.operator.opcode in _CONVOLUTIONS]
    end = next(b.followers(lambda n: n.name == "BATCH_TO_SPACE_ND", (start, *chain)[-1]), None)
    if end is None or not convolutions or not all(map(_is_plain, convolutions)):
        return None
    block, margins, end_block, crops = (n.known(i) for n in (start, end) for i in (1, 2))
    if block is None or margins is None or end_block is None or crops is None:
        return None
    # A sequence is convolved as a picture of one row or of one column.
    axes = [0, 1] if block.size == 2 else [int(convolutions[0].input(0).shape[1] == 1)]
    given = [start.output, *(node.output for node in convolutions)]
    taken = [*(node.input(0) for node in convolutions), end.input(0)]
    alike = (
        _picture(a.shape, axes) == _picture(b.shape, axes)
        for a, b in zip(given, taken, strict=True)
    )
    if not all(alike) or block.tolist() != end_block.tolist():
        return None

    dilation, sides = [1, 1], list(_NO_MARGINS)
    # What the end crops need be neither padded nor computed.
    net = margins.reshape(-1, 2) - crops.reshape(-1, 2)
    for axis, factor, pair in zip(axes, block.reshape(-1).tolist(), net.tolist(), strict=True):
        dilation[axis], sides[axis] = factor, tuple(pair)
    result = b.reshaped(start.input(0), _picture(start.input(0).shape, axes))
    for node in convolutions:
        if affine(result) != affine(node.input(0)):
            result = b.copied(result, shaped(node.input(0), result.shape))
        first = node is convolutions[0]
        result = _dilated(b, node, result, dilation, sides if first else _NO_MARGINS)
    b.absorbed = [*chain, end]
    return result


def _is_plain(node: Node) -> bool:
    options = node.options
    steps = options.stride_h, options.stride_w, options.dilation_h_factor, options.dilation_w_factor
    unpadded = options.padding == Padding.VALID or node.input(1).shape[1:3] == (1, 1)
    hybrid = node.input(0).type == "float32" != node.input(1).type
    return bool(unpadded and set(steps) == {1} and not hybrid)


def _picture(shape: Shape, axes: Sequence[int]) -> Shape:
    if len(shape) != 3:
        return shape
    batches, length, depth = shape
    return (batches, 1, length, depth) if axes == [1] else (batches, length, 1, depth)


def _dilated(
    b: GraphBuilder, node: Node, data: Tensor, dilation: Sequence[int], sides: Pads
) -> Tensor:
    """`sides` are negative where input is left out."""
    taps = node.input(1).shape[1:3]
    reaches = [(count - 1) * factor for count, factor in zip(taps, dilation, strict=True)]
    batches, *extents, _ = data.shape
    same = any(reaches) and list(sides) == [(n // 2, n - n // 2) for n in reaches]
    if not same:
        data = b.padded(data, [(0, 0), *((max(a, 0), max(b, 0)) for a, b in sides), (0, 0)])
        extents = [extent + sum(pair) for extent, pair in zip(extents, sides, strict=True)]
        starts = [0, *(max(-before, 0) for before, _ in sides), 0]
        data = b.cropped(data, starts, (batches, *extents, data.shape[3]))
        extents = [extent - reach for extent, reach in zip(extents, reaches, strict=True)]
    rest = (node.optional_input(position) for position in range(1, len(node.operator.inputs)))
    return b.emit(
        node.operator,
        [data, *rest],
        shaped(node.output, (batches, *extents, node.output.shape[3])),
        padding=Padding.SAME if same else Padding.VALID,
        # With one tap it has no effect, but sends the layer to a slower kernel.
        dilation_h_factor=dilation[0] if reaches[0] else 1,
        dilation_w_factor=dilation[1] if reaches[1] else 1,
    )
