"""The emitter for an SSD's post-processing, which needs four or eight bytes for each box."""

from microtwin.codegen.layer import Argument, Layer, emits
from microtwin.interpreter.core.primitives import FLOAT32, INT32, DetectionPostProcess

_INPUTS = "encodings", "scores", "anchors"
_OUTPUTS = "found_boxes", "found_classes", "found_scores", "found_count"


@emits(DetectionPostProcess)
def emit_detection(primitive: DetectionPostProcess, layer: Layer) -> None:
    _, boxes, columns = layer.input(1).tensor.shape
    arguments: dict[str, Argument | int] = {
        **{name: layer.read(layer.input(at)).at() for at, name in enumerate(_INPUTS)},
        **{name: layer.write(x).at() for name, x in zip(_OUTPUTS, layer.outputs, strict=True)},
        "divisors": layer.constant("divisors", primitive.divisors),
        "leaders": layer.scratch(FLOAT32, boxes),
        "boxes": boxes,
        "width": layer.input(0).tensor.shape[2],
        "columns": columns,
        "classes": primitive.classes,
        "detections": primitive.detections,
        "per_class": primitive.per_class,
        "slots": layer.outputs[1].size,
        "stride": 1 if primitive.by_class else primitive.slots_per_box,
    }
    if primitive.by_class:
        arguments["leading_classes"] = layer.scratch(INT32, boxes)
    layer.call(
        "detection",
        arguments,
        fails="an anchor has a negative height or width",
        work={"score": boxes * primitive.classes, "comparison": boxes * primitive.detections},
        form=primitive,
    )
