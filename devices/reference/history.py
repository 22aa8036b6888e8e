"""What older versions of TFLM lack or get wrong, from its source's history since 2022."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from microtwin.devices.defects import (
    ONE_STEP,
    PER_TENSOR_DENSE,
    SPLIT_GROUPS,
    WIDE_BIAS,
    ZERO_BIAS,
    Defect,
    grouped,
    per_channel,
    sums_wide,
)
from microtwin.devices.rules import WORD, Changes, Operators
from microtwin.interpreter import Finding, Node, Verdict
from microtwin.interpreter.core.primitives import Take
from microtwin.schema import Op

PINNED = date(2026, 10, 23)
"""The wheel that microtwin's kernels and their findings describe."""
FIRST_DAY = date(2022, 1, 1)
"""The day on which the tables of history start."""
_MEASURED = date(2026, 8, 20)


@dataclass(frozen=True, slots=True)
class Limit:
    fixed: date
    """The first day on which TFLM is known to be free of it."""
    defect: Defect
    since: date = date.min


def _lacked(fixed: str, operators: Operators, what: str = "", *types: str) -> Limit:
    missing = f"{what} kernel for this operator" if what else "such operator"
    fix = "Update TFLM, or " + ("give this layer another type" if what else "replace this layer")
    name = f"missing-{what or 'operator'}"
    defect = Defect(name, operators, f"has no {missing}", fix, Verdict.TFLM_REFUSES, types)
    return _limit(fixed, defect)


def _limit(fixed: str, defect: Defect, since: str = "0001-01-01") -> Limit:
    day = date.fromisoformat(fixed)
    era = f"up to {_MEASURED}" if day == PINNED else f"before {day}"
    dated = replace(defect, message=f"TFLM {era} {defect.message}")
    return Limit(day, dated, date.fromisoformat(since))


def defects_on(day: date, limits: Iterable[Limit]) -> list[Defect]:
    """Return the defects that had begun and were not yet fixed on that day."""
    return [limit.defect for limit in limits if limit.since <= day < limit.fixed]


def rules_on(day: date, former: Mapping[date, Changes]) -> list[Changes]:
    """Return the changes that undo whatever came after that day, the latest first."""
    return [former[changed] for changed in sorted(former, reverse=True) if day < changed]


def _clamps(node: Node) -> bool:
    """Whether the fused activation is narrower than the output's type."""
    bounds, stage = np.iinfo(node.output.dtype), node.weighted_sum.requantization
    return bool(stage.low > bounds.min or stage.high < bounds.max)


