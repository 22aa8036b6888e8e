"""Where esp-tflite-micro's kernels go wrong.

A defect of the S3's or the P4's own kernels is certain only if others report it from real chips.
"""

from collections.abc import Callable, Iterator
from functools import partial

from microtwin.devices import defects as common
from microtwin.devices.defects import LONGEST_DENSE_ROW, OVERRUN, Defect, grouped, per_channel
from microtwin.devices.esp_nn import kernels
from microtwin.devices.esp_nn.kernels import ConvKernel, ConvLayer, DepthwiseKernel, Version
from microtwin.devices.rules import WORD, is_undilated
from microtwin.interpreter import Node, has_zero_point
from microtwin.schema import Op
from microtwin.static_alloc import align

_MAIN_STACK_BYTES = 3584
_SPARE_STACK_BYTES = _MAIN_STACK_BYTES - 1024
"""What is left for one kernel's arrays beside the frames of TFLM and the firmware."""
_EMULATED = "it rests on an emulation of the S3's instructions alone"
_SCALAR = "it was seen only with scalar code in the place of the P4's vector code"
_PAD_FIRST = "Pad the input with a layer of its own, and make this one VALID"
_TWO_AXES = "Reshape to [rows, last axis] before this layer, and back after it"
_NEWER = ", or update ESP-NN to 1.2.3"


def convolves_in_plain_c(version: Version, wrappers: Version) -> bool:
    """Return whether ESP-NN takes every CONV_2D for grouped, as old wrappers pass it no depth."""
    return version >= (1, 2, 3) and wrappers < (1, 3, 7)


def _has_short_second_axis(node: Node) -> bool:
    shape = node.input(0).shape
    return len(shape) > 2 and WORD * shape[-1] > align(sum(kernels.softmax_row(node)))


def _has_no_second_axis(node: Node) -> bool:
    return len(node.input(0).shape) < 2


def _is_too_deep(node: Node) -> bool:
    return node.input(1).shape[-1] > LONGEST_DENSE_ROW


def _is_grouped(node: Node) -> bool:
    return grouped(node) and is_undilated(node)


def _has_unaligned_rows(node: Node) -> bool:
    depth = node.input(1).shape[-1]
    return node.input(0).size > depth > 8 and depth % 8 > 0


def _pools_to_oblong(node: Node) -> bool:
    _, rows, columns, channels = node.output.shape
    return channels % 4 == 0 and columns != rows > 1


def _has_scalar_elements(node: Node) -> bool:
    """Return whether part of a MUL may miss the vector loop. A constant's address is not known."""
    first, second = node.inputs
    constant = first.is_constant or second.is_constant
    return first.size == second.size == node.output.size and (first.size % 8 > 0 or constant)


def _dense_fills_stack(node: Node) -> bool:
    channels, depth = node.input(1).shape[-2:]
    return depth >= 16 and WORD * channels > _SPARE_STACK_BYTES


def _reaches(version: Version, test: Callable[[ConvLayer], bool], node: Node) -> bool:
    """Test a layer that reaches ESP-NN. A dilated one does not, and a grouped one aborts first."""
    is_grouped = node.operator.opcode == Op.CONV_2D and grouped(node)
    return is_undilated(node) and not is_grouped and test(ConvLayer(node, version))


def _is_uneven_and_padded(layer: ConvLayer) -> bool:
    direct = ConvLayer(layer.node, kernels.REWRITTEN).s3_conv == ConvKernel.DIRECT
    return direct and layer.is_padded and any(map(kernels.is_uneven, layer.axes))


def _is_otherwise_uneven(layer: ConvLayer) -> bool:
    if layer.version < kernels.REWRITTEN:
        return any(map(kernels.is_uneven, layer.axes)) and not _is_uneven_and_padded(layer)
    # A division that rounds towards zero takes the first window to lie inside the input.
    short = (not a.pad_before and a.input < a.kernel_size and a.stride > 1 for a in layer.axes)
    return layer.s3_conv == ConvKernel.COLUMNS and any(short)


def _misaligns_pointwise(layer: ConvLayer) -> bool:
    copies = align(layer.depth, 8) * (layer.channels + layer.pixels)
    return layer.is_pointwise and layer.depth % 8 > 0 and layer.pixels >= 8 and copies % 16 > 0


def _outgrows_widened_copies(layer: ConvLayer) -> bool:
    # Up to 16 int16 values lie between the filter and the input, but 16 bytes are set aside.
    weights, inputs = layer.kernel_area * layer.channels, layer.pixels * layer.depth
    overruns = 2 * (align(weights + 1) + align(inputs)) > align(layer.widened_bytes + 16)
    return layer.s3_depthwise == DepthwiseKernel.MULTIPLIED and overruns


