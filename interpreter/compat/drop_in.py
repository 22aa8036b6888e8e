"""What the two drop-in interpreters share: tensors that are set and read between invokes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from microtwin.interpreter.interpreter import Interpreter
from microtwin.interpreter.runtime.arguments import match_inputs
from microtwin.schema import Array, Location, MicrotwinError, Subgraph, Tensor
from microtwin.static_alloc import TensorKey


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
        """By run."""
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
