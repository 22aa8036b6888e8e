"""microtwin eval"""

from dataclasses import asdict
from typing import Annotated

import numpy as np
import typer

from microtwin.interpreter import Interpreter
from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import LabelsOption, note, with_input_options
from microtwin.tools.cli.terminal import print_json, print_table, progress_bar, say, warn
from microtwin.tools.cli.verdicts import warn_about_tflm
from microtwin.tools.evaluation import Evaluation, evaluate
from microtwin.tools.inputs import InputOptions

app = typer.Typer()

_MOST_CLASSES_SHOWN = 24
_MISTAKES_SHOWN = 20


@app.command("eval")
@with_input_options
def command(
    model: options.ModelArgument,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help=".npy, .npz, CSV rows, or a folder of samples.")
    ],
    *,
    truth: Annotated[
        str | None, typer.Option(metavar="FILE", help="Each sample's true class: an array or text.")
    ] = None,
    truth_column: Annotated[
        str | None, typer.Option(metavar="NAME_OR_N", help="The CSV column of the true classes.")
    ] = None,
    labels: LabelsOption = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A second model to compare with.")
    ] = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Name such samples and go on.")
    ] = False,
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="How many threads.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    target: options.TargetOption = None,
    arithmetic: options.ArithmeticOption = "tflm",
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
    input_options: InputOptions,
) -> None:
    """Measure a classifier's accuracy on a dataset, with the device's arithmetic."""
    loaded, limits = options.open_model(model, plugin, limit), options.parse_limits(limit)
    warn_about_tflm(Interpreter(loaded, target="fallback", limits=limits).findings)
    with progress_bar("samples") as progress:
        found = evaluate(
            loaded,
            data,
            truth=truth,
            truth_column=truth_column,
            labels=labels,
            against=against,
            options=input_options,
            skip_unreadable=skip_unreadable,
            workers=workers,
            scheduler=scheduler,
            target=options.parse_targets(target),
            arithmetic=arithmetic,
            plugins=plugin or (),
            progress=progress,
            limits=limits,
        )
    for text in found.notes:
        note(text)
    for fault in found.unreadable:
        warn(fault, "skipped")
    if found.clipped:
        warn(f"{found.clipped:,} input values were clipped when they were quantised")
    if json:
        print_json(asdict(found) | {"input_options": input_options})
    else:
        _print_classes(found)
        _print_summary(found, input_options)


def _print_classes(found: Evaluation) -> None:
    names, confusion = found.class_names, found.confusion
    if confusion is None:
        chosen = zip(names, found.predicted.tolist(), strict=True)
        print_table(("class", "predicted"), (row for row in chosen if row[1]))
    elif len(names) <= _MOST_CLASSES_SHOWN:
        rows = zip(names, confusion.tolist(), strict=True)
        print_table(("true \\ predicted", *names), ((name, *row) for name, row in rows))
    else:
        cells = [(int(confusion[t, p]), t, p) for t, p in np.argwhere(confusion) if t != p]
        commonest = sorted(cells, key=lambda cell: -cell[0])[:_MISTAKES_SHOWN]
        print_table(
            ("mistakes", "true", "predicted"), ((n, names[t], names[p]) for n, t, p in commonest)
        )
    say()


def _print_summary(found: Evaluation, settings: InputOptions) -> None:
    chosen = (f"{name} {value}" for name, value in asdict(settings).items() if value)
    say(f"input: {', '.join(chosen)}")
    if found.unreadable:
        say(f"unreadable, and left out: {len(found.unreadable):,}")
    if found.accuracy is None:
        say(f"samples: {found.samples:,}; there are no true classes, which --truth would give")
    else:
        say(f"accuracy: {found.accuracy:.2%} ({found.correct:,} of {found.samples:,})")
    if second := found.against:
        if second.accuracy is not None:
            say(f"accuracy of the second model: {second.accuracy:.2%}")
        say(f"agreement: {second.agreement:.2%}")
        say(f"largest difference of scores: {second.largest_difference:.3g}")
