"""Arm's CMSIS-NN 4ab83cc3, as TFLM 90b983c2 calls it, compiled with GCC for speed."""

from functools import partial
from pathlib import Path

from microtwin.devices.cmsis_nn.allocations import RULES, VARIANT_RULES
from microtwin.devices.cmsis_nn.defects import DEFECTS, HELIUM_DEFECTS
from microtwin.devices.cmsis_nn.instructions import cmsis_nn_work
from microtwin.devices.cmsis_nn.overlap import aliasing
from microtwin.devices.cmsis_nn.paths import Variant
from microtwin.devices.library import Library
from microtwin.devices.work import Formulas
from microtwin.schema import Op

_COEFFICIENTS = Path(__file__).with_name("instructions.json")
_OPERATORS = (
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED, Op.BATCH_MATMUL),
    *(Op.SVDF, Op.UNIDIRECTIONAL_SEQUENCE_LSTM, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.SOFTMAX),
    *(Op.ADD, Op.MUL, Op.MAXIMUM, Op.MINIMUM, Op.PAD, Op.PADV2, Op.TRANSPOSE),
)


def cmsis_nn(variant: Variant) -> Library:
    return Library(
        "cmsis-nn",
        _OPERATORS,
        variant,
        "4ab83cc3",
        rules=(RULES, VARIANT_RULES[variant]),
        defects=(*DEFECTS, *(HELIUM_DEFECTS if variant == "helium" else ())),
        lifts=frozenset({"depthwise-no-bias"}),
        aliasing=aliasing(variant),
        formulas=Formulas(partial(cmsis_nn_work, variant), _COEFFICIENTS),
    )
