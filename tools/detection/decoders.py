"""Each maker's layout of a detector's output, and the post-processing that goes with it.

A decoder returns a row for each detection: top, left, bottom and right as fractions of the model's
input, then the score and the class.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from microtwin.schema import Array, Shape

Decode = Literal["fomo", "yolov5", "yolov8"]
Size = tuple[int, int]
"""A height and a width."""

_MOST_DETECTIONS = 300
_STRIDES = (4, 8, 16, 32, 64)


class Decoder(NamedTuple):
    decode: Callable[[Array, Size, float, float], Array]
    """Takes the output with its features last, the input's size, the threshold and the IoU."""
    threshold: float
    iou: float | None
    """The maker's defaults. A decoder without an IoU finds centres and suppresses nothing."""
    first_class: int
    """The position of the first class's score among the features."""
    anchors_per_cell: int = 0
    features_first: bool = False


def _fomo(grid: Array, size: Size, threshold: float, iou: float) -> Array:
    """Join touching cells of one class, with the same result as Edge Impulse's C++ SDK."""
    found = []
    for number in range(grid.shape[2] - 1):
        scores, groups, kept = grid[..., number + 1], list[Array](), list[Array]()
        for y, x in np.argwhere(scores >= threshold):
            _join(groups, np.array([y, x, y + 1, x + 1, scores[y, x]]))
        # The SDK drops a group that has grown to touch an earlier one.
        found += [[*group, number] for group in groups if _join(kept, group.copy())]
    return np.asarray(np.reshape(found, (-1, 6)) / [*grid.shape[:2], *grid.shape[:2], 1, 1])


def _join(groups: list[Array], box: Array) -> bool:
    """Merge a box into the first group that it touches, or else add it and return True."""
    for group in groups:
        if np.all(group[:2] <= box[2:4]) and np.all(box[:2] <= group[2:4]):
            # The SDK moves a group up or to the left, where one would expect it to grow.
            group[:4] -= np.tile(np.maximum(group[:2] - box[:2], 0), 2)
            group[2:] = np.maximum(group[2:], box[2:])
            return False
    groups.append(box)
    return True


def _yolov5(rows: Array, size: Size, threshold: float, iou: float) -> Array:
    """Decode rows of a centre's x and y, width, height, objectness and the classes' scores."""
    return _suppress(rows[:, :4], rows[:, 4:5] * rows[:, 5:], size, threshold, iou)


def _yolov8(rows: Array, size: Size, threshold: float, iou: float) -> Array:
    """Decode rows of a centre's x and y, width, height and the classes' scores."""
    return _suppress(rows[:, :4], rows[:, 4:], size, threshold, iou)


def _suppress(xywh: Array, scores: Array, size: Size, threshold: float, iou: float) -> Array:
    """Give each box its best class, then run non-maximum suppression within each class."""
    # Ultralytics' TFLite files give fractions, and others pixels. Anchors cover the whole input
    # whatever the image, so some centre in pixels is always far above 1.
    yxhw = xywh[:, [1, 0, 3, 2]] / (size * 2 if xywh[:, :2].max() > 3 else 1)
    corners = np.hstack([yxhw[:, :2] - yxhw[:, 2:] / 2, yxhw[:, :2] + yxhw[:, 2:] / 2])
    rows = np.column_stack([corners, scores.max(axis=1), scores.argmax(axis=1)])
    rows, kept = rows[rows[:, 4] > threshold], list[Array]()
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    while len(rows) and len(kept) < _MOST_DETECTIONS:
        best, rows = rows[0].copy(), rows[1:]
        kept.append(best)
        sides = np.minimum(best[2:4], rows[:, 2:4]) - np.maximum(best[:2], rows[:, :2])
        shared = sides.clip(0).prod(axis=1)
        union = (best[2:4] - best[:2]).prod() + (rows[:, 2:4] - rows[:, :2]).prod(axis=1) - shared
        rows = rows[(shared <= iou * union) | (rows[:, 5] != best[5])]
    return np.reshape(kept, (-1, 6))


DECODERS: dict[str, Decoder] = {
    "fomo": Decoder(_fomo, 0.5, None, first_class=1),
    "yolov5": Decoder(_yolov5, 0.25, 0.45, first_class=5, anchors_per_cell=3),
    "yolov8": Decoder(_yolov8, 0.25, 0.7, first_class=4, anchors_per_cell=1, features_first=True),
}


def anchor_axis(decoder: Decoder, shape: Shape, size: Size) -> int | None:
    """Return the axis of a YOLO's output whose length is that of its grids for this input."""
    cells = [-(-size[0] // stride) * -(-size[1] // stride) for stride in _STRIDES]
    levels = (cells[a : b + 1] for a, b in combinations(range(len(cells)), 2))
    counts = {decoder.anchors_per_cell * sum(some) for some in levels}
    axes = (1, 0) if decoder.features_first else (0, 1)
    fitting = (a for a in axes if shape[a] in counts and shape[1 - a] > decoder.first_class)
    return next(fitting, None) if len(shape) == 2 else None
