"""Configuring a weighted sum: its tensors checked, and its kind and multipliers chosen."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Literal

import numpy as np

from microtwin.interpreter.core import Node, configures, primitives
from microtwin.interpreter.core.primitives import InputQuantizer, WeightedSum
from microtwin.interpreter.core.traits import WEIGHTED
from microtwin.interpreter.ops.common import quirks
from microtwin.interpreter.ops.common.requantization import output_requantization
from microtwin.schema import Array, Tensor, integer_range

Scaling = Literal["float64", "versioned product", "versioned quotient", "real"]
"""How input scale * weight scale / output scale is computed: all in float64; the product, or all
of it, in the precision of the TFLM version; or in float64 and never made fixed point."""

_INT32_TYPE_CODE = 2

layer = partial(
    configures,
    types=[
        "float32, float32, float32? -> float32",
        "int8, int8|int4, int32? -> int8",
        "int16, int8, int32|int64? -> int16",
    ],
    extra_types=[
        "uint8, uint8, int32? -> uint8",
        "int16, int16|int4, int32|int64? -> int16",
        "float32, int8|int4|uint8|int16, float32? -> float32",
    ],
    roles=WEIGHTED,
)
"""Registers an operator whose inputs are data, weights and a bias."""


@dataclass(slots=True, eq=False)
class SumOperands:
    """The tensors of one sum. A kernel edits these to say what TFLM makes of the file's."""

    data: Tensor
    weights: Tensor
    bias: Tensor | None
    output: Tensor
    channel_axis: int
    weight_values: Array | None
    bias_values: Array | None

    @property
    def channels(self) -> int:
        return self.weights.shape[self.channel_axis]

    @property
    def is_integer(self) -> bool:
        return self.data.type != "float32"

    @property
    def runs_in_tflm(self) -> bool:
        """Whether TFLM has an integer kernel for these types, so that its quirks apply."""
        types = self.data.type, self.weights.type
        return types in (("int8", "int8"), ("int8", "int4"), ("int16", "int8"))


def read_sum_operands(
    node: Node, channel_axis: int, data: int = 0, weights: int = 1, bias: int | None = 2
) -> SumOperands:
    """Return a sum's checked tensors. `data`, `weights` and `bias` are positions of inputs."""
    operands = SumOperands(
        node.input(data),
        node.input(weights),
        None if bias is None else node.optional_input(bias),
        node.output,
        channel_axis,
        node.known(weights),
        None if bias is None else node.known(bias),
    )
    for tensor in (operands.data, operands.weights):
        node.require(tensor.size, "is empty", tensor)
    if operands.bias is not None and operands.bias.size != operands.channels:
        message = f"has {operands.bias.size} values for {operands.channels} channels"
        raise node.error(message, operands.bias)
    return operands


def has_wide_accumulator(node: Node, operands: SumOperands) -> bool:
    """Return whether it sums in 64 bits. For int16 data, the type of the bias decides."""
    if operands.data.type != "int16":
        return False
    if operands.weights.type == "int16":  # Two products would fill 32 bits.
        return True
    if operands.bias is not None:
        return operands.bias.type == "int64"
    return bool(node.options.get("quantized_bias_type") != _INT32_TYPE_CODE)


def channel_quantization(node: Node, weights: Tensor, axis: int) -> tuple[Array, Array]:
    """Return the float32 scales and the zero points: one each, or one per index of `axis`."""
    found = weights.quantization
    if found is None:
        raise node.error("has no scale", weights)
    count, channels = len(found.scales), weights.shape[axis]
    # TFLM only compares the named axis' length with the count, then scales the output channels.
    named = weights.shape[found.axis] if 0 <= found.axis < len(weights.shape) else None
    if found.per_channel and not count == channels == named:
        message = f"has {count} scales along axis {found.axis}, but needs 1, or {channels} along"
        raise node.error(f"{message} axis {axis}", weights)
    if found.per_channel and found.axis != axis and np.ptp(found.scales):
        message = f"has its scales along axis {found.axis}; TFLM, like microtwin, takes axis {axis}"
        fix = "Quantise the weights per output channel"
        node.tflm_misbehaves("scale-axis", message, weights, fix, reproduced=True)
    scales = found.scales.tolist()
    usable = min(scales) >= 0 and sum(scales) < inf  # The sum is NaN if any is.
    node.require(usable, "has a scale that is negative or not finite", weights)
    (least, most), zero_points = integer_range(weights.dtype), found.zero_points.tolist()
    if min(zero_points) < least or max(zero_points) > most:
        raise node.error(f"has a zero point outside {weights.type}", weights)
    return found.scales, found.zero_points


