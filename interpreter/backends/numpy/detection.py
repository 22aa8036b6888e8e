"""An SSD's box decoding and non-maximum suppression."""

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import executes
from microtwin.interpreter.core import Operands
from microtwin.interpreter.core.primitives import DetectionPostProcess
from microtwin.schema import Array


@executes(DetectionPostProcess)
def detect(op: DetectionPostProcess, io: Operands) -> None:
    encodings, all_scores, anchors = (
        (values.astype(np.float32) - found[1]) * np.float32(found[0]) if found else values
        for values, found in zip(io.inputs, op.quantizations, strict=False)
    )
    boxes, scores = (_decode(op, encodings[0, :, :4], anchors), all_scores[0, :, -op.classes :])
    if (anchors[:, 2:] < 0).any():
        raise io.node.failure("an anchor has a negative height or width")
    if op.by_class:
        classes, chosen = _suppress(op, boxes, scores.T)
        slots = np.arange(len(chosen))
    else:
        _, best = _suppress(op, boxes, scores.max(axis=1)[None])
        classes = np.argsort(-scores[best], kind="stable")[:, : op.slots_per_box]
        slots = np.arange(len(best))[:, None] * op.slots_per_box + np.arange(classes.shape[1])
        chosen = best[:, None]
    results = boxes.T[chosen], classes, scores[chosen, classes]
    for output, values in zip(io.outputs, results, strict=False):
        output[...] = 0
        output[0, slots] = values
    io.outputs[3][...] = len(chosen)


def _decode(op: DetectionPostProcess, encodings: Array, anchors: Array) -> Array:
    """Return the four corner coordinates by box. Centres and sizes are worked out in float64."""
    offsets = encodings / op.divisors
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32).T
    halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32).T
    return np.concatenate([centres - halves, centres + halves])


def _suppress(op: DetectionPostProcess, boxes: Array, scores: Array) -> Array:
    """Return the classes and the boxes of the best entries of `scores`, which is [class, box].

    Each removes the boxes of its class that it overlaps. Ties go to the lower class, then box.
    """
    areas = (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
    left = np.where(scores >= op.lowest_score, scores, -np.inf)
    leaders, taken = left.max(axis=1), np.zeros(len(left), int)
    picks: list[tuple[int, int]] = []
    while len(picks) < op.detections and leaders[row := int(leaders.argmax())] > -np.inf:
        box = int(left[row].argmax())
        picks.append((row, box))
        taken[row] += 1
        left[row, _overlaps(boxes, areas, box) > op.highest_overlap] = -np.inf
        left[row, box] = -np.inf
        leaders[row] = left[row].max() if taken[row] < op.per_class else -np.inf
    return np.array(picks, np.intp).reshape(-1, 2).T


def _overlaps(boxes: Array, areas: Array, chosen: int) -> Array:
    """Return each box's intersection over union with the chosen one; NaN if neither has area."""
    low = np.maximum(boxes[:2].T, boxes[:2, chosen])
    high = np.minimum(boxes[2:].T, boxes[2:, chosen])
    sides = np.maximum(high - low, 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.asarray(shared / (areas[chosen] + areas - shared))
