"""TFLite_Detection_PostProcess: an SSD's box decoding and non-maximum suppression."""

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.extensions.custom import Kernel, register_custom_op
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.schema import Array

_RESULTS = "float32, float32, float32, float32"


def _overlaps(boxes: Array, areas: Array, chosen: int) -> Array:
    """Each box's intersection over union with the chosen one; NaN between two without area."""
    low, high = (
        np.maximum(boxes[:2].T, boxes[:2, chosen]),
        np.minimum(boxes[2:].T, boxes[2:, chosen]),
    )
    sides = np.maximum(high - low, 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.asarray(shared / (areas[chosen] + areas - shared))


class DetectionPostProcess(Kernel):
    """Gives boxes as (top, left, bottom, right), their classes, their scores and their count.

    Slots beyond the count are 0, also where TFLM leaves them as they were.
    """

    types = (f"float32, float32, float32 -> {_RESULTS}",)
    extra_types = (f"{', '.join(['float32|uint8|int8'] * 3)} -> {_RESULTS}",)
    pure = True

    def configure(self, node: Node) -> None:
        encodings, scores, anchors = node.input(0, 3), node.input(1, 3), node.input(2, 2)
        boxes, columns = scores.shape[1:]
        node.require(
            encodings.shape[:2] == scores.shape[:2] == (1, boxes)
            and encodings.shape[2] >= 4
            and anchors.shape == (boxes, 4)
            and scores.size,
            "needs encodings [1, boxes, 4 or more], scores [1, boxes, classes] and anchors "
            f"[boxes, 4], but has {', '.join(t.describe() for t in node.inputs)}",
        )
        self.quantizations = [
            None if t.type == "float32" else node.quantization(t) for t in node.inputs
        ]
        self._read_settings(node, columns)
        slots = self.detections * self.slots_per_box
        if self.by_class and node.outputs[1].size == self.detections:
            slots = self.detections
        for position, shape in enumerate([(1, slots, 4), (1, slots), (1, slots), (1,)]):
            node.set_output_shape(shape, position)
        if not self.by_class and min(self.slots_per_box, self.classes) > 1:
            message = "TFLM writes past its outputs when a box has several classes"
            node.tflm_misbehaves(
                "detection-classes", message, fix="Set max_classes_per_detection to 1"
            )

    def _read_settings(self, node: Node, columns: int) -> None:
        settings = Settings(node)
        # One column more than there are classes is the background, which comes first.
        self.classes = settings.integer("num_classes", max(columns - 1, 1), columns)
        self.detections = settings.integer("max_detections", low=1)
        limits = node.graph.limits
        limits.enforce("iterations", self.detections, "max_detections", node.location())
        self.by_class = settings.flag("use_regular_nms")
        self.slots_per_box = max(settings.integer("max_classes_per_detection", default=1), 1)
        self.per_class = self.detections
        if self.by_class:
            self.per_class = settings.integer("detections_per_class", low=1, default=100)
        self.lowest_score = np.float32(settings.real("nms_score_threshold", default=0))
        self.highest_overlap = np.float32(settings.real("nms_iou_threshold"))
        node.require(0 < self.highest_overlap <= 1, "needs an nms_iou_threshold in (0, 1]")
        divisors = [settings.real(f"{axis}_scale") for axis in "yxhw"]
        self.divisors = np.array(divisors, np.float32).astype(np.float64)
        node.require(self.divisors.all(), f"has a box scale of 0 among {divisors}")

    def execute(self, io: Operands) -> None:
        encodings, all_scores, anchors = (
            (values.astype(np.float32) - found[1]) * np.float32(found[0]) if found else values
            for values, found in zip(io.inputs, self.quantizations, strict=False)
        )
        boxes, scores = (
            self._decode(encodings[0, :, :4], anchors),
            all_scores[0, :, -self.classes :],
        )
        if (boxes[:2] > boxes[2:]).any():
            raise io.node.failure("an anchor has a negative height or width")
        if self.by_class:
            classes, chosen = self._suppress(boxes, scores.T)
            slots = np.arange(len(chosen))
        else:
            _, best = self._suppress(boxes, scores.max(axis=1)[None])
            classes = np.argsort(-scores[best], kind="stable")[:, : self.slots_per_box]
            slots = np.arange(len(best))[:, None] * self.slots_per_box + np.arange(classes.shape[1])
            chosen = best[:, None]
        results = boxes.T[chosen], classes, scores[chosen, classes]
        for output, values in zip(io.outputs, results, strict=False):
            output[...] = 0
            output[0, slots] = values
        io.outputs[3][...] = len(chosen)

    def _decode(self, encodings: Array, anchors: Array) -> Array:
        """The four corner coordinates by box. Centres and sizes are worked out in float64."""
        offsets = encodings / self.divisors
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32).T
        halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32).T
        return np.concatenate([centres - halves, centres + halves])

    def _suppress(self, boxes: Array, scores: Array) -> Array:
        """The classes and the boxes of the best entries of `scores`, which is [class, box].

        Each removes the boxes of its class that it overlaps. Ties go to the lower class, then box.
        """
        areas = (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
        left = np.where(scores >= self.lowest_score, scores, -np.inf)
        leaders, taken = left.max(axis=1), np.zeros(len(left), int)
        picks: list[tuple[int, int]] = []
        while len(picks) < self.detections and leaders[row := int(leaders.argmax())] > -np.inf:
            box = int(left[row].argmax())
            picks.append((row, box))
            taken[row] += 1
            left[row, _overlaps(boxes, areas, box) > self.highest_overlap] = -np.inf
            left[row, box] = -np.inf
            leaders[row] = left[row].max() if taken[row] < self.per_class else -np.inf
        return np.array(picks, np.intp).reshape(-1, 2).T


register_custom_op("TFLite_Detection_PostProcess", DetectionPostProcess)
