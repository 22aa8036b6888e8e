"""microtwin quantize"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from microtwin.devices.latency import rounded_time
from microtwin.schema import UsageError
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each, warn
from microtwin.tools.cli.verdicts import describe_change, print_findings
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.io.files import refuse_overwrite, write_files
from microtwin.tools.quantizing import QuantizeReport, quantize_model

_FLAGS = flags_of(
    quantize_model,
    activations=Flag("int16 gives 16x8: closer to float, but slower and with twice the arena."),
    float_io=Flag("Keep float inputs and outputs."),
    keep_pools=Flag("Leave global average pools as they are, rather than make them a MEAN."),
    random=Flag("Add N random samples. They show the size and speed, but no real ranges.", "N"),
    seed=Flag("The seed of random samples.", "S"),
)


def command(
    model: options.ModelArgument,
    output: options.NewModelOption,
    samples: Annotated[
        list[str] | None, Argument(metavar="SAMPLES", help="Files or folders, as for eval.")
    ] = None,
    *,
    flags: Annotated[dict[str, Any], _FLAGS],
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> bool:
    """Turn a float model into an int8 one, calibrated on samples."""
    if not (samples or flags["random"]):
        raise UsageError("quantising needs samples", fix="Give about 100 real inputs of the model")
    refuse_misleading_name(output, ".tflite")
    refuse_overwrite(output, [model, *(samples or ()), *setup.files])
    flags |= {"options": input_options, "limits": setup.limits, "note": given.note, "warn": warn}
    result = quantize_model(model, samples or (), setup.device, **flags)
    if result.data is not None:
        write_files({str(output): result.data})
    if json:
        written = output if result.report.passed else None
        print_json({"model": model, "output": written, **result.report.to_dict()})
    else:
        _print(result.report, output)
    return result.report.passed


def _print(report: QuantizeReport, output: Path) -> None:
    rows = (
        (role, port.name, port.type, port.scale and f"{port.scale:.8g}", port.zero_point)
        for role, ports in (("input", report.inputs), ("output", report.outputs))
        for port in ports
    )
    print_table(("", "name", "type", "scale", "zero point"), rows)
    say(f"\nMethod: {report.method}.")
    say(f"On {report.held_back:,} of the {report.samples:,} samples, which were held back:")
    for quality in report.outputs:
        same = "" if quality.agreement is None else f", same top class in {quality.agreement:.0%}"
        error = f"largest error {quality.largest_error:.3g}"
        say(f"{quality.name!r}: {quality.snr_db:.1f} dB, {error}{same}")
    if (worst := report.worst_layer) and worst.effect:
        operator = f"operator {worst.operator} ({worst.opcode})"
        where = "the input" if worst.operator is None else operator
        say(f"worst layer: {where}, which alone would leave {worst.effect.snr_db:.1f} dB")
    if report.arena_after is not None:
        sizes = describe_change(report.arena_before, report.arena_after)
        say(f"arena: {sizes} bytes on {report.device or 'cortex-m4'}")
    say(f"flash: {report.flash_before:,} -> {report.flash_after:,} bytes for the model alone")
    if (time := report.milliseconds_after) is not None:
        times = describe_change(report.milliseconds_before, time, rounded_time)
        say(f"time: {times} ms, estimated")
    if report.still_float:
        say(f"still float, for lack of an integer kernel: {', '.join(report.still_float)}")
    print_findings(report.remaining)
    if report.library:
        say(f"library: {report.library}")
    say_each("note", report.notes)
    say(f"Wrote {output}." if report.passed else "Nothing was written, since a blocker remains.")
