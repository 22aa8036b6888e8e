"""microtwin fix"""

import re
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from microtwin.passes import InputShapes, with_input_shapes
from microtwin.schema import UsageError, as_tflite
from microtwin.tools.cli import input_options as inputs
from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import InputFlags
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.cli.verdicts import describe_findings, resolver_advice
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.fix import AppliedRepair, FixReport, fix_model
from microtwin.tools.inputs import random_inputs
from microtwin.tools.io.files import refuse_overwrite, write_files

app = typer.Typer()

_FLAGS = flags_of(
    fix_model,
    inexact=Flag("Allow repairs that change the numbers, and report the error on INPUT."),
    skip=Flag("Leave out this repair. Repeatable.", "REPAIR", repeats=True),
    ram=Flag("As for check.", "SIZE"),
    flash=Flag("As for check.", "SIZE"),
)


@app.command()
@options.with_flags
def fix(
    model: options.ModelArgument,
    output: options.NewModelOption,
    files: inputs.InputsArgument = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    input_shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]1,96,96,3", help="Set an input's open sizes. Repeatable."),
    ] = None,
    random: inputs.RandomOption = None,
    seed: inputs.SeedOption = 0,
    setup: options.FirmwareSetup,
    json: options.JsonOption = False,
    input_options: InputFlags,
) -> None:
    """Rewrite a model into stock operators until check passes. Exits 1 if a blocker remains."""
    if files and not flags["inexact"]:
        raise UsageError(
            "input files only measure the error of inexact repairs", fix="Pass --inexact"
        )
    loaded = setup.load(model)
    to_tflite = output.suffix.lower() == ".tflite"
    refuse_misleading_name(output, ".tflite" if to_tflite else f".{loaded.format}")
    refuse_overwrite(output, [model, loaded.source, *(files or ()), *setup.files])
    shapes = _parse_shapes(input_shape or [])
    sized = with_input_shapes(loaded, shapes, setup.limits) if shapes else loaded
    tensors = [sized.main.tensors[index] for index in sized.main.inputs]
    runs = inputs.read_runs(files or (), sized, input_options)
    runs += random_inputs(tensors, random, seed) if random else []
    flags |= {"inputs": runs, "input_shapes": shapes, "limits": setup.limits}
    fixed = fix_model(loaded, setup.device, **flags)
    report = fixed.report
    if (data := fixed.data) is not None:
        if to_tflite:
            data = as_tflite(replace(setup.load(data), source=loaded.source), setup.limits).data
        report = replace(report, flash_after=len(data))
        write_files({str(output): data})
    if json:
        written = output if report.passed else None
        print_json({"model": model, "output": written, **asdict(report)})
    else:
        _print(report, output, "given" if files else "random")
    raise typer.Exit(0 if report.passed else 1)


def _parse_shapes(texts: list[str]) -> InputShapes:
    """Parse each --input-shape. One without a name is for the input at its own position."""
    shapes: dict[str | int, list[int]] = {}
    for position, text in enumerate(texts):
        name, _, sizes = text.rpartition("=")
        try:
            shapes[name or position] = list(map(int, re.split("[,x]", sizes.strip("[]() "))))
        except ValueError:
            raise UsageError(f"invalid shape {text!r}", fix="Write it as 1,96,96,3") from None
    return shapes


def _places(repair: AppliedRepair) -> str:
    counts = Counter(where.opcode for where in repair.operators if where.opcode)
    names = [f"{count} {name}" if count > 1 else name for name, count in counts.items()]
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _print(report: FixReport, output: Path, source: str) -> None:
    target = report.device or "TFLM's reference kernels"
    if report.repairs:
        rows = (
            (r.name, _places(r), r.fidelity.value, r.arena_bytes, r.flash_bytes, r.description)
            for r in report.repairs
        )
        print_table(("repair", "at", "outputs", "+arena", "+flash", ""), rows)
    for kind, findings in (("blocker", report.remaining), ("warning", report.warnings)):
        for line in describe_findings(kind, findings):
            say(line)
    if report.library:
        say(f"library: {report.library}")
    for note in report.notes:
        say(f"note: {note}")
    if not report.passed:
        say(f"FAIL for {target} (blockers: {len(report.remaining)}). Nothing was written.")
    elif not report.repairs:
        state = "Nothing to repair" if report.warnings else "The model needs nothing"
        say(f"{state} for {target}. Wrote {output}, the same model.")
    else:
        _print_result(report, source)
        say(f"PASS for {target}. Wrote {output}.")


def _print_result(report: FixReport, source: str) -> None:
    if report.arena_before and report.arena_after:
        sizes = f"{report.arena_before:,} -> {report.arena_after:,}"
        say(f"arena: {sizes} bytes on {report.device or 'cortex-m4'}")
    say(f"flash: {report.flash_before:,} -> {report.flash_after:,} bytes for the model alone")
    if report.instructions_after is not None:
        before = "" if report.instructions_before is None else f"{report.instructions_before:,} -> "
        say(f"instructions: {before}{report.instructions_after:,} for one run, estimated")
    say(f"code: {report.code_before:,} -> {report.code_after:,} bytes for TFLM")
    say(resolver_advice(report.new_operators))
    if report.unused_operators:
        say(f"no longer used: {', '.join(report.unused_operators)}")
    for error in report.errors:
        steps = f" ({error.steps:,} steps)" if error.steps else ""
        same = "" if error.same_class is None else f", same top class in {error.same_class:.0%}"
        say(
            f"change of {error.name!r} on {report.runs:,} {source} inputs: at most "
            f"{error.largest:.3g}{steps} in values up to {error.magnitude:.3g}, "
            f"rms {error.rms:.3g}{same}"
        )
