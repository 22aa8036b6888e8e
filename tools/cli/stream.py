"""microtwin stream"""

from typing import Annotated

import typer

from microtwin.schema import UsageError
from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import InputFlags, LabelsOption, note
from microtwin.tools.cli.terminal import (
    as_fields,
    print_json_rows,
    print_table,
    progress_bar,
    say,
    warn,
)
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.stream import StreamReport, stream_recordings
from microtwin.tools.stream.durations import describe_seconds
from microtwin.tools.stream.manifest import read_manifest
from microtwin.tools.stream.page import render_page
from microtwin.tools.stream.saving import is_table, save_scores

app = typer.Typer()

_MOST_WARNINGS = 5
_MOST_CLASSES_SHOWN = 8


@app.command()
@options.with_flags
def stream(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model, or a microWakeWord .json manifest.")
    ],
    recordings: Annotated[
        list[str],
        typer.Argument(metavar="RECORDING", help="Sound, tables of sensor rows, or folders."),
    ],
    *,
    front_end: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Computes the features of each frame.")
    ] = None,
    hop: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between frames, as 20ms or in samples.")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run the model every N frames or rows.")
    ] = None,
    feed: options.FeedOption = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Reset a stateful model before each window.")
    ] = False,
    score: Annotated[
        str | None,
        typer.Option(metavar="OUTPUT", help="The output with the scores, or reconstruction."),
    ] = None,
    labels: LabelsOption = None,
    watch: Annotated[
        list[str] | None, typer.Option(metavar="CLASS[,CLASS...]", help="By default, all.")
    ] = None,
    smooth: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Average the last N scores.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="T", help="The score of an event; 0.5 by default.")
    ] = None,
    refractory: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between a class's events; 1s by default.")
    ] = None,
    truth: Annotated[
        str | None, typer.Option(metavar="FILE_OR_TIMES", help="When events really happen.")
    ] = None,
    no_events: Annotated[
        bool, typer.Option("--no-events", help="Every event is a false accept.")
    ] = False,
    tolerance: Annotated[str, typer.Option(metavar="TIME", help="How late a hit may be.")] = "1s",
    sweep: Annotated[
        str | None, typer.Option(metavar="T[,T...]", help="The thresholds to judge.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save every score: .csv or .npz."),
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the plots.")] = None,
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
    """Find timed events in long recordings."""
    if truth and no_events:
        raise UsageError("--truth and --no-events contradict each other", fix="Give one")
    manifest = read_manifest(model)
    sources = [model, front_end, labels, truth, device, *recordings, *(plugin or ())]
    refuse_overwrite([output, html], [*sources, str(manifest.model) if manifest else None])
    if output:
        is_table(output)
    if html:
        refuse_misleading_name(html, ".html")
    with progress_bar("%") as progress:
        report = stream_recordings(
            model,
            recordings,
            front_end=front_end,
            hop=hop,
            stride=stride,
            feeds=feed or (),
            reset=reset,
            score=score,
            labels=labels,
            watch=",".join(watch) if watch else (),
            smooth=smooth,
            threshold=threshold,
            refractory=refractory,
            truth=() if no_events else truth and (_numbers(truth) or truth),
            tolerance=tolerance,
            sweep=_thresholds(sweep),
            keep_outputs=bool(output),
            options=input_options,
            device=device,
            arithmetic=arithmetic,
            target=options.parse_targets(target),
            workers=workers,
            scheduler=scheduler,
            plugins=plugin or (),
            progress=lambda done, total: progress(100 * done // max(total, 1), 100),
            limits=options.parse_limits(limit),
        )
    if output:
        save_scores(report, output)
    if html:
        write_files({html: render_page(report, model)})
    for text in report.notes:
        note(text)
    for text in report.warnings[:_MOST_WARNINGS]:
        warn(text)
    if more := len(report.warnings[_MOST_WARNINGS:]):
        warn(f"and {more:,} more; --json gives them all")
    warn_about_device(report.on_device)
    if json:
        lengths = [as_fields(x, "curve", "times", "outputs", "scores") for x in report.recordings]
        others = as_fields(report, "events") | {"recordings": lengths}
        print_json_rows(others, "events", report.events)
    else:
        _print(report)


def _numbers(text: str) -> list[float] | None:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        return None


def _thresholds(text: str | None) -> list[float] | None:
    if text is not None and not _numbers(text):
        raise UsageError(f"--sweep is {text!r}, not numbers such as 0.5,0.9")
    return _numbers(text or "")


def _print(report: StreamReport) -> None:
    count, several = len(report.events), len(report.recordings) > 1
    say(f"{count:,} event{'s' * (count != 1)} in {describe_seconds(report.seconds)}")
    if point := report.at_threshold:
        missed = f"missed {point.misses:,} of {point.hits + point.misses:,}; "
        say(
            f"{missed if point.miss_rate is not None else ''}false accepts: "
            f"{point.false_accepts:,}, or {point.false_accepts_per_hour:,.2f} an hour"
        )
    if report.events:  # Not as a table, which would hold all its cells at once.
        width = max(map(len, ("label", *report.watched)))
        say(f"\n   seconds  {'label':{width}}     score{'  recording' * several}")
        for event in report.events:
            where = f"  {event.recording}" if several else ""
            say(f"{event.seconds:10.3f}  {event.label:{width}}  {event.score:8.4f}{where}")
    if report.sweep:
        say()
        print_table(
            ("threshold", "hits", "misses", "false accepts", "an hour", "% above"),
            (
                (
                    f"{p.threshold:g}",
                    p.hits,
                    p.misses,
                    p.false_accepts,
                    p.false_accepts_per_hour,
                    100 * p.share_above,
                )
                for p in report.sweep
            ),
        )
    say()
    highest = sorted(report.highest.items(), key=lambda item: -item[1])[:_MOST_CLASSES_SHOWN]
    say(f"highest: {', '.join(f'{label} ({score:.3g})' for label, score in highest) or 'none'}")
    say(f"features: from {report.features}")
    say(f"runs: {report.runs:,}, on {report.windows}")
    say(
        f"events: {report.scores_from} rises to {report.threshold:g}, as the mean of "
        f"{report.smooth}; refractory for {describe_seconds(report.refractory)}"
    )
