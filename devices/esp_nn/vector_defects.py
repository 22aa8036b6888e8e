"""Where the S3's and the P4's own kernels go wrong.

A defect is certain only if others report it from real chips too.
"""

from collections.abc import Callable, Iterator
from functools import partial

from microtwin.devices.defects import OVERRUN, Condition, Defect, grouped
from microtwin.devices.esp_nn.allocations import padded_3x3_input
from microtwin.devices.esp_nn.defects import INT8_LAYER
from microtwin.devices.esp_nn.paths import (
    TILED_PADDED_BYTES,
    TILED_WIDE_BYTES,
    ConvPath,
    DepthwisePath,
    Layer,
    Version,
    is_uneven,
    p4_conv_path,
    s3_conv_path,
    s3_depthwise_path,
)
from microtwin.devices.rules import WORD, is_undilated
from microtwin.interpreter import Node, has_zero_point
from microtwin.schema import Op
from microtwin.static_alloc import align

_EMULATED = "it rests on an emulation of the S3's instructions alone"
_SCALAR_STAND_IN = "it was seen only with scalar code in the place of the P4's vector code"
_PAD_FIRST = "Pad the input with a layer of its own, and make this one VALID"
_NEWER = ", or update ESP-NN to 1.2.3"

_MAIN_STACK_BYTES = 3584
_SPARE_STACK_BYTES = _MAIN_STACK_BYTES - 1024
"""What is left for one kernel's arrays beside the frames of TFLM and the firmware."""
_REWRITTEN: Version = (1, 2, 1)
"""The release that gave the S3 its im2col, tiled and channel-filling kernels."""

LayerTest = Callable[[Layer, Version], object]


def _reaches(test: LayerTest, version: Version, node: Node) -> bool:
    """Dilated layers go to the reference kernel, and grouped ones abort before ESP-NN."""
    if not is_undilated(node) or (node.name == "CONV_2D" and grouped(node)):
        return False
    return bool(test(Layer.of(node), version))


def _on_layers(test: LayerTest, version: Version) -> Condition:
    return partial(_reaches, test, version)


def _is_uneven(layer: Layer) -> bool:
    return any(map(is_uneven, layer.axes))


def _is_uneven_and_padded(layer: Layer, version: Version) -> bool:
    direct = s3_conv_path(layer, _REWRITTEN) == ConvPath.DIRECT
    return direct and layer.is_padded and _is_uneven(layer)


def _is_otherwise_uneven(layer: Layer, version: Version) -> bool:
    if version < _REWRITTEN:
        return _is_uneven(layer) and not _is_uneven_and_padded(layer, version)
    # A division that rounds towards zero takes the first window to lie inside the input.
    short = (
        not axis.pad_before and axis.input < axis.kernel_size and axis.stride > 1
        for axis in layer.axes
    )
    return s3_conv_path(layer, version) == ConvPath.COLUMNS and any(short)


def _misaligns_pointwise(layer: Layer, version: Version) -> bool:
    copies = align(layer.depth, 8) * (layer.channels + layer.pixels)
    return layer.is_pointwise and layer.depth % 8 > 0 and layer.pixels >= 8 and copies % 16 > 0


def _outgrows_widened_copies(layer: Layer, version: Version) -> bool:
    """Up to 16 int16 values lie between the filter and the input, but 16 bytes are set aside."""
    weights, inputs = layer.taps * layer.channels, layer.pixels * layer.depth
    written = 2 * (align(weights + 1) + align(inputs))
    multiplied = s3_depthwise_path(layer, version) == DepthwisePath.MULTIPLIED
    return multiplied and written > align(layer.widened_bytes + 16)


def _pads_one_axis(layer: Layer, version: Version) -> bool:
    in_bytes = s3_depthwise_path(layer, version) == DepthwisePath.BYTES_3X3
    return in_bytes and layer.rows.pad_before != layer.columns.pad_before


