"""From a model and a dataset to its accuracy."""

import secrets
from collections.abc import Callable, Sequence

from microtwin.interpreter import Interpreter, load_plugin
from microtwin.interpreter.targets import TargetChoice
from microtwin.schema import InputError, Limits, Location, ModelSource, UsageError, load_model
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.tools.evaluation.datasets import open_dataset
from microtwin.tools.evaluation.scoring import Classifier, Job
from microtwin.tools.evaluation.tally import Evaluation, Tally
from microtwin.tools.evaluation.truth import Classes
from microtwin.tools.evaluation.workers import score_all
from microtwin.tools.files import PathLike
from microtwin.tools.inputs import InputOptions, read_labels
from microtwin.tools.inputs.options import DEFAULT_OPTIONS


def evaluate(
    model: ModelSource,
    data: PathLike,
    *,
    truth: PathLike | None = None,
    truth_column: str | int | None = None,
    labels: PathLike | None = None,
    against: ModelSource | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    skip_unreadable: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    target: TargetChoice = None,
    arithmetic: str = "tflm",
    plugins: Sequence[str] = (),
    progress: Callable[[int, int], object] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Evaluation:
    """`truth` gives each sample's class, and `labels` the classes' names. Each worker loads the
    `plugins`. `progress(done, total)` is called as samples finish."""
    if workers < 1:
        raise UsageError(f"workers is {workers}, but must be at least 1")
    for plugin in plugins:
        load_plugin(plugin)
    models = [load_model(m, limits=limits) for m in (model, against) if m is not None]
    probes = [Classifier(Interpreter(m, target="fallback", limits=limits)) for m in models]
    forms = [([t.size for t in probe.interpreter.inputs], probe.classes) for probe in probes]
    if forms[0] != forms[-1]:
        found = " against ".join(f"inputs of {sizes} values and {n} classes" for sizes, n in forms)
        raise UsageError(f"the models cannot be compared: {found}")
    count, tensors = probes[0].classes, probes[0].interpreter.inputs
    classes = Classes(count, None if labels is None else read_labels(labels, count))
    dataset = open_dataset(data, truth, truth_column, tensors, classes, options)
    settings = {"target": target, "arithmetic": arithmetic, "limits": limits}
    sources = [loaded.data for loaded in models]
    job = Job(secrets.token_hex(8), sources, settings, plugins, options, skip_unreadable)
    tally = Tally(count)
    for scored in score_all(job, dataset.shards, workers, scheduler):
        tally.add(scored)
        if progress:
            progress(tally.samples + len(tally.unreadable), dataset.count)
    if not tally.samples:
        raise InputError(f"has no readable sample: {tally.unreadable[0]}", Location(str(data)))
    return tally.result(dataset.class_names, dataset.notes, two=against is not None)
