"""CONV_2D and DEPTHWISE_CONV_2D."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.kernels.common import weighted_sum
from microtwin.interpreter.kernels.common.weighted_sum import WeightedSum, configure_weighted_sum
from microtwin.interpreter.kernels.common.window import Window, configure_window
from microtwin.interpreter.node import Node
from microtwin.interpreter.operands import Operands
from microtwin.interpreter.registry import configures, executes
from microtwin.schema import Op


@dataclass(frozen=True, slots=True)
class Convolution:
    window: Window
    sum: WeightedSum
    groups: int


@configures(Op.CONV_2D, types=weighted_sum.TYPES)
def configure_conv_2d(node: Node) -> Convolution:
    weights = node.input(1, rank=4)
    channels, height, width, group_depth = weights.shape
    depth = node.input(0, rank=4).shape[3]
    groups = depth // group_depth if group_depth else 0
    node.require(
        groups and depth == groups * group_depth and channels % groups == 0,
        f"is {weights.describe()}, which does not fit an input with {depth} channels",
        weights,
    )
    window = configure_window(node, (height, width), channels)
    node.multiply_adds = node.output.size * height * width * group_depth
    return Convolution(window, configure_weighted_sum(node, channel_axis=0), groups)


@executes(Op.CONV_2D)
def conv_2d(conv: Convolution, io: Operands) -> None:
    groups = conv.groups
    data, weights = conv.sum.operands(
        io.inputs[0],
        io.inputs[1],
        arrange=lambda w: w.reshape(groups, len(w) // groups, -1).swapaxes(1, 2),
    )
    sums = [
        conv.window.patches(part).reshape(-1, len(matrix)) @ matrix
        for part, matrix in zip(np.split(data, groups, axis=3), weights, strict=True)
    ]
    conv.sum.finish(np.hstack(sums), io.inputs, io.output)


@configures(Op.DEPTHWISE_CONV_2D, types=weighted_sum.TYPES)
def configure_depthwise_conv_2d(node: Node) -> Convolution:
    weights = node.input(1, rank=4)
    one, height, width, channels = weights.shape
    depth = node.input(0, rank=4).shape[3]
    node.require(
        one == 1 and depth and channels % depth == 0,
        f"is {weights.describe()}, which does not fit an input with {depth} channels",
        weights,
    )
    window = configure_window(node, (height, width), channels)
    node.multiply_adds = node.output.size * height * width
    return Convolution(window, configure_weighted_sum(node, channel_axis=3), groups=depth)


@executes(Op.DEPTHWISE_CONV_2D)
def depthwise_conv_2d(conv: Convolution, io: Operands) -> None:
    data, weights = conv.sum.operands(io.inputs[0], io.inputs[1], arrange=lambda w: w[0])
    data = np.repeat(data, weights.shape[2] // conv.groups, axis=3)
    sums = np.einsum("nyxhwc,hwc->nyxc", conv.window.patches(data), weights)
    conv.sum.finish(sums, io.inputs, io.output)
