"""The names by which a profile refers to formulas and conditions. None may be removed."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from microtwin.devices import defects
from microtwin.devices.cmsis_nn import kernels as cmsis
from microtwin.devices.cmsis_nn.defects import identity_of_matrix
from microtwin.devices.cmsis_nn.kernels import transposed_runs_as_convolution
from microtwin.devices.reference import allocations as reference
from microtwin.devices.rules import Formula, Operators, operator_names, requested
from microtwin.interpreter import Node
from microtwin.schema import Op

T = TypeVar("T")
Vocabulary = Mapping[str, tuple[T, Operators]]
"""{name: (the function, the operators that it is written for, or none for any)}"""

_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV)


def _uneven_upsampling(node: Node) -> bool:
    rows, columns = node.window.rows, node.window.columns
    square = rows.kernel_size == columns.kernel_size >= rows.stride == columns.stride
    exact = all(axis.input == axis.output * axis.stride for axis in (rows, columns))
    crops = rows.pad_before > 0 and rows.stride > 1 and not transposed_runs_as_convolution(node)
    return crops or not (square and exact)


FORMULAS: Vocabulary[Formula] = {
    "reference": (requested, ()),
    "output_shape": (reference.output_shape, ()),
    "input_pointers": (reference.input_pointers, ()),
    "open_output_shape": (reference.open_output_shape, Op.RESHAPE),
    "channel_rescales": (reference.channel_rescales, _CONVOLUTIONS),
    "scale_rescales": (reference.scale_rescales, Op.FULLY_CONNECTED),
    "softmax_tables": (reference.softmax_tables, Op.SOFTMAX),
    "transposed_operands": (reference.transposed_operands, Op.BATCH_MATMUL),
    "variable_storage": (reference.variable_storage, Op.ASSIGN_VARIABLE),
    "decoders": (reference.decoders, "TFLM_DECODE"),
    "fft_state": (reference.fft_state, ("SignalRfft", "SignalIrfft")),
    "filter_bank_sums": (reference.filter_bank_sums, "SignalFilterBank"),
    "noise_estimate": (reference.noise_estimate, "SignalFilterBankSpectralSubtraction"),
    "stacker_ring": (reference.stacker_ring, "SignalStacker"),
    "delay_rings": (reference.delay_rings, "SignalDelay"),
    "framer_rings": (reference.framer_rings, "SignalFramer"),
    "overlap_frames": (reference.overlap_frames, "SignalOverlapAdd"),
    "cmsis_conv": (cmsis.conv_columns, Op.CONV_2D),
    "cmsis_depthwise": (cmsis.depthwise_column, Op.DEPTHWISE_CONV_2D),
    "cmsis_pool_sums": (cmsis.pool_sums, Op.AVERAGE_POOL_2D),
    "cmsis_pointwise_rescales": (cmsis.pointwise_rescales, Op.FULLY_CONNECTED),
    "cmsis_transpose_conv": (cmsis.transposed_rows, Op.TRANSPOSE_CONV),
    "cmsis_lstm_sums": (cmsis.lstm_sums, Op.UNIDIRECTIONAL_SEQUENCE_LSTM),
    "cmsis_lstm_gates": (cmsis.lstm_gates, Op.UNIDIRECTIONAL_SEQUENCE_LSTM),
}

CONDITIONS: Vocabulary[defects.Condition] = {
    "always": (defects.always, ()),
    "rank_above_4": (defects.rank_above_4, ()),
    "fused_activation": (defects.fused_activation, ()),
    "zero_point": (defects.zero_point, ()),
    "per_channel": (defects.per_channel, (*_CONVOLUTIONS, Op.FULLY_CONNECTED)),
    "grouped": (defects.grouped, Op.CONV_2D),
    "uneven_upsampling": (_uneven_upsampling, Op.TRANSPOSE_CONV),
    "identity_of_matrix": (identity_of_matrix, Op.TRANSPOSE),
    "runs_as_convolution": (cmsis.pointwise_rescales, Op.FULLY_CONNECTED),
}


def written_for(vocabulary: Vocabulary[T], operators: Collection[str]) -> dict[str, T]:
    """Return the entries that hold for all of these operators."""
    return {
        name: function
        for name, (function, known) in vocabulary.items()
        if known == () or set(operators) <= set(operator_names(known))
    }
