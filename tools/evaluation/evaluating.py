"""From a model and a dataset to its metrics."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, get_args

from numpy.typing import ArrayLike

from microtwin.devices import DeviceSource
from microtwin.interpreter import Interpreter, TargetChoice, load_plugin
from microtwin.schema import (
    DEFAULT_LIMITS,
    InputError,
    Limits,
    Location,
    ModelSource,
    UsageError,
    load_model,
    names_wrong_arguments,
)
from microtwin.tools.common.classes import Labels, class_names
from microtwin.tools.common.on_device import arithmetic_for, on_device
from microtwin.tools.common.workers import map_in_order
from microtwin.tools.evaluation.classes import Classes, TruthAs
from microtwin.tools.evaluation.datasets import Data, describe_data, open_dataset
from microtwin.tools.evaluation.metrics import (
    ERRORS,
    Metric,
    chosen_class,
    parse_gate,
    parse_metric,
)
from microtwin.tools.evaluation.report import Evaluation
from microtwin.tools.evaluation.scoring import Job, Scored, score_shard
from microtwin.tools.evaluation.summary import summarize
from microtwin.tools.evaluation.sums import Sums
from microtwin.tools.evaluation.task import (
    Score,
    Task,
    autoencoder_error,
    find_task,
    refuse_misfits,
)
from microtwin.tools.evaluation.truth import Question, TruthOrder
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.io.files import PathLike

_ANOMALY_NAMES = ("normal", "anomaly")
_MOST_CLASSES_OF_INPUT_SIZE = 32


class _Unstated(str):
    """The released default, which gives way to a device's arithmetic as a stated one does not."""


_UNSTATED = _Unstated("tflm")


@names_wrong_arguments
def evaluate(
    model: ModelSource,
    data: Data,
    *,
    truth: PathLike | ArrayLike | None = None,
    truth_column: str | int | None = None,
    truth_order: TruthOrder = "auto",
    truth_as: TruthAs = "auto",
    labels: Labels | None = None,
    metrics: Sequence[str] = (),
    require: Sequence[str] = (),
    score: Score = "auto",
    threshold: float | None = None,
    max_fpr: float = 0.1,
    output_index: int | None = None,
    against: ModelSource | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    skip_unreadable: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    device: DeviceSource = None,
    target: TargetChoice = None,
    arithmetic: str | None = _UNSTATED,
    plugins: Sequence[str] = (),
    progress: Callable[[int, int], object] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Evaluation:
    """Run a model on a dataset and measure it, as `microtwin eval` does with the same flags.

    `data` is a path, a stack of samples, a list with a stack for each input, or stacks by name as
    in a .npz. `truth` and `labels` are paths or the values themselves. Each worker loads the
    `plugins`. `progress(done, total)` is called as samples finish.
    """
    for value, choices in ((score, Score), (truth_order, TruthOrder), (truth_as, TruthAs)):
        if value not in get_args(choices):
            raise UsageError(f"{value!r} is none of: {', '.join(get_args(choices))}")
    if not 0 < max_fpr <= 1:
        raise UsageError(f"max_fpr is {max_fpr}, but must lie above 0 and up to 1")
    gates = [parse_gate(text) for text in _listed(require)]
    asked = [*map(parse_metric, _listed(metrics)), *(gate.metric for gate in gates)]
    if against is None and any(metric.kind == "agreement" for metric in asked):
        raise UsageError("agreement needs a second model", fix="Give it as --against")
    for plugin in plugins:
        load_plugin(plugin)
    arithmetic = None if arithmetic is _UNSTATED else arithmetic
    settings: dict[str, Any] = {"arithmetic": arithmetic_for(device, arithmetic), "limits": limits}
    sources = [model] if against is None else [model, against]
    models = [load_model(source, limits=limits) for source in sources]
    probes = [Interpreter(loaded, target="fallback", **settings) for loaded in models]
    task = _common_task(probes, asked, score, output_index, threshold)
    may_rebuild_input = task.may_rebuild_input and labels is None
    if may_rebuild_input and task.classes > _MOST_CLASSES_OF_INPUT_SIZE:
        raise autoencoder_error(task, models[0].source)

    classes = Classes(task.classes, _class_names(labels, task), truth_as)
    question = Question(task, classes, options, truth, truth_column, truth_order)
    if len(probes[0].outputs) > 1 and output_index is None:
        question.notes.append(f"output {task.position} is measured; --output-index takes another")
    dataset = open_dataset(data, probes[0].inputs, question, labels)
    where = Location(describe_data(data))
    wanted = _with_defaults(asked, task, dataset.has_truth, question.classes, where)
    job = Job(
        key=secrets.token_hex(8),
        models=[loaded.data for loaded in models],
        settings=settings | {"target": target},
        plugins=plugins,
        options=options,
        skip_unreadable=skip_unreadable,
        metrics=wanted,
        score=score,
        output=output_index,
        threshold=threshold,
    )
    total = Scored([Sums() for _ in models])
    for scored in map_in_order(score_shard, job, dataset.shards, workers, scheduler):
        total.add(scored)
        if progress:
            progress(total.samples + len(total.unreadable), dataset.count)
    if not total.samples:
        raise InputError(f"has no readable sample: {total.unreadable[0]}", where)
    on_devices = [on_device(probe.graph, device) for probe in probes]
    found = summarize(total, question, wanted, gates, max_fpr, on_devices)
    if may_rebuild_input and found.confusion is not None and not found.confusion[2:].any():
        raise autoencoder_error(task, models[0].source)
    return found


def _listed(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _common_task(
    probes: Sequence[Interpreter],
    metrics: Sequence[Metric],
    score: Score,
    position: int | None,
    threshold: float | None,
) -> Task:
    forms, tasks = [], []
    for probe in probes:
        probe.prepare()
        tasks.append(task := find_task(probe, metrics, score, position))
        refuse_misfits(task, metrics, threshold)
        forms.append(f"inputs of {[t.size for t in probe.inputs]} values and {task.describe()}")
    if forms[0] != forms[-1]:
        raise UsageError(f"the models cannot be compared: {' against '.join(forms)}")
    return tasks[0]


def _class_names(labels: Labels | None, task: Task) -> Sequence[str] | None:
    if labels is None:
        return _ANOMALY_NAMES if task.kind == "reconstruction" else None
    if not task.classes:
        raise UsageError("values have no classes to name", fix="Leave out --labels")
    return class_names(labels, task.classes)


def _with_defaults(
    asked: Sequence[Metric], task: Task, has_truth: bool, classes: Classes, where: Location
) -> list[Metric]:
    rebuilds = task.kind == "reconstruction"
    for metric in asked:
        chosen_class(metric, classes)
        if not (has_truth or metric.kind == "agreement" or (rebuilds and metric.kind in ERRORS)):
            fix = "Give it with --truth or --truth-column"
            raise InputError(f"holds no truth, which {metric.name} needs", where, fix)
    if asked:
        return list(asked)
    if rebuilds:
        return list(map(parse_metric, ("auc", "pauc") if has_truth else ERRORS))
    return list(map(parse_metric, ("accuracy", "precision", "recall", "f1") if has_truth else ()))
