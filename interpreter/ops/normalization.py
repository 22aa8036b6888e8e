"""L2_NORMALIZATION, and Circle's INSTANCE_NORM, RMS_NORM and ROPE."""

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.elementwise import (
    Formula,
    computes,
    sum_in_order,
    through_reals,
)
from microtwin.interpreter.ops.common.output_stage import fused_activation, output_stage
from microtwin.interpreter.ops.common.scale_quirks import report_assumed_scale
from microtwin.schema import Array, Op, Tensor

_SMALLEST_NORM = 1e-6
_L2_RANK = 4
_L2_OUTPUT_BITS = 7
_ROPE_NEOX = 0
_ONE_TYPES = "float32 uint8 int16"


def _last_axis(node: Node) -> int:
    data = node.input(0)
    node.require(data.shape, "is a scalar, but needs an axis to work along", data)
    node.set_output_shape(data.shape)
    return data.shape[-1]


def _require_one_per_channel(node: Node, tensor: Tensor, channels: int) -> None:
    message = f"is {tensor.describe()}, but needs 1 value or {channels}"
    node.require(tensor.size in (1, channels), message, tensor)


@computes(
    Op.L2_NORMALIZATION,
    types=each("T -> T", "float32 int8"),
    extra_types=["uint8 -> uint8"],
    inplace=[0],
    traits=Trait.ROWWISE,
)
def configure_l2_normalization(node: Node) -> Formula:
    """The integer output has the scale 1/128 around the type's middle, whatever the file says."""
    _last_axis(node)
    data, arithmetic = node.input(0), node.arithmetic
    node.require(not fused_activation(node), "has a fused activation, which no runtime allows")
    if len(data.shape) > _L2_RANK:
        node.tflm_refuses(
            "rank-limit", f"has rank {len(data.shape)}, but TFLM allows 4", data, cause=Cause.SHAPE
        )
    if data.type == "float32":
        return Formula(lambda x: x / np.maximum(np.sqrt(sum_in_order(x * x)), _SMALLEST_NORM))
    zero_point, middle = np.int64(node.quantization(data)[1]), np.iinfo(data.dtype).min + 128
    report_assumed_scale(node, (2.0**-_L2_OUTPUT_BITS, middle))

    def normalize(values: Array) -> Array:
        steps = values - zero_point
        inverse = arithmetic.inverse_sqrt(np.square(steps).sum(axis=-1, keepdims=True))
        if data.type == "uint8":  # LiteRT shifts the values, not the multiplier.
            units = inverse.apply(steps << _L2_OUTPUT_BITS)
        else:
            units = inverse.shifted(_L2_OUTPUT_BITS).apply(steps)
        return np.asarray(np.clip(units, -128, 127) + middle)

    return Formula(normalize)


@computes(
    Op.INSTANCE_NORM,
    extra_types=each("T, T, T -> T", _ONE_TYPES),
    inplace=[0],
    traits=Trait.NONE,
    roles=Roles(),
)
def configure_instance_norm(node: Node) -> Formula:
    """Rank 4 is [N, H, W, C], but rank 3 is [N, C, L]."""
    data, *factors = node.inputs
    rank, epsilon = len(data.shape), float(node.options.epsilon)
    node.require(rank in (3, 4), f"is {data.describe()}, but must have rank 3 or 4", data)
    node.set_output_shape(data.shape)
    axes, channel_axis, layout = ((1, 2), 3, (-1,)) if rank == 4 else ((2,), 1, (-1, 1))
    for tensor in factors:
        _require_one_per_channel(node, tensor, data.shape[channel_axis])
    count, stage = max(np.prod([data.shape[axis] for axis in axes]), 1), output_stage(node)

    def normalize(values: Array, gamma: Array, beta: Array) -> Array:
        centred = values - values.sum(axes, np.float64, keepdims=True) / count
        deviation = np.sqrt(np.square(centred).sum(axes, keepdims=True) / count + epsilon)
        return np.asarray(centred / deviation * gamma.reshape(layout) + beta.reshape(layout))

    unclamped = through_reals(node, normalize, 3).function
    return Formula(lambda *inputs: np.clip(unclamped(*inputs), stage.low, stage.high), 3)


@computes(
    Op.RMS_NORM,
    extra_types=each("T, T -> T", _ONE_TYPES),
    inplace=[0],
    traits=Trait.ROWWISE,
    roles=Roles(),
)
def configure_rms_norm(node: Node) -> Formula:
    depth, epsilon = _last_axis(node), float(node.options.epsilon)
    _require_one_per_channel(node, node.input(1), depth)

    def normalize(values: Array, gamma: Array) -> Array:
        mean_square = np.square(values, dtype=np.float64).sum(axis=-1, keepdims=True) / depth
        return np.asarray(gamma.reshape(-1) * values / np.sqrt(mean_square + epsilon))

    return through_reals(node, normalize, 2)


@computes(
    Op.ROPE,
    extra_types=each("T, T, T -> T", _ONE_TYPES),
    inplace=[0],
    traits=Trait.ROWWISE,
    roles=Roles(),
)
def configure_rope(node: Node) -> Formula:
    """As in ONE's runtimes, the first row of each table serves every position."""
    data, depth = node.input(0, rank=4), _last_axis(node)
    if node.options.mode != _ROPE_NEOX:
        message = f"has the mode {node.options.mode}, but only GPT_NEOX (0) is defined"
        raise node.error(message, cause=Cause.OPTIONS)
    node.require(depth % 2 == 0, f"is {data.describe()}, but needs an even last axis", data)
    for table in node.inputs[1:]:
        fits = table.shape[-1:] == (depth,) and table.size >= depth
        node.require(fits, f"is {table.describe()}, but needs rows of {depth}", table)

    def rotate(values: Array, sines: Array, cosines: Array) -> Array:
        lower, upper = np.split(values, 2, axis=-1)
        turned = np.concatenate([-upper, lower], axis=-1)
        return np.asarray(values * cosines.flat[:depth] + turned * sines.flat[:depth])

    return through_reals(node, rotate, 3)
