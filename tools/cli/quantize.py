"""microtwin quantize"""

from pathlib import Path
from typing import Annotated, Any

import typer

from microtwin.devices.latency import rounded_time
from microtwin.schema import UsageError
from microtwin.tools.cli import input_options as inputs
from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import InputFlags
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.cli.verdicts import describe_findings
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.quantizing import QuantizeReport, quantize_model

app = typer.Typer()

_FLAGS = flags_of(
    quantize_model,
    activations=Flag("int16 gives 16x8: closer to float, but slower and with twice the arena."),
    float_io=Flag("Keep float inputs and outputs."),
    keep_pools=Flag("Leave global average pools as they are, rather than make them a MEAN."),
    random=Flag("Add N random samples. They show the size and speed, but no real ranges.", "N"),
    seed=Flag("The seed of random samples.", "S"),
)


@app.command()
@options.with_flags
def quantize(
    model: options.ModelArgument,
    output: options.NewModelOption,
    samples: Annotated[
        list[str] | None, typer.Argument(metavar="SAMPLES", help="Files or folders, as for eval.")
    ] = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
    input_options: InputFlags,
) -> None:
    """Turn a float model into an int8 one, calibrated on samples."""
    if not (samples or flags["random"]):
        raise UsageError("quantising needs samples", fix="Give about 100 real inputs of the model")
    refuse_misleading_name(output, ".tflite")
    refuse_overwrite(output, [model, *(samples or ()), *setup.files])
    flags |= {"options": input_options, "limits": setup.limits, "note": inputs.note, "warn": warn}
    result = quantize_model(model, samples or (), setup.device, **flags)
    if result.data is not None:
        write_files({str(output): result.data})
    if json:
        written = output if result.report.passed else None
        print_json({"model": model, "output": written, **result.report.to_dict()})
    else:
        _print(result.report, output)
    raise typer.Exit(0 if result.report.passed else 1)


def _print(report: QuantizeReport, output: Path) -> None:
    rows = [
        ("input", p.name, p.type, p.scale and f"{p.scale:.8g}", p.zero_point) for p in report.inputs
    ]
    rows += [
        ("output", p.name, p.type, p.scale and f"{p.scale:.8g}", p.zero_point)
        for p in report.outputs
    ]
    print_table(("", "name", "type", "scale", "zero point"), rows)
    say(f"\nMethod: {report.method}.")
    say(f"On {report.held_back:,} of the {report.samples:,} samples, which were held back:")
    for quality in report.outputs:
        same = "" if quality.agreement is None else f", same top class in {quality.agreement:.0%}"
        error = f"largest error {quality.largest_error:.3g}"
        say(f"{quality.name!r}: {quality.snr_db:.1f} dB, {error}{same}")
    if (worst := report.worst_layer) and worst.effect:
        where = (
            "the input" if worst.operator is None else f"operator {worst.operator} ({worst.opcode})"
        )
        say(f"worst layer: {where}, which alone would leave {worst.effect.snr_db:.1f} dB")
    times = report.milliseconds_before, report.milliseconds_after
    for name, pair, unit in (
        (
            "arena",
            (report.arena_before, report.arena_after),
            f"bytes on {report.device or 'cortex-m4'}",
        ),
        ("flash", (report.flash_before, report.flash_after), "bytes for the model alone"),
        ("time", times, "ms, estimated"),
    ):
        if pair[1] is not None:
            texts = [rounded_time(x) if name == "time" else f"{x:,}" for x in pair if x is not None]
            say(f"{name}: {' -> '.join(texts)} {unit}")
    if report.still_float:
        say(f"still float, for lack of an integer kernel: {', '.join(report.still_float)}")
    for line in (
        *describe_findings("blocker", report.remaining),
        *(f"note: {n}" for n in report.notes),
    ):
        say(line)
    say(f"Wrote {output}." if report.passed else "Nothing was written, since a blocker remains.")
