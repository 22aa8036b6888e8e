"""Dropping channels that are constant or unread changes no output."""

import numpy as np
import pytest

from support.builder import Builder
from support.compiled import assert_compiles_exactly, compiled
from support.programs import needs
from support.small_layers import SAME, VALID, convolution, data, dense, like

pytestmark = needs("cc")


def silence(b, channels, *, unread=False):
    """Zero the latest layer's weights for some of its outputs, or of its inputs."""
    tensor = b.graph.tensors[b.graph.operators[-1].inputs[1]]
    buffer = b.model.buffers[tensor.buffer]
    weights = np.array(buffer.data).reshape(tensor.shape)
    weights.swapaxes(0, -1 if unread else 0)[list(channels)] = 0
    buffer.data = weights.ravel()


def channels_of(program):
    return [layer.output.tensor.shape[-1] for layer in program.layers]


def exact(b):
    return assert_compiles_exactly(b.build(), [b.sample() for _ in range(3)])


@pytest.mark.parametrize("seed", range(3))
def test_constant_and_unread_channels_go_through_a_depthwise_layer_and_a_pool(seed):
    b = Builder(seed)
    x = convolution(b, data(b, (1, 6, 6, 3)), (3, 3), 16, output=False)
    silence(b, range(0, 16, 2))
    x = convolution(b, x, (3, 3), 16, depthwise=True, padding=VALID, output=False)
    pooled = like(b, x, (1, 1, 1, 16), output=False)
    window = {"filter_height": 4, "filter_width": 4, "stride_h": 1, "stride_w": 1}
    b.op("AVERAGE_POOL_2D", [x], [pooled], padding=VALID, **window)
    dense(b, pooled, 5)
    silence(b, [1, 3, 5, 7], unread=True)
    assert channels_of(exact(b)) == [4, 4, 4, 5]
    assert channels_of(compiled(b.build(), drop_channels=False)) == [16, 16, 16, 5]


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_constant_beside_padding_stays(depthwise):
    b = Builder(1)
    x = convolution(b, data(b, (1, 5, 5, 2)), (1, 1), 8, output=False)
    silence(b, range(4))
    b.model.buffers[b.graph.tensors[b.graph.operators[0].inputs[2]].buffer].data = np.full(
        8, 5000, np.int32
    ).view(np.uint8)
    x = convolution(b, x, (3, 3), 8, depthwise=depthwise, padding=SAME, output=False)
    convolution(b, x, (1, 1), 3)
    assert channels_of(exact(b)) == [8, 8, 3]


def test_an_output_keeps_its_channels():
    b = Builder(2)
    x = convolution(b, data(b, (1, 4, 4, 2)), (1, 1), 8)
    silence(b, range(4))
    convolution(b, x, (1, 1), 3)
    assert channels_of(exact(b)) == [8, 3]
