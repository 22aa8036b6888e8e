"""What a model's output is taken for, and which metrics that allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from microtwin.interpreter import Interpreter
from microtwin.schema import Location, Model, Op, Shape, Tensor, UsageError, squeezed
from microtwin.tools.detection.decoders import Decode
from microtwin.tools.detection.detector import (
    Detector,
    find_detector,
    likely_decoder,
    needs_decoder,
)
from microtwin.tools.detection.metrics import BOX_METRICS, CENTER_METRICS, load_cocoeval
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, Metric
from microtwin.tools.inputs.labels import Labels
from microtwin.tools.inputs.scores import class_count, default_threshold, is_probability, origin

TaskKind = Literal["classes", "masks", "values", "reconstruction", "detections"]
Score = Literal["auto", "output", "reconstruction"]

_LEAST_SCORE_FOR_MAP = 0.001
"""A precision-recall curve needs the unsure boxes too. Ultralytics validates with this."""
_OTHER_TASKS = (
    "Pass --metric mae for values, --metric iou for masks, "
    "or --score reconstruction for an autoencoder"
)


@dataclass(frozen=True, slots=True)
class Task:
    kind: TaskKind
    position: int
    """The output's position among the model's."""
    output: Tensor
    truth_shape: Shape
    """The shape of one sample's ground truth."""
    classes: int = 0
    is_index: bool = False
    """Whether the output is an ARG_MAX's, in place of scores."""
    channels_first: bool = False
    may_rebuild_input: bool = False
    may_be_logits: bool = False
    """Whether there are several scores, which the model does not keep between 0 and 1."""
    threshold: float | None = None
    """The score above which the second of two classes is chosen."""
    detector: Detector | None = None

    @property
    def has_one_score(self) -> bool:
        is_single = not self.is_index and self.output.size == prod(self.truth_shape)
        return is_single or self.kind == "reconstruction"

    @property
    def chooses(self) -> bool:
        """Whether a class is predicted. A single score needs a threshold for that."""
        return self.threshold is not None or not self.has_one_score

    def describe(self) -> str:
        what = f"{self.classes:,} classes" if self.classes else "values"
        return f"{what} in the shape {list(self.truth_shape)}" if self.truth_shape else what


def detection_task(
    interpreter: Interpreter,
    metrics: Sequence[Metric],
    decode: Decode | None,
    labels: Labels | None,
    threshold: float | None,
    iou: float | None,
) -> Task | None:
    """Return the task of a detector, unless the model is none or other metrics are asked for."""
    kinds = {metric.kind for metric in metrics}
    if not decode and kinds - {*BOX_METRICS, *CENTER_METRICS} and not kinds & {*BOX_METRICS}:
        return None
    if threshold is None and decode != "fomo":
        threshold = _LEAST_SCORE_FOR_MAP
    if not (detector := find_detector(interpreter, decode, labels, threshold, iou)):
        if likely := likely_decoder(interpreter):
            or_masks = ", or --metric iou for masks" if likely == "fomo" else ""
            raise needs_decoder(interpreter, likely, or_masks)
        if kinds & {*BOX_METRICS}:
            raise UsageError("map needs a detector", fix="Pass --decode yolov5 or yolov8")
        return None
    if odd := sorted(kinds - {*detector.metrics}):
        fix = f"Use {', '.join(detector.metrics)}"
        raise UsageError(f"{odd[0]} does not suit this detector", fix=fix)
    if not detector.finds_centers:
        load_cocoeval()
    return Task("detections", 0, interpreter.outputs[0], (), detector.classes, detector=detector)


