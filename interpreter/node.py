"""One operator of the runtime graph, as its configure step sees it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.findings import Finding, Refusal, Verdict
from microtwin.interpreter.fixed_point import Arithmetic
from microtwin.schema import ExecutionError, Location, Operator, Options, Tensor
from microtwin.schema.attributes import decode_attributes
from microtwin.schema.model import ABSENT
from microtwin.schema.tensor import Array, Shape, squeezed
from microtwin.schema.validation import shape_fault

if TYPE_CHECKING:
    from microtwin.interpreter.graph import Graph

FIXED_SHAPES = "Convert the model with fixed input shapes, batch size included"

_VANISHING_SCALE = float(np.finfo(np.float32).tiny)
"""Stands in for the scale 0 of an all-zero constant. Its multipliers are 0 too, and it divides."""


class Node:
    def __init__(self, graph: Graph, subgraph: int, operator: Operator) -> None:
        self.graph = graph
        self.subgraph = subgraph
        self.operator = operator
        self.params: Any = None
        """What configure returned."""
        self.folded = False
        """Whether the outputs were computed once, at configure time."""
        self.scratch: list[int] = []
        self.inplace_inputs: tuple[int, ...] = ()
        self.multiply_adds = 0
        self._tensors = graph.tensors[subgraph]

    # What the file says.

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def options(self) -> Options:
        return self.operator.options

    @property
    def userdata(self) -> bytes:
        """A custom operator's raw options."""
        return self.operator.custom_options

    @property
    def attributes(self) -> dict[str, Any]:
        """A custom operator's options, decoded from their FlexBuffer map."""
        return decode_attributes(self.userdata, self.location())

    @property
    def arithmetic(self) -> Arithmetic:
        return self.graph.arithmetic

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that are present."""
        return [self._tensors[index] for index in self.operator.inputs if index != ABSENT]

    @property
    def outputs(self) -> list[Tensor]:
        return [self._tensors[index] for index in self.operator.outputs]

    @property
    def output(self) -> Tensor:
        return self._tensors[self.operator.outputs[0]]

    def optional_input(self, position: int) -> Tensor | None:
        indices = self.operator.inputs
        if position >= len(indices) or indices[position] == ABSENT:
            return None
        return self._tensors[indices[position]]

    def input(self, position: int, rank: int | None = None) -> Tensor:
        tensor = self.optional_input(position)
        if tensor is None:
            raise self.error(f"input {position} is missing")
        if rank is not None and len(tensor.shape) != rank:
            raise self.error(f"is {tensor.describe()}, but must have rank {rank}", tensor)
        return tensor

    def known(self, position: int) -> Array | None:
        """An input's values if they never change: stored in the file, or folded from such."""
        tensor = self.optional_input(position)
        return None if tensor is None else self.graph.known(self.subgraph, tensor.index)

    def constant(self, position: int, *, tflm_needs_stored: bool = True) -> Array:
        """The values of an input that decides a shape, and so must be known."""
        tensor, values = self.input(position), self.known(position)
        if values is None:
            message = "depends on the data, but decides a shape, and the arena needs fixed shapes"
            raise self.error(message, tensor, FIXED_SHAPES, cause="shape")
        if tensor.data is None and tflm_needs_stored:
            message = "is computed by the graph, but TFLM needs a stored constant here"
            self.tflm_refuses(message, tensor, FIXED_SHAPES, cause="shape")
        return values

    def quantization(self, tensor: Tensor) -> tuple[float, int]:
        """The one scale and zero point of a tensor, checked."""
        found = tensor.quantization
        if found is None or found.per_channel:
            count = len(found.scales) if found else "no"
            raise self.error(f"has {count} scales, but needs exactly one", tensor)
        scale, zero_point = found.scale, found.zero_point
        if scale == 0 and self.graph.known(self.subgraph, tensor.index) is not None:
            scale = _VANISHING_SCALE
        if not (isfinite(scale) and scale > 0):
            raise self.error(f"has the scale {scale}, but needs a positive one", tensor)
        if tensor.dtype.kind in "iu":
            bounds = np.iinfo(tensor.dtype)
            if not bounds.min <= zero_point <= bounds.max:
                raise self.error(f"has the zero point {zero_point}, outside {tensor.type}", tensor)
        return scale, zero_point

    # What the kernel declares.

    def set_output_shape(self, shape: Iterable[int], position: int = 0) -> None:
        """State the shape that follows from the inputs; it must agree with the file's.

        Execute sees this shape. The file may differ in axes of length 1 or ones it left open.
        """
        inferred: Shape = tuple(int(extent) for extent in shape)
        tensor = self.outputs[position]
        if inferred == tensor.shape:
            return
        if fault := shape_fault(inferred):
            raise self.error(f"as computed from the inputs, it {fault}", tensor)
        if squeezed(inferred) != squeezed(tensor.shape):
            message = f"has the shape {list(tensor.shape)}, but the inputs give {list(inferred)}"
            crosses_call = self.subgraph != self.graph.entry and (
                tensor.index in self.graph.model.subgraphs[self.subgraph].outputs
            )
            if not _left_open(tensor, inferred) or tensor.is_variable or crosses_call:
                raise self.error(message, tensor, cause="shape")
            if -1 not in tensor.shape:
                self.tflm_misbehaves(message, tensor, FIXED_SHAPES, cause="shape")
        self._tensors[tensor.index] = replace(tensor, shape=inferred)

    def request_scratch(self, nbytes: int) -> int:
        """Reserve arena bytes for this operator's step; returns their index in `io.scratch`."""
        self.require(nbytes >= 0, f"asks for {nbytes} bytes of scratch")
        self.scratch.append(int(nbytes))
        return len(self.scratch) - 1

    def allow_inplace(self, *positions: int) -> None:
        """Declare that the first output may lie exactly on any of these inputs."""
        self.inplace_inputs = tuple(p for p in positions if self.optional_input(p) and self.outputs)

    def state(self, shape: Shape, dtype: DTypeLike, initial: ArrayLike = 0) -> Array:
        """An array that lasts from run to run, and that a reset sets back to `initial`."""
        if fault := shape_fault(shape):
            raise self.error(f"its state {fault}")
        return self.graph.state.allocate(shape, dtype, initial, self.location())

    def fold(self, *values: ArrayLike) -> None:
        """Declare the outputs' values, for an operator that needs no data to compute them."""
        for tensor, value in zip(self.outputs, values, strict=True):
            self.graph.store_folded(self, tensor)[...] = value
        self.folded = True

    # How it objects.

    def location(self, tensor: Tensor | None = None) -> Location:
        return self.graph.model.locate(self.subgraph, self.operator, tensor)

    def error(
        self,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: str = "invalid",
    ) -> Refusal:
        """The error to raise from configure."""
        refusal = Refusal(message, self.location(tensor), fix)
        refusal.cause = cause
        return refusal

    def require(self, condition: object, message: str, tensor: Tensor | None = None) -> None:
        if not condition:
            raise self.error(message, tensor)

    def failure(self, message: str, fix: str | None = None) -> ExecutionError:
        """The error to raise from execute."""
        return ExecutionError(message, self.location(), fix)

    def tflm_refuses(
        self,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: str = "options",
    ) -> None:
        """Record that TFLM always fails on this node, which we run all the same."""
        self.graph.findings.append(
            Finding(Verdict.TFLM_REFUSES, cause, self.location(tensor), message, fix)
        )

    def tflm_misbehaves(
        self,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: str = "options",
    ) -> None:
        """Record that TFLM loads this node but may abort or miscompute; we give the right value."""
        self.graph.findings.append(
            Finding(Verdict.TFLM_MISBEHAVES, cause, self.location(tensor), message, fix)
        )


def _left_open(tensor: Tensor, inferred: Shape) -> bool:
    declared = tensor.shape_signature or tensor.shape
    if not declared:  # Writers that infer no shapes leave them empty.
        return True
    return len(declared) == len(inferred) and all(
        extent in (-1, actual) for extent, actual in zip(declared, inferred, strict=True)
    )
