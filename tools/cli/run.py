"""microtwin run"""

from typing import Annotated, Any

from microtwin.schema import Array
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json_rows, print_table, say, warn
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.common.names import short_name
from microtwin.tools.common.records import as_fields
from microtwin.tools.io.files import refuse_overwrite
from microtwin.tools.run import Run, RunReport, run_model

_MOST_RUNS_SHOWN = 10
_MOST_VALUES_SHOWN = 64
_FLAGS = flags_of(
    run_model,
    random=Flag("Add N runs on random inputs.", "N"),
    seed=Flag("The seed of random inputs.", "S"),
    feeds=given.FEEDS,
    output=Flag("Save as .npz, .npy, .bin, .csv, .png or .wav.", "FILE", options.OUTPUT),
    real=Flag("Save real values, not the stored integers."),
    labels=given.LABELS,
    top=Flag("How many classes to show.", "N"),
    threshold=Flag("The least score of a detection, or of a single score's class 1.", "T"),
    **given.DECODING,
    draw=Flag("Draw the detections into this image, or folder.", "OUT"),
    allocator=options.ALLOCATOR,
    inplace=options.INPLACE,
)


def command(
    model: options.ModelArgument,
    inputs: given.InputsArgument = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> None:
    """Run a model on files or random inputs."""
    refuse_overwrite([flags.get("output")], [model, *setup.files])
    flags |= setup.keywords | {"options": input_options, "note": given.note, "warn": warn}
    report = run_model(setup.load(model), inputs or (), **flags)
    warn_about_device(report.on_device)
    if json:
        raw = ("outputs", "real_outputs") if "decode" in flags else ()  # A YOLO's are megabytes.
        rows = (as_fields(result, *raw) for result in report.runs)
        print_json_rows(as_fields(report, "stacks", "runs"), "runs", rows)
        return
    for number, result in enumerate(report.runs[:_MOST_RUNS_SHOWN]):
        if len(report.runs) > 1:
            say(f"run {number}" + (f": {result.source}" if result.source else ""))
        _print_run(result, report, flags.get("decode"))
    if len(report.runs) > _MOST_RUNS_SHOWN:
        say(f"and {len(report.runs) - _MOST_RUNS_SHOWN:,} more runs; -o or --json gives them all")
    _print_summary(report)


def _print_run(result: Run, report: RunReport, decode: str | None) -> None:
    if result.detections is not None:
        say(f"{'centres' if decode == 'fomo' else 'boxes'}: {len(result.detections)}")
    if rows := result.top or result.detections:
        sides = ("x", "y") if decode == "fomo" else ("top", "left", "bottom", "right")
        header = "class", "label", "score", *(sides if result.detections else ())
        cells = ((r["class"], r["label"], f"{r['score']:.4f}", *_place(r, decode)) for r in rows)
        print_table(header, cells)
    if decode:
        return
    values = zip(report.outputs, result.outputs, result.real_outputs, strict=True)
    for position, (tensor, stored, real) in enumerate(values):
        is_named = tensor.signature_name not in (None, f"output_{position}")
        name = f" {short_name(tensor.signature_name or '')!r}" if is_named else ""
        say(f"output_{position}{name} {tensor.type}{list(tensor.shape)}: {_values(stored)}")
        if real.dtype != stored.dtype and not result.top:
            say(f"  as real values: {_values(real)}")


def _place(row: dict[str, Any], decode: str | None) -> list[object]:
    """Return a detection's place in pixels, or as fractions where there is no image."""
    pixels = row["center_pixels"].values() if decode == "fomo" else row.get("box_pixels", ())
    return [*map(round, pixels)] or [f"{side:.4f}" for side in row.get("box", ())]


def _print_summary(report: RunReport) -> None:
    if report.stateful:
        fed = f", with {', '.join(report.feeds)}" if report.feeds else ""
        say(f"state: kept from each run to the next, starting from a reset{fed}")
    if report.arena_minimum is not None:
        about = "about " * bool(report.arena_estimates)
        whole = f"{about}{report.arena_minimum:,} bytes on {report.arena_device}"
        say(f"arena: {whole}, of which {report.arena_bytes:,} are tensors")
    elif report.allocator == "static":
        say(f"tensors: {report.arena_bytes:,} bytes, in place")
    else:
        say(f"heap: {report.arena_bytes:,} bytes at its peak")
    if report.compiled:
        say(f"time: {report.seconds_per_run * 1e6:,.1f} µs a run on this computer")


def _values(array: Array) -> str:
    def listed(values: Array) -> str:
        return " ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in values.tolist())

    flat = array.reshape(-1)
    if flat.size <= _MOST_VALUES_SHOWN:
        return listed(flat)
    extremes = f"from {listed(flat[[flat.argmin()]])} to {listed(flat[[flat.argmax()]])}"
    return f"{listed(flat[:8])} ... ({flat.size:,} values, {extremes}, largest at {flat.argmax()})"
