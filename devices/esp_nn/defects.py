"""Where esp-tflite-micro's kernels go wrong on every chip."""

from collections.abc import Iterator

from microtwin.devices.defects import (
    DECLARED_ACCUMULATOR,
    ONE_STEP,
    OVERRUN,
    PER_TENSOR_DENSE,
    SPLIT_GROUPS,
    WIDE_BIAS,
    ZERO_BIAS,
    Defect,
    grouped,
    per_channel,
    sums_wide,
)
from microtwin.devices.esp_nn.allocations import softmax_row
from microtwin.devices.esp_nn.paths import Variant, Version
from microtwin.devices.rules import WORD, is_undilated
from microtwin.interpreter import Node
from microtwin.schema import Op
from microtwin.static_alloc import align

INT8_LAYER = ("int8, int8, any? -> int8",)

_SOFTMAX = ("int8 -> int8",)
_TWO_AXES = "Reshape to [rows, last axis] before this layer, and back after it"
LONGEST_DENSE_ROW = 2**16 - 1


def _has_short_second_axis(node: Node) -> bool:
    shape = node.input(0).shape
    return len(shape) > 2 and WORD * shape[-1] > align(sum(softmax_row(node)))


def _has_no_second_axis(node: Node) -> bool:
    return len(node.input(0).shape) < 2


def _is_too_deep(node: Node) -> bool:
    return node.input(1).shape[-1] > LONGEST_DENSE_ROW


def _is_grouped(node: Node) -> bool:
    return grouped(node) and is_undilated(node)


def common_defects(variant: Variant, wrappers: Version) -> Iterator[Defect]:
    """`wrappers` is the version of esp-tflite-micro."""
    if variant != "ansi":
        yield Defect(
            "softmax-axis",
            Op.SOFTMAX,
            "ESP-NN sizes SOFTMAX's scratch by the second axis but fills it by the last, "
            "and writes past it",
            _TWO_AXES,
            types=_SOFTMAX,
            when=_has_short_second_axis,
            doubt=OVERRUN,
        )
        yield Defect(
            "softmax-axis",
            Op.SOFTMAX,
            "ESP-NN sizes SOFTMAX's scratch by a second axis that this input lacks, "
            "and may write past it",
            _TWO_AXES,
            types=_SOFTMAX,
            when=_has_no_second_axis,
            doubt=OVERRUN,
            hides_scratch=True,
        )
    if (1, 3, 2) <= wrappers < (1, 3, 4):
        yield Defect(
            "dense-per-channel",
            Op.FULLY_CONNECTED,
            "this esp-tflite-micro loads a per-channel FULLY_CONNECTED and miscomputes it",
            f"{PER_TENSOR_DENSE}, or update esp-tflite-micro to 1.3.4",
            types=INT8_LAYER,
            when=per_channel,
        )
    if wrappers >= (1, 3, 4):
        yield Defect(
            "dense-per-channel-int16",
            Op.FULLY_CONNECTED,
            "esp-tflite-micro loads a per-channel int16 FULLY_CONNECTED and miscomputes it",
            PER_TENSOR_DENSE,
            types=("int16, int8, any? -> int16",),
            when=per_channel,
        )
    yield Defect(
        "dense-depth",
        Op.FULLY_CONNECTED,
        f"ESP-NN miscomputes a FULLY_CONNECTED with more than {LONGEST_DENSE_ROW:,} inputs",
        "Pool before this layer, or make it a convolution over its whole input",
        types=INT8_LAYER,
        when=_is_too_deep,
    )
    yield Defect(
        "dense-narrow-bias",
        Op.FULLY_CONNECTED,
        "esp-tflite-micro reads the int32 bias of an int16 FULLY_CONNECTED as int64",
        WIDE_BIAS,
        types=("int16, int8, int32 -> int16",),
    )
    yield Defect(
        "conv-grouped",
        Op.CONV_2D,
        "esp-tflite-micro aborts on a grouped convolution, or miscomputes it without assertions",
        SPLIT_GROUPS,
        types=INT8_LAYER,
        when=_is_grouped,
    )
    for name, operator in (("conv", Op.CONV_2D), ("depthwise", Op.DEPTHWISE_CONV_2D)):
        yield Defect(
            f"{name}-no-bias",
            operator,
            f"esp-tflite-micro aborts on an int8 {operator.name} with no bias",
            ZERO_BIAS,
            types=("int8, int8 -> int8",),
        )
    yield Defect(
        "conv-no-bias-int16",
        Op.CONV_2D,
        "esp-tflite-micro sums an int16 CONV_2D with no bias in 32 bits, and so rounds otherwise",
        ZERO_BIAS,
        types=("int16, int8 -> int16",),
        when=sums_wide,
        doubt=ONE_STEP,
    )
    yield DECLARED_ACCUMULATOR
