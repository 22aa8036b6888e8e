"""What older versions of TFLM lack, get wrong or allocate otherwise, from its source since 2022."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import TypeVar

import numpy as np

from microtwin.devices import defects as common
from microtwin.devices.defects import Defect, has_rank_above
from microtwin.devices.rules import WORD, Changes, Operators, stored_output
from microtwin.interpreter import WITHOUT_ASSERTIONS, Finding, Node, Verdict, has_zero_point
from microtwin.interpreter.core.primitives import Take
from microtwin.schema import Op, affine

PINNED = date(2026, 10, 23)
"""The wheel that microtwin's kernels and their findings describe."""
FIRST_DAY = date(2022, 1, 1)
"""The day on which the tables of history start."""
_MEASURED = date(2026, 8, 20)

_Change = TypeVar("_Change")
_Doubted = TypeVar("_Doubted", Defect, Finding)


@dataclass(frozen=True, slots=True)
class Limit:
    """A defect that TFLM had for some time."""

    fixed: date
    """The first day on which TFLM is known to be free of it."""
    defect: Defect
    since: date = date.min


def _lacked(fixed: str, operators: Operators, what: str = "", *types: str) -> Limit:
    missing = f"{what} kernel for this operator" if what else "such operator"
    fix = "Update TFLM, or " + ("give this layer another type" if what else "replace this layer")
    name = f"missing-{what or 'operator'}"
    defect = Defect(name, operators, f"has no {missing}", fix, Verdict.TFLM_REFUSES, types)
    return until(fixed, defect)


def until(fixed: str, defect: Defect, since: str = "0001-01-01") -> Limit:
    """Return a defect that lasted until the day `fixed`. Its message follows "TFLM before DAY"."""
    day = date.fromisoformat(fixed)
    era = f"up to {_MEASURED}" if day == PINNED else f"before {day}"
    dated = replace(defect, message=f"TFLM {era} {defect.message}")
    return Limit(day, dated, date.fromisoformat(since))


def defects_on(day: date, limits: Iterable[Limit]) -> list[Defect]:
    """Return the defects that had begun and were not yet fixed on that day."""
    return [limit.defect for limit in limits if limit.since <= day < limit.fixed]


def rules_on(day: date, former: Mapping[date, _Change]) -> list[_Change]:
    """Return the changes that undo whatever came after that day, the latest first."""
    return [former[changed] for changed in sorted(former, reverse=True) if day < changed]


def clamps(node: Node) -> bool:
    """Return whether the fused activation is narrower than the output's type."""
    bounds, stage = np.iinfo(node.output.dtype), node.weighted_sum.requantization
    return bool(stage.low > bounds.min or stage.high < bounds.max)


