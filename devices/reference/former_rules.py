"""What the reference kernels of older versions of TFLM took from the arena."""

from datetime import date

from microtwin.devices.rules import WORD, Changes
from microtwin.interpreter import Node
from microtwin.schema import Op


def _mean_sums(node: Node) -> list[int]:
    return [WORD * node.output.size] if node.output.type in ("int8", "int16") else []


def _input_rescales(node: Node) -> list[int]:
    return [WORD * len(node.inputs)] * 2


def _lstm_gates(node: Node) -> list[int]:
    """Return the scratch for four gates, and for an integer LSTM that of its hidden state."""
    cells = node.input(19).size
    return [4 * 4 * cells] if node.output.type == "float32" else [2 * cells] * 4 + [cells]


def _lstm_sums(node: Node) -> list[int]:
    return [WORD * node.output.shape[-1]] * 8


_JOINED = (0, "outputs", "inputs", "outputs")

FORMER_RULES: dict[date, Changes] = {
    date(2026, 1, 16): {
        (Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN): {"init": (40,)},
        (Op.MEAN, Op.SUM): {"scratch": (_mean_sums,)},
    },
    date(2024, 12, 16): {
        Op.CONCATENATION: {
            "views": _JOINED,
            "int8": {"prepare": (_input_rescales,), "views": (*_JOINED, "inputs")},
        }
    },
    date(2024, 12, 11): {(Op.ABS, Op.RSQRT): {"init": (20,)}},
    date(2024, 9, 27): {Op.FULLY_CONNECTED: {"init": (36,), "prepare": ()}},
    date(2024, 9, 26): {Op.RELU6: {"init": (2,)}},
    date(2023, 9, 14): {
        Op.CONV_2D: {"options": 24},
        Op.FULLY_CONNECTED: {"options": 4, "packed_options": True},
    },
    date(2023, 6, 28): {Op.IF: {"invoke": (0,)}},
    date(2023, 6, 1): {
        Op.SELECT_V2: {"init": (2,), "invoke": ("inputs", "outputs")},
        Op.STRIDED_SLICE: {"options": 20},
    },
    date(2023, 2, 20): {Op.RESHAPE: {"prepare": ()}},
    date(2023, 2, 9): {Op.GATHER_ND: {"prepare": ()}},
    date(2023, 2, 2): {
        Op.UNIDIRECTIONAL_SEQUENCE_LSTM: {
            "init": (384,),
            "scratch": (_lstm_gates,),
            "views": ("inputs", "outputs", 4),
            "int8": {
                "prepare": (_lstm_sums,),
                "views": ("inputs",) * 3,
                "overrun": 12,
            },
        }
    },
}
"""Each entry holds before its day."""

FORMER_SIZES = {date(2023, 2, 17): {"resource_variable": 16}}
"""The fields of `abi.Sizes` that differed before each day."""
