"""What CMSIS-NN did on earlier days, as the TFLM of each day pinned it and called it.

Every date is that of a change to TFLM, which took up each fix of CMSIS-NN some time later.
"""

from datetime import date
from functools import partial
from math import prod

from microtwin.devices.cmsis_nn import kernels
from microtwin.devices.cmsis_nn.defects import MERGE_AXES, OR_REFERENCE
from microtwin.devices.cmsis_nn.kernels import ConvPath, DepthwisePath, Variant
from microtwin.devices.defects import SPLIT_GROUPS, WIDE_BIAS, Defect, grouped
from microtwin.devices.reference.history import until
from microtwin.devices.rules import WORD, Changes, is_undilated
from microtwin.interpreter import WITHOUT_ASSERTIONS, Node, has_zero_point
from microtwin.schema import Op, Padding

WRAPPED_SINCE: dict[Op, date] = {
    **dict.fromkeys((Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.SVDF), date.min),
    **dict.fromkeys((Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.SOFTMAX, Op.ADD, Op.MUL), date.min),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: date(2023, 3, 2),
    Op.TRANSPOSE_CONV: date(2023, 11, 7),
    Op.BATCH_MATMUL: date(2024, 9, 9),
    **dict.fromkeys((Op.MAXIMUM, Op.MINIMUM), date(2025, 2, 5)),
    **dict.fromkeys((Op.PAD, Op.PADV2, Op.TRANSPOSE), date(2025, 3, 20)),
}
"""The operators that run in CMSIS-NN, with the day on which TFLM gained each wrapper."""

INTRODUCED = {
    "conv-int4": date(2023, 11, 14),
    "conv-strided-row": date(2024, 4, 23),
    "dense-per-channel-int16": date(2024, 9, 27),
    "depthwise-one-channel-row": date(2024, 11, 12),
    "transposed-overrun": date(2024, 11, 12),
    "transposed-shape": date(2024, 11, 12),
    "lstm-computed-weights": date(2025, 10, 17),
    "minmax-rank": date(2026, 5, 27),
}
"""The day from which each of today's defects holds. The others came with their wrappers."""

LIFTED_SINCE = {"depthwise-no-bias": date.min, "missing-int16-depthwise": date(2022, 5, 11)}
"""The defects of the reference kernels that CMSIS-NN does not share."""


def _has_batches(node: Node) -> bool:
    return node.input(0).shape[0] > 1


def _is_not_rank_4(node: Node) -> bool:
    return len(node.output.shape) != 4


def _loses_shape(node: Node) -> bool:
    """Return whether MAXIMUM's wrapper, which knew ranks 2 to 4, took an operand for a scalar."""
    return any(t.size > 1 and not 2 <= len(t.shape) <= 4 for t in (*node.inputs, node.output))


def _is_grouped_pointwise(node: Node) -> bool:
    return grouped(node) and node.input(1).shape[1:3] == (1, 1) and is_undilated(node)


def _has_unusual_rank(node: Node) -> bool:
    return not 2 <= len(node.output.shape) <= 4


def _has_shifted_weights(node: Node) -> bool:
    return has_zero_point(node.input(1))


