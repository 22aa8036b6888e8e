"""How far below its dying input the output of a CMSIS-NN kernel must start.

Its int8 convolutions, pools and PAD fill the output in rising order, some pixels at a time.
The planner's `safe_offset` and the validator's `is_proved_safe` both know how many, and share
nothing else. Float goes to the reference kernels.
"""

from functools import partial
from math import prod

import numpy as np

from microtwin.devices.cmsis_nn import kernels
from microtwin.devices.cmsis_nn.kernels import (
    HELIUM_CHANNEL_BLOCK,
    ConvPath,
    DepthwisePath,
    Variant,
)
from microtwin.devices.library import Aliasing
from microtwin.devices.reference import access_order, overlap
from microtwin.interpreter import Node
from microtwin.interpreter.core.primitives import Convolution, Pad
from microtwin.schema import Op, Tensor

_HELIUM_PIXELS = 4
_PADS = (Op.PAD, Op.PADV2)
_FLOAT_BY_REFERENCE = {
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.SOFTMAX),
    *(Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.ADD, Op.MUL, *_PADS),
}


def aliasing(variant: Variant) -> Aliasing:
    """Return what may alias. Element-wise kernels read before they write, as TFLM's do."""
    return Aliasing(
        access_order.is_same_address_safe,
        safe_offset=partial(_safe_offset, variant),
        is_proved_safe=partial(_is_proved_safe, variant),
    )


def _runs_reference(node: Node) -> bool:
    return node.output.type == "float32" and node.operator.opcode in _FLOAT_BY_REFERENCE


def _pixels_ahead(variant: Variant, node: Node, position: int) -> int | None:
    """Return how many pixels, from one on, may be written while its window is still read.

    None if it makes several passes over the output, or was not measured.
    """
    opcode, source, helium = node.operator.opcode, node.input(0), variant == "helium"
    if position != 0 or source.type != "int8":
        return None
    if opcode in (Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D):
        return 1
    if opcode not in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D) or node.input(1).type != "int8":
        return None
    if opcode == Op.DEPTHWISE_CONV_2D:
        path = kernels.depthwise_path(node, variant)
        in_passes = path == DepthwisePath.OPTIMISED and source.shape[3] > HELIUM_CHANNEL_BLOCK
        if helium and in_passes:
            return None
        return _HELIUM_PIXELS if path == DepthwisePath.AS_CONVOLUTION else 1
    if node.primitive_as(Convolution).groups > 1:
        return None
    kernel = kernels.conv_path(node, variant)
    if kernel == ConvPath.GENERAL:
        return 0  # The window is in a column buffer by then.
    if helium:
        return _HELIUM_PIXELS
    return node.output.shape[2] if kernel == ConvPath.STRIDED_POINTWISE else None


def _padded_run(node: Node, position: int) -> int | None:
    """Return the bytes of each memcpy of an int8 PAD: a pixel if channels grow, else a row."""
    source, output = node.input(0), node.output
    if node.operator.opcode not in _PADS or position != 0 or source.type != "int8":
        return None
    return prod(source.shape[-2 if source.shape[-1:] == output.shape[-1:] else -1 :])


def _safe_offset(variant: Variant, node: Node, position: int, output: Tensor) -> int | None:
    if _runs_reference(node):
        return overlap.safe_offset(node, position, output)
    if run := _padded_run(node, position):
        by_element = overlap.safe_offset(node, position, output)
        return None if by_element is None else by_element + run
    ahead = _pixels_ahead(variant, node, position)
    if ahead is None:
        return None
    batches, height, width, depth = node.input(0).shape
    rows, columns = overlap.window_starts(node)
    corners = (np.arange(batches)[:, None, None] * height + rows[:, None]) * width + columns
    written = np.minimum(np.arange(corners.size) + ahead, corners.size) * output.shape[3]
    return max(int((written - corners.reshape(-1) * depth).max()), 0)


def _is_proved_safe(
    variant: Variant, node: Node, position: int, output: Tensor, distance: int
) -> bool:
    if _runs_reference(node):
        return access_order.is_proved_safe(node, position, output, distance)
    if run := _padded_run(node, position):
        source = node.input(0)
        sides = zip(node.primitive_as(Pad).padding, source.shape, strict=True)
        interior = tuple(slice(before, before + extent) for (before, _), extent in sides)
        places = np.arange(output.size).reshape(output.shape)[interior]
        starts, ends = np.arange(0, source.size, run), places.reshape(-1, run)[:, -1] + 1
        return access_order.AccessOrder(starts, ends).are_safe(source, output, distance)
    ahead = _pixels_ahead(variant, node, position)
    if ahead is None or distance < 0:
        return False
    first_reads = access_order.first_reads(node)
    pixel_starts = np.arange(0, output.size, output.shape[3])
    ends = np.append(pixel_starts[ahead:], [output.size] * ahead)[: first_reads.size]
    return access_order.AccessOrder(first_reads, ends).are_safe(node.input(0), output, distance)