def _pads_one_axis(layer: ConvLayer) -> bool:
    differently = layer.rows.pad_before != layer.columns.pad_before
    return layer.s3_depthwise == DepthwiseKernel.BYTES_3X3 and differently


def _is_large_and_unpadded(layer: ConvLayer) -> bool:
    large = kernels.padded_3x3_input(layer)[0] > common.MOST_PADDED_BYTES
    return layer.s3_depthwise == DepthwiseKernel.BYTES_3X3 and not layer.is_padded and large


def _fills_padded_rows(layer: ConvLayer) -> bool:
    large = layer.widened_bytes > kernels.TILED_WIDE_BYTES
    tiled = layer.s3_depthwise == DepthwiseKernel.WIDENED and large
    return tiled and layer.rows.span > layer.rows.input and has_zero_point(layer.node.input(0))


def _has_unaligned_samples(layer: ConvLayer) -> bool:
    samples = layer.pixels * layer.depth, layer.output_pixels * layer.channels
    return layer.node.output.shape[0] > 1 and any(size % 16 for size in samples)


def _depthwise_fills_stack(layer: ConvLayer) -> bool:
    stacks_rescales = layer.s3_depthwise == DepthwiseKernel.FILLED_3X3 or _pads_one_axis(layer)
    return stacks_rescales and 3 * WORD * align(layer.depth) > _SPARE_STACK_BYTES


def _lacks_bottom_row(layer: ConvLayer) -> bool:
    direct = layer.p4_conv == ConvKernel.DIRECT
    return direct and kernels.is_uneven(layer.rows) and layer.rows.kernel_size != 3


def _is_tiled(layer: ConvLayer) -> bool:
    return layer.p4_conv == ConvKernel.TILED


