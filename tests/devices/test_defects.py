"""Each defect's rule on a layer that meets it and on its nearest neighbour that does not.

The shapes are those that went wrong, and right, on the emulators of docs/validation.md.
"""

# ruff: noqa: E501 (the table is easiest to read with one rule to a line)

import pickle

import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import device_scratch, measure_arena
from microtwin.devices.findings import device_findings
from microtwin.devices.oldest import oldest_tflm
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import load_model
from support.builder import Builder
from support.generated import all_cases

S3, OLD_S3, P4 = "esp32-s3", "esp32-s3@1.4.0+1.1.2", "esp32-p4"
M4, M55 = "cortex-m4-cmsis-nn", "cortex-m55-cmsis-nn"
SAME, VALID = 0, 1


def int8(make, shape):
    return make(shape, "int8", 0.05, 3)


def conv(shape, channels, filter, stride=(1, 1), padding=SAME, bias=True, depthwise=False):
    def add(b):
        extents = zip(shape[1:3], filter, stride, strict=True)
        size = [-(-(n if padding == SAME else n - k + 1) // s) for n, k, s in extents]
        weights = (1, *filter, channels) if depthwise else (channels, *filter, shape[3])
        inputs = [int8(b.input, shape), b.random_constant(weights, "int8", 0.01)]
        inputs += [b.constant([0] * channels, "int32", 0.0005)] * bias
        options = {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
        options |= {"depth_multiplier": channels // shape[3]} if depthwise else {}
        output = int8(b.output, (shape[0], *size, channels))
        b.op("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", inputs, [output], **options)

    return add


def depthwise(shape, filter, stride=(1, 1), padding=SAME, multiplier=1, bias=True):
    return conv(shape, shape[3] * multiplier, filter, stride, padding, bias, depthwise=True)


def transposed(depth, filter, stride):
    def add(b):
        shape = 1, 4 * stride[0], 4 * stride[1], 2
        inputs = [b.constant(shape, "int32"), b.random_constant((2, *filter, depth), "int8", 0.01)]
        inputs.append(int8(b.input, (1, 4, 4, depth)))
        options = {"padding": SAME, "stride_h": stride[0], "stride_w": stride[1]}
        b.op("TRANSPOSE_CONV", inputs, [int8(b.output, shape)], **options)

    return add


def dense(rows, depth, units, scales=1):
    def add(b):
        weights = b.random_constant((units, depth), "int8", [0.01] * scales)
        inputs = [int8(b.input, (rows, depth)), weights]
        b.op("FULLY_CONNECTED", inputs, [int8(b.output, (rows, units))], keep_num_dims=False)

    return add


def pool(height, width, channels):
    def add(b):
        options = {"stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
        output = int8(b.output, (1, height // 2, width // 2, channels))
        b.op("AVERAGE_POOL_2D", [int8(b.input, (1, height, width, channels))], [output], **options)

    return add


def softmax(*shape):
    return lambda b: b.op(
        "SOFTMAX", [int8(b.input, shape)], [b.output(shape, "int8", 1 / 256, -128)], beta=1.0
    )


def mul(count):
    def add(b):
        inputs = [int8(b.input, (count,)), int8(b.input, (count,))]
        b.op("MUL", inputs, [int8(b.output, (count,))], fused_activation_function=0)

    return add


def pad(*shape):
    def add(b):
        margins = b.constant([[0, 0]] * 4 + [[0, 1]], "int32")
        output = int8(b.output, (*shape[:-1], shape[-1] + 1))
        b.op("PAD", [int8(b.input, shape), margins], [output])

    return add


def nearest(size):
    def add(b):
        inputs = [int8(b.input, (1, 4, 4, 1)), b.constant([size, size], "int32")]
        output = int8(b.output, (1, size, size, 1))
        b.op("RESIZE_NEAREST_NEIGHBOR", inputs, [output], half_pixel_centers=True)

    return add


def graph_of(layer):
    builder = Builder()
    layer(builder)
    return Graph(load_model(builder.build()))


def named(layer, device):
    """The defects' names, with ! after those that block."""
    return [f.defect + "!" * f.blocks for f in device_findings(graph_of(layer), device)]


# fmt: off
RULES = [
    (S3, "conv-uneven!", conv((1, 9, 8, 16), 8, (3, 3), (2, 2)), conv((1, 9, 9, 16), 8, (3, 3), (2, 2))),
    (S3, "conv-uneven", conv((1, 2, 5, 4), 1, (3, 3), (2, 2)), conv((1, 8, 8, 3), 8, (3, 3), (2, 2))),
    (OLD_S3, "conv-uneven", conv((1, 8, 8, 3), 8, (3, 3), (2, 2)), conv((1, 9, 9, 3), 8, (3, 3), (2, 2))),
    (OLD_S3, "conv-pointwise-channels", conv((1, 3, 3, 4), 4, (1, 1)), conv((1, 4, 4, 4), 4, (1, 1))),
    (OLD_S3, "depthwise-multiplier", depthwise((1, 5, 5, 8), (2, 2), multiplier=4), depthwise((1, 5, 5, 8), (2, 2), multiplier=3)),
    (S3, "depthwise-one-axis-padded", depthwise((1, 9, 8, 16), (3, 3), (2, 2)), depthwise((1, 8, 8, 16), (3, 3), (2, 2))),
    (S3, "depthwise-large-unpadded", depthwise((1, 48, 48, 32), (3, 3), (2, 2)), depthwise((1, 48, 48, 16), (3, 3), (2, 2))),
    (S3, "depthwise-large-padded", depthwise((1, 48, 48, 16), (5, 5)), depthwise((1, 48, 48, 16), (5, 5), padding=VALID)),
    (S3, "depthwise-batch", depthwise((2, 3, 3, 8), (3, 3)), depthwise((2, 7, 7, 16), (3, 3))),
    (S3, "dense-rows!", dense(3, 20, 4), dense(3, 24, 4)),
    (S3, "average-pool-oblong", pool(8, 4, 8), pool(8, 4, 3)),
    (S3, "mul-remainder", mul(7), mul(16)),
    (S3, "stack", dense(1, 16, 1000), dense(1, 8, 1000)),
    (S3, "stack", depthwise((1, 4, 4, 232), (3, 3)), depthwise((1, 4, 4, 240), (3, 3))),
    (P4, "conv-uneven", conv((1, 5, 4, 8), 2, (2, 2)), conv((1, 5, 4, 8), 2, (2, 2), padding=VALID)),
    (P4, "conv-small-window", conv((1, 8, 8, 1), 8, (3, 3)), conv((1, 8, 8, 2), 8, (3, 3))),
    ("esp32", "softmax-axis", softmax(1, 1, 10), softmax(1, 40, 4)),
    ("esp32", "softmax-axis", softmax(10), softmax(1, 10)),
    ("esp32", "dense-depth!", dense(1, 65_536, 1), dense(1, 65_535, 1)),
    ("esp32", "conv-no-bias!", conv((1, 4, 4, 2), 2, (3, 3), bias=False), conv((1, 4, 4, 2), 2, (3, 3))),
    ("esp32@1.3.3+1.1.2", "dense-per-channel!", dense(1, 8, 4, scales=4), dense(1, 8, 4)),
    ("esp32@1.3.3+1.1.2", "nearest-half-pixel!", nearest(6), nearest(8)),
    ("nrf52840@2024-07-01", "dense-per-channel!", dense(1, 8, 4, scales=4), dense(1, 8, 4)),
    (M4, "pad-rank!", pad(2, 1, 2, 2, 2), pad(1, 2, 2, 2, 2)),
    (M4, "transposed-shape!", transposed(8, (4, 4), (2, 2)), transposed(17, (4, 4), (2, 2))),
    (M4, "transposed-shape!", transposed(8, (5, 3), (2, 2)), transposed(8, (3, 5), (2, 2))),
    (M4, "transposed-overrun", transposed(8, (1, 1), (1, 2)), transposed(8, (1, 2), (1, 2))),
    (M55, "conv-strided-row!", conv((1, 1, 64, 8), 4, (1, 5), (1, 2)), conv((1, 1, 64, 8), 4, (1, 3), (1, 2))),
    (M55, "conv-strided-row!", conv((1, 1, 64, 8), 4, (1, 3), (1, 2), VALID), conv((1, 1, 65, 8), 4, (1, 3), (1, 2), VALID)),
    (M55, "depthwise-one-channel-row", depthwise((1, 1, 9, 1), (1, 3), multiplier=4), depthwise((1, 2, 9, 1), (1, 3), multiplier=4)),
    (M55, "depthwise-no-bias", depthwise((1, 4, 4, 128), (3, 3), bias=False), depthwise((1, 4, 4, 124), (3, 3), bias=False)),
]
# fmt: on


@pytest.mark.parametrize(("device", "defect", "faulty", "sound"), RULES, ids=[r[1] for r in RULES])
def test_a_rule_tells_a_faulty_layer_from_a_sound_one(device, defect, faulty, sound):
    assert (named(faulty, device), named(sound, device)) == ([defect], [])
    assert not load_device("cortex-m4").build.defects_of(graph_of(faulty).all_nodes[0])


def test_a_later_esp_nn_may_have_fixed_what_blocks_an_earlier_one():
    assert named(dense(3, 20, 4), "esp32-s3@1.4.0+1.5.0") == ["dense-rows"]


def test_the_first_convolution_spills_at_one_of_four_tensor_counts():
    def with_unused(count):
        def add(b):
            conv((1, 4, 4, 2), 2, (3, 3))(b)
            for _ in range(count):
                b.constant([0], "int8")

        return add

    found = [named(with_unused(count), "esp32@1.3.3+1.1.2") for count in range(4)]
    assert sorted(found) == [[], [], [], ["operator-data-spill"]]
    assert not any(named(with_unused(count), "esp32@1.3.5+1.1.2") for count in range(4))


def test_an_older_tflm_takes_a_fill_whose_shape_is_computed():
    def add(b):
        shape = b.tensor((1,), "int32")
        b.op("SHAPE", [b.input((3,))], [shape], out_type=2)
        b.op("FILL", [shape, b.constant(1.0, "float32")], [b.output((3,))])

    graph = graph_of(add)
    assert [finding.cause for finding in device_findings(graph, "esp32")] == ["shape"]
    assert device_findings(graph, "esp32@1.3.3+1.1.2") == []


def test_the_oldest_tflm():
    oldest = oldest_tflm(graph_of(dense(1, 8, 4, scales=4)))
    assert (oldest.day, oldest.esp_tflite_micro) == ("2024-09-27", "1.3.4")
    assert oldest.location.opcode == "FULLY_CONNECTED"
    assert oldest_tflm(graph_of(nearest(6))).esp_tflite_micro == "1.3.7"
    assert oldest_tflm(graph_of(dense(1, 8, 4))) is None


def test_every_rule_holds_up_on_every_generated_operator():
    """A rule may read only what every configured node of its operators has."""
    names = S3, OLD_S3, P4, "esp32@1.3.1+1.0.2", M55, "rp2040@2022-01-01", "cortex-m4@2025-04-01"
    devices = [pickle.loads(pickle.dumps(load_device(name))) for name in names]
    met = set()
    for case in (case for case in all_cases() if case.seed == 0):
        graph = Graph(load_model(case.build()[0]))
        oldest_tflm(graph)
        for device in devices:
            assert measure_arena(graph, device).minimum % 16 == 0
            met |= {finding.defect for finding in device_findings(graph, device)}
    assert len(met) > 25


@pytest.mark.parametrize(
    ("chip", "layer", "size"),
    [
        ("esp32-s3", conv((1, 56, 56, 16), 72, (3, 3)), 22_240),
        ("esp32-s3", conv((1, 8, 8, 32), 16, (1, 1)), 960),
        ("esp32-s3", depthwise((1, 384, 1, 128), (5, 1)), 1_856),
        ("esp32-s3", depthwise((1, 96, 96, 16), (3, 3)), 40_944),
        ("esp32-s3", softmax(1, 10), 2_064),
        ("esp32-s3", dense(1, 32, 16), 976),
        ("esp32-p4", conv((1, 56, 56, 16), 72, (3, 3)), 2_784),
        ("esp32-p4", conv((1, 10, 10, 1), 8, (3, 3)), 3_520),
        ("esp32", conv((1, 56, 56, 16), 72, (3, 3)), 16_368),
        ("esp32", depthwise((1, 24, 24, 16), (3, 3)), 14_660),
        ("esp32-c3", conv((1, 56, 56, 16), 72, (3, 3)), None),
    ],
)
def test_the_scratch_of_the_newest_esp_nn(chip, layer, size):
    """The sizes were worked out from its source, which has not been run."""
    scratch = device_scratch(graph_of(layer), f"{chip}@1.4.1+1.5.0")
    assert scratch == ({(0, 0): [size]} if size else {})