def _half_pixels_matter(node: Node) -> bool:
    if not node.options.half_pixel_centers:
        return False
    extents = zip(
        map(np.asarray, node.primitive_as(Take).indices[1:3]), node.input(0).shape[1:3], strict=True
    )
    return any((rows != np.arange(len(rows)) * size // len(rows)).any() for rows, size in extents)


def _folds_transposed_batches(node: Node) -> bool:
    left, right = node.input(0).shape, node.input(1).shape
    return bool(node.options.adj_x and min(len(left), len(right)) > 2 and right[-3] == 1 < left[-3])


def _outgrows_axis_arrays(node: Node) -> bool:
    return node.input(1).size > 2 or len(node.input(0).shape) > 5


_INT16 = "int16, any?... -> any..."
# fmt: off
_PER_CHANNEL = Defect("dense-per-channel", Op.FULLY_CONNECTED,
    "loads a per-channel FULLY_CONNECTED and miscomputes it", PER_TENSOR_DENSE,
    types=("int8|int16, any?... -> any",), when=per_channel)
_NO_PER_CHANNEL = replace(
    _PER_CHANNEL,
    message="refuses a per-channel FULLY_CONNECTED, and older ones miscompute it",
    verdict=Verdict.TFLM_REFUSES,
)
_NARROW_SUMS = Defect("conv-no-bias-int16", Op.CONV_2D,
    "sums an int16 layer with no bias in 32 bits, and so rounds otherwise", ZERO_BIAS,
    types=("int16, int8 -> int16",), when=sums_wide, doubt=ONE_STEP)

LIMITS = (
    _lacked("2022-01-03", Op.MIRROR_PAD),
    _lacked("2022-03-16", (Op.BROADCAST_ARGS, Op.BROADCAST_TO)),
    _lacked("2022-03-17", Op.WHILE),
    _limit("2022-03-19", Defect("conv-grouped", Op.CONV_2D,
        "has no grouped convolution", SPLIT_GROUPS, when=grouped)),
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
    _lacked("2022-12-20", Op.MUL, "int16", _INT16),
    _lacked("2023-01-17", (Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D), "int16", _INT16),
    _lacked("2023-03-02", Op.RSQRT, "int16", _INT16),
    _lacked("2023-03-06", Op.SQUARED_DIFFERENCE, "int16", _INT16),
    _lacked("2023-03-22", Op.SLICE, "bool", "any... -> bool"),
    _lacked("2023-03-30", Op.ADD, "int32", "any... -> int32"),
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
    _lacked("2023-08-01", Op.DEPTHWISE_CONV_2D, "int16", _INT16),
    _lacked("2023-08-23", "SignalPCAN"),
    _lacked("2023-09-06", Op.BATCH_MATMUL),
    _lacked("2023-10-02", Op.DIV, "int32", "any... -> int32"),
    _lacked("2023-10-02", Op.CAST, "uint32", "any -> uint32"),
    _lacked("2024-01-22", Op.CAST, "bool", "bool -> any"),
    _lacked("2024-05-24", Op.EXPAND_DIMS, "int16", _INT16),
    _limit("2024-05-29", _PER_CHANNEL),
    _lacked("2024-09-09", (Op.MAXIMUM, Op.MINIMUM), "int16", _INT16),
    _lacked("2024-09-26", Op.RELU6, "int16", _INT16),
    _limit("2024-09-27", _NO_PER_CHANNEL, since="2024-05-29"),
    _limit("2025-03-17",
           replace(_NO_PER_CHANNEL, name="dense-per-channel-int16",
           message="has no per-channel int16 FULLY_CONNECTED", types=(_INT16,)),
           since="2024-09-27"),
    _limit("2025-03-17", Defect("dense-narrow-bias", Op.FULLY_CONNECTED,
        "reads the int32 bias of an int16 FULLY_CONNECTED as int64", WIDE_BIAS,
        types=("int16, int8, int32 -> int16",))),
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
    _limit("2026-01-16", Defect("reduction-axes", (Op.MEAN, Op.SUM),
        "has room for 2 reduced axes and rank 5, and writes past that on its stack",
        "Reduce in several steps", when=_outgrows_axis_arrays,
        doubt="it depends on what the compiler puts behind those arrays")),
    _limit("2026-02-10", Defect("transposed-activation", Op.TRANSPOSE_CONV,
        "ignores the fused activation of a quantised TRANSPOSE_CONV",
        "Make the activation a layer of its own", types=("any?... -> int8|int16",), when=_clamps)),
    _limit("2026-02-10", Defect("nearest-half-pixel", Op.RESIZE_NEAREST_NEIGHBOR,
        "ignores half_pixel_centers, and so takes other pixels",
        "Update TFLM, or enlarge by a whole factor", when=_half_pixels_matter)),
    _limit("2026-04-09", Defect("matmul-adjoint", Op.BATCH_MATMUL,
        "miscomputes a batch of transposed left matrices against one right matrix",
        "Transpose the left input with a layer of its own", when=_folds_transposed_batches)),
    _limit("2026-06-16", _NARROW_SUMS),
    _limit("2026-06-16",
           replace(_NARROW_SUMS, name="dense-no-bias-int16", operators=Op.FULLY_CONNECTED),
           since="2025-03-17"),
    _limit(str(PINNED), Defect("cast-to-bool", Op.CAST,
        "cannot cast to bool", "Update TFLM, or compare with zero instead", Verdict.TFLM_REFUSES,
        ("any -> bool",))),
)
# fmt: on


def _mean_sums(node: Node) -> list[int]:
    return [WORD * node.output.size] if node.output.type in ("int8", "int16") else []


def _input_rescales(node: Node) -> list[int]:
    return [WORD * len(node.inputs)] * 2


_FORMER_RULES: dict[date, Changes] = {
    date(2026, 1, 16): {
        (Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN): {"init": (40,)},
        (Op.MEAN, Op.SUM): {"scratch": (_mean_sums,)},
    },
    date(2024, 12, 16): {Op.CONCATENATION: {"int8": {"prepare": (_input_rescales,)}}},
    date(2024, 9, 27): {Op.FULLY_CONNECTED: {"init": (36,)}},
    date(2024, 9, 26): {Op.RELU6: {"init": (2,)}},
}
"""What the reference kernels allocated before each day."""

_INTRODUCED: dict[tuple[str, str | None], date] = {
    ("computed-operand", "FILL"): date(2025, 8, 1),
}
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
        return "tflm" if self.day >= PINNED else "tflm-2026-08"

    @property
    def rules(self) -> list[Changes]:
        return rules_on(self.day, _FORMER_RULES)

    @property
    def defects(self) -> list[Defect]:
        return defects_on(self.day, LIMITS)

    def predates(self, finding: Finding) -> bool:
        """Whether the pinned TFLM's objection is younger than this version, which runs the node."""
        return self.day < _INTRODUCED.get((finding.defect, finding.location.opcode), date.min)


MEASURED_TFLM = Tflm("90b983c2", _MEASURED)
"""The version that the Cortex-M builds were measured with."""
