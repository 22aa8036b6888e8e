"""From a model and a dataset to its metrics."""

from collections.abc import Callable, Sequence
from functools import partial

from numpy.typing import ArrayLike

from microtwin.devices import DeviceSource
from microtwin.interpreter import TargetChoice
from microtwin.schema import (
    DEFAULT_LIMITS,
    Array,
    InputError,
    Limits,
    Location,
    ModelSource,
    UsageError,
    names_wrong_arguments,
)
from microtwin.tools.common.on_device import on_device
from microtwin.tools.common.setup import Setup
from microtwin.tools.common.workers import WorkerModels, map_in_order
from microtwin.tools.detection.decoders import Decode
from microtwin.tools.detection.detector import with_makers_range
from microtwin.tools.evaluation.datasets import Data, describe_data, open_dataset
from microtwin.tools.evaluation.metrics import (
    AREAS,
    ERRORS,
    Metric,
    MetricSums,
    chosen_class,
    parse_gate,
    parse_metric,
)
from microtwin.tools.evaluation.report import Evaluation, summarize
from microtwin.tools.evaluation.scoring import EvaluationJob, Scored, score_shard
from microtwin.tools.evaluation.task import Score, Task, detection_task, find_task
from microtwin.tools.evaluation.truth import Mask255, TruthAs, TruthOrder, TruthSpec, Unlabeled
from microtwin.tools.inputs.labels import Classes, Labels, class_names, rereadable
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, InputOptions, require_choice
from microtwin.tools.io.files import PathLike

_MOST_CLASSES_OF_INPUT_SIZE = 32


