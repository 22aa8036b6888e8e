"""microtwin fix"""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from microtwin.passes import InputShapes, with_input_shapes
from microtwin.schema import UsageError, as_tflite
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each
from microtwin.tools.cli.verdicts import describe_change, print_findings, resolver_advice
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.fix import AppliedRepair, FixReport, fix_model
from microtwin.tools.inputs import random_inputs
from microtwin.tools.io.files import refuse_overwrite, write_files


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


_FLAGS = flags_of(
    fix_model,
    inexact=Flag("Allow repairs that change the numbers, and report the error on INPUT."),
    skip=Flag("Leave out this repair. Repeatable.", "REPAIR", repeats=True),
    ram=Flag("As for check.", "SIZE"),
    flash=Flag("As for check.", "SIZE"),
    input_shapes=Flag(
        "Set an input's open sizes. Repeatable.",
        "[NAME=]1,96,96,3",
        ("--input-shape",),
        parse=_parse_shapes,
        repeats=True,
    ),
)


def command(
    model: options.ModelArgument,
    output: options.NewModelOption,
    files: given.InputsArgument = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    random: given.RandomOption = None,
    seed: given.SeedOption = 0,
    setup: options.FirmwareSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> bool:
    """Rewrite a model into stock operators until check passes. Exits 1 if a blocker remains."""
    if files and not flags["inexact"]:
        message = "input files only measure the error of inexact repairs"
        raise UsageError(message, fix="Pass --inexact")
    loaded = setup.load(model)
    to_tflite = output.suffix.lower() == ".tflite"
    refuse_misleading_name(output, ".tflite" if to_tflite else f".{loaded.format}")
    refuse_overwrite(output, [model, loaded.source, *(files or ()), *setup.files])
    shapes = flags.get("input_shapes")
    sized = with_input_shapes(loaded, shapes, setup.limits) if shapes else loaded
    tensors = [sized.main.tensors[index] for index in sized.main.inputs]
    runs = given.read_runs(files or (), sized, input_options)
    runs += random_inputs(tensors, random, seed) if random else []
    fixed = fix_model(loaded, setup.device, inputs=runs, limits=setup.limits, **flags)
    report = fixed.report
    if (data := fixed.data) is not None:
        if to_tflite:
            data = as_tflite(replace(setup.load(data), source=loaded.source), setup.limits).data
        report = replace(report, flash_after=len(data))
        write_files({str(output): data})
    if json:
        written = output if report.passed else None
        print_json({"model": model, "output": written, **report.to_dict()})
    else:
        _print(report, output, "given" if files else "random")
    return report.passed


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
    print_findings(report.remaining + report.warnings)
    if report.library:
        say(f"library: {report.library}")
    say_each("note", report.notes)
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
        counts = describe_change(report.instructions_before, report.instructions_after)
        say(f"instructions: {counts} for one run, estimated")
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
