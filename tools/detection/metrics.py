"""Scoring detections: COCO's mean average precision of boxes, and Edge Impulse's F1 of centres."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from microtwin.schema import Array, UsageError

BOX_METRICS = ("map", "map-50")
CENTER_METRICS = ("precision", "recall", "f1")

_NEAR = 0.2
"""How far a centre may lie from a true one, as a fraction of the input, as Edge Impulse has it."""

Figures = dict[str, tuple[float, Array]]
"""For each metric, its value over all classes, and each class's: NaN for one that never occurs."""


class ImageBoxes(NamedTuple):
    """One image's detections and true boxes, as rows whose sides are fractions of the image."""

    found: Array
    true: Array
    span: tuple[float, float]
    """The height and the width that the model's input covers, as such fractions."""


def load_cocoeval() -> tuple[Any, Any]:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise UsageError("map needs pycocotools", fix="Install microtwin[detection]") from None
    return COCO, COCOeval


def box_figures(images: Sequence[ImageBoxes], classes: int) -> Figures:
    coco, cocoeval = load_cocoeval()

    def dataset(boxes: Sequence[Array], key: str) -> Any:
        rows = ((image, row) for image, rows in enumerate(boxes) for row in rows.tolist())
        made, annotations = coco(), []
        for number, (image, (top, left, bottom, right, value, category)) in enumerate(rows, 1):
            box = [left, top, right - left, bottom - top]
            place = {"id": number, "image_id": image, "category_id": int(category), "bbox": box}
            annotations.append(place | {"area": 1, "iscrowd": 0, key: value})
        made.dataset = {
            "images": [{"id": image} for image in range(len(boxes))],
            "categories": [{"id": category} for category in range(classes)],
            "annotations": annotations,
        }
        made.createIndex()
        return made

    with contextlib.redirect_stdout(io.StringIO()):
        true, found = [image.true for image in images], [image.found for image in images]
        judge = cocoeval(dataset(true, "iscrowd"), dataset(found, "score"), "bbox")
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
        judge.evaluate()
        judge.accumulate()
    by_iou = judge.eval["precision"][..., 0, 0].mean(axis=1)
    by_iou = np.where(by_iou < 0, np.nan, by_iou)
    each = dict(zip(BOX_METRICS, (by_iou.mean(axis=0), by_iou[0]), strict=True))
    return {name: (float(np.nanmean(values)), values) for name, values in each.items()}


def center_figures(images: Sequence[ImageBoxes], classes: int) -> Figures:
    """Score centres. One is right near a true one of its class, even one found already."""
    right, wrong, missed = counts = np.zeros((3, classes))
    for found, true, span in images:
        true = true[true[:, 4] == 0]
        ours, theirs = ((rows[:, :2] + rows[:, 2:4]) / 2 / span for rows in (found, true))
        distances = np.linalg.norm(ours[:, None] - theirs, axis=2)
        distances[(distances > _NEAR) | (found[:, 5:] != true[:, 5])] = np.inf
        is_right = np.isfinite(distances).any(axis=1)
        nearest = [row.argmin() for row in distances[is_right]]
        groups = found[is_right], found[~is_right], np.delete(true, nearest, axis=0)
        counts += [np.bincount(rows[:, 5].astype(int), minlength=classes) for rows in groups]
    wholes = right + wrong, right + missed, right + (wrong + missed) / 2
    figures = {}
    for name, whole in zip(CENTER_METRICS, wholes, strict=True):
        each = np.where(counts.any(axis=0), right / np.maximum(whole, 0.5), np.nan)
        figures[name] = float(right.sum() / max(whole.sum(), 0.5)), each
    return figures
