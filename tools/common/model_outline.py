"""A model without its weights and names, as the text that a probe prints into its log."""

import base64
import zlib
from dataclasses import replace

import numpy as np

from microtwin.passes import strip
from microtwin.schema import Editor, Limits, Model, Op, load_model, write_model

_INDICES = ("int32", "int64", "bool")
_BIASED = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.TRANSPOSE_CONV, Op.SVDF)


def pack_outline(model: Model, device: str) -> str:
    """Return the model as text, with only what decides allocations and kernel paths."""
    editor = Editor(model)
    editor.signatures = []
    for subgraph in editor.subgraphs:
        operators = subgraph.old.operators
        read_by_custom = {i for op in operators if op.opcode == Op.CUSTOM for i in op.inputs}
        biases = {i for op in operators if op.opcode in _BIASED for i in op.inputs[1:]}
        for tensor in subgraph.old.tensors:
            tensor = subgraph.update(tensor, name="")
            if tensor.data is None or tensor.index in read_by_custom:
                continue
            if tensor.index in biases or (tensor.type not in _INDICES and tensor.size > 1):
                subgraph.update(tensor, data=memoryview(bytes(len(tensor.data))))
            if (found := tensor.quantization) and found.per_channel:
                scales = np.full_like(found.scales, found.scale)
                subgraph.update(tensor, quantization=replace(found, scales=scales))
    data = write_model(strip(editor.finish()[0]).model)
    packed = zlib.compress(device.encode(errors="replace") + b"\0" + data, 9)
    return base64.b32encode(packed).decode().replace("=", "_")


def unpack_outline(text: str, limits: Limits) -> tuple[Model, str]:
    """Return the model and the name of the device it was exported for, or raise ValueError."""
    try:
        packed = base64.b32decode(text.replace("_", "="))
        content = zlib.decompressobj().decompress(packed, limits.file_bytes)
    except zlib.error as error:
        raise ValueError(error) from None
    device, _, data = content.partition(b"\0")
    return load_model(data, limits=limits), device.decode()
