"""FULLY_CONNECTED."""

from microtwin.interpreter.kernels.common import weighted_sum
from microtwin.interpreter.kernels.common.weighted_sum import WeightedSum, configure_weighted_sum
from microtwin.interpreter.node import Node
from microtwin.interpreter.operands import Operands
from microtwin.interpreter.registry import configures, executes
from microtwin.schema import Op


@configures(Op.FULLY_CONNECTED, types=weighted_sum.TYPES)
def configure_fully_connected(node: Node) -> WeightedSum:
    data, weights = node.input(0), node.input(1, rank=2)
    units, depth = weights.shape
    node.require(
        depth and data.size % depth == 0,
        f"is {weights.describe()}, which does not fit the input {data.describe()}",
        weights,
    )
    rows = data.size // depth
    # TFLM takes any output shape with the right last axis and size, whatever keep_num_dims says.
    if node.output.shape[-1:] != (units,) or node.output.size != rows * units:
        keep = node.options.keep_num_dims and data.shape[-1:] == (depth,)
        node.set_output_shape((*data.shape[:-1], units) if keep else (rows, units))
    node.multiply_adds = rows * weights.size
    return configure_weighted_sum(node, channel_axis=0, versioned_scales=True)


@executes(Op.FULLY_CONNECTED)
def fully_connected(product: WeightedSum, io: Operands) -> None:
    data, weights = product.operands(io.inputs[0], io.inputs[1], arrange=lambda w: w.T)
    product.finish(data.reshape(-1, len(weights)) @ weights, io.inputs, io.output)