def esp_defects(variant: str, version: Version, wrappers: Version) -> Iterator[Defect]:
    """Yield the defects of a version of ESP-NN under the `wrappers` of esp-tflite-micro."""

    def where(test: Callable[[ConvLayer], bool]) -> common.Condition:
        return partial(_reaches, version, test)

    int8 = partial(Defect, types=("int8, int8?, any? -> int8",))
    unbiased = partial(Defect, types=("int8, int8 -> int8",))
    conv, depthwise, dense = Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED
    s3, p4, rewritten = variant == "s3", variant == "p4", version >= kernels.REWRITTEN
    s3_conv = s3 and not convolves_in_plain_c(version, wrappers)
    uneven = "ESP-NN on the S3 gets the last row or column wrong where SAME pads more at the end"
    overruns = "ESP-NN on the S3 writes past the scratch of"
    # Each row says for which builds it holds.
    # fmt: off
    rows = [
        (variant != "ansi", int8("softmax-axis", Op.SOFTMAX,
            "ESP-NN sizes SOFTMAX's scratch by the second axis but fills it by the last, and "
            "writes past it", _TWO_AXES, when=_has_short_second_axis, doubt=OVERRUN)),
        (variant != "ansi", int8("softmax-axis", Op.SOFTMAX,
            "ESP-NN sizes SOFTMAX's scratch by a second axis that this input lacks, and may write "
            "past it", _TWO_AXES, when=_has_no_second_axis, doubt=OVERRUN, hides_scratch=True)),
        ((1, 3, 2) <= wrappers < (1, 3, 4), int8("dense-per-channel", dense,
            "this esp-tflite-micro loads a per-channel FULLY_CONNECTED and miscomputes it",
            f"{common.PER_TENSOR_DENSE}, or update esp-tflite-micro to 1.3.4", when=per_channel)),
        (wrappers >= (1, 3, 4), Defect("dense-per-channel-int16", dense,
            "esp-tflite-micro loads a per-channel int16 FULLY_CONNECTED and miscomputes it",
            common.PER_TENSOR_DENSE, types=("int16, int8, any? -> int16",), when=per_channel)),
        (True, int8("dense-depth", dense,
            f"ESP-NN miscomputes a FULLY_CONNECTED with more than {LONGEST_DENSE_ROW:,} inputs",
            "Pool before this layer, or make it a convolution over its whole input",
            when=_is_too_deep)),
        (True, Defect("dense-narrow-bias", dense,
            "esp-tflite-micro reads the int32 bias of an int16 FULLY_CONNECTED as int64",
            common.WIDE_BIAS, types=("int16, int8, int32 -> int16",))),
        (True, int8("conv-grouped", conv,
            "esp-tflite-micro aborts on a grouped convolution, or miscomputes it without "
            "assertions", common.SPLIT_GROUPS, when=_is_grouped)),
        (True, unbiased("conv-no-bias", conv,
            "esp-tflite-micro aborts on an int8 CONV_2D with no bias", common.ZERO_BIAS)),
        (True, unbiased("depthwise-no-bias", depthwise,
            "esp-tflite-micro aborts on an int8 DEPTHWISE_CONV_2D with no bias", common.ZERO_BIAS)),
        (True, Defect("conv-no-bias-int16", conv,
            "esp-tflite-micro sums an int16 CONV_2D with no bias in 32 bits, and so rounds "
            "differently", common.ZERO_BIAS, types=("int16, int8 -> int16",),
            when=common.sums_wide, doubt=common.ONE_STEP)),
        (True, common.DECLARED_ACCUMULATOR),

        (s3_conv, int8("conv-uneven", conv, uneven, _PAD_FIRST, when=where(_is_uneven_and_padded))),
        (s3_conv, int8("conv-uneven", conv, uneven, _PAD_FIRST, when=where(_is_otherwise_uneven),
            doubt=_EMULATED)),
        (s3_conv and version < (1, 2, 2), int8("conv-pointwise-channels", conv,
            "this ESP-NN misaligns its scratch on the S3 for this 1x1 convolution, and "
            "miscomputes it", "Make the input's channels a multiple of 8" + _NEWER,
            when=where(_misaligns_pointwise), doubt=_EMULATED)),
        (s3, int8("depthwise-one-axis-padded", depthwise,
            f"{overruns} a 3x3 depthwise layer that pads its two axes differently", _PAD_FIRST,
            when=where(_pads_one_axis), doubt=OVERRUN)),
        (s3, int8("depthwise-batch", depthwise,
            "ESP-NN on the S3 can miscompute a batch whose samples are not a multiple of 16 bytes",
            "Convert with a batch size of 1", when=where(_has_unaligned_samples), doubt=_EMULATED)),
        (s3 and version < (1, 2), int8("depthwise-multiplier", depthwise,
            f"{overruns} a depthwise layer whose multiplier is a multiple of 4",
            "Use an ordinary convolution" + _NEWER, when=where(_outgrows_widened_copies),
            doubt=OVERRUN)),
        (s3 and rewritten, int8("depthwise-large-unpadded", depthwise,
            f"{overruns} a large 3x3 depthwise layer with no padding above, by tens of kB",
            f"Split its input into tiles of rows under {common.MOST_PADDED_BYTES:,} bytes",
            when=where(_is_large_and_unpadded), doubt=OVERRUN)),
        (s3 and rewritten, int8("depthwise-large-padded", depthwise,
            "ESP-NN on the S3 pads a large depthwise layer that is not 3x3 with the wrong value, "
            "which corrupts its first and last rows", _PAD_FIRST, when=where(_fills_padded_rows),
            doubt=_EMULATED)),
        (s3, int8("dense-rows", dense,
            "ESP-NN on the S3 miscomputes a FULLY_CONNECTED of several rows whose depth is not a "
            "multiple of 8", "Make the depth a multiple of 8", when=_has_unaligned_rows)),
        (s3, int8("average-pool-oblong", Op.AVERAGE_POOL_2D,
            "ESP-NN on the S3 miscomputes an average pool whose output is not square, and writes "
            "past one that is taller than wide",
            "Pool to a square or to one row, or use a channel count that 4 does not divide",
            when=_pools_to_oblong, doubt=_EMULATED)),
        (s3, int8("mul-remainder", Op.MUL,
            "ESP-NN on the S3 rounds differently in the elements that MUL's vector loop leaves: "
            "the last few, or all if a constant is not aligned to 16 bytes",
            "Make the number of elements a multiple of 8, or allow one step in a self-test",
            when=_has_scalar_elements, doubt=f"it moves rare values by one step, and {_EMULATED}")),
        *((s3 and rewritten, int8("stack", operator,
            f"ESP-NN on the S3 takes {cost} bytes of stack for each channel of this layer, which "
            f"may overflow the main task's default {_MAIN_STACK_BYTES:,}",
            "Invoke from a task with a larger stack, or raise CONFIG_ESP_MAIN_TASK_STACK_SIZE",
            when=when, doubt="it depends on the stack of the task that invokes"))
          for operator, when, cost in ((dense, _dense_fills_stack, WORD),
                                       (depthwise, where(_depthwise_fills_stack), 3 * WORD))),

        (p4, int8("conv-uneven", conv,
            "ESP-NN on the P4 gets the last row wrong where SAME pads below and not above",
            _PAD_FIRST, when=where(_lacks_bottom_row), doubt=_SCALAR)),
        (p4, int8("conv-small-window", conv,
            "ESP-NN on the P4 writes past the scratch of a padded convolution with fewer than 16 "
            "inputs under its filter", _PAD_FIRST, when=where(_is_tiled),
            doubt=f"{OVERRUN}, and {_SCALAR}")),
    ]
    # fmt: on
    return (defect for holds, defect in rows if holds)
