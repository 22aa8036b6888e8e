"""The repair of a dilated convolution, which the converter spreads over batches."""

from collections.abc import Sequence

from microtwin.interpreter import Node, Trait
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.calls import Pads, shaped
from microtwin.schema import Op, Padding, Shape, Tensor, affine

_NO_PADS = ((0, 0), (0, 0))


def fuse_dilation(b: GraphBuilder) -> Result:
    """Fuse SPACE_TO_BATCH_ND, VALID convolutions and BATCH_TO_SPACE_ND, with reshapes between."""
    start = b.node
    chain = list(b.followers(traits=Trait.RESHAPES | Trait.WINDOWED))
    convolutions = [node for node in chain if Trait.WINDOWED in node.traits]
    end = next(b.followers(Op.BATCH_TO_SPACE_ND, after=(start, *chain)[-1]), None)
    if end is None or not convolutions or not all(map(_is_plain, convolutions)):
        return None
    block, pads, end_block, crops = (n.known(i) for n in (start, end) for i in (1, 2))
    if block is None or pads is None or end_block is None or crops is None:
        return None
    # A sequence is convolved as an image of one row or of one column.
    axes = [0, 1] if block.size == 2 else [int(convolutions[0].input(0).shape[1] == 1)]
    given = [start.output, *(node.output for node in convolutions)]
    taken = [*(node.input(0) for node in convolutions), end.input(0)]
    pairs = zip(given, taken, strict=True)
    alike = (_as_image(old.shape, axes) == _as_image(new.shape, axes) for old, new in pairs)
    if not all(alike) or block.tolist() != end_block.tolist():
        return None

    dilation, sides = [1, 1], list(_NO_PADS)
    # What the end crops need be neither padded nor computed.
    net = pads.reshape(-1, 2) - crops.reshape(-1, 2)
    for axis, factor, pair in zip(axes, block.reshape(-1).tolist(), net.tolist(), strict=True):
        dilation[axis], sides[axis] = factor, tuple(pair)
    result = b.reshaped(start.input(0), _as_image(start.input(0).shape, axes))
    for node in convolutions:
        if affine(result) != affine(node.input(0)):
            result = b.copied(result, shaped(node.input(0), result.shape))
        first = node is convolutions[0]
        result = _dilated(b, node, result, dilation, sides if first else _NO_PADS)
    b.absorbed = [*chain, end]
    return result


def _is_plain(node: Node) -> bool:
    options = node.options
    if node.weights is None:
        return False
    steps = options.stride_h, options.stride_w, options.dilation_h_factor, options.dilation_w_factor
    unpadded = options.padding == Padding.VALID or node.input(1).shape[1:3] == (1, 1)
    hybrid = node.input(0).type == "float32" != node.input(1).type
    return bool(unpadded and set(steps) == {1} and not hybrid)


def _as_image(shape: Shape, axes: Sequence[int]) -> Shape:
    if len(shape) != 3:
        return shape
    batches, length, depth = shape
    return (batches, 1, length, depth) if axes == [1] else (batches, length, 1, depth)


def _dilated(
    b: GraphBuilder, node: Node, data: Tensor, dilation: Sequence[int], sides: Pads
) -> Tensor:
    """Emit the dilated convolution. `sides` is its padding, negative where input is left out."""
    kernel = node.input(1).shape[1:3]
    overhangs = [(size - 1) * factor for size, factor in zip(kernel, dilation, strict=True)]
    batches, *extents, _ = data.shape
    same = any(overhangs) and list(sides) == [(n // 2, n - n // 2) for n in overhangs]
    if not same:
        data = b.padded(data, [(0, 0), *((max(a, 0), max(b, 0)) for a, b in sides), (0, 0)])
        extents = [extent + sum(pair) for extent, pair in zip(extents, sides, strict=True)]
        starts = [0, *(max(-before, 0) for before, _ in sides), 0]
        data = b.cropped(data, starts, (batches, *extents, data.shape[3]))
        extents = [extent - less for extent, less in zip(extents, overhangs, strict=True)]
    return b.emit(
        node.operator,
        [data, *node.operands[1:]],
        shaped(node.output, (batches, *extents, node.output.shape[3])),
        padding=Padding.SAME if same else Padding.VALID,
        # At a kernel size of 1, a dilation only sends the layer down a slower path.
        dilation_h_factor=dilation[0] if overhangs[0] else 1,
        dilation_w_factor=dilation[1] if overhangs[1] else 1,
    )
