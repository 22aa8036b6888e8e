"""Writing a Circle model as TFLite, whose identifier and version the usual firmware checks."""

from dataclasses import replace

from microtwin.schema.errors import ModelError
from microtwin.schema.limits import DEFAULT_LIMITS, Limits
from microtwin.schema.model import Model
from microtwin.schema.opcodes import Op
from microtwin.schema.reader import read_model
from microtwin.schema.tensor import TYPE_NAMES
from microtwin.schema.writer import write_model

_TFLITE_TYPES = {name for code, name in TYPE_NAMES.items() if code >= 0}
_SHUFFLED_16X1 = 127
_FIX = "`microtwin fix` may replace it"


def as_tflite(model: Model, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Return the model as read from a TFLite file. Raises if it uses what only Circle has."""
    if model.format == "tflite":
        return model
    for subgraph in model.subgraphs:
        for op in subgraph.operators:
            shuffles = (
                op.opcode == Op.FULLY_CONNECTED and op.options.weights_format == _SHUFFLED_16X1
            )
            if op.opcode < 0 or shuffles:
                what = "has shuffled weights, which exist" if shuffles else "exists"
                raise ModelError(f"{what} only in Circle", model.locate(subgraph.index, op), _FIX)
        for tensor in subgraph.tensors:
            if tensor.type not in _TFLITE_TYPES or tensor.encoding not in (None, "sparse"):
                message = f"is {tensor.encoding or tensor.type}, which only Circle can store"
                raise ModelError(message, model.locate(subgraph.index, None, tensor), _FIX)
    # The two schemas agree on every other table, but differ in a subgraph's last fields.
    subgraphs = tuple(replace(subgraph, stored_at=0) for subgraph in model.subgraphs)
    converted = replace(model, format="tflite", subgraphs=subgraphs)
    return read_model(write_model(converted), model.source, limits)
