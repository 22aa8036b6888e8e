"""Giving a size to the axes of a model's inputs that the converter left open."""

from collections.abc import Mapping, Sequence

from microtwin.passes.verification import written
from microtwin.schema import Editor, Limits, Location, Model, Tensor, UsageError, shape_fault

InputShapes = Mapping[str | int, Sequence[int]]
"""A shape for some inputs, each given by its name or by its position among the inputs."""


def with_input_shapes(model: Model, shapes: InputShapes, limits: Limits) -> Model:
    """Return the model with these input shapes. Configuring it infers all the others."""
    editor = Editor(model)
    for key, shape in shapes.items():
        tensor = _find_input(model, key)
        declared, where = tensor.shape_signature or tensor.shape, model.locate(0, tensor=tensor)
        if min(shape, default=1) < 1 or shape_fault(tuple(shape)):
            fix = "Give each axis a size of 1 or more"
            raise UsageError(f"invalid shape {list(shape)}", where, fix)
        axes = zip(declared, shape, strict=False)
        if len(shape) != len(declared) or any(old not in (-1, new) for old, new in axes):
            message = f"has the shape {list(declared)}, which {list(shape)} does not match"
            raise UsageError(message, where, "Give every axis, and change only those that are -1")
        editor.main.update(tensor, shape=tuple(shape), shape_signature=None)
    return written(editor.finish()[0], limits)


def _find_input(model: Model, key: str | int) -> Tensor:
    inputs = [model.main.tensors[index] for index in model.main.inputs]
    named = (tensor for tensor in inputs if key in (tensor.name, tensor.signature_name))
    numbered = (tensor for position, tensor in enumerate(inputs) if str(key) == str(position))
    if tensor := next(named, None) or next(numbered, None):
        return tensor
    names = ", ".join(repr(tensor.signature_name or tensor.name) for tensor in inputs)
    raise UsageError(f"has no input {key!r}", Location(model.source), f"Its inputs are: {names}")
