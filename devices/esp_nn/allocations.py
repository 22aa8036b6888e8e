"""Where ESP-NN's kernels take other bytes from the arena than the reference kernels.

A convolution asks for its scratch even if a dilation or int4 weights send it to the reference
kernel.
"""

from functools import partial

from microtwin.devices.esp_nn.paths import (
    TILED_PADDED_BYTES,
    TILED_WIDE_BYTES,
    ConvPath,
    DepthwisePath,
    Layer,
    Variant,
    Version,
    overhang,
    p4_conv_path,
    s3_conv_path,
    s3_depthwise_path,
)
from microtwin.devices.rules import WORD, Change, Changes, requested
from microtwin.interpreter import Node
from microtwin.schema import Op
from microtwin.static_alloc import align

_P4_CACHE_BYTES = 32 * 1024


def softmax_row(node: Node) -> list[int]:
    """It is sized by the second axis, where the kernel needs the last."""
    shape = node.input(0).shape
    size = WORD * (shape[1:2] or shape or (1,))[0]
    return [size] if size else []


def _pointwise(layer: Layer) -> int:
    """The filter, eight transposed pixels in int16, and the input, in whole groups of channels."""
    depth = align(layer.depth, 8)
    transposed = 16 * depth if layer.pixels >= 8 else 0
    return depth * layer.channels + transposed + (layer.pixels * depth if layer.depth % 8 else 0)


def _filter_and_sums(layer: Layer) -> int:
    return (layer.taps * align(layer.depth) + WORD) * layer.channels


def _direct(layer: Layer) -> int:
    padded_input = layer.padded_pixels * layer.depth if layer.is_padded else 0
    return padded_input + _filter_and_sums(layer)


def _s3_conv(version: Version, node: Node) -> list[int]:
    layer = Layer.of(node)
    path, margin = s3_conv_path(layer, version), 64 if version >= (1, 2, 3) else 32
    if path == ConvPath.POINTWISE:
        return [_pointwise(layer) + margin]
    if path == ConvPath.COLUMNS:
        return [(layer.channels + 1) * align(layer.window) + WORD * layer.channels + 32 + margin]
    size = _direct(layer) + margin
    if version >= (1, 2, 1):
        size += align(layer.row_length) * layer.rows.kernel_size * layer.channels
        if any(overhang(axis) > 0 for axis in layer.axes):
            rows, columns = (axis.input + max(overhang(axis), 0) for axis in layer.axes)
            size += rows * columns * layer.depth
    return [size]


def _p4_conv(version: Version, node: Node) -> list[int]:
    layer = Layer.of(node)
    path, newer = p4_conv_path(layer, version), version >= (1, 2, 3)
    if path == ConvPath.POINTWISE:
        return [20 * layer.channels + 64 if newer and layer.depth < 16 else _pointwise(layer) + 32]
    if newer and path == ConvPath.COLUMNS:
        return [layer.window + WORD * layer.channels + 32]
    if newer and path == ConvPath.GENERIC:
        return [_filter_and_sums(layer) + 16 * layer.pixels + 32]
    whole = layer.padded_pixels * layer.depth + WORD * layer.channels
    if path == ConvPath.TILED and whole > _P4_CACHE_BYTES:
        rows, line = layer.rows, 16 * (layer.columns.input + 2 * layer.columns.pad_before)
        room = max(_P4_CACHE_BYTES - _filter_and_sums(layer) - rows.kernel_size * line, 0)
        outputs = min(rows.output, room // (rows.stride * line) + 1)
        lines = (outputs - 1) * rows.stride + rows.kernel_size + 2 * rows.pad_before
        return [lines * line + _filter_and_sums(layer) + 32]
    return [_direct(layer) + 32]


def padded_3x3_input(layer: Layer) -> tuple[int, int]:
    """The bytes of the padded copy that the int8 depthwise kernel plans, and of one row of it."""
    below, right = (
        2 * axis.pad_before if layer.is_padded else overhang(axis) for axis in layer.axes
    )
    line = (layer.columns.input + right) * layer.depth
    return ((layer.rows.input + below) * line if below or right else 0), line


def _s3_depthwise(version: Version, node: Node) -> list[int]:
    layer = Layer.of(node)
    weights = layer.taps * layer.channels
    match s3_depthwise_path(layer, version):
        case DepthwisePath.GENERIC:
            return [32]
        case DepthwisePath.BYTES_3X3:
            padded, line = padded_3x3_input(layer)
            tiled = version >= (1, 2, 1) and padded > TILED_PADDED_BYTES
            return [weights + (3 * line if tiled else padded) + 16]
        case DepthwisePath.FILLED_3X3:
            rows, columns = (a.input + 2 * a.pad_before + max(overhang(a), 0) for a in layer.axes)
            return [align(layer.depth) * (9 + rows * columns + layer.output_pixels) + 64]
        case DepthwisePath.FILLED:
            depth = align(layer.depth, 8)
            widened = 2 * depth * (layer.taps + layer.pixels)
            return [widened + align(layer.output_pixels * depth) + 3 * WORD * depth + 16]
        case DepthwisePath.WIDENED if layer.widened_bytes > TILED_WIDE_BYTES:
            return [2 * (weights + layer.rows.kernel_size * layer.columns.input * layer.depth) + 32]
    return [layer.widened_bytes + (32 if version >= (1, 2) else 16)]


def allocation_rules(variant: Variant, version: Version, wrappers: Version) -> Changes:
    """`wrappers` is the version of esp-tflite-micro, whose kernels call ESP-NN."""
    conv: Change = {"spill": 0 if wrappers >= (1, 3, 4) else 4}
    depthwise: Change = {}
    softmax: Change = {} if variant == "ansi" else {"scratch": (softmax_row,)}
    if variant in ("s3", "p4"):
        conv["scratch"] = requested, partial(_s3_conv if variant == "s3" else _p4_conv, version)
    if variant == "s3":
        depthwise["scratch"] = requested, partial(_s3_depthwise, version)
    return {
        Op.CONV_2D: {"init": (60 if wrappers >= (1, 3, 4) else 56,), "int8": conv},
        Op.DEPTHWISE_CONV_2D: {"init": (60,), "int8": depthwise},
        Op.SOFTMAX: {"init": (64,), "int8": softmax},
    }
