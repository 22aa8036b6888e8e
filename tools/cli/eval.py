"""microtwin eval"""

from dataclasses import asdict, fields
from typing import Annotated

import numpy as np
import typer

from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import InputFlags, LabelsOption, note
from microtwin.tools.cli.terminal import print_json, print_table, progress_bar, say, warn
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.evaluation import Evaluation, evaluate
from microtwin.tools.evaluation.classes import TruthAs
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, NAMES, RATIOS, parse_metric
from microtwin.tools.evaluation.task import Score
from microtwin.tools.evaluation.truth import TruthOrder
from microtwin.tools.inputs import InputOptions

app = typer.Typer()

_MOST_CLASSES_SHOWN = 24
_MISTAKES_SHOWN = 20


@app.command("eval")
@options.with_flags
def command(
    model: options.ModelArgument,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help=".npy, .npz, CSV rows, or a folder of samples.")
    ],
    *,
    truth: Annotated[
        str | None, typer.Option(metavar="FILE", help="Each sample's class, values or mask.")
    ] = None,
    truth_column: Annotated[
        str | None, typer.Option(metavar="NAME_OR_N", help="The truth's column, or FIRST:LAST.")
    ] = None,
    truth_order: Annotated[
        TruthOrder, typer.Option(help="Whether a truth table's ids or rows give its order.")
    ] = "auto",
    truth_as: Annotated[
        TruthAs, typer.Option(help="What true classes are, where --labels names them by number.")
    ] = "auto",
    labels: LabelsOption = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(NAMES)}. Repeatable.")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GATE", help='Exit 1 unless "mae<=0.1" or the like holds. Repeatable.'
        ),
    ] = None,
    score: Annotated[
        Score, typer.Option(help="reconstruction scores an autoencoder by its squared error.")
    ] = "auto",
    threshold: Annotated[
        float | None, typer.Option(metavar="T", help="Of two classes, choose the second above T.")
    ] = None,
    max_fpr: Annotated[
        float, typer.Option(metavar="RATE", help="The false positive rate at which pauc ends.")
    ] = 0.1,
    output_index: Annotated[
        int | None, typer.Option(metavar="N", help="Which output to measure, from 0.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A second model to compare with.")
    ] = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Name such samples and go on.")
    ] = False,
    workers: options.WorkersOption = 1,
    scheduler: options.SchedulerOption = None,
    device: options.DeviceOption = None,
    target: options.TargetOption = None,
    arithmetic: options.DeviceArithmeticOption = None,
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
    input_options: InputFlags,
) -> None:
    """Measure a model on a dataset with the device's arithmetic: accuracy, F1, AUC, MAE, IoU."""
    with progress_bar("samples") as progress:
        found = evaluate(
            options.open_model(model, plugin, limit),
            data,
            truth=truth,
            truth_column=truth_column,
            truth_order=truth_order,
            truth_as=truth_as,
            labels=labels,
            metrics=metric or (),
            require=require or (),
            score=score,
            threshold=threshold,
            max_fpr=max_fpr,
            output_index=output_index,
            against=against,
            options=input_options,
            skip_unreadable=skip_unreadable,
            workers=workers,
            scheduler=scheduler,
            device=device,
            target=options.parse_targets(target),
            arithmetic=arithmetic,
            plugins=plugin or (),
            progress=progress,
            limits=options.parse_limits(limit),
        )
    _print_remarks(found)
    if json:
        print_json(asdict(found) | {"passed": found.passed, "input_options": input_options})
    else:
        _print_summary(found, input_options)
        _print_classes(found)
    raise typer.Exit(0 if found.passed else 1)


def _print_remarks(found: Evaluation) -> None:
    for text in found.notes:
        note(text)
    for fault in found.unreadable:
        warn(fault, "skipped")
    for text in found.warnings:
        warn(text)
    if found.clipped:
        warn(f"{found.clipped:,} input values were clipped when they were quantised")
    warn_about_device(found.on_device)
    if found.against and found.against.on_device.warning:
        warn(f"of the second model, {found.against.on_device.warning}")


def _print_summary(found: Evaluation, settings: InputOptions) -> None:
    for gate in found.requirements:
        say(f"{'PASS' if gate.is_met else 'FAIL'}: {gate.text}, with {gate.value:.6g}")
    for name, value in found.metrics.items():
        if name != "agreement":
            say(f"{name}: {_figure(name, value)}{_basis(name, found)}")
    if second := found.against:
        for name, value in second.metrics.items():
            if name != "agreement":
                say(f"{name} of the second model: {_figure(name, value)}")
        if second.agreement is not None:
            say(f"agreement: {second.agreement:.2%}")
        say(f"largest difference of scores: {second.largest_difference:.3g}")
    is_measured = found.metrics.keys() - {"agreement"}
    hint = "" if is_measured else ", with no truth; --truth or --truth-column would give it"
    say(f"samples: {found.samples:,}{hint}")
    if found.unreadable:
        say(f"unreadable, and left out: {len(found.unreadable):,}")
    given = [
        (f.name, value)
        for f in fields(settings)
        if (value := getattr(settings, f.name)) != f.default
    ]
    if given:
        say(f"input: {', '.join(f'{name} {value}' for name, value in given)}")


def _figure(name: str, value: float) -> str:
    kind = parse_metric(name).kind
    return format(value, ".6g" if kind in ERRORS else ".4f" if kind in AREAS else ".2%")


def _basis(name: str, found: Evaluation) -> str:
    metric, names = parse_metric(name), found.class_names
    if metric.kind == "accuracy" and found.confusion is not None:
        return f" ({found.correct:,} of {found.confusion.sum():,})"
    if metric.kind in RATIOS and metric.of is None:
        return f" (of the class {names[1]})" if len(names) == 2 else " (mean of the classes)"
    return ""


def _print_classes(found: Evaluation) -> None:
    names, confusion = found.class_names, found.confusion
    if not found.predicted.any():
        return
    say()
    if confusion is None:
        chosen = zip(names, found.predicted.tolist(), strict=True)
        print_table(("class", "predicted"), (row for row in chosen if row[1]))
    elif len(names) <= _MOST_CLASSES_SHOWN:
        shown = ("precision", "recall", "iou" if found.task == "masks" else "f1")
        rows = (
            (name, *confusion[i].tolist(), *(f"{found.by_class[kind][i]:.3f}" for kind in shown))
            for i, name in enumerate(names)
        )
        print_table(("true \\ predicted", *names, *shown), rows)
    else:
        cells = [(int(confusion[t, p]), t, p) for t, p in np.argwhere(confusion) if t != p]
        commonest = sorted(cells, key=lambda cell: -cell[0])[:_MISTAKES_SHOWN]
        print_table(
            ("mistakes", "true", "predicted"), ((n, names[t], names[p]) for n, t, p in commonest)
        )
