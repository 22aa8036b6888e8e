"""Convolutions, depthwise and dense layers in one form, for the emitters that speed them up."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent

import numpy as np

from microtwin.codegen.emitters.weighted import operands
from microtwin.codegen.emitters.windows import column_shape, window_rows
from microtwin.codegen.layer import (
    EMITTERS,
    Argument,
    COperand,
    Layer,
    NotCompiled,
    private_operand,
)
from microtwin.codegen.rescaling import Sums, bound_sums
from microtwin.interpreter.core.primitives import (
    Axis,
    Convolution,
    DType,
    MatrixProduct,
    WeightedSum,
    Window,
)
from microtwin.schema import Array


@dataclass(frozen=True, eq=False)
class OutputRow:
    """The arguments from which a kernel makes one row."""

    rows: Argument
    """The input rows under the window, with NULL for padding."""
    output: Argument
    when: str = ""
    """C for whether the row exists in this iteration, or nothing if it always does."""


class VectorProduct(MatrixProduct):
    """One step within another layer's iteration, such as the sums of an LSTM's gates."""

    row: OutputRow


@dataclass(frozen=True, eq=False)
class Products:
    """A layer with constant weights. A dense one is a 1x1 convolution of an image of width 1."""

    layer: Layer
    total: WeightedSum
    data: COperand
    """Its tensor's shape starts with the batch and ends with the depth."""
    window: Window
    filters: Array
    """[channels, rows, columns, input channels of one group], less their zero points."""
    vector: OutputRow | None = None
    """Set if the layer has its loop already, and this is the only row."""

    @property
    def channels(self) -> int:
        return len(self.filters)

    @property
    def depth(self) -> int:
        return self.data.tensor.shape[-1]

    @property
    def groups(self) -> int:
        return self.depth // int(self.filters.shape[3])

    @property
    def shape(self) -> dict[str, int]:
        """The numbers that kernels know by name."""
        return column_shape(self.window.columns) | {
            "kernel_height": self.window.rows.kernel_size,
            "depth": self.depth,
            "channels": self.channels,
            "groups": self.groups,
            "group_depth": self.depth // self.groups,
            "group_channels": self.channels // self.groups,
            "input_zero_point": self.total.input_zero_point,
        }

    @property
    def shares_weights(self) -> bool:
        """Whether other layers read the same weights, as the steps of an unrolled LSTM do."""
        node = self.layer.node
        assert node
        subgraph = node.graph.model.subgraphs[node.subgraph]
        return not self.vector and len(subgraph.readers(operands(self.layer)[1].tensor.index)) > 1

    @cached_property
    def sums(self) -> Sums:
        """The bounded sums of an integer layer. Their weights are int8."""
        return byte_sums(self.total, self.filters)

    def require(self, *types: str) -> None:
        """Leave the layer to the next emitter, unless its input and output have such types."""
        if not {self.data.dtype.name, self.layer.output.dtype.name} <= set(types):
            raise NotCompiled(f"is not {' or '.join(types)}")

    def output_rows(self, together: int = 1) -> list[OutputRow]:
        """Set the layer's loop, and return an iteration's rows: up to so many, in order."""
        if self.vector:
            return [self.vector]
        layer, axis, batches = self.layer, self.window.rows, self.data.tensor.shape[0]
        height = axis.kernel_size + (together - 1) * axis.stride
        is_ragged = batches > 1 and axis.output % together
        if axis.dilation > 1 or axis.output < together or is_ragged:
            together, height = 1, axis.kernel_size
        steps = -(-axis.output // together)
        joint = replace(axis, output=steps, kernel_size=height, stride=axis.stride * together)
        rows = window_rows(layer, self.data, joint)
        view = layer.write(layer.output, self.window.columns.output * self.channels, together)
        return [
            OutputRow(
                rows + index * axis.stride,
                view.at(f"row * {together} + {index}" if together > 1 else "row"),
                f"row < {steps - 1}" * ((steps - 1) * together + index >= axis.output),
            )
            for index in range(together)
        ]

    def padding(self, count: int) -> Argument:
        """Return at least so many zero points. The length is rounded up, for layers to share."""
        values = np.full(1 << (count - 1).bit_length(), self.total.input_zero_point)
        return self.layer.constant("padding", values.astype(self.data.dtype))


def byte_sums(total: WeightedSum, weights: Array) -> Sums:
    """Return the bounded sums of centred weights by channel, if those fit int8."""
    if type(total) is not WeightedSum or total.bias is None or not total.requantization.multiplier:
        raise NotCompiled("has no constant integer sum")
    if not np.array_equal(weights, weights.astype(np.int8)):
        raise NotCompiled("has weights beyond int8")
    return bound_sums(total, weights.astype(np.int8))


def products_of(primitive: Convolution | MatrixProduct, layer: Layer) -> Products:
    vector = primitive.row if isinstance(primitive, VectorProduct) else None
    total, data = primitive.sum, layer.input(0) if vector else operands(layer)[0]
    if type(total) is not WeightedSum or total.weights is None or total.bias is None:
        raise NotCompiled("has weights that are hybrid or computed at run time")
    if not data.size or not total.weights.size:
        raise NotCompiled("is empty")
    if isinstance(primitive, Convolution):
        filters, window = primitive.filters, primitive.window.simplified()
        assert filters is not None
        return Products(layer, total, data, window, filters)
    matrix = total.centred(total.weights)
    if primitive.transpose_data or matrix.size != np.prod(matrix.shape[-2:]):
        raise NotCompiled("has transposed data or several matrices")
    matrix = matrix.reshape(matrix.shape[-2:])
    filters = (matrix if primitive.transpose_weights else matrix.T)[:, None, None]
    height = data.size // filters.shape[3]
    data = replace(data, tensor=replace(data.tensor, shape=(1, height, 1, filters.shape[3])))
    window = Window(Axis(height, height, 1, 1, 1, 0), Axis(1, 1, 1, 1, 1, 0))
    return Products(layer, total, data, window, filters, vector)


def multiply_tuned(
    layer: Layer, total: WeightedSum, source: Argument, target: Argument, dtype: DType
) -> bool:
    """Multiply a vector by a matrix [channels, depth], if an emitter for the core takes it."""
    if total.weights is None:
        return False
    channels, depth = total.weights.shape
    kind = source.type if source.type.startswith("const") else f"const {source.type}"
    row = OutputRow(Argument(f"{kind}const *", "rows"), target)
    primitive = VectorProduct(total, (1, depth), False, True, row)
    data, output = (
        private_operand("vector", np.empty((1, size), element))
        for size, element in ((depth, total.input_type), (channels, dtype))
    )
    for emitter in EMITTERS[MatrixProduct, layer.target.core]:
        step = replace(
            layer, inputs=[data], outputs=[output], loop=replace(layer.loop), lines=[], calls=[]
        )
        with suppress(NotCompiled):
            emitter(primitive, step)
            lines = "\n".join([f"{kind}const rows[1] = {{{source.text}}};", *step.lines])
            layer.lines.append(f"{{\n{indent(lines, '  ')}\n}}")
            layer.calls += step.calls
            layer.loop.scratch = step.loop.scratch
            return True
    return False
