"""CMSIS-NN's safe offsets. The wheel lacks its loops, so the rules meet their measured formula."""

import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import as_graph
from microtwin.tools.check import check_model
from microtwin.tools.optimize import optimize_model
from support.branching import branching_network
from support.builder import Builder

M4, M55 = "cortex-m4-cmsis-nn", "cortex-m55-cmsis-nn"
SIDE = 8


def layer(operator, taps, stride, depth, channels):
    b, side = Builder(), SIDE // stride
    shape = (channels, taps, taps, depth) if operator == "CONV_2D" else (1, taps, taps, channels)
    inputs = [b.input((1, SIDE, SIDE, depth), "int8", 0.1), b.random_constant(shape, "int8", 0.01)]
    inputs.append(b.random_constant((channels,), "int32", 0.001))
    options = {} if operator == "CONV_2D" else {"depth_multiplier": channels // depth}
    output = b.output((1, side, side, channels), "int8", 0.5)
    b.op(operator, inputs, [output], stride_h=stride, stride_w=stride, **options)
    return b.build()


@pytest.mark.parametrize(
    ("device", "shape", "safe_offset"),
    [
        (M4, ("CONV_2D", 3, 1, 16, 16), (SIDE + 1) * 16),
        (M4, ("CONV_2D", 1, 1, 16, 16), None),
        (M55, ("CONV_2D", 1, 1, 16, 16), 4 * 16),
        (M4, ("CONV_2D", 1, 2, 16, 16), SIDE // 2 * 16),
        (M4, ("DEPTHWISE_CONV_2D", 3, 1, 128, 128), (SIDE + 2) * 128),
        (M55, ("DEPTHWISE_CONV_2D", 3, 1, 128, 128), None),
    ],
)
def test_leads(device, shape, safe_offset):
    (node,) = as_graph(layer(*shape)).all_nodes
    aliasing = load_device(device).build.library_of(node).aliasing
    assert aliasing.safe_offset(node, 0, node.output) == safe_offset
    assert not aliasing.is_proved_safe(
        node, 0, node.output, (safe_offset or node.output.nbytes) - 1
    )


@pytest.mark.parametrize("device", [M4, M55])
def test_the_validator_proves_every_lead(device):
    build, proved = load_device(device).build, set()
    for node in (n for seed in range(30) for n in as_graph(branching_network(seed)[0]).all_nodes):
        aliasing = build.library_of(node).aliasing
        if (safe_offset := aliasing.safe_offset(node, 0, node.output)) is not None:
            assert aliasing.is_proved_safe(node, 0, node.output, safe_offset), node.location()
            proved.add((node.name, node.output.type))
    assert {(name, "int8") for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "PAD")} <= proved


def test_a_plan_holds_only_for_the_kernels_that_it_was_made_for():
    result = optimize_model(layer("CONV_2D", 1, 1, 16, 16), overlap=True, device=M55)
    assert result.report.after.head == (SIDE * SIDE + 4) * 16
    passed = [check_model(result.data, device).passed for device in (M55, M4, "cortex-m4", "esp32")]
    assert passed == [True, False, False, False]
