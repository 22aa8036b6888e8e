"""A Model is pickled as its file, since its constants are views of that."""

import copyreg
import sys
from dataclasses import fields, replace
from typing import Any

from microtwin.schema.limits import Limits
from microtwin.schema.model import Model
from microtwin.schema.reader import read_model
from microtwin.schema.tensor import Shape

_UNLIMITED = Limits(**{field.name: sys.maxsize for field in fields(Limits)})
"""The model has passed its owner's limits, which may be above the defaults."""


def _pickle(model: Model) -> tuple[Any, ...]:
    from microtwin.schema.writer import write_model  # Every command loads this module.

    shapes = [[tensor.shape for tensor in subgraph.tensors] for subgraph in model.subgraphs]
    return _unpickle, (model.data or write_model(model), model.source, shapes)


def _unpickle(data: bytes, source: str | None, shapes: list[list[Shape]]) -> Model:
    """Read the file, and restore the inferred shapes of a prepared interpreter's model."""
    model = read_model(data, source, _UNLIMITED)
    subgraphs = (
        replace(s, tensors=tuple(replace(t, shape=shapes[s.index][t.index]) for t in s.tensors))
        for s in model.subgraphs
    )
    return replace(model, subgraphs=tuple(subgraphs))


copyreg.pickle(Model, _pickle)
