"""The scratch of the newest ESP-NN whose source could be read, which is later than 1.2.3.

Its release is unknown (commits 406825bf, fccf381e and f56492b7) and it was not run. What its
other kernels request, such as MEAN and BATCH_MATMUL, is not modelled.
"""

from collections.abc import Callable
from functools import partial
from math import prod

from microtwin.devices.defects import MOST_PADDED_BYTES
from microtwin.devices.esp_nn import kernels
from microtwin.devices.esp_nn.kernels import ConvLayer, DepthwiseKernel, EspVariant, Version
from microtwin.devices.rules import WORD, Changes, Operators, RuleChange, requested
from microtwin.interpreter import Axis, Node
from microtwin.schema import Op
from microtwin.static_alloc import align

_VERSION: Version = (1, 5, 0)
_KIB = 1024
_SOFTMAX_TABLES = 2064

_Pointwise = Callable[[int, int, int], int]
"""Sizes a 1x1 convolution from its pixels, depth and channels."""
_Windowed = Callable[[ConvLayer, int, int], int]
"""Sizes any other convolution, given the depth and channels of one of its groups."""


def _padded(axis: Axis) -> int:
    return max(axis.span, axis.input + axis.pad_before)


def _s3_pointwise(pixels: int, depth: int, channels: int) -> int:
    panel = 16 * _KIB if depth * channels > 24 * _KIB else 0
    transposed = 16 * align(depth, 8) if pixels >= 8 else 0
    return max(transposed, 24 * depth + max(8 * channels, panel)) + 64


def _s3_windowed(layer: ConvLayer, depth: int, channels: int) -> int:
    row, window = layer.columns.kernel_size * depth, layer.kernel_area * depth
    if layer.is_3x3 and depth % 16 == 0 and channels >= 16:
        if layer.output_pixels >= 16:
            return 40 * window + 16 * _KIB + 96
        return (channels + 1) * window + WORD * channels + 32
    if row < 16 <= window:
        return (channels + 1) * align(window) + WORD * channels + 96
    pixels = prod(map(_padded, layer.axes))
    copy = pixels * depth if pixels > layer.pixels else 0
    return copy + (align(row) * layer.rows.kernel_size + WORD) * channels + 64


def _p4_windowed(layer: ConvLayer, depth: int, channels: int) -> int:
    row, window = layer.columns.kernel_size * depth, layer.kernel_area * depth
    fixed, batched = WORD * channels + 32, window <= 2304
    if not layer.is_padded and row >= 16 and not (window >= 128 and batched and channels >= 16):
        return fixed + layer.kernel_area * align(depth) * channels
    if window >= 16 and not (layer.is_padded and row >= 16 and window * channels > 96 * _KIB):
        return fixed + window + (16 * window + 16) * batched
    if row < 16:
        depth, fixed = 16, fixed + layer.kernel_area * 16 * channels
    if not layer.is_padded:
        return fixed + layer.pixels * depth
    rows, line = layer.rows, (layer.columns.input + 2 * layer.columns.pad_before) * depth
    room = max(32 * _KIB - (fixed - 32) - rows.kernel_size * line, 0)
    outputs = min(rows.output, room // (rows.stride * line) + 1)
    return fixed + ((outputs - 1) * rows.stride + rows.kernel_size) * line


def _conv(pointwise: _Pointwise, windowed: _Windowed, node: Node) -> list[int]:
    layer, depth = ConvLayer(node, _VERSION), node.input(1).shape[3]
    channels = layer.channels * depth // layer.depth
    copies = (layer.pixels * depth + layer.output_pixels * channels + 64) * (depth < layer.depth)
    if layer.is_pointwise:
        return [copies + pointwise(layer.pixels, depth, channels)]
    return [copies + windowed(layer, depth, channels)]


def _dense(pointwise: _Pointwise, node: Node) -> list[int]:
    channels, depth = node.input(1).shape[-2:]
    return [pointwise(node.output.size // channels, depth, channels) + 16]


def _s3_depthwise(node: Node) -> list[int]:
    layer = ConvLayer(node, _VERSION)
    (rows, columns), depth, weights = layer.axes, layer.depth, node.input(1).size
    is_column = columns.input == columns.kernel_size == columns.stride == 1
    if is_column and rows.kernel_size <= 32 and depth == layer.channels and depth % 16 == 0:
        return [WORD * depth + 2 * weights + 64]
    if layer.s3_depthwise != DepthwiseKernel.BYTES_3X3:
        rescales = 3 * WORD * align(depth) * (layer.s3_depthwise == DepthwiseKernel.FILLED_3X3)
        return [sum(kernels.s3_depthwise(_VERSION, node)) + rescales]
    height, line = _padded(rows), _padded(columns) * depth
    if height * line == layer.pixels * depth:
        return [weights + 16]
    if height * line <= MOST_PADDED_BYTES:
        return [weights + height * line + 16]
    return [weights + min(max((MOST_PADDED_BYTES - weights - 32) // line, 3), height) * line + 32]


def _p4_depthwise(node: Node) -> list[int]:
    depth = node.input(0).shape[3]
    return [WORD * depth] if node.output.shape[3] == depth >= 8 else []


def _mac16_conv(node: Node) -> list[int]:
    layer = ConvLayer(node, _VERSION)
    length = align(layer.window, 4)
    band = min((16 * _KIB - 2 * length - 32) // (2 * length + WORD), layer.output_pixels)
    supported = band > 0 and node.input(1).shape[3] == layer.depth
    return [2 * (band + 1) * length + WORD * band + 20] if supported else []


def _mac16_depthwise(node: Node) -> list[int]:
    layer = ConvLayer(node, _VERSION)
    (rows, columns), depth = layer.axes, layer.depth
    sums = WORD * min(13 // rows.stride + 1, rows.output) * columns.output
    plane = 32 * ((columns.output - 1) * columns.stride + 3 + max(columns.stride - 2, 0))
    most = (16 * _KIB - WORD - sums) // plane
    if not layer.is_3x3 or most < 1:
        return []
    chunk = -(-depth // -(-depth // most))  # As even as the fewest chunks can be.
    return [(align(chunk, 4) if align(chunk, 4) <= min(most, depth) else chunk) * plane + sums + 4]


def newest_rules(variant: EspVariant, has_new_wrappers: bool) -> Changes:
    """Return the int8 kernels' requests. Only esp-tflite-micro after 1.4.0 makes some of them."""
    scratch: dict[Operators, int | Callable[[Node], list[int]]] = {}
    if variant == "mac16":
        scratch = {Op.CONV_2D: _mac16_conv, Op.DEPTHWISE_CONV_2D: _mac16_depthwise}
    elif variant in ("s3", "p4"):
        s3 = variant == "s3"
        pointwise = _s3_pointwise if s3 else kernels.p4_pointwise
        scratch = {
            Op.CONV_2D: partial(_conv, pointwise, _s3_windowed if s3 else _p4_windowed),
            Op.DEPTHWISE_CONV_2D: _s3_depthwise if s3 else _p4_depthwise,
            Op.SOFTMAX: _SOFTMAX_TABLES,
        }
        if has_new_wrappers:
            scratch[Op.FULLY_CONNECTED] = partial(_dense, pointwise)
    return {op: RuleChange(int8={"scratch": (requested, size)}) for op, size in scratch.items()}