def _has_unfitting_input(node: Node) -> bool:
    """Return whether a convolution of this TRANSPOSE_CONV's output would give another size."""
    options = node.options
    same, strides = options.padding == Padding.SAME, (options.stride_h, options.stride_w)
    axes = zip(node.output.shape[1:3], node.input(1).shape[1:3], strides, strict=True)
    expected = tuple((size - (1 if same else taps)) // stride + 1 for size, taps, stride in axes)
    return expected != node.input(2).shape[1:3]


def _has_batch_major_sequences(node: Node) -> bool:
    return not node.options.time_major and min(node.input(0).shape[:2]) > 1


_INT8, _QUANTIZED = ("any?... -> int8",), ("any?... -> int8|int16",)
_ONE_SAMPLE = "Convert the model with a batch size of 1"
# fmt: off
LIMITS = (
    until("2023-06-14", Defect("svdf-state", Op.SVDF,
        "with CMSIS-NN overwrites an SVDF's int8 state", "Keep the state in int16",
        types=("int8, int8, int8, any?, int8 -> int8",), doubt="not every shape goes wrong")),
    until("2023-08-24", Defect("conv-narrow-bias", Op.CONV_2D,
        "with CMSIS-NN reads the int32 bias of an int16 CONV_2D as int64", WIDE_BIAS,
        types=("int16, int8, int32 -> int16",))),
    until("2023-10-09", Defect("weight-zero-point", Op.FULLY_CONNECTED,
        "with CMSIS-NN ignores the zero point of a dense layer's weights",
        "Quantise the weights symmetrically", types=_INT8, when=_has_shifted_weights)),
    until("2024-02-09", Defect("conv-grouped", Op.CONV_2D,
        "with CMSIS-NN miscomputes a grouped convolution", SPLIT_GROUPS + OR_REFERENCE,
        types=("int8, int8, int32 -> int8",), when=grouped)),
    until("2024-03-18", Defect("lstm-early", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
        "runs a quantised LSTM in an early kernel of CMSIS-NN, whose numbers differ",
        "Update TFLM" + OR_REFERENCE, types=_QUANTIZED,
        doubt="this kernel was not measured")),
    until("2024-09-27", Defect("dense-rank", Op.FULLY_CONNECTED,
        "with CMSIS-NN asserts that an int8 dense layer's output has rank 2 to 4", MERGE_AXES,
        types=_INT8, when=_has_unusual_rank, doubt=WITHOUT_ASSERTIONS)),
    until("2024-11-12", Defect("transposed-shape", Op.TRANSPOSE_CONV,
        "with CMSIS-NN miscomputes an int8 TRANSPOSE_CONV whose output does not fit its input",
        "Use VALID padding and crop the result" + OR_REFERENCE, types=_INT8,
        when=_has_unfitting_input)),
    until("2026-05-21", Defect("conv-grouped", Op.CONV_2D,
        "with CMSIS-NN gives a grouped 1x1 convolution no scratch, and leaves its output unwritten",
        SPLIT_GROUPS + OR_REFERENCE, types=_INT8, when=_is_grouped_pointwise), since="2024-02-09"),
    until("2026-05-27", Defect("depthwise-batch", Op.DEPTHWISE_CONV_2D,
        "with CMSIS-NN asserts that an int8 depthwise layer has a batch of 1", _ONE_SAMPLE,
        types=_INT8, when=_has_batches, doubt=WITHOUT_ASSERTIONS)),
    until("2026-05-27", Defect("pad-rank", (Op.PAD, Op.PADV2),
        "with CMSIS-NN miscomputes an int8 PAD whose rank is not 4, such as a causal Conv1D's",
        "Reshape to rank 4 around this layer" + OR_REFERENCE, types=_INT8, when=_is_not_rank_4)),
    until("2026-05-27", Defect("minmax-rank", (Op.MAXIMUM, Op.MINIMUM),
        "with CMSIS-NN takes an int8 operand of rank 1, or above 4, for a single value",
        "Reshape to rank 4 around this layer" + OR_REFERENCE, types=_INT8, when=_loses_shape)),
    until("2026-06-01", Defect("pool-batch", (Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D),
        "with CMSIS-NN pools only the first sample of a batch", _ONE_SAMPLE + OR_REFERENCE,
        types=_QUANTIZED, when=_has_batches)),
    until("2026-06-24", Defect("lstm-batch", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
        "with CMSIS-NN miscomputes a quantised LSTM on several batch-major sequences",
        _ONE_SAMPLE + OR_REFERENCE, types=_QUANTIZED, when=_has_batch_major_sequences)),
)
# fmt: on


def _pointwise_rescales(weight_types: tuple[str, ...], node: Node) -> list[int]:
    """Return the multipliers and shifts of a dense layer that runs as a 1x1 convolution."""
    convolves = node.input(1).type in weight_types and kernels.dense_runs_as_convolution(node)
    return [WORD * node.output.shape[-1]] * 2 * convolves


def _unpacked_weights(node: Node) -> list[int]:
    return [node.input(1).size] if node.input(1).type == "int4" else []


def _conv_columns(paths: tuple[ConvPath, ...], node: Node) -> list[int]:
    """Return two columns of im2col, before their length was rounded up to a multiple of 4."""
    gathers = kernels.conv_path(node, "dsp") in paths
    return [kernels.column_pair(kernels.window_size(node))] if gathers else []


def _short_int16_columns(node: Node) -> list[int]:
    fast = kernels.window_size(node) < 512 and is_undilated(node)
    return [kernels.column_pair(kernels.window_size(node))] if fast else []


def _depthwise_column(at_3x3: bool, node: Node) -> list[int]:
    """Return one window, widened to int16. Weights of int4 took the path of int8's."""
    fast = kernels.depthwise_path(node, "dsp") != DepthwisePath.GENERAL
    return [2 * node.input(1).size] * (fast and (at_3x3 or node.input(1).shape[1:3] != (3, 3)))


def _transposed_buffers(node: Node) -> list[int]:
    products = prod(node.input(2).shape[1:3]) * prod(node.input(1).shape[:3])
    return [WORD * products, WORD * prod(node.output.shape[1:])]


def former_rules(variant: Variant) -> dict[date, Changes]:
    """Return what the kernels allocated before each day. Helium's history is not known."""
    dsp, general = variant == "dsp", (ConvPath.GENERAL,)

    def conv(*paths: ConvPath) -> Changes:
        scratch = _unpacked_weights, partial(_conv_columns, paths)
        return {Op.CONV_2D: {"int8": {"scratch": scratch}}}

    def depthwise(at_3x3: bool) -> Changes:
        column = (partial(_depthwise_column, at_3x3),) * dsp
        return {Op.DEPTHWISE_CONV_2D: {"scratch": (_unpacked_weights, *column)}}

    return {
        date(2024, 11, 12): {Op.TRANSPOSE_CONV: {"int8": {"scratch": (_transposed_buffers,)}}},
        date(2024, 9, 27): {
            Op.FULLY_CONNECTED: {
                "init": (64,),
                "prepare": (),
                "scratch": (),
                # Invoke fills these in, so they may lie on any of Prepare's temporary tensors.
                "int8": {"prepare": (partial(_pointwise_rescales, ("int8",)),), "overrun": 1 << 16},
            }
        },
        date(2024, 4, 23): {Op.CONV_2D: {"int16": {"scratch": (_short_int16_columns,) * dsp}}},
        date(2023, 11, 14): {
            Op.FULLY_CONNECTED: {
                "scratch": (_unpacked_weights,),
                "int8": {"prepare": (partial(_pointwise_rescales, ("int8", "int4")),)},
            }
        },
        date(2023, 9, 19): {
            Op.FULLY_CONNECTED: {"init": (60,)},
            Op.SVDF: {"init": (36,)},
            **conv(*general),
            **depthwise(at_3x3=False),
        },
        date(2023, 3, 2): {**conv(*general, ConvPath.STRIDED_POINTWISE), **depthwise(at_3x3=True)},
    }
