"""Small detectors whose outputs a test chooses."""

import numpy as np

from support.builder import Builder


def constant_detector(output, size=(64, 64)):
    """It takes a float RGB image of this height and width, and always gives `output`."""
    b, output = Builder(), np.float32(output)[None]
    mean, nothing = b.tensor((1,)), b.tensor((1,))
    b.op("MEAN", [b.input((1, *size, 3)), b.constant([1, 2, 3], "int32")], [mean])
    b.op("MUL", [mean, b.constant([0], "float32")], [nothing])
    b.op("ADD", [b.constant(output), nothing], [b.output(output.shape)])
    return b.build()


def yolo(version, objects, classes=2, scale=1):
    """For a 64 x 64 input. Each object is x, y, width, height as fractions, a score and a class."""
    rows = np.zeros((84 if version == 8 else 252, 4 + classes))
    rows[:, :4] = 0.5
    for row, (*box, score, number) in zip(rows, objects, strict=False):
        row[:4], row[4 + number] = box, score
    rows[:, :4] *= scale
    if version == 8:
        return constant_detector(rows.T)
    objectness = np.sqrt(rows[:, 4:].max(axis=1, keepdims=True))
    return constant_detector(np.hstack([rows[:, :4], objectness, np.sqrt(rows[:, 4:])]))


def color_fomo(side=32):
    """Each cell of 8 x 8 pixels is class 0 if it is red, class 1 if green, or else background."""
    b, grid = Builder(), (1, side // 8, side // 8, 3)
    weights = (
        np.float32([[0, 0, 0], [9, -9, 0], [-9, 9, 0]])[:, None, None] * np.ones((8, 8, 1)) / 64
    )
    operands = [b.constant(weights, "float32"), b.constant([4, 0, 0], "float32")]
    steps = {"stride_w": 8, "stride_h": 8, "dilation_w_factor": 1, "dilation_h_factor": 1}
    b.op("CONV_2D", [b.input((1, side, side, 3)), *operands], [logits := b.tensor(grid)], **steps)
    b.op("SOFTMAX", [logits], [b.output(grid)], beta=1.0)
    return b.build()