@names_wrong_arguments
def evaluate(
    model: ModelSource,
    data: Data,
    *,
    truth: PathLike | ArrayLike | None = None,
    truth_column: str | int | None = None,
    truth_order: TruthOrder = "auto",
    truth_as: TruthAs = "auto",
    mask_255: Mask255 = "auto",
    labels: Labels | None = None,
    metrics: Sequence[str] = (),
    require: Sequence[str] = (),
    score: Score = "auto",
    threshold: float | None = None,
    decode: Decode | None = None,
    iou: float | None = None,
    unlabeled: Unlabeled = "error",
    max_fpr: float = 0.1,
    output_index: int | None = None,
    against: ModelSource | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    skip_unreadable: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    device: DeviceSource = None,
    target: TargetChoice = None,
    arithmetic: str | None = None,
    plugins: Sequence[str] = (),
    progress: Callable[[int, int], object] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Evaluation:
    """Run a model on a dataset and measure it, as `microtwin eval` does with the same flags.

    `data` is a path, a stack of samples, a list with a stack for each input, or stacks by name as
    in a .npz. `truth` and `labels` are paths or the values themselves. Each worker loads the
    `plugins`. `progress(done, total)` is called as samples finish.
    """
    require_choice("score", score, Score)
    require_choice("truth_order", truth_order, TruthOrder)
    require_choice("truth_as", truth_as, TruthAs)
    require_choice("mask_255", mask_255, Mask255)
    require_choice("unlabeled", unlabeled, Unlabeled)
    if not 0 < max_fpr <= 1:
        raise UsageError(f"invalid max_fpr {max_fpr}", fix="Give a rate above 0 and up to 1")
    gates = [parse_gate(text) for text in _listed(require)]
    asked = [*map(parse_metric, _listed(metrics)), *(gate.metric for gate in gates)]
    if against is None and any(metric.kind == "agreement" for metric in asked):
        raise UsageError("agreement needs a second model", fix="Give it as --against")
    setup = Setup.of(device, arithmetic, target, plugins, limits)
    models = list(map(setup.load, [model] if against is None else [model, against]))
    probes = [setup.interpreter(loaded, target="fallback") for loaded in models]
    for probe in probes:
        probe.prepare()
    is_alphabetical = isinstance(labels, str) and labels == "alphabetical"
    names = None if labels is None or is_alphabetical else rereadable(labels)
    may_detect = decode or (score == "auto" and output_index is None)
    tasks = [
        (detection_task(probe, asked, decode, names, threshold, iou) if may_detect else None)
        or find_task(probe, asked, score, output_index, threshold)
        for probe in probes
    ]
    options = with_makers_range(options, models[0]) if decode else options
    forms = [
        f"inputs of {[tensor.size for tensor in probe.inputs]} values and {task.describe()}"
        for probe, task in zip(probes, tasks, strict=True)
    ]
    if forms[0] != forms[-1]:
        raise UsageError(f"the models cannot be compared: {' against '.join(forms)}")
    task, where = tasks[0], Location(describe_data(data))
    may_rebuild_input = task.may_rebuild_input and labels is None
    if may_rebuild_input and task.classes > _MOST_CLASSES_OF_INPUT_SIZE:
        raise _may_be_autoencoder(task)

    classes = Classes(task.classes, _class_names(names, task))
    spec = TruthSpec(
        task,
        classes,
        options,
        truth,
        truth_column,
        truth_order,
        truth_as,
        mask_255,
        unlabeled,
        is_alphabetical,
    )
    dataset = open_dataset(data, probes[0].inputs, spec, labels)
    wanted = _with_defaults(asked, spec, dataset.has_truth, where)
    kinds = {metric.kind for metric in wanted}
    job = EvaluationJob(WorkerModels(models, setup), tasks, options, skip_unreadable, kinds)
    total = Scored([MetricSums() for _ in models])
    for scored in map_in_order(partial(score_shard, job), dataset.shards, workers, scheduler):
        total.add(scored)
        if progress:
            progress(total.counts["samples"] + len(total.unreadable), dataset.count)
    if not total.counts["samples"]:
        raise InputError(f"has no readable sample: {total.unreadable[0]}", where)
    _refuse_misread_truth(total.sums[0].cells(), spec, dataset.has_truth, may_rebuild_input)
    verdicts = [on_device(probe.graph, setup.device) for probe in probes]
    return summarize(total, spec, tasks, wanted, gates, max_fpr, verdicts)


def _listed(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _class_names(labels: Labels | None, task: Task) -> Sequence[str] | None:
    if task.detector:
        return task.detector.names
    if labels is None:
        return ("normal", "anomaly") if task.kind == "reconstruction" else None
    if not task.classes:
        raise UsageError("values have no classes to name", fix="Leave out --labels")
    return class_names(labels, task.classes)


def _with_defaults(
    asked: Sequence[Metric], spec: TruthSpec, has_truth: bool, where: Location
) -> Sequence[Metric]:
    rebuilds = spec.task.kind == "reconstruction"
    for metric in asked:
        chosen_class(metric, spec.classes)
        if not (has_truth or metric.kind == "agreement" or (rebuilds and metric.kind in ERRORS)):
            fix = "Give it with --truth or --truth-column"
            raise InputError(f"holds no ground truth, which {metric.name} needs", where, fix)
    usual: Sequence[str] = AREAS if rebuilds else ("accuracy", "precision", "recall", "f1")
    usual = spec.task.detector.metrics if spec.task.detector else usual
    return asked or list(map(parse_metric, usual if has_truth else ERRORS if rebuilds else ()))


def _refuse_misread_truth(
    cells: Array, spec: TruthSpec, has_truth: bool, may_rebuild_input: bool
) -> None:
    true, predicted, count = cells.T
    if spec.task.kind == "masks" and has_truth and not len(cells) and spec.task.chooses:
        raise InputError("the masks leave out every pixel")
    if may_rebuild_input and len(cells) and true.max() < 2:
        raise _may_be_autoencoder(spec.task)
    # A set that lacks its last class passes for one that counts from 0.
    is_shifted = 2 * count[true == predicted + 1].sum() > count.sum()
    if is_shifted and 0 < true.min() < true.max() and spec.numbers_as == "auto":
        raise InputError(
            "the true classes seem to count from 1: none is 0, and most are one above the model's",
            fix="If so, name them 1, 2... in a file for --labels and pass --truth-as names. "
            "Otherwise pass --truth-as numbers",
        )


def _may_be_autoencoder(task: Task) -> UsageError:
    return UsageError(
        f"the model gives {task.output.describe()}, as it takes, so it may not be a classifier",
        fix="Pass --score reconstruction for an autoencoder, --metric mae for values, "
        "or --score output if they are the scores of classes",
    )
