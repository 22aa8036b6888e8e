"""The names by which a profile refers to formulas and conditions. None may be removed."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from microtwin.devices import defects
from microtwin.devices.cmsis_nn import allocations as cmsis
from microtwin.devices.cmsis_nn.defects import identity_of_matrix
from microtwin.devices.cmsis_nn.paths import transposed_runs_as_convolution
from microtwin.devices.reference import formulas, signal
from microtwin.devices.rules import Formula, requested
from microtwin.interpreter import Node

T = TypeVar("T")
Vocabulary = Mapping[str, tuple[T, str]]
"""{name: (the function, the operators that it is written for, or none for any)}"""

_CONVOLUTIONS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV"


def _uneven_upsampling(node: Node) -> bool:
    rows, columns = node.params.window.rows, node.params.window.columns
    square = rows.taps == columns.taps >= rows.stride == columns.stride
    exact = all(axis.input == axis.output * axis.stride for axis in (rows, columns))
    crops = rows.before > 0 and rows.stride > 1 and not transposed_runs_as_convolution(node)
    return crops or not (square and exact)


FORMULAS: Vocabulary[Formula] = {
    "reference": (requested, ""),
    "output_shape": (formulas.output_shape, ""),
    "input_pointers": (formulas.input_pointers, ""),
    "open_output_shape": (formulas.open_output_shape, "RESHAPE"),
    "channel_rescales": (formulas.channel_rescales, _CONVOLUTIONS),
    "scale_rescales": (formulas.scale_rescales, "FULLY_CONNECTED"),
    "softmax_tables": (formulas.softmax_tables, "SOFTMAX"),
    "transposed_operands": (formulas.transposed_operands, "BATCH_MATMUL"),
    "variable_storage": (formulas.variable_storage, "ASSIGN_VARIABLE"),
    "decoders": (formulas.decoders, "TFLM_DECODE"),
    "fft_state": (signal.fft_state, "SignalRfft SignalIrfft"),
    "filter_bank_sums": (signal.filter_bank_sums, "SignalFilterBank"),
    "noise_estimate": (signal.noise_estimate, "SignalFilterBankSpectralSubtraction"),
    "stacker_ring": (signal.stacker_ring, "SignalStacker"),
    "delay_rings": (signal.delay_rings, "SignalDelay"),
    "framer_rings": (signal.framer_rings, "SignalFramer"),
    "overlap_frames": (signal.overlap_frames, "SignalOverlapAdd"),
    "cmsis_conv": (cmsis.conv_columns, "CONV_2D"),
    "cmsis_depthwise": (cmsis.depthwise_column, "DEPTHWISE_CONV_2D"),
    "cmsis_pool_sums": (cmsis.pool_sums, "AVERAGE_POOL_2D"),
    "cmsis_pointwise_rescales": (cmsis.pointwise_rescales, "FULLY_CONNECTED"),
    "cmsis_transpose_conv": (cmsis.transposed_rows, "TRANSPOSE_CONV"),
    "cmsis_lstm_sums": (cmsis.lstm_sums, "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    "cmsis_lstm_gates": (cmsis.lstm_gates, "UNIDIRECTIONAL_SEQUENCE_LSTM"),
}

CONDITIONS: Vocabulary[defects.Condition] = {
    "always": (defects.always, ""),
    "rank_above_4": (defects.rank_above_4, ""),
    "fused_activation": (defects.fused_activation, ""),
    "zero_point": (defects.zero_point, ""),
    "per_channel": (defects.per_channel, f"{_CONVOLUTIONS} FULLY_CONNECTED"),
    "grouped": (defects.grouped, "CONV_2D"),
    "uneven_upsampling": (_uneven_upsampling, "TRANSPOSE_CONV"),
    "identity_of_matrix": (identity_of_matrix, "TRANSPOSE"),
    "runs_as_convolution": (cmsis.pointwise_rescales, "FULLY_CONNECTED"),
}


def written_for(vocabulary: Vocabulary[T], operators: Collection[str]) -> dict[str, T]:
    """The entries that hold for all of these operators."""
    return {
        name: function
        for name, (function, known) in vocabulary.items()
        if not known or set(operators) <= set(known.split())
    }
