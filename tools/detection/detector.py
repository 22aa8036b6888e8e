"""Finding a model's detections, by its own post-processing operator or by a decoder."""

import io
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from microtwin import schema
from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.primitives import DetectionPostProcess
from microtwin.schema import Array, InputError, Location, Model, Shape, Tensor, UsageError
from microtwin.tools.detection.decoders import DECODERS, Decode, Size, anchor_axis
from microtwin.tools.detection.metrics import BOX_METRICS, CENTER_METRICS
from microtwin.tools.inputs.conversion import first_quantized
from microtwin.tools.inputs.labels import Labels, foreground_names
from microtwin.tools.inputs.options import InputOptions, require_choice
from microtwin.tools.inputs.samples import ImageRegion, image_layout
from microtwin.tools.inputs.scores import is_probability, origin


@dataclass(frozen=True, slots=True)
class Detector:
    """How a model's outputs become detections."""

    decode: str | None
    """The decoder's name, or None for TFLite_Detection_PostProcess."""
    positions: tuple[int, ...]
    """The output to decode, or that operator's boxes, classes, scores and count."""
    classes: int
    names: Sequence[str] | None
    threshold: float
    iou: float | None = None
    size: Size = (1, 1)
    features_first: bool = False
    slots_per_box: int = 1

    @property
    def finds_centers(self) -> bool:
        return self.decode is not None and self.iou is None

    @property
    def metrics(self) -> tuple[str, ...]:
        return CENTER_METRICS if self.finds_centers else BOX_METRICS

    def detect(self, real_outputs: Sequence[Array], region: ImageRegion | None) -> Array:
        """Return rows of top, left, bottom and right as fractions of the image, score and class."""
        if self.decode is None:
            boxes, classes, scores, count = (real_outputs[i].reshape(-1) for i in self.positions)
            classes = classes.clip(0, self.classes - 1)
            rows = np.column_stack([boxes.reshape(-1, 4), scores, classes])
            slots = np.arange(min(round(count.item()) * self.slots_per_box, len(rows)))
            rows = rows[slots[slots % self.slots_per_box < self.classes]].astype(float)
            rows = rows[rows[:, 4] >= self.threshold]
        else:
            decoder, output = DECODERS[self.decode], real_outputs[self.positions[0]]
            output = output.reshape(output.shape[-3 if self.finds_centers else -2 :]).astype(float)
            output = output.T if self.features_first else output
            scores = output[..., min(decoder.first_class, 4) :]
            if not -0.1 < scores.min() <= scores.max() < 1.5:
                message = f"the model's scores run from {scores.min():.3g} to {scores.max():.3g}"
                raise InputError(f"{message}, but --decode {self.decode} needs 0 to 1")
            rows = decoder.decode(output, self.size, self.threshold, self.iou or 0)
        if region:
            rows[:, :4] = rows[:, :4] * np.tile(region.span, 2) + np.tile(region.start, 2)
        if self.decode:  # The operator's own boxes stay as the device gives them.
            rows[:, :4] = rows[:, :4].clip(0, 1)
        return rows

    def describe(
        self, real_outputs: Sequence[Array], region: ImageRegion | None
    ) -> list[dict[str, Any]]:
        """Return the detections as `run --json` prints them."""
        size = region.size if region else self.size if self.decode else None
        found = []
        for *box, score, number in self.detect(real_outputs, region).tolist():
            label = self.names[round(number)] if self.names else None
            row = {"class": round(number), "label": label, "score": score, "box": box}
            if size:
                top, left, bottom, right = row["box_pixels"] = np.multiply(box, size * 2).tolist()
                row["center_pixels"] = {"x": (left + right) / 2, "y": (top + bottom) / 2}
            found.append(row)
        return found


def with_makers_range(options: InputOptions, model: Model) -> InputOptions:
    """Return the options with the makers' pixels of 0 to 1, if no other range is known."""
    if options.pixel_range or options.scales or options.values == "real" or not model.main.inputs:
        return options
    tensor = first_quantized(model.main.tensors[model.main.inputs[0]], model)
    is_known = tensor.dtype.kind != "f" or schema.input_normalization(model, tensor.index)
    return options if is_known else replace(options, pixel_range=(0, 1))