def configure_sum(
    node: Node,
    operands: SumOperands,
    quantizer: InputQuantizer | None,
    *,
    wide: bool = False,
    scaling: Scaling = "float64",
    activation: int | None = None,
) -> WeightedSum:
    """Return the weighted sum of these operands. `wide` and `scaling` are for integer data.

    `quantizer` is how LiteRT quantises float data that meets integer weights, if it does.
    """
    data, weights, output = operands.data, operands.weights, operands.output
    bias = operands.bias_values if operands.bias else np.zeros(operands.channels, data.dtype)
    along = [1] * len(weights.shape)
    along[operands.channel_axis] = -1
    fields: dict[str, Any] = {
        "input_zero_point": 0,
        "weight_zero_points": np.zeros([1] * len(along), np.int32),
        "channel_axis": operands.channel_axis,
        "wide": wide,
        "weights": operands.weight_values,
        "bias": None if bias is None else bias.reshape(-1),
        "input_type": data.dtype,
    }
    if "float32" in (data.type, weights.type) or scaling == "real":
        fields["requantization"] = output_requantization(node, None, activation, output)
    if weights.type == "float32":
        return WeightedSum(**fields)
    scales, zero_points = channel_quantization(node, weights, operands.channel_axis)
    signed = not operands.is_integer and node.graph.model.format == "tflite"
    if signed:
        message = "is int16, which only Circle models may pair with float data"
        node.require(weights.type != "int16", message, weights)
    else:
        fields["weight_zero_points"] = zero_points.astype(np.int32).reshape(along)
    if signed and quantizer is not None:
        return primitives.HybridSum(**fields, scales=scales, quantizer=quantizer)
    if not operands.is_integer:
        return primitives.DequantizedSum(**fields, scales=scales.reshape(along), signed=signed)
    input_scale, fields["input_zero_point"] = node.quantization(data)
    factors = _factors(node, scaling, input_scale, scales, node.quantization(output)[0])
    _report_ignored_bias_scale(node, operands, factors)
    if scaling == "real":
        return primitives.RealScaledSum(**fields, factors=factors)
    largest_sum = (
        weights.size
        // operands.channels
        * quirks.largest_steps(data)
        * quirks.largest_steps(weights)
    )
    multiplier = quirks.checked_multiplier(node, factors, largest_sum, wide=wide)
    fields["requantization"] = output_requantization(node, multiplier, activation, output)
    return WeightedSum(**fields)


def _report_ignored_bias_scale(node: Node, operands: SumOperands, factors: Array) -> None:
    bias, values, output = operands.bias, operands.bias_values, operands.output.quantization
    if bias is None or values is None or bias.quantization is None or output is None:
        return
    scales = bias.quantization.scales
    if values.size != bias.size or len(scales) not in (1, bias.size) or not scales.any():
        return
    # A writer may keep one scale, the first, for a bias that has one for each channel.
    meant = scales / output.scale if len(scales) >= len(factors) else factors
    allowed = 2 * 256 ** (operands.output.dtype.itemsize - 1)  # Two steps of int8.
    if (steps := np.abs(values.reshape(-1) * (meant - factors)).max()) > allowed:
        node.tflm_misbehaves(
            "ignored-bias-scale",
            f"has another scale than input times weights, which TFLM takes: {steps:,.0f} steps off",
            bias,
            "Quantise the bias with that scale",
            doubt="the values may be right, and only the stored scale wrong",
            reproduced=True,
        )


def _factors(node: Node, scaling: Scaling, data: float, weights: Array, output: float) -> Array:
    precision = node.arithmetic.precision if scaling.startswith("versioned") else np.float64
    product = precision(data) * weights.astype(precision)
    if scaling != "versioned quotient":
        product = product.astype(np.float64)
    return np.asarray(product / np.float32(output), np.float64)


def without_output_zero_point(total: WeightedSum) -> WeightedSum:
    return replace(total, requantization=replace(total.requantization, zero_point=0))


def row_quantizer(node: Node) -> InputQuantizer:
    return InputQuantizer((-1,), bool(node.options.get("asymmetric_quantize_inputs")))
