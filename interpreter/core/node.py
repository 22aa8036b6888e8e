"""One operator of the runtime graph, as its configure step sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.core import primitives
from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.context import GraphContext
from microtwin.interpreter.core.findings import Cause, Finding, Refusal, Verdict
from microtwin.interpreter.core.fixed_point import Arithmetic
from microtwin.interpreter.core.primitives import Primitive
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.schema import (
    ABSENT,
    Array,
    ExecutionError,
    Location,
    Operator,
    Options,
    Shape,
    Tensor,
    decode_attributes,
    integer_range,
    shape_fault,
    squeezed,
)

_VANISHING_SCALE = float(np.finfo(np.float32).tiny)
"""Stands in for the scale 0 of an all-zero constant. Its multipliers are 0 too, and it divides."""
_UNCONFIGURED = Primitive()

PrimitiveT = TypeVar("PrimitiveT", bound=Primitive)


class Node:
    """One operator as a kernel's `configure` sees it: what the file says, and how to object."""

    def __init__(
        self,
        graph: GraphContext[Node],
        subgraph: int,
        operator: Operator,
        traits: Trait,
        roles: Roles,
    ) -> None:
        """Wrap an operator. The nodes before it must be configured, as they settle its shapes."""
        self.graph = graph
        self.subgraph = subgraph
        self.operator = operator
        self.traits = traits
        self.roles = roles
        self.primitive = _UNCONFIGURED
        """What configuring returned, for a back end to execute."""
        self.resolve: Callable[[Sequence[Array]], Primitive] = lambda inputs: _UNCONFIGURED
        """For a `Deferred` primitive: from one run's inputs to that run's primitive."""
        self.folded = False
        """Whether the outputs were computed once, at configure time."""
        self.scratch: list[int] = []
        """The arena bytes of a user's kernel, or else those of TFLM's reference kernel."""
        self.inplace_inputs: tuple[int, ...] = ()
        self.multiply_adds = 0
        self._tensors = tensors = graph.tensors[subgraph]
        self._inputs = [tensors[index] for index in operator.inputs if index != ABSENT]
        self._outputs = [tensors[index] for index in operator.outputs]
        self._name = operator.name

    # What the file says.

    @property
    def name(self) -> str:
        return self._name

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
        arithmetic = self.graph.arithmetic
        is_exempt = self.operator.opcode in arithmetic.in_float64
        return replace(arithmetic, precision=np.float64) if is_exempt else arithmetic

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that are present."""
        return self._inputs.copy()

    @property
    def outputs(self) -> list[Tensor]:
        return self._outputs.copy()

    @property
    def output(self) -> Tensor:
        return self._outputs[0]

    @property
    def operands(self) -> list[Tensor | None]:
        """The inputs by position, with None for an absent one."""
        return [None if i == ABSENT else self._tensors[i] for i in self.operator.inputs]

    @property
    def data_positions(self) -> list[int]:
        """The positions of the inputs that are present and hold activations."""
        listed, inputs = self.roles.data, self.operator.inputs
        return [p for p, i in enumerate(inputs) if i != ABSENT and (listed is None or p in listed)]

    @property
    def data(self) -> Tensor:
        """The first input that holds activations."""
        return self.input(self.roles.data[0] if self.roles.data else 0)

    @property
    def weights(self) -> Tensor | None:
        return None if self.roles.weights is None else self.optional_input(self.roles.weights)

    @property
    def bias(self) -> Tensor | None:
        return None if self.roles.bias is None else self.optional_input(self.roles.bias)

    def is_constant(self, tensor: Tensor) -> bool:
        """Return whether the file stores a tensor's values, or they were folded from such."""
        return self.graph.is_constant(self.subgraph, tensor)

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
        """Return an input's values if it is constant, in the file or by folding, or else None."""
        tensor = self.optional_input(position)
        return None if tensor is None else self.graph.known(self.subgraph, tensor.index)

    def constant(self, position: int, *, tflm_needs_stored: bool = True) -> Array:
        """Return the values of an input that decides a shape, and so must be known."""
        tensor, values = self.input(position), self.known(position)
        if values is None:
            message = "depends on the data, but decides a shape, and the arena needs fixed shapes"
            raise self.error(message, tensor, FIXED_SHAPES, cause=Cause.SHAPE)
        if tensor.data is None and tflm_needs_stored:
            message = "is computed by the graph, but TFLM needs a stored constant here"
            self.tflm_refuses("computed-operand", message, tensor, FIXED_SHAPES, cause=Cause.SHAPE)
        return values

    def quantization(self, tensor: Tensor) -> tuple[float, int]:
        """Return the one scale and zero point of a tensor, checked."""
        if checked := self.graph.checked_scales.get(tensor):
            return checked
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
            low, high = integer_range(tensor.dtype)
            if not low <= zero_point <= high:
                raise self.error(f"has the zero point {zero_point}, outside {tensor.type}", tensor)
        if found.scale:  # Otherwise the answer depends on what has been folded by now.
            self.graph.checked_scales[tensor] = scale, zero_point
        return scale, zero_point

    # What configuring made of it.

    def primitive_as(self, kind: type[PrimitiveT]) -> PrimitiveT:
        """Return the primitive, which the caller knows to be of this class."""
        assert isinstance(self.primitive, kind), f"{self.name} has no {kind.__name__}"
        return self.primitive

    @property
    def window(self) -> primitives.Window:
        """The window of a convolution, a transposed convolution or a pool."""
        return self.primitive_as(primitives.Windowed).window

    @property
    def weighted_sum(self) -> primitives.WeightedSum:
        """The weights and requantisation of a convolution or a matrix product."""
        return self.primitive_as(primitives.Weighted).sum

    # What the kernel declares.

    def set_output_shape(self, shape: Iterable[int], position: int = 0) -> None:
        """State the shape that follows from the inputs; it must agree with the file's.

        Execute sees this shape. The file may differ in axes of length 1 or ones it left open.
        """
        inferred: Shape = tuple(map(int, shape))
        tensor = self._outputs[position]
        if inferred == tensor.shape:
            return
        if fault := shape_fault(inferred):
            raise self.error(f"as computed from the inputs, it {fault}", tensor)
        if squeezed(inferred) != squeezed(tensor.shape):
            message = f"has the shape {list(tensor.shape)}, but the inputs give {list(inferred)}"
            results = self.graph.model.subgraphs[self.subgraph].outputs
            crosses_call = self.subgraph != self.graph.entry and tensor.index in results
            if not _left_open(tensor, inferred) or tensor.is_variable or crosses_call:
                raise self.error(message, tensor, cause=Cause.SHAPE)
        self._reshape_output(position, inferred)

    def _reshape_output(self, position: int, shape: Shape) -> None:
        tensor = self._outputs[position] = replace(self._outputs[position], shape=shape)
        self._tensors[tensor.index] = tensor

    def _close_open_shapes(self) -> None:
        """Give open output shapes some size after a refusal, so that later nodes can be checked."""
        for position, tensor in enumerate(self._outputs):
            if -1 in tensor.shape:
                self._reshape_output(position, tuple(map(abs, tensor.shape)))

    def request_scratch(self, nbytes: int) -> int:
        """Reserve arena bytes for this operator's step; returns their index in `io.scratch`."""
        self.require(nbytes >= 0, f"asks for {nbytes} bytes of scratch")
        self.scratch.append(int(nbytes))
        return len(self.scratch) - 1

    def allow_inplace(self, *positions: int) -> None:
        """Declare that the first output may lie exactly on any of these inputs."""
        self.inplace_inputs = tuple(filter(self.optional_input, positions)) if self._outputs else ()

    def state(self, shape: Shape, dtype: DTypeLike, initial: ArrayLike = 0) -> Array:
        """Return an array that lasts from run to run, and that a reset sets back to `initial`."""
        if fault := shape_fault(shape):
            raise self.error(f"its state {fault}")
        return self.graph.state.allocate(shape, dtype, initial, self.location())

    def fold(self, *values: ArrayLike) -> primitives.Constant:
        """Declare the outputs' values, for an operator that needs no data to compute them."""
        for tensor, value in zip(self.outputs, values, strict=True):
            self.graph.store_folded(self.subgraph, tensor, self.location(tensor))[...] = value
        self.folded = True
        return primitives.Constant()

    def defer(
        self, positions: Sequence[int], derive: Callable[..., Primitive]
    ) -> primitives.Deferred:
        """Configure anew in each run, as `derive(*values)` of the inputs at these positions."""

        def resolve(inputs: Sequence[Array]) -> Primitive:
            try:
                return derive(*(inputs[position] for position in positions))
            except Refusal as refusal:
                raise self.failure(refusal.message, refusal.fix) from None

        self.resolve = resolve
        return primitives.Deferred(tuple(positions))

    # How it objects.

    def location(self, tensor: Tensor | None = None) -> Location:
        return self.graph.model.locate(self.subgraph, self.operator, tensor)

    def error(
        self,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: Cause = Cause.INVALID,
    ) -> Refusal:
        """Return the error to raise from configure."""
        refusal = Refusal(message, self.location(tensor), fix)
        refusal.cause = cause
        return refusal

    def require(self, condition: object, message: str, tensor: Tensor | None = None) -> None:
        if not condition:
            raise self.error(message, tensor)

    def failure(self, message: str, fix: str | None = None) -> ExecutionError:
        """Return the error to raise from execute."""
        return ExecutionError(message, self.location(), fix)

    def tflm_refuses(
        self,
        defect: str,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: Cause = Cause.OPTIONS,
        doubt: str | None = None,
    ) -> None:
        """Report that TFLM fails on this node, which we run all the same. `defect` is the id."""
        where = self.location(tensor)
        finding = Finding(Verdict.TFLM_REFUSES, cause, where, message, fix, doubt, defect)
        self.graph.findings.append(finding)

    def tflm_misbehaves(
        self,
        defect: str,
        message: str,
        tensor: Tensor | None = None,
        fix: str | None = None,
        *,
        cause: Cause = Cause.OPTIONS,
        doubt: str | None = None,
        reproduced: bool = False,
    ) -> None:
        """Report that TFLM loads this node, but aborts or miscomputes.

        It is an error, or a warning if `doubt` says why a run may go right. We compute the right
        value, or TFLM's if the fault is `reproduced`.
        """
        where, verdict = self.location(tensor), Verdict.TFLM_MISBEHAVES
        finding = Finding(verdict, cause, where, message, fix, doubt, defect, reproduced)
        self.graph.findings.append(finding)


def _left_open(tensor: Tensor, inferred: Shape) -> bool:
    declared = tensor.shape_signature or tensor.shape
    if not declared:  # Writers that infer no shapes leave them empty.
        return True
    return len(declared) == len(inferred) and all(
        extent in (-1, actual) for extent, actual in zip(declared, inferred, strict=True)
    )
