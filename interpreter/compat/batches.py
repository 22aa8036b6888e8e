"""Giving a model another batch size, as LiteRT's `resize_tensor_input` does."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import ceil

from microtwin.interpreter.compat.drop_in import RuntimeFailure, Session
from microtwin.interpreter.interpreter import Interpreter
from microtwin.schema import Location, Model, Tensor
from microtwin.static_alloc import plan_greedy

Batches = Mapping[int, int]
"""The new first extent of some inputs, by tensor index."""


def with_batch(tensor: Tensor, batch: int) -> Tensor:
    return replace(tensor, shape=(batch, *tensor.shape[1:]))


def batched_session(
    model: Model, entry: int, signature: str | None, batches: Batches, preserve_all: bool
) -> Session:
    """Return a session for these batches. A fixed batch size makes it run once for each sample."""
    plain = Interpreter(model, signature=signature)
    if not batches:
        return Session(plain, preserve_all)
    with suppress(RuntimeFailure):
        # An offline plan holds only for the stored sizes.
        resized = Interpreter(
            _opened(model, entry, batches), signature=signature, planner=plan_greedy
        )
        return Session(resized, preserve_all)
    multiple, *others = {
        batches[tensor.index] / max(tensor.shape[0], 1) if tensor.index in batches else 1.0
        for tensor in plain.inputs
    }
    session = Session(plain, preserve_all, ceil(multiple))
    if others or not multiple.is_integer() or plain.is_stateful:
        raise RuntimeFailure(
            "has its batch size built in, and cannot run once for each sample instead: that needs "
            "the same multiple of it for every input, and no state",
            Location(model.source),
        )
    return session


def _opened(model: Model, entry: int, batches: Batches) -> Model:
    """Return the model with the new inputs, and every computed shape left to be inferred."""
    subgraph = model.subgraphs[entry]
    computed = {index for operator in subgraph.operators for index in operator.outputs}

    def opened(tensor: Tensor) -> Tensor:
        if tensor.index in batches:
            return with_batch(tensor, batches[tensor.index])
        is_open = tensor.index in computed and not tensor.is_variable
        return replace(tensor, shape_signature=(-1,) * len(tensor.shape)) if is_open else tensor

    changed = replace(subgraph, tensors=tuple(map(opened, subgraph.tensors)))
    return replace(model, subgraphs=tuple(changed if s is subgraph else s for s in model.subgraphs))
