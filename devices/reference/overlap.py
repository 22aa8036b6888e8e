"""How far below its dying input an operator's output must start, under the reference kernels.

These kernels fill their output in rising order. When they come to element e, the e elements ahead
of it are written, and must end below the lowest input that e reads. So the safe offset is the
largest (offset of e) - (offset of its first read). Both are sums over the axes, so each axis can be
maximised alone. The validator checks the result against access_order.py.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from microtwin.devices.reference.access_order import is_elementwise, may_overlap
from microtwin.interpreter import Node
from microtwin.interpreter.core.primitives import Bilinear, Take
from microtwin.schema import Array, Op, Tensor


def safe_offset(node: Node, position: int, output: Tensor) -> int | None:
    formula = _elementwise if is_elementwise(node) else _FORMULAS.get(node.operator.opcode)
    aliasable = may_overlap(node, position, output)
    return formula(node, position, output) if formula and aliasable else None


def _strides(tensor: Tensor) -> list[int]:
    return [tensor.dtype.itemsize * prod(tensor.shape[i + 1 :]) for i in range(len(tensor.shape))]


def _along_axes(source: Tensor, output: Tensor, first_reads: Sequence[Array | None]) -> int:
    """Add up each axis's largest offset. `first_reads` maps its indices; None is the identity."""
    safe_offset = 0
    axes = zip(first_reads, output.shape, _strides(output), _strides(source), strict=True)
    for first_read, extent, written, read in axes:
        indices = np.arange(extent, dtype=np.int64)
        reads = indices if first_read is None else first_read.astype(np.int64)
        safe_offset += int((indices * written - reads * read).max())
    return safe_offset


def _elementwise(node: Node, position: int, output: Tensor) -> int | None:
    source = node.input(position)
    growth = max(output.dtype.itemsize - source.dtype.itemsize, 0)
    return (output.size - 1) * growth if source.size == output.size else None


def window_starts(node: Node) -> list[Array]:
    """Return the first row that each output row reads, and the same for columns."""
    axes = node.window.rows, node.window.columns
    return [np.maximum(np.arange(a.output) * a.stride - a.pad_before, 0) for a in axes]


def _windowed(node: Node, position: int, output: Tensor) -> int | None:
    source, channels = node.input(0), output.shape[3]
    group_depth = node.input(1).shape[3] if node.operator.opcode == Op.CONV_2D else 1
    per_group = channels * group_depth // source.shape[3]
    depths = np.arange(channels) // per_group * group_depth
    return _along_axes(source, output, (None, *window_starts(node), depths))


def _fully_connected(node: Node, position: int, output: Tensor) -> int | None:
    source, units = node.input(0), node.input(1).shape[-2]
    rows = output.size // units
    growth = max(output.nbytes - source.nbytes, 0) // rows
    return (rows - 1) * growth + (units - 1) * output.dtype.itemsize


def _transpose_conv(node: Node, position: int, output: Tensor) -> int | None:
    """With sums in a scratch buffer, any overlap will do."""
    return -node.input(2).nbytes if output.type in ("int8", "int16") else None


def _pad(node: Node, position: int, output: Tensor) -> int | None:
    """The input's last element moves furthest."""
    paddings, source = node.known(1), node.input(0)
    if paddings is None:
        return None
    axes = zip(paddings.reshape(-1)[::2].tolist(), source.shape, _strides(output), strict=True)
    last = sum((before + extent - 1) * stride for before, extent, stride in axes)
    return int(last) + source.dtype.itemsize - source.nbytes


def _concatenation(node: Node, position: int, output: Tensor) -> int:
    """The last memcpy from this input must end where its source starts."""
    rows = prod(output.shape[: node.options.axis])
    after = sum(tensor.nbytes for tensor in node.inputs[position + 1 :]) // rows
    source = node.input(position)
    return output.nbytes - after - (source.nbytes - source.nbytes // rows)


def _slice(node: Node, position: int, output: Tensor) -> int | None:
    """Going forwards, no element moves up, so one row of room keeps each memcpy off its source."""
    settings = [node.known(i) for i in range(1, len(node.operator.inputs))]
    strides = node.known(3)
    if any(values is None for values in settings):
        return None
    if strides is not None and (strides < 0).any():
        return None
    return (output.shape or (1,))[-1] * output.dtype.itemsize


def _split(node: Node, position: int, output: Tensor) -> int | None:
    others = (node.known(i) for i in range(len(node.operator.inputs)) if i != position)
    return 0 if all(v is not None for v in others) else None


def _nearest(node: Node, position: int, output: Tensor) -> int | None:
    """Each pixel is a memcpy, which must end where its source starts."""
    return _along_axes(node.input(0), output, node.primitive_as(Take).indices) + _strides(output)[2]


def _bilinear(node: Node, position: int, output: Tensor) -> int | None:
    resize = node.primitive_as(Bilinear)
    rows, columns = resize.rows.indices[0], resize.columns.indices[0]
    return _along_axes(node.input(0), output, (None, rows, columns, None))


_FORMULAS: dict[int, Callable[[Node, int, Tensor], int | None]] = {
    **dict.fromkeys((Op.CONV_2D, Op.DEPTHWISE_CONV_2D), _windowed),
    **dict.fromkeys((Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D), _windowed),
    **dict.fromkeys((Op.PAD, Op.PADV2), _pad),
    **dict.fromkeys((Op.SLICE, Op.STRIDED_SLICE), _slice),
    **dict.fromkeys((Op.SPLIT, Op.SPLIT_V), _split),
    Op.CONCATENATION: _concatenation,
    Op.FULLY_CONNECTED: _fully_connected,
    Op.RESIZE_BILINEAR: _bilinear,
    Op.RESIZE_NEAREST_NEIGHBOR: _nearest,
    Op.SOFTMAX: _elementwise,
    Op.TRANSPOSE_CONV: _transpose_conv,
}
