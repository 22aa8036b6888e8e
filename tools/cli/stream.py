"""microtwin stream"""

from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from microtwin.schema import Location, UsageError
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options, terminal
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import say, warn
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.common.records import as_fields
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.io.times import describe_seconds
from microtwin.tools.stream import StreamReport, stream_recordings
from microtwin.tools.stream.output import render_page, save_scores
from microtwin.tools.stream.recordings import list_recordings

_MOST_WARNINGS = 5
_MOST_CLASSES_SHOWN = 8
_FLAGS = flags_of(
    stream_recordings,
    front_end=Flag("Computes the features of each frame.", "MODEL"),
    hop=Flag("Between frames, as 20ms or in samples.", "TIME"),
    stride=Flag("Run the model every N frames or rows.", "N"),
    feeds=given.FEEDS,
    reset=Flag("Reset a stateful model before each window."),
    score=Flag("The output with the scores, or reconstruction.", "OUTPUT"),
    labels=given.LABELS,
    watch=Flag("By default, all.", "CLASS[,CLASS...]", parse=",".join, repeats=True),
    smooth=Flag("Average the last N scores.", "N"),
    threshold=Flag("The score of an event; 0.5 by default.", "T"),
    refractory=Flag("Between a class's events; 1s by default.", "TIME"),
    truth=Flag("When events really happen.", "FILE_OR_TIMES"),
    tolerance=Flag("How late a hit may be; 1s by default.", "TIME"),
    sweep=Flag("The thresholds to judge.", "T[,T...]", parse=given.parse_numbers),
    **given.WORKERS,
)


def command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model, or a microWakeWord .json manifest.")
    ],
    recordings: Annotated[
        list[str], Argument(metavar="RECORDING", help="Sound, tables of sensor rows, or folders.")
    ],
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    no_events: Annotated[bool, Flag("Every event is a false accept.")] = False,
    output: Annotated[
        str | None, Flag("Save every score: .csv or .npz.", "FILE", options.OUTPUT)
    ] = None,
    html: Annotated[str | None, Flag("Write the plots.", "FILE")] = None,
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> None:
    """Find timed events in long recordings."""
    if no_events and "truth" in flags:
        raise UsageError("--truth and --no-events contradict each other", fix="Give one")
    if output and not output.lower().endswith((".csv", ".npz")):
        raise UsageError("cannot hold scores", Location(output), "End the name in .csv or .npz")
    sources = [model, *map(flags.get, ("front_end", "labels", "truth")), *setup.files]
    if model.lower().endswith(".json"):
        from microtwin.tools.io.manifest import read_manifest  # pydantic is slow to load.

        sources.append(read_manifest(Path(model)).model)
    for path in recordings:
        sources += map(str, list_recordings(path)) if Path(path).is_dir() else [path]
    refuse_overwrite([output, html], sources)
    if html:
        refuse_misleading_name(html, ".html")
    with suppress(KeyError, UsageError):  # Anything but times is a file.
        flags["truth"] = () if no_events else given.parse_numbers(flags["truth"])
    flags |= setup.keywords | {"plugins": setup.plugins, "options": input_options}
    with terminal.progress_bar("%") as bar:
        flags["progress"] = lambda done, total: bar(100 * done // max(total, 1), 100)
        report = stream_recordings(model, recordings, keep_outputs=bool(output), **flags)
    if output:
        save_scores(report, output)
    if html:
        write_files({html: render_page(report, model)})
    for text in report.notes:
        given.note(text)
    for text in report.warnings[:_MOST_WARNINGS]:
        warn(text)
    if more := len(report.warnings[_MOST_WARNINGS:]):
        warn(f"and {more:,} more; --json gives them all")
    warn_about_device(report.on_device)
    if json:
        lengths = [as_fields(x, "curve", "times", "outputs", "scores") for x in report.recordings]
        others = as_fields(report, "events") | {"recordings": lengths}
        terminal.print_json_rows(others, "events", report.events)
    else:
        _print(report)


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
        header = "threshold", "hits", "misses", "false accepts", "an hour", "% above"
        counts = attrgetter("hits", "misses", "false_accepts", "false_accepts_per_hour")
        rows = ((f"{p.threshold:g}", *counts(p), 100 * p.share_above) for p in report.sweep)
        terminal.print_table(header, rows)
    say()
    highest = sorted(report.highest.items(), key=lambda item: -item[1])[:_MOST_CLASSES_SHOWN]
    say(f"highest: {', '.join(f'{label} ({score:.3g})' for label, score in highest) or 'none'}")
    say(f"features: from {report.features}")
    say(f"runs: {report.runs:,}, on {report.windows}")
    say(
        f"events: {report.scores_from} rises to {report.threshold:g}, as the mean of "
        f"{report.smooth}; refractory for {describe_seconds(report.refractory)}"
    )