def _is_large_and_unpadded(layer: Layer, version: Version) -> bool:
    in_bytes = s3_depthwise_path(layer, version) == DepthwisePath.BYTES_3X3
    return in_bytes and not layer.is_padded and padded_3x3_input(layer)[0] > TILED_PADDED_BYTES


def _fills_padded_rows(version: Version, node: Node) -> bool:
    layer = Layer.of(node)
    widened = is_undilated(node) and s3_depthwise_path(layer, version) == DepthwisePath.WIDENED
    tiled = widened and layer.widened_bytes > TILED_WIDE_BYTES
    return tiled and layer.rows.span > layer.rows.input and has_zero_point(node.input(0))


def _has_unaligned_samples(node: Node) -> bool:
    batch = node.input(0).shape[0]
    unaligned = (tensor.size // batch % 16 for tensor in (node.input(0), node.output))
    return batch > 1 and is_undilated(node) and any(unaligned)


def _has_unaligned_rows(node: Node) -> bool:
    depth = node.input(1).shape[-1]
    return node.input(0).size > depth > 8 and depth % 8 > 0


def _pools_to_oblong(node: Node) -> bool:
    _, rows, columns, channels = node.output.shape
    return channels % 4 == 0 and columns != rows > 1


def _has_scalar_elements(node: Node) -> bool:
    """Whether part of it misses the vector loop. Where a constant lies in flash is not known."""
    first, second = node.inputs
    stored = first.data is not None or second.data is not None
    return first.size == second.size == node.output.size and (first.size % 8 > 0 or stored)


def _dense_fills_stack(node: Node) -> bool:
    channels, depth = node.input(1).shape[-2:]
    return depth >= 16 and WORD * channels > _SPARE_STACK_BYTES


def _depthwise_fills_stack(layer: Layer, version: Version) -> bool:
    filled = s3_depthwise_path(layer, version) == DepthwisePath.FILLED_3X3
    stacks_rescales = filled or _pads_one_axis(layer, version)
    return stacks_rescales and 3 * WORD * align(layer.depth) > _SPARE_STACK_BYTES


def s3_conv_defects(version: Version) -> Iterator[Defect]:
    conv = partial(Defect, operators=Op.CONV_2D, types=INT8_LAYER)
    uneven = (
        "ESP-NN on the S3 gets the last row or column wrong where SAME pads more at the end "
        "than at the start"
    )
    when = _on_layers(_is_uneven_and_padded, version)
    yield conv("conv-uneven", message=uneven, fix=_PAD_FIRST, when=when)
    when = _on_layers(_is_otherwise_uneven, version)
    yield conv("conv-uneven", message=uneven, fix=_PAD_FIRST, when=when, doubt=_EMULATED)
    if version < (1, 2, 2):
        yield conv(
            "conv-pointwise-channels",
            message="this ESP-NN misaligns its scratch on the S3 for this 1x1 convolution, "
            "and miscomputes it",
            fix="Make the input's channels a multiple of 8" + _NEWER,
            when=_on_layers(_misaligns_pointwise, version),
            doubt=_EMULATED,
        )


def s3_depthwise_defects(version: Version) -> Iterator[Defect]:
    depthwise = partial(Defect, operators=Op.DEPTHWISE_CONV_2D, types=INT8_LAYER)
    overruns = "ESP-NN on the S3 writes past the scratch of"
    yield depthwise(
        "depthwise-one-axis-padded",
        message=f"{overruns} a 3x3 depthwise layer that pads its two axes differently",
        fix=_PAD_FIRST,
        when=_on_layers(_pads_one_axis, version),
        doubt=OVERRUN,
    )
    yield depthwise(
        "depthwise-batch",
        message="ESP-NN on the S3 can miscompute a batch whose samples are no multiple of 16 bytes",
        fix="Convert with a batch size of 1",
        when=_has_unaligned_samples,
        doubt=_EMULATED,
    )
    if version < (1, 2):
        yield depthwise(
            "depthwise-multiplier",
            message=f"{overruns} a depthwise layer whose multiplier is a multiple of 4",
            fix="Use an ordinary convolution" + _NEWER,
            when=_on_layers(_outgrows_widened_copies, version),
            doubt=OVERRUN,
        )
    if version >= _REWRITTEN:
        yield depthwise(
            "depthwise-large-unpadded",
            message=f"{overruns} a large 3x3 depthwise layer with no padding above, by tens of kB",
            fix=f"Split its input into stripes of rows under {TILED_PADDED_BYTES:,} bytes",
            when=_on_layers(_is_large_and_unpadded, version),
            doubt=OVERRUN,
        )
        yield depthwise(
            "depthwise-large-padded",
            message="ESP-NN on the S3 pads a large depthwise layer that is not 3x3 with the wrong "
            "value, which spoils its first and last rows",
            fix=_PAD_FIRST,
            when=partial(_fills_padded_rows, version),
            doubt=_EMULATED,
        )


def s3_other_defects(version: Version) -> Iterator[Defect]:
    yield Defect(
        "dense-rows",
        Op.FULLY_CONNECTED,
        "ESP-NN on the S3 miscomputes a FULLY_CONNECTED of several rows "
        "whose depth is no multiple of 8",
        "Make the depth a multiple of 8",
        types=INT8_LAYER,
        when=_has_unaligned_rows,
    )
    yield Defect(
        "average-pool-oblong",
        Op.AVERAGE_POOL_2D,
        "ESP-NN on the S3 miscomputes an average pool whose output is not square, "
        "and writes past one that is taller than wide",
        "Pool to a square or to one row, or make the channels no multiple of 4",
        types=("int8 -> int8",),
        when=_pools_to_oblong,
        doubt=_EMULATED,
    )
    yield Defect(
        "mul-remainder",
        Op.MUL,
        "ESP-NN on the S3 rounds otherwise in the elements that MUL's vector loop leaves: "
        "the last few, or all if a constant is not aligned to 16 bytes",
        "Make the number of elements a multiple of 8, or allow one step in a self-test",
        types=("int8, int8 -> int8",),
        when=_has_scalar_elements,
        doubt=f"it moves rare values by one step, and {_EMULATED}",
    )
    if version >= _REWRITTEN:
        for operator, when, cost in (
            (Op.FULLY_CONNECTED, _dense_fills_stack, WORD),
            (Op.DEPTHWISE_CONV_2D, _on_layers(_depthwise_fills_stack, version), 3 * WORD),
        ):
            yield Defect(
                "stack",
                operator,
                f"ESP-NN on the S3 takes {cost} bytes of stack for each channel of this layer, "
                f"which may overflow the main task's default {_MAIN_STACK_BYTES:,}",
                "Invoke from a task with a larger stack, or raise CONFIG_ESP_MAIN_TASK_STACK_SIZE",
                types=INT8_LAYER,
                when=when,
                doubt="it depends on the stack of the task that invokes",
            )


def _lacks_bottom_row(layer: Layer, version: Version) -> bool:
    direct = p4_conv_path(layer, version) == ConvPath.DIRECT
    return direct and is_uneven(layer.rows) and layer.rows.kernel_size != 3


def _is_tiled(layer: Layer, version: Version) -> bool:
    return p4_conv_path(layer, version) == ConvPath.TILED


def p4_conv_defects(version: Version) -> Iterator[Defect]:
    conv = partial(Defect, operators=Op.CONV_2D, fix=_PAD_FIRST, types=INT8_LAYER)
    yield conv(
        "conv-uneven",
        message="ESP-NN on the P4 gets the last row wrong where SAME pads below and not above",
        when=_on_layers(_lacks_bottom_row, version),
        doubt=_SCALAR_STAND_IN,
    )
    yield conv(
        "conv-small-window",
        message="ESP-NN on the P4 writes past the scratch of a padded convolution "
        "with fewer than 16 inputs under its filter",
        when=_on_layers(_is_tiled, version),
        doubt=f"{OVERRUN}, and {_SCALAR_STAND_IN}",
    )
