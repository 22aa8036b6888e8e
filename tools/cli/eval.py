"""microtwin eval"""

from dataclasses import asdict, fields
from math import isnan
from typing import Annotated, Any

from typer import Argument

from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import DECODING, WORKERS, InputFlags, note
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, progress_bar, say, warn
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.evaluation import Evaluation, evaluate
from microtwin.tools.evaluation.metrics import AREAS, ERRORS, NAMES, RATIOS, parse_metric
from microtwin.tools.inputs import InputOptions

_MOST_CLASSES_SHOWN = 24
_MISTAKES_SHOWN = 20
_FLAGS = flags_of(
    evaluate,
    truth=Flag("Each sample's class, values, mask or boxes.", "FILE"),
    truth_column=Flag("The ground truth's column, or FIRST:LAST.", "NAME_OR_N"),
    truth_order=Flag("Whether a truth table's ids or rows give its order."),
    truth_as=Flag("Whether a true class such as 3 is a class's number or its name."),
    mask_255=Flag("Whether 255 in a mask of two classes is class 1 or left out."),
    labels=Flag("The names of the classes, or alphabetical for the data's own, sorted.", "FILE"),
    metrics=Flag(f"{', '.join(NAMES)}. Repeatable.", "NAME", ("--metric",), repeats=True),
    require=Flag('Exit 1 unless "mae<=0.1" or the like holds. Repeatable.', "GATE", repeats=True),
    score=Flag("reconstruction scores an autoencoder by its squared error."),
    threshold=Flag("Of two classes, choose the second above T. Keep detections above it.", "T"),
    **DECODING,
    unlabeled=Flag("What an image without a detector's labels is."),
    max_fpr=Flag("The false positive rate at which pauc ends.", "RATE"),
    output_index=Flag("Which output to measure, from 0.", "N"),
    against=Flag("A second model to compare with.", "MODEL"),
    skip_unreadable=Flag("Name such samples and go on."),
    **WORKERS,
)


def command(
    model: options.ModelArgument,
    data: Annotated[
        str, Argument(metavar="DATA", help=".npy, .npz, CSV rows, or a folder of samples.")
    ],
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: InputFlags,
) -> bool:
    """Measure a model on a dataset as the device runs it: accuracy, F1, AUC, MAE, IoU, mAP."""
    flags |= setup.keywords | {"plugins": setup.plugins, "options": input_options}
    with progress_bar("samples") as progress:
        found = evaluate(model, data, progress=progress, **flags)
    _print_remarks(found)
    if json:
        print_json(asdict(found) | {"passed": found.passed, "input_options": input_options})
    else:
        _print_summary(found, input_options)
        _print_classes(found)
    return found.passed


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
        if found.task != "detections":
            say(f"largest difference of scores: {second.largest_difference:.3g}")
    is_measured = found.metrics.keys() - {"agreement"}
    hint = "" if is_measured else ", with no truth; --truth or --truth-column would give it"
    say(f"samples: {found.samples:,}{hint}")
    if found.unreadable:
        say(f"unreadable, and left out: {len(found.unreadable):,}")
    values = ((field, getattr(settings, field.name)) for field in fields(settings))
    if given := [f"{field.name} {value}" for field, value in values if value != field.default]:
        say(f"input: {', '.join(given)}")


def _figure(name: str, value: float) -> str:
    kind = parse_metric(name).kind
    return format(value, ".6g" if kind in ERRORS else ".4f" if kind in AREAS else ".2%")


def _basis(name: str, found: Evaluation) -> str:
    metric, names = parse_metric(name), found.class_names
    if metric.kind == "accuracy" and found.confusion_cells is not None:
        return f" ({found.correct:,} of {found.confusion_cells[:, 2].sum():,})"
    if found.task == "detections":
        return " (of centres)" * (metric.kind in RATIOS)
    if metric.kind in RATIOS and metric.of is None:
        return f" (of the class {names[1]})" if len(names) == 2 else " (mean of the classes)"
    return ""


def _print_classes(found: Evaluation) -> None:
    names, confusion = found.class_names, found.confusion
    if found.task == "detections":
        each = zip(names, *found.by_class.values(), strict=True)
        rows = [(name, *(f"{v:.3f}" for v in row)) for name, *row in each if not isnan(row[0])]
        say()
        print_table(("class", *found.by_class), rows)
    if not found.predicted.any():
        return
    say()
    if found.confusion_cells is None:
        chosen = zip(names, found.predicted.tolist(), strict=True)
        print_table(("class", "predicted"), (row for row in chosen if row[1]))
    elif confusion is not None and len(names) <= _MOST_CLASSES_SHOWN:
        shown = ("precision", "recall", "iou" if found.task == "masks" else "f1")
        matrix = (
            (name, *confusion[i].tolist(), *(f"{found.by_class[kind][i]:.3f}" for kind in shown))
            for i, name in enumerate(names)
        )
        print_table(("true \\ predicted", *names, *shown), matrix)
    else:
        cells = sorted(found.confusion_cells.tolist(), key=lambda cell: -cell[2])
        mistakes = [(count, names[t], names[p]) for t, p, count in cells if t != p]
        print_table(("mistakes", "true", "predicted"), mistakes[:_MISTAKES_SHOWN])
