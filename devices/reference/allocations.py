"""What each reference kernel of TFLM 90b983c2 takes from the arena, with one-byte enums.

A rule that names no scratch has the requests of `static_alloc.reference_scratch`.
"""

from microtwin.devices.reference import formulas, signal
from microtwin.devices.rules import Changes

RULES: Changes = {
    # Weighted sums and reductions.
    "CONV_2D, DEPTHWISE_CONV_2D": {
        "options": 28,
        "init": (56,),
        "prepare": (formulas.channel_rescales,),
        "views": (0, 1, "outputs", "inputs", "outputs"),
    },
    "TRANSPOSE_CONV": {
        "options": 16,
        "init": (72,),
        "prepare": (formulas.channel_rescales,),
        "views": (1, 2, "outputs", 1, 2, 3, "outputs"),
    },
    "TRANSPOSE_CONV: float32": {"views": (1, 2, "outputs")},
    "FULLY_CONNECTED": {
        "options": 5,
        "init": (48,),
        "prepare": (formulas.scale_rescales,),
        "overrun": 12,
    },
    "BATCH_MATMUL": {
        "options": 3,
        "init": (16,),
        "prepare": (28, formulas.transposed_operands, formulas.output_shape),
    },
    "BATCH_MATMUL: float32": {"prepare": (formulas.transposed_operands, formulas.output_shape)},
    "SVDF": {"options": 8, "init": (36,)},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"options": 16, "init": (688,)},
    "AVERAGE_POOL_2D, MAX_POOL_2D": {"options": 40, "init": (32,)},
    "L2_POOL_2D": {"options": 40, "prepare": (formulas.output_shape,)},
    "MEAN, SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_ALL": {
        "options": 1,
        "init": (44,),
        "views": ("inputs", "inputs", "outputs"),
    },
    "MEAN, SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_ALL: int8": {
        "views": ("inputs", "inputs", "outputs", "outputs")
    },
    # Element-wise.
    "ADD": {"options": 2, "init": (60,)},
    "SUB": {"options": 2, "init": (52,)},
    "MUL": {"options": 1, "init": (36,)},
    "DIV": {"options": 1, "init": (28,)},
    "ADD_N": {"scratch": (formulas.input_pointers,)},
    "ADD_N: int8": {"prepare": (40,)},
    "SQUARED_DIFFERENCE": {"init": (112,)},
    "ABS, RSQRT, RELU, PRELU": {"init": (28,)},
    "CEIL, COS, EXP, FLOOR_DIV, FLOOR_MOD, LOG, LOGICAL_NOT, ROUND, SIN, SQRT, SQUARE": {},
    "FLOOR, LOGICAL_AND, LOGICAL_OR, MAXIMUM, MINIMUM, NEG": {"views": ()},
    "EQUAL, NOT_EQUAL, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL": {
        "init": (32,),
        "views": ("inputs",),
    },
    "SELECT_V2": {"init": (1,)},
    "CAST": {"options": 2},
    "QUANTIZE, DEQUANTIZE": {"init": (32,)},
    # Activations and normalisation.
    "RELU6": {"init": (8,), "views": (0,)},
    "LEAKY_RELU": {"options": 4, "init": (24,)},
    "ELU": {"init": (256,)},
    "HARD_SWISH": {"init": (20,)},
    "LOGISTIC": {"init": (16,)},
    "TANH": {"init": (16,), "views": (0, "inputs", "outputs")},
    "SOFTMAX": {"options": 4, "init": (56,), "prepare": (formulas.softmax_tables,)},
    "LOG_SOFTMAX": {},
    "LOG_SOFTMAX: int8": {"prepare": (28,)},
    "L2_NORMALIZATION": {"options": 1, "init": (4,)},
    "ARG_MAX, ARG_MIN": {"options": 1, "views": ()},
    "CUMSUM": {"options": 2},
    "CUMSUM: int8": {"prepare": (36,)},
    # Moving data.
    "RESHAPE": {"options": 36, "prepare": (formulas.open_output_shape,), "views": (0, "outputs")},
    "SQUEEZE": {"options": 36},
    "BROADCAST_ARGS, BROADCAST_TO, DYNAMIC_UPDATE_SLICE, EXPAND_DIMS, FILL": {},
    "REVERSE_V2, SLICE, TRANSPOSE, ZEROS_LIKE": {},
    "STRIDED_SLICE": {"options": 24, "init": (84,)},
    "CONCATENATION": {"options": 8, "init": (24,), "views": (0, "inputs", "outputs")},
    "SPLIT": {"options": 4, "views": (0,)},
    "SPLIT_V": {"options": 4, "views": (2,)},
    "PACK, UNPACK": {"options": 8, "views": ()},
    "PAD, PADV2": {"init": (56,)},
    "MIRROR_PAD": {"options": 1, "init": (20,)},
    "GATHER": {"options": 8, "prepare": (formulas.output_shape,)},
    "GATHER_ND": {"prepare": (formulas.output_shape,)},
    "EMBEDDING_LOOKUP": {"prepare": (formulas.output_shape, 8)},
    "DEPTH_TO_SPACE, SPACE_TO_DEPTH": {"options": 4, "prepare": (formulas.output_shape,)},
    "BATCH_TO_SPACE_ND": {"views": (0, "outputs")},
    "SPACE_TO_BATCH_ND": {"init": (4,), "views": (0, "outputs")},
    "RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR": {"options": 2},
    "SHAPE": {"options": 1, "views": ()},
    # Control flow and state.
    "IF": {"options": 8, "init": (8,), "views": (0,)},
    "WHILE": {"options": 8, "init": (8,), "views": ()},
    "CALL_ONCE": {"options": 4, "init": (8,)},
    "VAR_HANDLE": {"options": 8, "init": (4,), "views": ()},
    "READ_VARIABLE": {"views": (0,)},
    "ASSIGN_VARIABLE": {"prepare": (formulas.variable_storage,), "views": (1,)},
    # TFLM's own custom operators.
    "CIRCULAR_BUFFER": {"init": (8,)},
    "TFLite_Detection_PostProcess": {"init": (112,), "views": ("inputs",)},
    "TFLM_DECODE": {"prepare": (formulas.decoders,)},
    "SignalEnergy, SignalFilterBankLog, SignalWindow": {"init": (8,)},
    "SignalFftAutoScale, SignalFilterBankSquareRoot": {},
    "SignalPCAN": {"init": (4,)},
    "SignalRfft": {"init": (32, signal.fft_state)},
    "SignalIrfft": {"init": (24, signal.fft_state)},
    "SignalFilterBank": {"init": (36, signal.filter_bank_sums)},
    "SignalFilterBankSpectralSubtraction": {"init": (44, signal.noise_estimate)},
    "SignalStacker": {"init": (36, signal.stacker_ring)},
    "SignalDelay": {"init": (20,), "prepare": (signal.delay_rings,)},
    "SignalFramer": {"init": (28,), "prepare": (signal.framer_rings,)},
    "SignalOverlapAdd": {"init": (24,), "prepare": (signal.overlap_frames,)},
}