def _half_pixels_matter(node: Node) -> bool:
    if not node.options.half_pixel_centers:
        return False
    taken = map(np.asarray, node.primitive_as(Take).indices[1:3])
    extents = zip(taken, node.input(0).shape[1:3], strict=True)
    return any((rows != np.arange(len(rows)) * size // len(rows)).any() for rows, size in extents)


def _folds_transposed_batches(node: Node) -> bool:
    left, right = node.input(0).shape, node.input(1).shape
    return bool(node.options.adj_x and min(len(left), len(right)) > 2 and right[-3] == 1 < left[-3])


def _outgrows_axis_arrays(node: Node) -> bool:
    return node.input(1).size > 2 or len(node.input(0).shape) > 5


def _broadcasts_above(rank: int, node: Node) -> bool:
    """Return whether the operands differ in shape. An int8 PRELU broadcasts even equal ones."""
    always = node.operator.opcode == Op.PRELU
    return has_rank_above(rank, node) and (always or len({t.shape for t in node.inputs}) > 1)


def _broadcast_limit(fixed: str, rank: int, *operators: Op, types: tuple[str, ...] = ()) -> Limit:
    message, when = f"aborts in a broadcast above rank {rank}", partial(_broadcasts_above, rank)
    fix = f"Merge axes so that the rank is at most {rank}"
    return until(fixed, Defect("broadcast-rank", operators, message, fix, types=types, when=when))


def _lacks_bias(node: Node) -> bool:
    return node.bias is None


def _has_open_shape(node: Node) -> bool:
    return -1 in stored_output(node).shape


def _is_one_value(node: Node) -> bool:
    return node.output.size == 1


def _lacks_intermediates(node: Node) -> bool:
    return len(node.operator.intermediates) != 5


def _starts_off_zero(node: Node) -> bool:
    """Return whether a variable with a zero point is read, and no subgraph initialises it."""
    is_initialised = any(other.operator.opcode == Op.CALL_ONCE for other in node.graph.all_nodes)
    return has_zero_point(node.output) and not is_initialised


def _keeps_quantization(node: Node) -> bool:
    return affine(node.input(0)) == affine(node.output)


_QUANTIZED = ("any?... -> int8|int16",)
_COMPARISONS = (Op.EQUAL, Op.NOT_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL)
_READ_SHAPES = tuple(op for op in Op if op not in (Op.RESHAPE, Op.SQUEEZE, Op.SHAPE, Op.CUSTOM))
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM)
_CHECK_RANKS = (*_ARITHMETIC, Op.CONCATENATION, Op.EXPAND_DIMS)
_INT16 = "int16, any?... -> any..."
# fmt: off
_PER_CHANNEL = Defect("dense-per-channel", Op.FULLY_CONNECTED,
    "loads a per-channel FULLY_CONNECTED and miscomputes it", common.PER_TENSOR_DENSE,
    types=("int8|int16, any?... -> any",), when=common.per_channel)
_NO_PER_CHANNEL = replace(
    _PER_CHANNEL,
    message="refuses a per-channel FULLY_CONNECTED, and older ones miscompute it",
    verdict=Verdict.TFLM_REFUSES,
)
_RANK_6 = Defect("rank-6", _READ_SHAPES,
    "has room for 5 axes in a shape, and aborts or overwrites its stack above that",
    "Merge axes so that the rank is at most 5", when=partial(has_rank_above, 5),
    doubt="it depends on what the compiler puts behind that shape")
_NO_BIAS = Defect("conv-no-bias", Op.CONV_2D,
    "cannot load a convolution with no bias", common.ZERO_BIAS, Verdict.TFLM_REFUSES,
    when=_lacks_bias)
_NARROW_SUMS = Defect("conv-no-bias-int16", Op.CONV_2D,
    "sums an int16 layer with no bias in 32 bits, and so rounds otherwise", common.ZERO_BIAS,
    types=("int16, int8 -> int16",), when=common.sums_wide, doubt=common.ONE_STEP)

LIMITS = (
    _lacked("2022-01-03", Op.MIRROR_PAD),
    _lacked("2022-03-16", (Op.BROADCAST_ARGS, Op.BROADCAST_TO)),
    _lacked("2022-03-17", Op.WHILE),
    until("2022-03-19", Defect("conv-grouped", Op.CONV_2D,
        "has no grouped convolution", common.SPLIT_GROUPS, when=common.grouped)),
    _lacked("2022-04-28", Op.UNIDIRECTIONAL_SEQUENCE_LSTM),
    _lacked("2022-05-10", (Op.QUANTIZE, Op.DEQUANTIZE), "uint8", "uint8 -> any", "any -> uint8"),
    _lacked("2022-05-11", Op.FULLY_CONNECTED, "int16", _INT16),
    _lacked("2022-06-17", (Op.ABS, Op.RSQRT), "quantised", "int8|int16 -> any"),
    _lacked("2022-07-20", (Op.DIV, Op.SUM)),
    _lacked("2022-08-05", Op.SQUARED_DIFFERENCE),
    _lacked("2022-08-12", (Op.CONCATENATION, Op.STRIDED_SLICE), "bool", "any... -> bool"),
    _lacked("2022-08-17", Op.SELECT_V2),
    _lacked("2022-10-12", Op.LOG_SOFTMAX),
    _lacked("2022-10-14", Op.CONV_2D, "int4", "any, int4, any? -> any"),
    _lacked("2022-11-23", (Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED), "int4",
            "any, int4, any? -> any"),
    until("2022-11-17", Defect("mean-rounding", Op.MEAN,
        "rounds a quantised MEAN in another way", "Update TFLM", types=_QUANTIZED,
        doubt=common.ONE_STEP)),
    _lacked("2023-01-17", (Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D), "int16", _INT16),
    _lacked("2023-02-02", Op.UNIDIRECTIONAL_SEQUENCE_LSTM, "int16", _INT16),
    until("2023-02-02", Defect("lstm-intermediates", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
        "needs the five intermediate tensors of an int8 LSTM", "Update TFLM",
        Verdict.TFLM_REFUSES, _QUANTIZED, _lacks_intermediates)),
    until("2023-02-09", Defect("writes-to-flash", Op.GATHER_ND,
        "writes the output's shape into the model, which faults in flash",
        "Update TFLM, or copy the model to RAM",
        doubt="some chips ignore a write to flash, and the model may lie in RAM")),
    until("2023-02-14", Defect("missing-int16", Op.MUL,
        "refuses or miscomputes an int16 MUL", "Update TFLM, or give this layer another type",
        types=(_INT16,))),
    until("2023-02-17", Defect("variable-zero-point", Op.READ_VARIABLE,
        "starts a quantised variable at the stored value 0, not at its zero point",
        "Initialise the variable in the model", when=_starts_off_zero)),
    until("2023-02-20", Defect("reshape-open-shape", Op.RESHAPE,
        "writes the size of an axis of -1 into the model, which fails in flash",
        "Store the output's full shape", when=_has_open_shape)),
    until("2023-03-01", Defect("lstm-rounding", Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
        "rounds a quantised LSTM in another way", "Update TFLM", types=_QUANTIZED,
        doubt="it moves some values, by a few steps")),
    until("2023-03-01", Defect("sum-wraps", Op.SUM,
        "wraps a quantised SUM where it should saturate", "Widen the output's range",
        types=_QUANTIZED, doubt="only sums beyond the output's range are affected")),
    _lacked("2023-03-02", Op.RSQRT, "int16", _INT16),
    _lacked("2023-03-06", Op.SQUARED_DIFFERENCE, "int16", _INT16),
    _lacked("2023-03-22", Op.SLICE, "bool", "any... -> bool"),
    _lacked("2023-03-30", Op.ADD, "int32", "any... -> int32"),
    until("2023-04-06", _RANK_6),
    until("2023-04-06", replace(_RANK_6, operators=_CHECK_RANKS, doubt=None)),
    _broadcast_limit("2023-04-06", 4, Op.ADD, Op.SQUARED_DIFFERENCE),
    until("2023-04-18", Defect("mean-rounding", Op.MEAN,
        "truncates a MEAN whose input and output are quantised alike", "Update TFLM",
        types=_QUANTIZED, when=_keeps_quantization, doubt=common.ONE_STEP), since="2023-03-01"),
    until("2023-06-01", Defect("select-one-value", Op.SELECT_V2,
        "cannot load a SELECT_V2 of a single value", "Update TFLM", Verdict.TFLM_REFUSES,
        when=_is_one_value)),
    _lacked("2023-06-14", "SignalWindow"),
    _lacked("2023-06-21", "SignalRfft"),
    _lacked("2023-07-11", ("SignalFramer", "SignalOverlapAdd")),
    _lacked("2023-07-12", ("SignalDelay", "SignalStacker")),
    _lacked("2023-07-13", "SignalEnergy"),
    _lacked("2023-07-14",
            ("SignalFilterBank", "SignalFilterBankLog", "SignalFilterBankSquareRoot")),
    _lacked("2023-07-14", "SignalFilterBankSpectralSubtraction"),
    _lacked("2023-07-19", "SignalFftAutoScale"),
    _lacked("2023-07-20", "SignalIrfft"),
    _lacked("2023-07-26", Op.EMBEDDING_LOOKUP),
    _lacked("2023-08-01", Op.DEPTHWISE_CONV_2D, "int16-depthwise", _INT16),
    _lacked("2023-08-23", "SignalPCAN"),
    until("2023-08-24", _NO_BIAS, since="2022-02-01"),
    _broadcast_limit("2023-09-05", 4, Op.MUL),
    _lacked("2023-09-06", Op.BATCH_MATMUL),
    _broadcast_limit("2023-09-25", 5, Op.SUB),
    _lacked("2023-10-02", Op.DIV, "int32", "any... -> int32"),
    _lacked("2023-10-02", Op.CAST, "uint32", "any -> uint32"),
    _lacked("2024-01-22", Op.CAST, "bool", "bool -> any"),
    until("2024-05-09", Defect("transposed-no-bias", Op.TRANSPOSE_CONV,
        "reads the absent bias of an int16 TRANSPOSE_CONV", common.ZERO_BIAS,
        types=("any, any, int16 -> int16",), doubt="it depends on the compiler's optimisation")),
    _lacked("2024-05-24", Op.EXPAND_DIMS, "int16", _INT16),
    until("2024-05-29", _PER_CHANNEL),
    _lacked("2024-09-09", (Op.MAXIMUM, Op.MINIMUM), "int16", _INT16),
    _lacked("2024-09-23", (Op.RESHAPE, Op.SQUEEZE, Op.BROADCAST_TO), "uint16", "any... -> uint16"),
    _lacked("2024-09-26", Op.RELU6, "int16", _INT16),
    until("2024-09-27", _NO_PER_CHANNEL, since="2024-05-29"),
    until("2024-12-16", replace(_NO_BIAS, operators=Op.DEPTHWISE_CONV_2D), since="2022-02-01"),
    until("2025-03-17",
           replace(_NO_PER_CHANNEL, name="dense-per-channel-int16",
           message="has no per-channel int16 FULLY_CONNECTED", types=(_INT16,)),
           since="2024-09-27"),
    until("2025-03-17", Defect("dense-narrow-bias", Op.FULLY_CONNECTED,
        "reads the int32 bias of an int16 FULLY_CONNECTED as int64", common.WIDE_BIAS,
        types=("int16, int8, int32 -> int16",))),
    until("2025-03-17", replace(common.DECLARED_ACCUMULATOR,
        message=common.DECLARED_ACCUMULATOR.message.removeprefix("the library "))),
    _lacked("2025-03-17", (Op.UNPACK, Op.TRANSPOSE, Op.GREATER), "int16", _INT16),
    _lacked("2025-03-21", Op.RELU, "int16", _INT16),
    _lacked("2025-06-04", Op.SUB, "int32", "any... -> int32"),
    _lacked("2025-07-10", Op.REVERSE_V2),
    _lacked("2025-08-05", Op.REDUCE_MIN),
    _lacked("2025-08-20", Op.PACK, "int16", _INT16),
    _lacked("2025-09-09", Op.PRELU, "int16", _INT16),
    _lacked("2025-10-17", "TFLM_DECODE"),
    _lacked("2025-11-10", Op.DYNAMIC_UPDATE_SLICE),
    _lacked("2026-01-08", Op.REDUCE_ALL),
    until("2026-01-16", Defect("reduction-axes", (Op.MEAN, Op.SUM),
        "has room for 2 reduced axes and rank 5, and writes past that on its stack",
        "Reduce in several steps", when=_outgrows_axis_arrays,
        doubt="it depends on what the compiler puts behind those arrays")),
    until("2026-02-10", Defect("transposed-activation", Op.TRANSPOSE_CONV,
        "ignores the fused activation of a quantised TRANSPOSE_CONV",
        "Make the activation a layer of its own", types=("any?... -> int8|int16",), when=clamps)),
    until("2026-02-10", Defect("nearest-half-pixel", Op.RESIZE_NEAREST_NEIGHBOR,
        "ignores half_pixel_centers, and so takes other pixels",
        "Update TFLM, or enlarge by a whole factor", when=_half_pixels_matter)),
    until("2026-04-09", Defect("matmul-adjoint", Op.BATCH_MATMUL,
        "miscomputes a batch of transposed left matrices against one right matrix",
        "Transpose the left input with a layer of its own", when=_folds_transposed_batches)),
    until("2026-06-16", _NARROW_SUMS),
    until("2026-06-16",
           replace(_NARROW_SUMS, name="dense-no-bias-int16", operators=Op.FULLY_CONNECTED),
           since="2025-03-17"),
    _broadcast_limit("2026-07-01", 4, *_COMPARISONS, Op.LOGICAL_AND, Op.LOGICAL_OR, Op.FLOOR_DIV,
                     Op.FLOOR_MOD, Op.PRELU),
    _broadcast_limit("2026-07-01", 4, Op.SQUARED_DIFFERENCE, types=("any... -> float32|int32",)),
    _broadcast_limit("2026-07-01", 5, Op.DIV, Op.MAXIMUM, Op.MINIMUM, Op.SELECT_V2),
    until(str(PINNED), Defect("rank-7", Op.EXPAND_DIMS,
        "asserts that a shape has at most 6 axes", "Merge axes so that the rank is at most 6",
        when=partial(has_rank_above, 6), doubt=WITHOUT_ASSERTIONS)),
    until(str(PINNED), Defect("cast-to-bool", Op.CAST,
        "cannot cast to bool", "Update TFLM, or compare with zero instead", Verdict.TFLM_REFUSES,
        ("any -> bool",))),
)
# fmt: on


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
            "int8": {"prepare": (_lstm_sums,), "views": ("inputs",) * 3, "overrun": 12},
        }
    },
}
"""Maps the date of a change in TFLM to the kernels' arena allocations before it."""

