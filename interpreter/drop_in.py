"""What the stand-ins for LiteRT and tflite-micro share: tensors that last between invokes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from microtwin.interpreter.interpreter import Interpreter
from microtwin.interpreter.runtime.arguments import match_inputs
from microtwin.schema import Array, Location, MicrotwinError, Model, Subgraph, Tensor
from microtwin.static_alloc import TensorKey, plan_greedy

Batches = Mapping[int, int]
"""The new first extent of some inputs, by tensor index."""


class BadValue(MicrotwinError, ValueError):
    """Where the class that we stand in for raises ValueError."""


class RuntimeFailure(MicrotwinError, RuntimeError):
    """Where the class that we stand in for raises RuntimeError."""


@contextmanager
def raising(kind: type[MicrotwinError]) -> Iterator[None]:
    try:
        yield
    except MicrotwinError as error:
        raise kind(error.message, error.location, error.fix) from error.__cause__


class Session:
    """With `repeats`, an invoke is so many runs, whose values are joined along the first axis."""

    def __init__(self, interpreter: Interpreter, preserve_all: bool, repeats: int = 1) -> None:
        with raising(RuntimeFailure):
            self.graph = interpreter.graph
        self._interpreter = interpreter
        self._preserve_all = preserve_all
        self._repeats = repeats
        self.subgraph: Subgraph = self.graph.model.subgraphs[self.graph.entry]
        kept = {*self.subgraph.inputs, *self.subgraph.outputs}
        if preserve_all:
            kept.update(index for op in self.subgraph.operators for index in op.outputs)
        tensors = list(self.subgraph.tensors)
        self._values = {i: np.zeros((repeats, *tensors[i].shape), tensors[i].dtype) for i in kept}
        """The values of the kept tensors, by index, with a first axis for the runs."""
        for index in kept if repeats > 1 else ():
            first, *rest = tensors[index].shape or (1,)
            tensors[index] = replace(tensors[index], shape=(repeats * first, *rest))
        self.subgraph = replace(self.subgraph, tensors=tuple(tensors))
        self._joined = {i: values.reshape(tensors[i].shape) for i, values in self._values.items()}

    def tensor(self, index: int) -> Tensor:
        count = len(self.subgraph.tensors)
        if not 0 <= index < count:
            raise BadValue(f"there is no tensor {index}, only {count}", self._where())
        return self.subgraph.tensors[index]

    def view(self, index: int) -> Array:
        """Return the same array on every call, so that the caller may fill or watch it."""
        tensor = self.tensor(index)
        variable = self.graph.variables.get(TensorKey(self.subgraph.index, index))
        for found in (variable, self._joined.get(index), tensor.values()):
            if found is not None:
                return found
        fix = "Create the interpreter with the option that preserves all tensors"
        raise BadValue("is not kept after an invoke", self._where(tensor), fix)

    def set(self, index: int, value: Any) -> None:
        tensor = self.tensor(index)
        if index not in self.subgraph.inputs and not tensor.is_variable:
            raise BadValue("is neither an input nor a variable", self._where(tensor))
        value = np.asarray(value)
        if value.dtype.name != tensor.dtype.name:
            message = f"got {value.dtype.name}, but expects {tensor.describe()}"
            raise BadValue(message, self._where(tensor))
        with raising(BadValue):
            (self.view(index)[...],) = match_inputs([value], [tensor], self.graph.model.source)

    def invoke(self) -> None:
        for run in range(self._repeats):
            inputs = [self._values[index][run, ...] for index in self.subgraph.inputs]
            with raising(RuntimeFailure):
                if self._preserve_all:
                    produced = self._interpreter.trace(*inputs)
                else:
                    outputs = self._interpreter.run(*inputs)
                    produced = dict(zip(self.subgraph.outputs, outputs, strict=True))
            for index, values in produced.items():
                self._values[index][run] = values

    def _where(self, tensor: Tensor | None = None) -> Location:
        return self.graph.model.locate(self.subgraph.index, tensor=tensor)


def quantization_parameters(tensor: Tensor) -> dict[str, Any]:
    found = tensor.quantization
    return {
        "scales": np.array(found.scales if found else [], np.float32),
        "zero_points": np.array(found.zero_points if found else [], np.int32),
        "quantized_dimension": found.axis if found else 0,
    }


def with_batch(tensor: Tensor, batch: int) -> Tensor:
    return replace(tensor, shape=(batch, *tensor.shape[1:]))


def open_session(
    model: Model, entry: int, signature: str | None, batches: Batches, preserve_all: bool
) -> Session:
    """Return a session for these batches. A fixed batch size makes it run once for each sample."""
    plain = Interpreter(model, signature=signature)
    if not batches:
        return Session(plain, preserve_all)
    with suppress(RuntimeFailure):
        # An offline plan holds only for the stored sizes.
        opened = _opened(model, entry, batches)
        return Session(Interpreter(opened, signature=signature, planner=plan_greedy), preserve_all)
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
