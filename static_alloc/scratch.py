"""The scratch buffers that TFLM's reference kernels request, which the arena must make room for.

They follow from an operator's shapes and options alone. The interpreter's arena reserves them so
that it has TFLM's layout, and `devices/` starts from them; no kernel of microtwin uses them.
"""

from collections.abc import Sequence

from microtwin.schema import ABSENT, Location, Op, Operator, Tensor, decode_attributes

_INT = 4
_HOST_POINTER = 8
_LSTM_CELL_STATE = 19


def reference_scratch(operator: Operator, tensors: Sequence[Tensor]) -> list[int]:
    """Return the bytes of each request, in TFLM's order, for an operator that passed configure."""
    inputs = [tensors[index] for index in operator.inputs if index != ABSENT]
    if not (inputs and operator.outputs):
        return []
    data, output = inputs[0], tensors[operator.outputs[0]]
    match operator.opcode:
        case Op.CONV_2D | Op.DEPTHWISE_CONV_2D | Op.FULLY_CONNECTED if inputs[1].type == "int4":
            return [inputs[1].size]
        case Op.TRANSPOSE_CONV if output.type != "float32":
            sums = output.size * (8 if output.type == "int16" else _INT)
            return [sums, *(8 * bias.size for bias in inputs[3:] if bias.type == "int16")]
        case Op.SVDF:
            filter_sums = data.shape[0] * inputs[1].shape[0] * _INT
            return [filter_sums] if data.type == "float32" else [filter_sums, output.size * _INT]
        case Op.UNIDIRECTIONAL_SEQUENCE_LSTM:
            return [tensors[operator.inputs[_LSTM_CELL_STATE]].nbytes] * 4
        case Op.MEAN | Op.SUM if data.type in ("int8", "uint8", "int16"):
            return [_INT * output.size, _INT * len(data.shape), _INT * inputs[1].size]
        case Op.MEAN | Op.SUM | Op.REDUCE_MAX | Op.REDUCE_MIN | Op.REDUCE_ALL:
            return [_INT * len(data.shape), _INT * inputs[1].size]
        case Op.REDUCE_ANY | Op.REDUCE_PROD:  # TFLM lacks these; they are sized like its others.
            return [_INT * len(data.shape), _INT * inputs[1].size]
        case Op.ADD_N:
            return [_HOST_POINTER * len(inputs)]
        case Op.MIRROR_PAD:
            return [_INT * len(data.shape)] * 2
        case Op.CUSTOM if operator.name == "SignalRfft":
            return [_option(operator, "fft_length") * output.dtype.itemsize]
        case Op.CUSTOM if operator.name == "TFLite_Detection_PostProcess":
            boxes, columns = inputs[1].shape[1:]
            most, classes = _option(operator, "max_detections"), _option(operator, "num_classes")
            words = 4, columns, 1, 1, most, most, 1, most, max(classes, most), min(boxes, most)
            return [boxes, *(count * boxes * _INT for count in words)]
    return []


def _option(operator: Operator, name: str) -> int:
    return int(decode_attributes(operator.custom_options, Location())[name])