FORMER_SIZES = {date(2023, 2, 17): {"resource_variable": 16}}
"""The fields of `abi.Sizes` that differed before each day."""

_ARITHMETICS = {
    PINNED: "tflm",
    date(2023, 3, 1): "tflm-2026-08",
    date(2023, 2, 16): "tflm-2023-02",
    date(2022, 10, 27): "tflm-2023-01",
    date.min: "tflm-2023-02",
}
"""The arithmetic from each day on, the latest first."""

_INTRODUCED = {("computed-operand", Op.FILL.name): date(2025, 8, 1)}
"""The day from which a finding of the pinned TFLM holds, by id and operator. Others always did."""


@dataclass(frozen=True, slots=True)
class Tflm:
    """A version of TFLM."""

    name: str
    day: date
    """That of the upstream commit which it is, or was copied from."""
    assertions: bool | None = None
    """Whether a failed TFLITE_DCHECK aborts. None if the project's flags decide."""

    @property
    def arithmetic(self) -> str:
        return next(name for since, name in _ARITHMETICS.items() if since <= self.day)

    def settle_assertion(self, item: _Doubted) -> _Doubted | None:
        """Return a defect or finding that rests on an assertion as certain, or None, if known."""
        if item.doubt != WITHOUT_ASSERTIONS or self.assertions is None:
            return item
        return replace(item, doubt=None) if self.assertions else None

    def predates(self, finding: Finding) -> bool:
        """Return whether this version is older than the pinned TFLM's objection to a node."""
        return self.day < _INTRODUCED.get((finding.defect, finding.location.opcode or ""), date.min)


MEASURED_TFLM = Tflm("90b983c2", _MEASURED)
"""The version that the Cortex-M builds were measured with."""
