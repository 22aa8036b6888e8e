"""What SVDF, LSTM and GRU share."""

from collections.abc import Callable
from math import prod

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.ops.common.output_stage import fused_activation
from microtwin.schema import Activation, Array, Shape, Tensor

FLOAT_ACTIVATIONS: dict[int, Callable[[Array], Array]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.RELU_N1_TO_1: lambda x: np.clip(x, -1, 1),
    Activation.RELU6: lambda x: np.clip(x, 0, 6),
    Activation.TANH: np.tanh,
    Activation.SIGN_BIT: lambda x: np.signbit(x).astype(x.dtype),
}


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def float_activation(node: Node) -> int:
    """The node's key into FLOAT_ACTIVATIONS."""
    activation = fused_activation(node)
    node.require(activation in FLOAT_ACTIVATIONS, f"has the unknown activation {activation}")
    return activation


def state_variable(node: Node, position: int, shape: Shape) -> Tensor:
    state = node.input(position)
    node.require(state.is_variable, "holds state, so it must be a variable", state)
    message = f"is {state.describe()}, but the state must be {list(shape)}"
    node.require(state.size == prod(shape), message, state)
    return state


def limit_steps(node: Node, steps: int) -> None:
    node.graph.limits.enforce("iterations", steps, "its number of time steps", node.location())
