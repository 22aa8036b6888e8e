"""What CMSIS-NN did on earlier days, as the TFLM of each day pinned it and called it."""

from datetime import date

from microtwin.devices.reference.history import Limit
from microtwin.devices.rules import Changes
from microtwin.schema import Op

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

INTRODUCED: dict[str, date] = {}
LIMITS: tuple[Limit, ...] = ()
FORMER_RULES: dict[str, dict[date, Changes]] = {"dsp": {}, "plain": {}, "helium": {}}
