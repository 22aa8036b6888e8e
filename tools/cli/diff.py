"""microtwin diff"""

from collections.abc import Sequence
from math import inf
from typing import Annotated

import typer

from microtwin.interpreter import Interpreter
from microtwin.schema import UsageError
from microtwin.schema.choice import split_choice
from microtwin.tools.cli import input_options as inputs
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.cli.tolerance_options import AtolOption, RtolOption, StepsOption
from microtwin.tools.diff import DiffReport, ErrorFigures, LayerDiff, diff_models
from microtwin.tools.golden import Tolerance
from microtwin.tools.golden.comparison import DEFAULT_TOLERANCE
from microtwin.tools.golden.running import convert
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.quantization import is_quantized
from microtwin.tools.inputs.reading import SUFFIXES

app = typer.Typer()

_DEFAULT_RUNS = 8


@app.command()
@inputs.with_input_options
def diff(
    model: options.ModelArgument,
    others: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OTHER] [INPUT]...", help="A second model, and the first's inputs."
        ),
    ] = None,
    *,
    random: inputs.RandomOption = None,
    seed: inputs.SeedOption = 0,
    target: options.TargetOption = None,
    arithmetic: options.ArithmeticOption = "tflm",
    other_target: options.TargetOption = None,
    other_arithmetic: Annotated[str | None, typer.Option(help="By default, the first's.")] = None,
    steps: StepsOption = DEFAULT_TOLERANCE.steps,
    rtol: RtolOption = DEFAULT_TOLERANCE.rtol,
    atol: AtolOption = DEFAULT_TOLERANCE.atol,
    min_snr: Annotated[
        float | None, typer.Option(metavar="DB", help="Pass if every output has this ratio.")
    ] = None,
    plugin: options.PluginOption = None,
    limit: options.LimitOption = None,
    json: options.JsonOption = False,
    input_options: InputOptions,
) -> None:
    """Compare two models, targets or arithmetics, layer by layer. Exits 1 if they differ."""
    files, limits = list(others or ()), options.parse_limits(limit)
    has_other = files and split_choice(files[0])[0].suffix.lower() not in SUFFIXES
    if not (has_other or other_target or other_arithmetic):
        fix = "Give a second model, --other-target or --other-arithmetic"
        raise UsageError("there is nothing to compare with", fix=fix)

    def interpreter(path: str, targets: Sequence[str] | None, rules: str) -> Interpreter:
        loaded, chosen = options.open_model(path, plugin, limit), options.parse_targets(targets)
        return Interpreter(loaded, target=chosen, arithmetic=rules, limits=limits)

    first = interpreter(model, target, arithmetic)
    other = files.pop(0) if has_other else model
    second = interpreter(other, other_target or target, other_arithmetic or arithmetic)
    # Random values must lie in the range that a quantised input covers.
    tensors = first.inputs
    alike = [t.size for t in tensors] == [t.size for t in second.inputs]
    if not files and alike and not any(map(is_quantized, tensors)):
        tensors = second.inputs
    count = random if files else random or _DEFAULT_RUNS
    runs = inputs.gather_inputs(files, tensors, count, seed, input_options)
    runs = [list(map(convert, run, tensors, first.inputs)) for run in runs]
    report = diff_models(first, second, runs, tolerance=Tolerance(steps, rtol, atol))
    (print_json if json else _print)(report)
    outputs = (layer.total.snr_db for layer in report.layers if layer.is_output)
    passed = report.same if min_snr is None else min(outputs, default=inf) >= min_snr
    raise typer.Exit(0 if passed else 1)


def _decibels(error: ErrorFigures) -> float | None:
    return round(error.snr_db, 1) if error.differing else None


def _place(layer: LayerDiff) -> str:
    operator = (
        "an input" if layer.operator is None else f"operator {layer.operator} ({layer.opcode})"
    )
    return f"{operator}, tensor {layer.tensor} ({layer.tensor_name!r})"


def _print(report: DiffReport) -> None:
    print_table(
        ("#", "operator", "differing", "largest error", "rms", "SNR dB", "own dB", "inherited dB"),
        (
            (
                *(layer.operator, layer.opcode or "input", layer.total.differing),
                *(layer.total.largest, layer.total.rms),
                *map(_decibels, (layer.total, layer.own, layer.inherited)),
            )
            for layer in report.layers
        ),
    )
    say()
    if any(report.unmatched):
        say(
            "Layers with no counterpart: {} of the first, {} of the second".format(
                *report.unmatched
            )
        )
    if report.first_difference is None:
        say(f"No difference beyond the tolerance (runs: {report.runs:,}).")
        return
    say(f"First difference: {_place(report.first_difference)}")
    if worst := report.worst_layer:
        say(f"Largest error of its own: {_place(worst)}, at {worst.own.snr_db:.1f} dB")
