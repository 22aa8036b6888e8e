"""Where CMSIS-NN refuses or miscomputes what the reference kernels get right."""

from math import prod

from microtwin.devices import defects as common
from microtwin.devices.cmsis_nn import kernels
from microtwin.devices.cmsis_nn.kernels import ConvPath, DepthwisePath, RowEdges
from microtwin.devices.defects import Defect
from microtwin.devices.reference.history import clamps
from microtwin.interpreter import Axis, Node, Verdict, has_zero_point
from microtwin.schema import Op

OR_REFERENCE = ", or build this operator with its reference kernel"
MERGE_AXES = "Merge axes so that the rank is at most 4" + OR_REFERENCE


def identity_of_matrix(node: Node) -> bool:
    order = node.known(1)
    return order is not None and order.tolist() == [0, 1] and min(node.input(0).shape) > 1


def _has_outer_axes(node: Node) -> bool:
    return prod(node.output.shape[:-4]) > 1


def _drops_weight_zero_point(node: Node) -> bool:
    return has_zero_point(node.input(1)) and kernels.dense_runs_as_convolution(node)


def _has_computed_weights(node: Node) -> bool:
    return not all(tensor.is_constant for tensor in filter(None, node.operands[1:16]))


def _has_shifted_state(node: Node) -> bool:
    return has_zero_point(node.inputs[-1])


def _reach(axis: Axis) -> int:
    """Return the extent of a TRANSPOSE_CONV's sums. Its window's `output` is its input."""
    return (axis.output - 1) * axis.stride + max(axis.kernel_size, axis.stride)


def _writes_extra_rows(rows: Axis) -> bool:
    return rows.output * rows.stride > rows.pad_before + rows.input


def _misplaces_transposed_rows(node: Node) -> bool:
    """The kernel writes a stride of rows for each input row that starts below the top padding."""
    rows, columns = node.window.rows, node.window.columns
    in_step = rows.pad_before % rows.stride == 0 and rows.pad_before <= rows.output * rows.stride
    shifts_samples = _writes_extra_rows(rows) and node.output.shape[0] > 1
    covered = all(_reach(axis) >= axis.pad_before + axis.input for axis in (rows, columns))
    sound = in_step and covered and not shifts_samples
    return not (sound or kernels.transposed_runs_as_convolution(node))


def _overruns_transposed(node: Node) -> bool:
    """Its scratch is sized by the vertical stride where the horizontal one is needed."""
    rows, columns = node.window.rows, node.window.columns
    too_short = columns.stride > max(columns.kernel_size, rows.stride)
    overruns = too_short or _writes_extra_rows(rows)
    return overruns and not kernels.transposed_runs_as_convolution(node)


