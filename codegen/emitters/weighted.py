"""The sum that all layers with weights compute, and the emitter for matrix products."""

from math import prod

import numpy as np

from microtwin.codegen import nests
from microtwin.codegen.expressions import requantized
from microtwin.codegen.layer import Argument, COperand, Layer, NotCompiled, emits
from microtwin.codegen.text import c_type, literal, narrowed
from microtwin.interpreter.core.primitives import (
    DType,
    MatrixProduct,
    RealScaledSum,
    Weighted,
    WeightedSum,
)
from microtwin.schema import Activation, Array

_QUANTIZE = "Make it float with `microtwin fix --inexact`, or int8 with `microtwin quantize`"


class Sum:
    """A `WeightedSum` as C, for a kernel with the variables `total` and `channel`.

    Its `arguments` are those of the kernel, and their names start with `prefix`.
    """

    def __init__(
        self,
        layer: Layer,
        total: WeightedSum,
        weights: COperand | None = None,
        bias: COperand | None = None,
        prefix: str = "",
    ) -> None:
        """`weights` and `bias` are read only if they are computed at run time."""
        if type(total) not in (WeightedSum, RealScaledSum):
            raise NotCompiled("hybrid (dynamic-range) weights are not compiled", fix=_QUANTIZE)
        self._layer, self._total, self._prefix = layer, total, prefix
        self.arguments: dict[str, Argument | int] = {}
        self.is_real = total.input_type.kind == "f"
        for role, values, operand in (
            ("weights", total.weights, weights),
            ("bias", total.bias, bias),
        ):
            if values is not None:
                self.arguments[prefix + role] = layer.constant(
                    prefix + role,
                    values
                    if role == "weights" or self.is_real
                    else values.astype(np.int64 if total.wide else np.int32),
                )
            else:
                assert operand
                self.arguments[prefix + role] = layer.read(operand).at()
        self._has_bias = total.bias is None or bool(total.bias.any())
        self.type = "float" if self.is_real else "int64_t" if total.wide else "uint32_t"

    def _per_channel(self, role: str, values: Array) -> str:
        name, flat = self._prefix + role, values.ravel()
        if np.all(flat == flat[0]) and flat.dtype.kind != "f":
            self.arguments[name] = int(flat[0])
            return name
        self.arguments[name] = self._layer.constant(
            name, flat if flat.dtype.kind == "f" else narrowed(flat)
        )
        return f"{name}[{'channel' if len(flat) > 1 else 0}]"

    @property
    def has_computed_bytes(self) -> bool:
        """Whether bytes meet bytes that are computed at run time, and have one zero point."""
        total = self._total
        is_plain = total.input_type.itemsize == 1 and not np.ptp(total.weight_zero_points)
        return total.weights is None and is_plain and not total.wide

    def work(self, products: float, outputs: float) -> dict[str, float]:
        kind = self.type.removesuffix("_t")
        work = {f"{kind}_product": products, f"{kind}_output": outputs}
        if self.is_real and not _follows_relu(self._layer):
            work["nonzero_product"] = products  # Floats in software are quick with a zero.
        return work

    def start(self) -> str:
        return f"{self.type} total = 0;"

    def add(self, value: str, index: str) -> str:
        """Return C that adds the product of a value and the weight at an index."""
        total, weight = self._total, f"{self._prefix}weights[{index}]"
        if self.is_real:
            return f"total += {value} * {weight};"
        value = f"({value} - {self._per_channel('zero_point', np.array(total.input_zero_point))})"
        if total.weight_zero_points.any():
            weight = (
                f"({weight} - {self._per_channel('weight_zero_point', total.weight_zero_points)})"
            )
        if total.input_type.itemsize == 1 or (
            total.weights is not None and total.weights.itemsize == 1
        ):
            return f"total += ({self.type})({value} * {weight});"
        return f"total += ({self.type}){value} * ({self.type}){weight};"

    def result(self, dtype: DType) -> str:
        """Return C for the output, after the bias and the requantisation."""
        total, stage, source = self._total, self._total.requantization, self._layer.source
        value, cast = "total", f"(uint{64 if total.wide else 32}_t)"
        if self.is_real:
            value += f" + {self._prefix}bias[channel]" * self._has_bias
            bounds = ", ".join(literal(float(end)) for end in (stage.low, stage.high))
            return f"{source.helper('clamp_float')}({value}, {bounds})"
        if self._has_bias:
            value = f"({cast * total.wide}total + {cast}{self._prefix}bias[channel])"
        value = f"({'int64_t' if total.wide else 'int32_t'}){value}"
        if isinstance(total, RealScaledSum):
            factor = self._per_channel("factor", np.asarray(total.factors, np.float64))
            value = f"round({value} * {factor}) + {stage.zero_point}"
            return f"({c_type(dtype)})fmin(fmax({value}, {stage.low}), {stage.high})"
        numbers = map(np.asarray, stage.multiplier.numbers()) if stage.multiplier else ()
        mantissa_and_shift = map(self._per_channel, ("mantissa", "shift"), numbers)
        return f"({c_type(dtype)})({requantized(source, value, stage, *mantissa_and_shift)})"


