"""CMSIS-NN's registrations that link only an operator's int8 kernel, and so save flash."""

from collections.abc import Iterable
from datetime import date

from microtwin.devices.build import Build
from microtwin.interpreter import Node
from microtwin.schema import Op

_FIRST = date(2022, 8, 13)
_INT8_SINCE: dict[int, tuple[date, str]] = {
    Op.ADD: (_FIRST, "add"),
    Op.AVERAGE_POOL_2D: (_FIRST, "pooling"),
    Op.CONV_2D: (_FIRST, "conv"),
    Op.DEPTHWISE_CONV_2D: (_FIRST, "depthwise_conv"),
    Op.FULLY_CONNECTED: (_FIRST, "fully_connected"),
    Op.MAX_POOL_2D: (_FIRST, "pooling"),
    Op.MUL: (_FIRST, "mul"),
    Op.SOFTMAX: (_FIRST, "softmax"),
    Op.SVDF: (_FIRST, "svdf"),
    Op.TRANSPOSE_CONV: (date(2024, 5, 29), "transpose_conv"),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: (date(2024, 5, 29), "unidirectional_sequence_lstm"),
    Op.BATCH_MATMUL: (date(2025, 2, 7), "batch_matmul"),
    Op.MAXIMUM: (date(2025, 2, 7), "maximum_minimum"),
    Op.MINIMUM: (date(2025, 2, 7), "maximum_minimum"),
    Op.PAD: (date(2025, 3, 20), "pad"),
    Op.TRANSPOSE: (date(2026, 2, 12), "transpose"),
}
"""The first day on which TFLM's resolver is known to take each, and the header that declares it."""


def int8_registrations(nodes: Iterable[Node], build: Build) -> dict[str, str]:
    """Return the operators for which `Register_NAME_INT8()` runs all these nodes, with headers."""
    headers: dict[str, str] = {}
    mixed = set()
    for node in nodes:
        since, header = _INT8_SINCE.get(node.operator.opcode, (date.max, ""))
        if since > build.tflm.day or build.library_of(node).name != "cmsis-nn":
            continue
        headers[node.name] = f"tensorflow/lite/micro/kernels/{header}.h"
        operands = (*map(node.input, node.data_positions), node.weights, *node.outputs)
        if any(tensor and tensor.type != "int8" for tensor in operands):
            mixed.add(node.name)
    return {name: header for name, header in headers.items() if name not in mixed}
