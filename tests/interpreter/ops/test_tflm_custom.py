"""The detection post-process, DECODE and CIRCULAR_BUFFER."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError
from support.builder import Builder, random_values
from support.cases import Family

family = Family(__file__)


@family.generator("fast", "regular", "uint8", seeds=8)
def detection(b, kind):
    """Boxes are many and scores distinct, so every slot is filled: TFLM clears none."""
    boxes, classes, most = b.integer(40, 70), b.integer(1, 4), b.integer(1, 5)
    anchors = np.hstack([b.rng.random((boxes, 2)), b.rng.uniform(0.1, 0.3, (boxes, 2))])
    shape = (1, boxes, classes + 1)
    if kind == "uint8":
        classes, shape = 1, (1, boxes, 2)
        inputs = [
            b.input((1, boxes, 4), kind, 1 / 64, 128),
            b.input(shape, kind, 1 / 256, values=lambda rng: rng.permutation(256)[: 2 * boxes]),
            b.constant(anchors * 255, kind, 1 / 256),
        ]
    else:
        scores = b.input(shape, values=lambda rng: rng.random(shape))
        inputs = [b.input((1, boxes, 4)), scores, b.constant(anchors, "float32")]
    b.custom(
        "TFLite_Detection_PostProcess",
        inputs,
        [b.output(shape) for shape in ((1, most, 4), (1, most), (1, most), (1,))],
        max_detections=most,
        max_classes_per_detection=1,
        detections_per_class=b.integer(most, 9),
        use_regular_nms=kind == "regular",
        nms_score_threshold=0.1,
        nms_iou_threshold=b.choice(0.05, 0.5),
        num_classes=classes,
        **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    )


def add_decode(b, bits, scheme, parameters, table, output):
    header = np.zeros(16, np.uint8)
    header[[0, 1, 4]], header[5 : 5 + len(parameters)] = (scheme, 1, 1), parameters
    stream = np.append(np.packbits(bits), [0] * 8)
    ancillary = np.concatenate([header, table.reshape(-1).view(np.uint8)])
    b.custom("TFLM_DECODE", [b.constant(stream, "uint8"), b.constant(ancillary, "uint8")], [output])


DECODED = "float32", "int8", "int16", "int32", "int64", "bool"


@family.generator(*DECODED, seeds=4, runs=1)
def decode_table(b, type):
    shape, width, axis = b.shape(3), b.integer(1, 7), b.choice(None, 0, 2)
    channels = 1 if axis is None or type != "int8" else shape[axis]
    quantization = (
        (np.full(channels, 0.1), 0, axis if channels > 1 else 0) if type == "int8" else ()
    )
    length = b.integer(2 ** (width - 1), 2**width)
    indices = b.rng.integers(0, length, (np.prod(shape), 1), np.uint8)
    table = random_values(b.rng, (channels, length), type)
    bits = np.unpackbits(indices, axis=1)[:, -width:]
    add_decode(b, bits, 0, [width, length], table, b.output(shape, type, *quantization))


@family.generator(*DECODED, seeds=2, runs=1)
def decode_pruned(b, type):
    shape = b.shape(3)
    kept = b.rng.random(shape) < 0.4
    output = b.output(shape, type, *((0.1, b.zero_point(type)) if type == "int8" else ()))
    add_decode(b, kept, 2, [], random_values(b.rng, kept.sum() + 1, type), output)


@family.generator(("int8", 16), ("int8", 32), ("int16", 32), seeds=3, runs=1)
def decode_huffman(b, kind):
    """The codes are 0, 10, 110 and 111, in a table of two bits and one of one bit."""
    (type, size), count = kind, b.integer(1, 60)
    symbols = random_values(b.rng, 4, type).view(f"u{np.dtype(type).itemsize}").tolist()
    leaves = [(16 + bits) << (size - 5) | s for bits, s in zip((1, 2, 1, 1), symbols, strict=True)]
    table = np.array([leaves[0], leaves[0], leaves[1], 1, *leaves[2:]], f"uint{size}")
    bits = [int(bit) for bit in "".join(b.rng.choice(["0", "10", "110", "111"], count))]
    add_decode(b, bits, 1, [1 << 4 | (size == 32)], table, b.output((count,), type))


@family.generator("int8", runs=6)
def circular_buffer(b, type):
    slots, rest = b.integer(1, 5), b.shape(2)
    output = b.output((1, slots, *rest), type, 0.1, 0, is_variable=True)
    b.custom("CIRCULAR_BUFFER", [b.input((1, 1, *rest), type, 0.1, 0)], [output], cycles_max=1)


test_generated = family.test()


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_a_circular_buffer_lets_every_second_run_through(allocator):
    b = Builder()
    history = b.tensor((1, 3, 1, 1), "int8", 0.1, 0, is_variable=True)
    b.custom("CIRCULAR_BUFFER", [b.input((1, 1, 1, 1), "int8", 0.1, 0)], [history], cycles_max=2)
    b.op("RESHAPE", [history], [b.output((3,), "int8", 0.1, 0)])
    interpreter = Interpreter(b.build(), allocator=allocator)
    outputs = [interpreter.run(np.full((1, 1, 1, 1), x, np.int8))[0].tolist() for x in (1, 2, 3, 4)]
    assert outputs == [[0, 0, 0], [0, 1, 2], [0, 1, 2], [2, 3, 4]]


def test_a_stream_that_ends_early_is_refused():
    b = Builder()
    add_decode(b, [1, 0], 0, [7, 2], np.int8([1, 2]), b.output((100,), "int8"))
    with pytest.raises(ModelError, match="needs 700 bits"):
        Interpreter(b.build()).prepare()