def _follows_relu(layer: Layer) -> bool:
    assert layer.node
    subgraph = layer.node.graph.model.subgraphs[layer.node.subgraph]
    writer = subgraph.writer(layer.node.operator.inputs[layer.node.data_positions[0]])
    activation = writer and writer.options.get("fused_activation_function")
    return activation in (Activation.RELU, Activation.RELU6)


def operands(layer: Layer) -> tuple[COperand, COperand, COperand | None]:
    """Return the data, the weights and the bias of a layer with weights."""
    assert layer.node
    roles, inputs = layer.node.roles, dict(enumerate(layer.inputs))
    weights = layer.input(1 if roles.weights is None else roles.weights)  # BATCH_MATMUL has none.
    bias = None if roles.bias is None else inputs.get(roles.bias)
    return layer.input(layer.node.data_positions[0]), weights, bias


def weighted_sum(primitive: Weighted, layer: Layer) -> Sum:
    return Sum(layer, primitive.sum, *operands(layer)[1:])


@emits(MatrixProduct)
def emit_matrix_product(primitive: MatrixProduct, layer: Layer) -> None:
    (data, weights, _), shape = operands(layer), primitive.data_shape
    *weight_batches, depth, channels = weights.tensor.shape
    if primitive.transpose_weights:
        depth, channels = channels, depth
    rows = shape[-1 if primitive.transpose_data else -2]
    batches = np.broadcast_shapes(shape[:-2], tuple(weight_batches))
    matrices = nests.broadcast(batches, [shape[:-2], tuple(weight_batches)])
    layer.repeat(prod(batches) * rows)
    row_stride, step = (1, rows) if primitive.transpose_data else (depth, 1)
    starts = np.add.outer(nests.offsets(matrices, 0) * rows * depth, np.arange(rows) * row_stride)
    total = weighted_sum(primitive, layer)
    text = total.add("input[i * step]", "channel * channel_stride + i * depth_stride")
    result = total.result(layer.output.dtype)
    arguments: dict[str, Argument | int] = {
        "input": nests.read_spans(layer, data, starts.ravel(), (0, (depth - 1) * step + 1))
        if depth
        else layer.read(data).at(),
        **total.arguments,
        "output": layer.write(layer.output, channels).at(),
        "channels": channels,
        "depth": depth,
        "step": step,
        "channel_stride": depth if primitive.transpose_weights else 1,
        "depth_stride": 1 if primitive.transpose_weights else channels,
    }
    matrix = np.repeat(nests.offsets(matrices, 1), rows) * depth * channels
    start = arguments["weights"]
    assert isinstance(start, Argument)
    arguments["weights"] = start + layer.by_row("matrices", matrix)
    if total.has_computed_bytes and channels >= 4 and not layer.target.small:
        arguments["zero_point"] = primitive.sum.input_zero_point
        arguments["weight_zero_point"] = int(primitive.sum.weight_zero_points.flat[0])
        work = {"step": depth * -(-channels // 4), "output": channels, "input": depth}
        return layer.call("tuned/matrix_product", arguments, work=work, result=result)
    return layer.call(
        "matrix_product",
        arguments,
        work=total.work(depth * channels, channels),
        start=total.start(),
        add=text,
        result=result,
    )
