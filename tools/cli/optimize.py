"""microtwin optimize"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from microtwin.passes.splitting import DEFAULT_EXTRA_WORK, REWRITES
from microtwin.schema import Location, UsageError, as_tflite, load_model
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each, warn
from microtwin.tools.cli.verdicts import resolver_advice
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.memory import measure_memory, render_page
from microtwin.tools.optimize import OptimizeReport, optimize_model

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp")
_TITLES = {"head": "tensors", "tail": "overhead", "multiply_adds": "multiply-adds"}
_FLAGS = flags_of(
    optimize_model,
    inplace=Flag("Level 2: element-wise and reshaping operators reuse their input."),
    overlap=Flag("Level 3: convolutions and others overlap their input. For one library only."),
    split=Flag("Run layers in tiles and channel groups. Implies --inplace."),
    extra_work=Flag("The most multiply-adds that --split may add.", "PERCENT"),
    ram=Flag("Split no more than this arena needs, or exit 1.", "SIZE"),
    simplify=Flag("Remove operators that do no useful work.", names=("--simplify/--no-simplify",)),
    faster=Flag("Spend arena, within --ram, and new operators on speed."),
    strip=Flag("Shrink the file: drop what no firmware reads."),
    keep_inputs=Flag("Leave the inputs intact after a run."),
    keep=Flag("Leave this name or index intact too. Repeatable.", "TENSOR", repeats=True),
    reorder=Flag("Let operators change places.", names=("--reorder/--no-reorder",)),
    time_limit=Flag("For the exact search; 0 turns it off.", "SECONDS"),
)


def command(
    model: options.ModelArgument,
    output: options.NewModelOption,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    html: Annotated[str | None, Flag("Write the memory page, before and after.", "FILE")] = None,
    setup: options.FirmwareSetup,
    json: options.JsonOption = False,
) -> bool:
    """Write the same network so that it needs a smaller arena."""
    if output.suffix.lower() in _SOURCE_SUFFIXES:
        fix = "End the name in .tflite, then make the C array with microtwin export"
        message = "is named as C source, but optimize writes a model file"
        raise UsageError(message, Location(str(output)), fix)
    if flags["extra_work"] != DEFAULT_EXTRA_WORK and not (flags["split"] or "ram" in flags):
        raise UsageError("--extra-work only bounds splitting", fix="Add --split")
    loaded, limits = setup.load(model), setup.limits
    if output.suffix.lower() == ".tflite":
        loaded = as_tflite(loaded, limits)
    refuse_misleading_name(output, f".{loaded.format}")
    refuse_overwrite([output, html], [model, loaded.source, *setup.files])
    flags["progress"] = lambda head, _: warn(f"{head:,} bytes of tensors", "searching")
    optimized = optimize_model(loaded, device=setup.device, limits=limits, **flags)
    report, files = optimized.report, dict[str, bytes | str]({str(output): optimized.data})
    if html:
        written = replace(load_model(optimized.data, limits=limits), source=str(output))
        device = setup.device if setup.device_name else report.device
        memories = [measure_memory(version, device, limits=limits) for version in (loaded, written)]
        memories = [replace(m, ram_budget=report.ram or m.ram_budget) for m in memories]
        files[html] = render_page(memories, same_scale=True)
    write_files(files)
    for warning in report.warnings:
        warn(warning)
    if json:
        print_json({"model": model, "output": output, **report.to_dict()})
    else:
        _print_report(report, output)
    return report.fits


def _print_report(report: OptimizeReport, output: Path) -> None:
    say(_headline(report))
    before = asdict(report.before) | asdict(report.costs_before)
    after = asdict(report.after) | asdict(report.costs_after)
    rows = (
        (_TITLES.get(key, key), old, after[key], f"{after[key] / old - 1:+.1%}" if old else "")
        for key, old in before.items()
        if key != "used" and old is not None
    )
    print_table(("", "before", "after", "change"), rows)
    for change in report.changes:
        say(f"- {change.description}")
    if report.bound_by:
        say(f"Bound by {report.bound_by.message}.")
    if (narrow := report.int8_input_minimum) and (saving := report.after.minimum - narrow) > 0:
        say(f"An int8 input would save at least {saving:,} bytes more: {narrow:,} in all.")
    if report.new_operators:
        growth = report.costs_after.code - report.costs_before.code
        say(f"{resolver_advice(report.new_operators)} TFLM's code changes by {growth:+,} bytes.")
    verdict = "proven optimal" if report.optimal else "not proven optimal"
    order = "the new order" if report.reordered else "the file's order"
    if not any(change.name in REWRITES for change in report.changes):
        say(f"Lower bound: {report.lower_bound:,}. The plan is {verdict} for {order} of operators.")
    if report.kept:
        indices, now = (", ".join(map(str, kept)) for kept in (report.kept, report.kept_as))
        moved = f" (now {now})" if now != indices else ""
        say(f"Kept tensors: {indices}{moved}. They add {report.keep_cost:,} bytes to the arena.")
    say_each("Estimated", report.estimates)
    say(f"Library: {report.library}.")
    say(f"Level {report.level}: safe for {report.safe_for}.")
    if report.build:
        say(f"Made for the build {report.build}.")
    say(f"Wrote {output} ({report.file_growth:+,} bytes).")


def _headline(report: OptimizeReport) -> str:
    old, new, device = report.before.minimum, report.after.minimum, report.device
    if not report.fits:
        found = f"the smallest arena found is {new:,}"
        return f"Does not fit {report.ram:,} bytes on {device}: {found}."
    was, now = report.costs_before.instructions, report.costs_after.instructions
    arena = f"the arena on {device} "
    arena += f"stays at {old:,}" if new == old else f"grows from {old:,} to {new:,}"
    if new >= old and was and now and now < was:
        return f"A run takes {1 - now / was:.1%} fewer instructions; {arena}."
    if new == old and report.file_growth < 0 and any("strip" in c.name for c in report.changes):
        return f"The file shrinks by {-report.file_growth:,} bytes; {arena}."
    if new >= old:
        return f"Nothing gained: {arena} bytes."
    within = "" if report.ram is None else f", which fits {report.ram:,}"
    return f"The arena on {device} shrinks from {old:,} to {new:,} bytes{within}."
