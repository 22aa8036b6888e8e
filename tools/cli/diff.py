"""microtwin diff"""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Annotated

from typer import Argument

from microtwin.schema import UsageError, split_choice
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.common.names import short_name
from microtwin.tools.diff import DiffReport, ErrorFigures, LayerDiff, diff_models
from microtwin.tools.diff.report import by_blame
from microtwin.tools.io.sources import SUFFIXES

_DEFAULT_RUNS = 8
_MOST_LISTED = 3


def command(
    model: options.ModelArgument,
    others: Annotated[
        list[str] | None,
        Argument(metavar="[OTHER] INPUT", help="A second model, and the first's inputs."),
    ] = None,
    *,
    random: given.RandomOption = None,
    seed: given.SeedOption = 0,
    feed: given.FeedOption = None,
    other_target: Annotated[list[str] | None, options.TARGET] = None,
    other_arithmetic: Annotated[str | None, Flag("By default, the first's.")] = None,
    tolerance: ToleranceFlags,
    min_snr: Annotated[float | None, Flag("Pass if every output has this ratio.", "DB")] = None,
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> bool:
    """Compare two models, targets or arithmetics, layer by layer. Exits 1 if they differ."""
    files = list(others or ())
    has_other = files and split_choice(files[0])[0].suffix.lower() not in SUFFIXES
    if not (has_other or other_target or other_arithmetic):
        fix = "Give a second model, --other-target or --other-arithmetic"
        raise UsageError("there is nothing to compare with", fix=fix)
    target = options.parse_targets(other_target) if other_target else setup.target
    second = replace(setup, target=target, arithmetic=other_arithmetic or setup.arithmetic)
    other = files.pop(0) if has_other else model
    if not (files or random):
        given.note(f"no input was given, so there are {_DEFAULT_RUNS} random runs (seed {seed})")
    report = diff_models(
        setup.interpreter(model),
        second.interpreter(other),
        files,
        random=random or (0 if files else _DEFAULT_RUNS),
        seed=seed,
        options=input_options,
        feeds=feed or (),
        device=setup.device,
        tolerance=tolerance,
        note=given.note,
        warn=warn,
    )
    if warning := report.on_device.warning:
        paths = dict.fromkeys(str(finding.location.file) for finding in report.on_device.findings)
        warn(f"{' and '.join(paths)}: {warning}")
    (print_json if json else _print)(report)
    outputs = (layer.total.snr_db for layer in report.layers if layer.is_output)
    return report.same if min_snr is None else min(outputs, default=inf) >= min_snr


def _decibels(error: ErrorFigures | None) -> float | None:
    return round(error.snr_db, 1) if error and error.differing else None


def _percent(layer: LayerDiff) -> float | None:
    return 100 * layer.clipped.count / layer.values if layer.clipped else None


def _place(layer: LayerDiff) -> str:
    if layer.operator is None:
        return f"the input {short_name(layer.tensor_name)!r}"
    name = f"layer {layer.layer!r}" if layer.layer else repr(short_name(layer.tensor_name))
    return f"operator {layer.operator} ({layer.opcode}), {name}"


def _row(layer: LayerDiff) -> tuple[object, ...]:
    name, total = (layer.opcode or "input") + " *" * layer.follows_unmatched, layer.total
    ratios = map(_decibels, (total, layer.own, layer.inherited, layer.effect))
    return layer.operator, name, total.differing, total.largest, total.rms, *ratios, _percent(layer)


def _print(report: DiffReport) -> None:
    for line in (*_conclusions(report), ""):
        say(line)
    figures = "differing", "largest error", "rms", "SNR dB", "own dB", "inherited dB", "effect dB"
    print_table(("#", "operator", *figures, "clipped %"), map(_row, report.layers))
    if any(layer.follows_unmatched for layer in report.layers):
        say("* Its own error and its effect cover the unmatched layers before it.")


def _conclusions(report: DiffReport) -> Iterator[str]:
    if any(report.unmatched):
        counts = "{} of the first, {} of the second".format(*report.unmatched)
        yield f"Layers with no counterpart: {counts}"
    if report.first_difference is None:
        yield f"No difference beyond the tolerance (runs: {report.runs:,})."
        return
    yield f"First difference: {_place(report.first_difference)}"
    if report.agreeing_runs is not None:
        yield f"Both choose the same class in {report.agreeing_runs:,} of {report.runs:,} runs"
    ranked = by_blame(report.layers)
    clipping = list(filter(_clips_notably, ranked))
    for layer in sorted(clipping, key=lambda layer: layer.operator is not None)[:_MOST_LISTED]:
        yield _describe_clipping(layer)
    if harmful := [layer for layer in ranked if layer.effect and layer.effect.differing]:
        yield f"What does most to the output, each alone (over {report.effect_runs:,} runs):"
    for layer in harmful[:_MOST_LISTED]:
        unmatched = f"the unmatched layers before operator {layer.operator}"
        culprit = unmatched if layer.follows_unmatched else _place(layer)
        yield f"  {_decibels(layer.effect):5} dB  {culprit}"


def _clips_notably(layer: LayerDiff) -> bool:
    """Return whether a layer clips often or by far. The table shows the rest."""
    if layer.clipped is None:
        return False
    (low, high), (lowest, highest) = layer.clipped.holds, layer.clipped.needs
    beyond = max(low - lowest, highest - high) / (high - low)
    return layer.clipped.count >= layer.values / 100 or beyond > 0.25


def _describe_clipping(layer: LayerDiff) -> str:
    assert layer.clipped is not None
    holds, needs = (
        "{:.3g} to {:.3g}".format(*ends) for ends in (layer.clipped.holds, layer.clipped.needs)
    )
    kind = "Clipped" if layer.operator is None else "Saturated"
    return (
        f"{kind}: {_percent(layer):.2g}% of {_place(layer)}, "
        f"which was calibrated for {holds} and meets {needs}"
    )
