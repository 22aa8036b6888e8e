"""What holds for every Model: indices in range, sane sizes, data flowing forwards, no recursion."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod

from microtwin.schema.errors import Location, ModelError
from microtwin.schema.limits import Limits
from microtwin.schema.model import ABSENT, Model, Operator, Subgraph
from microtwin.schema.tensor import Tensor

MAX_RANK = 16
_MAX_ELEMENTS = 2**31 - 1  # TFLM counts elements in an int.


def validate(model: Model, limits: Limits) -> None:
    if not model.subgraphs:
        raise ModelError("the model has no subgraph", Location(model.source))
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if fault := _tensor_fault(tensor):
                raise ModelError(fault, model.locate(subgraph.index, tensor=tensor))
        _check_indices(model, subgraph, (*subgraph.inputs, *subgraph.outputs))
        for op in subgraph.operators:
            present = (index for index in (*op.inputs, *op.intermediates) if index != ABSENT)
            _check_indices(model, subgraph, (*present, *op.outputs), op)
        _check_data_flow(model, subgraph)
    _check_calls(model, limits)
    for signature in model.signatures:
        if signature.subgraph >= (count := len(model.subgraphs)):
            message = f"signature {signature.key!r} names subgraph {signature.subgraph}"
            raise ModelError(f"{message}, but there are {count}", Location(model.source))
        tensors = (*signature.inputs.values(), *signature.outputs.values())
        _check_indices(model, model.subgraphs[signature.subgraph], tensors)


@lru_cache(maxsize=256)
def shape_fault(shape: tuple[int, ...]) -> str | None:
    """Return why no tensor can have this shape, or None if it is valid."""
    if len(shape) > MAX_RANK:
        return f"has rank {len(shape)}, but at most {MAX_RANK} is possible"
    if min(shape, default=0) < 0:
        return f"has the negative shape {list(shape)}"
    if prod(extent or 1 for extent in shape) > _MAX_ELEMENTS:
        return f"has the shape {list(shape)}, whose element count overflows 32 bits"
    return None


def _tensor_fault(tensor: Tensor) -> str | None:
    if tensor.shape.count(-1) == 1 and tensor.data is None:
        # TFLM lets RESHAPE fill in one axis of its output. _check_data_flow sees to the rest.
        return shape_fault(tuple(1 if extent == -1 else extent for extent in tensor.shape))
    if fault := shape_fault(tensor.shape):
        return fault
    plain = tensor.is_numeric and not tensor.encoding
    if plain and tensor.data is not None and len(tensor.data) < tensor.stored_bytes:
        needed = f"is {tensor.describe()}, which takes {tensor.stored_bytes:,} bytes"
        return f"{needed}, but its buffer has {len(tensor.data):,}"
    return None


def _check_indices(
    model: Model, subgraph: Subgraph, indices: Iterable[int], op: Operator | None = None
) -> None:
    for index in indices:
        if not 0 <= index < len(subgraph.tensors):
            message = f"refers to tensor {index}, but there are {len(subgraph.tensors)}"
            raise ModelError(message, model.locate(subgraph.index, op))


def _check_data_flow(model: Model, subgraph: Subgraph) -> None:
    def fail(message: str, op: Operator | None, index: int) -> ModelError:
        return ModelError(message, model.locate(subgraph.index, op, subgraph.tensors[index]))

    producers = dict.fromkeys(subgraph.inputs, -1)
    for op in subgraph.operators:
        for index in op.outputs:
            if index in producers:
                raise fail("is written twice, or is both an input and a result", op, index)
            producers[index] = op.index
    for op in subgraph.operators:
        for index in op.inputs:
            if producers.get(index, -1) >= op.index and not subgraph.tensors[index].is_variable:
                message = f"is read before operator {producers[index]} writes it"
                raise fail(f"{message}: the graph has a cycle or is out of order", op, index)
    for tensor in subgraph.tensors:
        if -1 in tensor.shape and producers.get(tensor.index, -1) < 0:
            raise fail(f"has the negative shape {list(tensor.shape)}", None, tensor.index)


def _check_calls(model: Model, limits: Limits) -> None:
    inlined: dict[int, tuple[int, int]] = {}

    def measure(index: int, path: tuple[int, ...]) -> tuple[int, int]:
        """Return the operator count and the depth of a subgraph, with its calls written out."""
        where = model.locate(index)
        limits.enforce("nesting", len(path), "the depth of subgraph calls", where)
        if index not in inlined:
            count, depth = len(model.subgraphs[index].operators), 0
            for op in model.subgraphs[index].operators:
                for callee in op.callees:
                    if not 0 <= callee < len(model.subgraphs):
                        message = f"calls subgraph {callee}, but there are {len(model.subgraphs)}"
                        raise ModelError(message, model.locate(index, op))
                    if callee == index or callee in path:
                        message = f"calls subgraph {callee} recursively"
                        raise ModelError(message, model.locate(index, op))
                    callee_count, callee_depth = measure(callee, (*path, index))
                    count, depth = count + callee_count + 1, max(depth, callee_depth + 1)
            limits.enforce("operators", count, "the number of operators with calls inlined", where)
            limits.enforce("nesting", depth, "the depth of subgraph calls", where)
            inlined[index] = count, depth
        return inlined[index]

    for subgraph in model.subgraphs:
        measure(subgraph.index, ())
