"""What a model's output is taken for, and which metrics that allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from microtwin.interpreter import Interpreter
from microtwin.schema import Location, Model, Op, Operator, Shape, Tensor, UsageError, squeezed
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, Metric
from microtwin.tools.inputs.scores import class_count

Kind = Literal["classes", "masks", "values", "reconstruction"]
Score = Literal["auto", "output", "reconstruction"]

_OTHER_TASKS = (
    "Pass --metric mae for values, --metric iou for masks, "
    "or --score reconstruction for an autoencoder"
)
_PASSING = (Op.QUANTIZE, Op.DEQUANTIZE, Op.RESHAPE, Op.SQUEEZE, Op.CAST)


@dataclass(frozen=True, slots=True)
class Task:
    kind: Kind
    position: int
    """Among the outputs."""
    output: Tensor
    truth_shape: Shape
    """Of one sample's truth."""
    classes: int = 0
    is_index: bool = False
    """Whether the output is an ARG_MAX's, in place of scores."""
    channels_first: bool = False
    may_rebuild_input: bool = False

    @property
    def has_one_score(self) -> bool:
        return not self.is_index and self.output.size == prod(self.truth_shape)

    def describe(self) -> str:
        what = f"{self.classes:,} classes" if self.classes else "values"
        return f"{what} in the shape {list(self.truth_shape)}" if self.truth_shape else what


def find_task(
    interpreter: Interpreter, metrics: Sequence[Metric], score: Score, position: int | None
) -> Task:
    """Of the first output that suits the metrics, unless `position` chooses one."""
    model, outputs, inputs = interpreter.model, interpreter.outputs, interpreter.inputs
    if position is not None and not 0 <= position < len(outputs):
        raise UsageError(f"has no output {position}, only {len(outputs)}", Location(model.source))
    kinds = {metric.kind for metric in metrics} - {"agreement"}
    usable = [
        (place, tensor)
        for place, tensor in enumerate(outputs)
        if position in (None, place) and tensor.size and tensor.dtype.kind in "biuf"
    ]
    rebuilt = [(p, t) for p, t in usable if inputs and t.size == inputs[0].size]
    if score == "reconstruction":
        tasks = [Task("reconstruction", *pair, (), 2) for pair in rebuilt]
        needed, fix = "an output of its input's size", "Leave out --score reconstruction"
    elif kinds and kinds <= {*ERRORS}:
        tasks = [Task("values", place, tensor, tensor.shape) for place, tensor in usable]
        needed, fix = "an output of numbers", "Use microtwin run or diff"
    else:
        found = (_classifying(model, *pair, pair in rebuilt and score == "auto") for pair in usable)
        tasks = [task for task in found if task and (kinds or task.kind == "classes")]
        tasks.sort(key=lambda task: (task.kind == "masks") != ("iou" in kinds))
        needed, fix = "a score for each class", _OTHER_TASKS
    if not tasks:
        given = ", ".join(tensor.describe() for tensor in outputs) or "nothing"
        raise UsageError(f"gives {given}, but eval needs {needed}", Location(model.source), fix)
    return tasks[0]


def refuse_misfits(task: Task, metrics: Sequence[Metric], threshold: float | None) -> None:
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


def autoencoder_error(task: Task, source: str | None) -> UsageError:
    return UsageError(
        f"gives {task.output.describe()}, as many values as it takes, so it may be no classifier",
        Location(source),
        "Pass --score reconstruction for an autoencoder, --metric mae for values, "
        "or --score output if they are the scores of classes",
    )


def _classifying(model: Model, position: int, output: Tensor, has_input_size: bool) -> Task | None:
    maker = _maker(model, output)
    opcode, shape = maker.opcode if maker else None, output.shape
    if maker and "Detection_PostProcess" in maker.name:
        return None
    kind: Kind = "classes" if output.size == 1 else "masks"
    if maker and opcode == Op.ARG_MAX:
        classes = model.main.tensors[maker.inputs[0]].size // output.size
        return Task(kind, position, output, squeezed(shape), classes, is_index=True)
    if count := class_count(output):
        doubt = has_input_size and opcode not in (Op.SOFTMAX, Op.LOG_SOFTMAX) and count > 2
        return Task("classes", position, output, (), count, may_rebuild_input=doubt)
    task, shape = Task(kind, position, output, squeezed(shape), 2), squeezed(shape)
    if len(shape) < 3 and opcode != Op.SOFTMAX:
        return task
    if len(shape) == 3 and shape[0] < min(shape[1:]) and opcode != Op.SOFTMAX:
        return replace(task, truth_shape=shape[1:], classes=shape[0], channels_first=True)
    return replace(task, truth_shape=shape[:-1], classes=shape[-1])


def _maker(model: Model, output: Tensor) -> Operator | None:
    """The last operator that does more to it than change its type or shape."""
    index = output.index
    for operator in reversed(model.main.operators):
        if index in operator.outputs:
            if operator.opcode not in _PASSING:
                return operator
            index = operator.inputs[0]
    return None