def find_detector(
    interpreter: Interpreter,
    decode: Decode | None,
    labels: Labels | None,
    threshold: float | None,
    iou: float | None,
) -> Detector | None:
    """Return the detector of `decode`, or the model's own, or None if it has none."""
    model, outputs, graph = interpreter.model, interpreter.outputs, interpreter.graph
    if decode is not None:
        require_choice("decode", decode, Decode)
    if iou is not None and not (decode and DECODERS[decode].iou and 0 <= iou <= 1):
        raise UsageError(f"invalid --iou {iou}", fix="Give 0 to 1, with --decode yolov5 or yolov8")
    if decode is None:
        origins = [origin(graph.model, tensor)[1] for tensor in outputs]
        for node in graph.nodes[graph.entry]:
            kernel, written = node.primitive, node.operator.outputs
            if isinstance(kernel, DetectionPostProcess) and set(written) <= set(origins):
                names = None if labels is None else foreground_names(labels, kernel.classes)
                slots = 1 if kernel.by_class else kernel.slots_per_box
                positions, lowest = tuple(map(origins.index, written)), threshold or -np.inf
                return Detector(None, positions, kernel.classes, names, lowest, slots_per_box=slots)
        return None
    decoder, size, exported = DECODERS[decode], _input_size(interpreter), _exported(model)
    shape = _unbatched(outputs[0]) if len(outputs) == 1 else ()
    likely, features_first = likely_decoder(interpreter), decoder.features_first
    if size and (axis := anchor_axis(decoder, shape, size)) is not None:
        likely, features_first = decode, axis == 1
    elif shape in ((100, 6), (300, 6)):  # It has suppressed its boxes itself.
        shape = ()
    classes = shape[0 if features_first else -1] - decoder.first_class if shape else 0
    fits = classes > 0 and len(shape) == (2 if decoder.iou else 3) and likely in (None, decode)
    if not size or not fits or exported.get("task", "detect") != "detect":
        given = ", ".join(tensor.describe() for tensor in outputs)
        message = f"gives {given}, which is not the output of a {decode} detector on an image"
        fix = f"Pass --decode {likely}" if likely not in (None, decode) else None
        raise UsageError(message, Location(model.source), fix)
    own = exported.get("names")
    labels = list(own.values()) if labels is None and isinstance(own, dict) else labels
    names = None if labels is None else foreground_names(labels, classes)
    threshold = decoder.threshold if threshold is None else threshold
    iou = decoder.iou if iou is None else iou
    return Detector(decode, (0,), classes, names, threshold, iou, size, features_first)


def likely_decoder(interpreter: Interpreter) -> str | None:
    """Return the name of the decoder whose layout the model's only output has, if any."""
    if len(interpreter.outputs) != 1 or not (size := _input_size(interpreter)):
        return None
    shape = _unbatched(output := interpreter.outputs[0])
    if len(shape) == 3 and min(shape) > 1 and is_probability(interpreter.model, output):
        return "fomo" if size[0] / shape[0] == size[1] / shape[1] in (4, 8, 16, 32) else None
    yolos = (name for name, decoder in DECODERS.items() if decoder.iou and len(shape) == 2)
    return next((n for n in yolos if anchor_axis(DECODERS[n], shape, size) is not None), None)


def needs_decoder(interpreter: Interpreter, name: str, other_fix: str = "") -> UsageError:
    given, where = interpreter.outputs[0].describe(), Location(interpreter.model.source)
    message = f"gives {given}, which looks like a {name} detector's output"
    return UsageError(message, where, f"Pass --decode {name}{other_fix}")


def _input_size(interpreter: Interpreter) -> Size | None:
    layout = image_layout(interpreter.inputs[0].shape) if len(interpreter.inputs) == 1 else None
    return layout and (layout.height, layout.width)


def _unbatched(tensor: Tensor) -> Shape:
    return tensor.shape[1:] if len(tensor.shape) > 2 and tensor.shape[0] == 1 else tensor.shape


def _exported(model: Model) -> dict[str, Any]:
    """Return the task and the class names that Ultralytics appends to a file, as a zip archive."""
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(model.data)) as archive:
        member = schema.open_member(archive, archive.getinfo("metadata.json"))
        return dict(json.loads(member.read(1 << 20)))
    return {}