# fmt: off
DEFECTS = (
    Defect("lstm-no-state", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
           "CMSIS-NN's quantised LSTM keeps no state: each Invoke starts from zero",
           "Pass the whole sequence in one Invoke" + OR_REFERENCE,
           types=("any?... -> int8|int16",),
           doubt="it matters only if the firmware carries the state from one Invoke to the next"),
    Defect("lstm-computed-weights", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
           "CMSIS-NN's wrapper needs an LSTM's weights and biases to be constants",
           "Store them in the model" + OR_REFERENCE, Verdict.TFLM_REFUSES,
           when=_has_computed_weights),
    Defect("weight-zero-point", Op.FULLY_CONNECTED,
           "CMSIS-NN runs this dense layer as a convolution, and ignores its weights' zero point",
           "Quantise the weights symmetrically", types=("int8, int8, any? -> int8",),
           when=_drops_weight_zero_point),
    Defect("transpose-rank", Op.TRANSPOSE,
           "CMSIS-NN leaves the output of an int8 TRANSPOSE above rank 4 unwritten, and Invoke "
           "still succeeds", MERGE_AXES, types=("int8, any -> int8",), when=common.rank_above_4),
    Defect("transpose-identity", Op.TRANSPOSE,
           "CMSIS-NN transposes an int8 matrix even if the permutation is [0, 1]",
           "Remove this operator, which does nothing", types=("int8, any -> int8",),
           when=identity_of_matrix),
    Defect("pad-rank", (Op.PAD, Op.PADV2),
           "CMSIS-NN pads only the last four axes of an int8 tensor, and leaves the rest "
           "unwritten", MERGE_AXES, types=("any?... -> int8",), when=_has_outer_axes),
    Defect("minmax-rank", (Op.MAXIMUM, Op.MINIMUM),
           "CMSIS-NN's wrapper of MAXIMUM and MINIMUM aborts above rank 4, whatever the type",
           MERGE_AXES, when=common.rank_above_4),
    Defect("matmul-rank", Op.BATCH_MATMUL,
           "CMSIS-NN's BATCH_MATMUL takes at most rank 4", "Merge the batch axes with a reshape",
           Verdict.TFLM_REFUSES, when=common.rank_above_4),
    Defect("dense-per-channel-int16", Op.FULLY_CONNECTED,
           "CMSIS-NN has per-channel FULLY_CONNECTED only for int8 activations and weights",
           common.PER_TENSOR_DENSE, Verdict.TFLM_REFUSES,
           types=("int16, any?... -> int16", "int8, int4, any? -> int8"), when=common.per_channel),
    Defect("dense-narrow-bias", Op.FULLY_CONNECTED,
           "CMSIS-NN reads the int32 bias of an int16 FULLY_CONNECTED as int64", common.WIDE_BIAS,
           types=("int16, int8, int32 -> int16",)),
    Defect("dense-zero-point", Op.FULLY_CONNECTED,
           "CMSIS-NN needs zero points of 0 for int16", "Quantise int16 tensors symmetrically",
           Verdict.TFLM_REFUSES, types=("int16, any?... -> int16",), when=common.zero_point),
    Defect("conv-grouped", Op.CONV_2D,
           "CMSIS-NN has grouped convolution only for int8 with a bias, and otherwise miscomputes"
           " or crashes", common.SPLIT_GROUPS + OR_REFERENCE,
           types=("int16, any?... -> int16", "int8, int4, any? -> int8", "int8, int8 -> int8"),
           when=common.grouped),
    Defect("conv-no-bias-int16", Op.CONV_2D,
           "CMSIS-NN rounds an int16 CONV_2D with no bias differently from the reference kernel",
           common.ZERO_BIAS, types=("int16, int8 -> int16",), when=common.sums_wide,
           doubt=common.ONE_STEP),
    common.DECLARED_ACCUMULATOR,
    Defect("conv-int4", (Op.CONV_2D, Op.DEPTHWISE_CONV_2D),
           "CMSIS-NN's int4 convolutions miscompute or crash for some shapes, such as several "
           "batches", "Run a golden self-test on the device, or use int8 weights",
           types=("int8, int4, any? -> int8",), doubt="not every shape goes wrong"),
    Defect("transposed-no-bias", Op.TRANSPOSE_CONV,
           "under CMSIS-NN, an int16 TRANSPOSE_CONV with no bias makes AllocateTensors fail",
           common.ZERO_BIAS + OR_REFERENCE, Verdict.TFLM_REFUSES,
           types=("any, any, int16 -> int16",)),
    Defect("transposed-shape", Op.TRANSPOSE_CONV,
           "CMSIS-NN's int8 TRANSPOSE_CONV misplaces the rows of this shape; square filters at "
           "most one larger than the stride, with SAME padding, are sound",
           "Use VALID padding and crop the result" + OR_REFERENCE, types=("any?... -> int8",),
           when=_misplaces_transposed_rows),
    Defect("transposed-overrun", Op.TRANSPOSE_CONV,
           "CMSIS-NN's int8 TRANSPOSE_CONV writes past its output or its scratch for this shape",
           "Make the filter at least as large as its stride, and the output a multiple of it"
           + OR_REFERENCE, types=("any?... -> int8",), when=_overruns_transposed,
           doubt="it corrupts the result only if the plan puts a live buffer behind them"),
    Defect("transposed-activation", Op.TRANSPOSE_CONV,
           "CMSIS-NN's wrapper ignores the fused activation of a quantised TRANSPOSE_CONV",
           "Make the activation a layer of its own", types=("any?... -> int8|int16",), when=clamps),
    Defect("svdf-wraps", Op.SVDF,
           "CMSIS-NN wraps an int8 SVDF state where it should saturate", "Keep the state in int16",
           types=("int8, int8, int8, any?, int8 -> int8",),
           doubt="only inputs that saturate the state are affected"),
    Defect("svdf-zero-point", Op.SVDF,
           "CMSIS-NN ignores the zero point of an SVDF's state", "Quantise the state symmetrically",
           types=("int8, int8, any?... -> int8",), when=_has_shifted_state,
           doubt="a zero point that is small beside the state's range moves few values"),
)
# fmt: on


def _misplaces_row_end(node: Node) -> bool:
    is_row = node.input(0).shape[1] == node.input(1).shape[1] == node.options.dilation_w_factor == 1
    edges, path = RowEdges.of(node), kernels.conv_path(node, "helium")
    if path == ConvPath.GENERAL and is_row and not common.grouped(node):
        # It gives up on leftover input before it finds that the row is too short for it.
        return edges.padding < -1 and edges.stride * node.input(0).shape[3] % 4 == 0
    if path != ConvPath.ONE_ROW:
        return False
    uneven_steps = edges.odd == 1 or (edges.right - 1) % edges.stride != 0
    return edges.padding < 0 or (edges.stride > 1 and edges.right > 1 and uneven_steps)


def _has_several_passes(node: Node) -> bool:
    optimised = kernels.depthwise_path(node, "helium") == DepthwisePath.OPTIMISED
    return optimised and node.output.shape[3] > kernels.HELIUM_CHANNEL_BLOCK


# fmt: off
HELIUM_DEFECTS = (
    Defect("conv-strided-row", Op.CONV_2D,
           "CMSIS-NN on Helium gets the end of this strided one-row convolution wrong, or leaves "
           "its output unwritten, and Invoke still succeeds",
           "Pad or crop the row so that a VALID convolution uses all of it",
           types=("int8, int8, any? -> int8",), when=_misplaces_row_end),
    Defect("depthwise-one-channel-row", Op.DEPTHWISE_CONV_2D,
           "CMSIS-NN on Helium asks for too little scratch for a one-row depthwise layer on one "
           "channel, and writes past it",
           "Use an ordinary convolution, which is the same on one channel",
           when=kernels.sizes_row_with_unset_stride, doubt=common.OVERRUN, hides_scratch=True),
    Defect("depthwise-no-bias", Op.DEPTHWISE_CONV_2D,
           "CMSIS-NN on Helium reads the absent bias of channels past "
           f"{kernels.HELIUM_CHANNEL_BLOCK} from just above address 0", common.ZERO_BIAS,
           types=("int8, int8 -> int8",), when=_has_several_passes,
           doubt="it depends on what the chip has at that address"),
)
# fmt: on
