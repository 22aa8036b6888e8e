"""TFLite_Detection_PostProcess: an SSD's box decoding and non-maximum suppression."""

import numpy as np

from microtwin.interpreter.core import Node, configures
from microtwin.interpreter.core.primitives import DetectionPostProcess
from microtwin.interpreter.ops.common import checks
from microtwin.interpreter.ops.common.settings import Settings

_RESULTS = "float32, float32, float32, float32"


@configures(
    "TFLite_Detection_PostProcess",
    types=[f"float32, float32, float32 -> {_RESULTS}"],
    extra_types=[f"{', '.join(['float32|uint8|int8'] * 3)} -> {_RESULTS}"],
)
def configure_detection(node: Node) -> DetectionPostProcess:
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
    scalings = tuple(None if t.type == "float32" else node.quantization(t) for t in node.inputs)
    settings = Settings(node)
    # One column more than there are classes is the background, which comes first.
    classes = settings.integer("num_classes", max(columns - 1, 1), columns)
    detections = settings.integer("max_detections", low=1)
    checks.enforce(node, "iterations", detections, "max_detections")
    by_class = settings.flag("use_regular_nms")
    slots_per_box = max(settings.integer("max_classes_per_detection", default=1), 1)
    per_class = detections
    if by_class:
        per_class = settings.integer("detections_per_class", low=1, default=100)
    lowest_score = float(np.float32(settings.real("nms_score_threshold", default=0)))
    highest_overlap = float(np.float32(settings.real("nms_iou_threshold")))
    node.require(0 < highest_overlap <= 1, "needs an nms_iou_threshold in (0, 1]")
    divisors = [settings.real(f"{axis}_scale") for axis in "yxhw"]
    scales = np.array(divisors, np.float32).astype(np.float64)
    node.require(scales.all(), f"has a box scale of 0 among {divisors}")
    slots = detections * slots_per_box
    if by_class and node.outputs[1].size == detections:
        slots = detections
    for position, shape in enumerate([(1, slots, 4), (1, slots), (1, slots), (1,)]):
        node.set_output_shape(shape, position)
    if not by_class and min(slots_per_box, classes) > 1:
        message = "TFLM writes past its outputs when a box has several classes"
        node.tflm_misbehaves("detection-classes", message, fix="Set max_classes_per_detection to 1")
    counts = classes, detections, by_class, slots_per_box, per_class
    return DetectionPostProcess(scalings, *counts, lowest_score, highest_overlap, scales)