def find_task(
    interpreter: Interpreter,
    metrics: Sequence[Metric],
    score: Score,
    position: int | None,
    threshold: float | None,
) -> Task:
    """Return the task of the output at `position`, or of the only one that suits the metrics."""
    model, outputs, inputs = interpreter.model, interpreter.outputs, interpreter.inputs
    kinds, where = {metric.kind for metric in metrics}, Location(model.source)
    if position is not None and not 0 <= position < len(outputs):
        raise UsageError(f"has no output {position}, only {len(outputs)}", where)
    usable = [
        (place, tensor)
        for place, tensor in enumerate(outputs)
        if position in (None, place) and tensor.size and tensor.dtype.kind in "biuf"
    ]
    rebuilt = [(p, t) for p, t in usable if inputs and t.size == inputs[0].size]
    if score == "reconstruction":
        tasks = [Task("reconstruction", *pair, (), 2) for pair in rebuilt]
        needed, fix = "an output of its input's size", "Leave out --score reconstruction"
    elif kinds & {*ERRORS} and kinds <= {*ERRORS, "agreement"}:
        tasks = [Task("values", place, tensor, tensor.shape) for place, tensor in usable]
        needed, fix = "an output of numbers", "Use microtwin run or diff"
    else:
        found = (_classifying(model, *pair, pair in rebuilt and score == "auto") for pair in usable)
        tasks = [t for t in found if t and (kinds - {"agreement"} or t.kind == "classes")]
        tasks = [t for t in tasks if (t.kind == "masks") == ("iou" in kinds)] or tasks
        needed, fix = "a score for each class", _OTHER_TASKS
    if len(tasks) != 1:
        given = ", ".join(tensor.describe() for tensor in outputs) or "nothing"
        if tasks:
            needed, fix = "one output to measure", "Choose it with --output-index"
        raise UsageError(f"gives {given}, but eval needs {needed}", where, fix)
    (task,) = tasks
    _refuse_misfits(task, metrics, threshold)
    if not task.has_one_score:
        task = replace(task, may_be_logits=not is_probability(model, task.output))
    elif threshold is None and task.kind in ("classes", "masks"):
        needs_choices = not kinds or not kinds <= {*AREAS, *ERRORS}
        if needs_choices or is_probability(model, task.output):
            threshold = default_threshold(model, task.output, "--metric mae for a value to predict")
    return replace(task, threshold=threshold)


def _refuse_misfits(task: Task, metrics: Sequence[Metric], threshold: float | None) -> None:
    if threshold is not None and (task.classes != 2 or task.is_index):
        raise UsageError(f"--threshold parts two classes, but the model gives {task.describe()}")
    for metric in metrics:
        kind, fix = metric.kind, None
        if task.kind == "reconstruction":
            if kind == "top" or (kind not in (*AREAS, *ERRORS) and threshold is None):
                fix = "Pass --metric auc, or the error above which a sample is odd as --threshold"
        elif kind in ERRORS and not task.has_one_score:
            fix = "Classes have no error: leave it out, or give it alone with values as --truth"
        elif kind in (*AREAS, "top") and task.is_index:
            fix = "The model ends in ARG_MAX and gives no scores: pass --metric accuracy or f1"
        elif kind == "top" and metric.top >= task.classes:
            fix = "K must be less than the number of classes: pass --metric accuracy"
        elif kind == "agreement" and not task.classes:
            fix = "Only classes can agree: see the largest difference"
        if fix:
            raise UsageError(f"{metric.name} does not suit a model of {task.describe()}", fix=fix)


def _classifying(model: Model, position: int, output: Tensor, has_input_size: bool) -> Task | None:
    operator, shape = origin(model, output)[0], squeezed(output.shape)
    if operator and "Detection_PostProcess" in operator.name:
        return None
    is_softmax = operator and operator.opcode in (Op.SOFTMAX, Op.LOG_SOFTMAX)
    task = Task("classes" if output.size == 1 else "masks", position, output, shape, 2)
    if operator and operator.opcode in (Op.ARG_MAX, Op.ARG_MIN):
        classes = model.main.tensors[operator.inputs[0]].size // output.size
        return replace(task, classes=classes, is_index=True)
    if count := class_count(output):
        may_rebuild_input = has_input_size and not is_softmax and count > 2
        return Task("classes", position, output, (), count, may_rebuild_input=may_rebuild_input)
    if len(shape) < 3 and not is_softmax:
        return task
    if len(shape) == 3 and shape[0] < min(shape[1:]) and not is_softmax:
        return replace(task, truth_shape=shape[1:], classes=shape[0], channels_first=True)
    return replace(task, truth_shape=shape[:-1], classes=shape[-1])
