"""Configuring a weighted sum: its tensors checked, and its kind and multipliers chosen."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from microtwin.interpreter.fixed_point import Multiplier
from microtwin.interpreter.kernels.common.hybrid import DequantizedSum, HybridSum, InputQuantizer
from microtwin.interpreter.kernels.common.output_stage import output_stage
from microtwin.interpreter.kernels.common.weighted_sum import RealScaledSum, WeightedSum
from microtwin.interpreter.node import Node
from microtwin.schema import Tensor
from microtwin.schema.tensor import Array

Scaling = Literal["float64", "versioned product", "versioned quotient", "real"]
"""How input scale * weight scale / output scale is computed: all in float64; the product, or all
of it, in the precision of the TFLM version; or in float64 and never made fixed point."""

_INT32_TYPE_CODE = 2
_LARGEST_SHIFT = {"double": 30, "single": 30, "wide": 7}

TYPES = (
    "float32, float32, float32? -> float32",
    "int8, int8|int4, int32? -> int8",
    "int16, int8, int32|int64? -> int16",
)
EXTRA_TYPES = (
    "uint8, uint8, int32? -> uint8",
    "int16, int16|int4, int32|int64? -> int16",
    "float32, int8|int4|uint8|int16, float32? -> float32",
)


@dataclass(frozen=True, slots=True, eq=False)
class Terms:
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


def read_terms(
    node: Node, channel_axis: int, data: int = 0, weights: int = 1, bias: int | None = 2
) -> Terms:
    """The last three are positions among the node's inputs."""
    terms = Terms(
        node.input(data),
        node.input(weights),
        None if bias is None else node.optional_input(bias),
        node.output,
        channel_axis,
        node.known(weights),
        None if bias is None else node.known(bias),
    )
    for tensor in (terms.data, terms.weights):
        node.require(tensor.size, "is empty", tensor)
    if terms.bias is not None:
        message = f"has {terms.bias.size} values for {terms.channels} channels"
        node.require(terms.bias.size == terms.channels, message, terms.bias)
    if terms.weights.type == "int4":
        node.request_scratch(terms.weights.size)
    return terms


def has_wide_accumulator(node: Node, terms: Terms) -> bool:
    """For int16 data, the type of the bias picks the accumulator, and with it the rounding."""
    if terms.data.type != "int16":
        return False
    if terms.weights.type == "int16":  # Two products would fill 32 bits.
        return True
    if terms.bias is not None:
        return terms.bias.type == "int64"
    return bool(node.options.get("quantized_bias_type") != _INT32_TYPE_CODE)


def channel_quantization(node: Node, weights: Tensor, axis: int) -> tuple[Array, Array]:
    """The float32 scales and the zero points: one of each, or one for each index of `axis`."""
    found = weights.quantization
    if found is None:
        raise node.error("has no scale", weights)
    count, channels = len(found.scales), weights.shape[axis]
    # TFLM only compares the named axis' length with the count, then scales the output channels.
    named = weights.shape[found.axis] if 0 <= found.axis < len(weights.shape) else None
    if found.per_channel and not count == channels == named:
        message = f"has {count} scales along axis {found.axis}, but needs 1, or {channels} along"
        raise node.error(f"{message} axis {axis}", weights)
    if found.per_channel and found.axis != axis:
        message = f"has its scales along axis {found.axis}; TFLM, like microtwin, takes axis {axis}"
        node.tflm_misbehaves(message, weights, "Quantise the weights per output channel")
    usable = np.isfinite(found.scales).all() and (found.scales >= 0).all()
    node.require(usable, "has a scale that is negative or not finite", weights)
    bounds = np.iinfo(weights.dtype)
    inside = (bounds.min <= found.zero_points) & (found.zero_points <= bounds.max)
    node.require(inside.all(), f"has a zero point outside {weights.type}", weights)
    return found.scales, found.zero_points


def checked_multiplier(node: Node, real: Any, *, wide: bool = False) -> Multiplier:
    multiplier = node.arithmetic.multiplier(real)
    multiplier = multiplier.widened() if wide else multiplier
    if multiplier.shift.max() > _LARGEST_SHIFT[multiplier.rounding]:
        message = f"its scales multiply by {np.max(real):g}, more than TFLM's fixed point holds"
        node.tflm_misbehaves(message, fix="Calibrate on data that makes this layer's output vary")
    return multiplier


def configure_sum(
    node: Node,
    terms: Terms,
    quantizer: InputQuantizer | None,
    *,
    wide: bool = False,
    scaling: Scaling = "float64",
    activation: int | None = None,
) -> WeightedSum:
    """`wide` and `scaling` are for integer data.

    `quantizer` is how LiteRT quantises float data that meets integer weights, if it does.
    """
    bias = np.zeros(terms.channels, terms.data.dtype) if terms.bias is None else terms.bias_values
    along = [-1 if axis == terms.channel_axis else 1 for axis in range(len(terms.weights.shape))]
    fields: dict[str, Any] = {
        "input_zero_point": 0,
        "weight_zero_points": np.zeros(1, np.int32).reshape(along),
        "channel_axis": terms.channel_axis,
        "stage": output_stage(node, None, activation, terms.output),
        "wide": wide,
        "weights": terms.weight_values,
        "bias": None if bias is None else bias.reshape(-1),
        "input_type": terms.data.dtype,
    }
    if terms.weights.type == "float32":
        return WeightedSum(**fields)
    scales, zero_points = channel_quantization(node, terms.weights, terms.channel_axis)
    signed = not terms.is_integer and node.graph.model.format == "tflite"
    if signed:
        message = "is int16, which only Circle models may pair with float data"
        node.require(terms.weights.type != "int16", message, terms.weights)
    else:
        fields["weight_zero_points"] = zero_points.astype(np.int32).reshape(along)
    if signed and quantizer is not None:
        return HybridSum(**fields, scales=scales, quantizer=quantizer)
    if not terms.is_integer:
        return DequantizedSum(**fields, scales=scales.reshape(along), signed=signed)
    input_scale, fields["input_zero_point"] = node.quantization(terms.data)
    factors = _factors(node, scaling, input_scale, scales, node.quantization(terms.output)[0])
    if scaling == "real":
        return RealScaledSum(**fields, factors=factors)
    multiplier = checked_multiplier(node, factors, wide=wide)
    fields["stage"] = output_stage(node, multiplier, activation, terms.output)
    return WeightedSum(**fields)


def _factors(node: Node, scaling: Scaling, data: float, weights: Array, output: float) -> Array:
    precision = node.arithmetic.precision if scaling.startswith("versioned") else np.float64
    product = precision(data) * weights.astype(precision)
    if scaling != "versioned quotient":
        product = product.astype(np.float64)
    return np.asarray(product / np.float32(output), np.float64)
