"""microtwin latency"""

from typing import Annotated

from microtwin.devices.latency import describe_time
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag
from microtwin.tools.cli.terminal import print_json, print_table, say, say_each
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.latency import LatencyReport, predict_latency


def command(
    model: options.ModelArgument,
    inputs: given.InputsArgument = None,
    mhz: Annotated[float | None, options.MHZ] = None,
    top: Annotated[int, Flag("How many layers to show.", "N", min=0)] = 10,
    *,
    setup: options.DeviceSetup,
    json: options.JsonOption = False,
) -> None:
    """Say how long one run takes on a device. An input only decides a WHILE's iterations."""
    loaded = setup.load(model)
    first_run = given.read_runs(inputs, loaded)[0] if inputs else None
    report = predict_latency(loaded, setup.chip, mhz=mhz, inputs=first_run, limits=setup.limits)
    warn_about_device(report.on_device)
    if json:
        print_json(report)
        return
    _print_answer(report)
    _print_layers(report, top)
    say_each("estimated", report.estimates)
    say_each("slow", report.advice)


def _print_answer(report: LatencyReport) -> None:
    if report.milliseconds:
        clock = f" at {report.mhz:g} MHz" if report.mhz else ""
        more = ", or far more" if report.unbounded else ""
        say(f"{describe_time(report.milliseconds)} on {report.device}{clock}{more}")
        say(f"basis: {report.basis}")
    else:
        say(f"no time: {report.basis}")
    work = f"{report.multiply_adds:,} multiply-adds"
    if report.instructions is not None:
        work = f"{report.instructions:,} instructions, by formulas fitted on an emulator; {work}"
    say(f"work: {work}\n")


def _print_layers(report: LatencyReport, top: int) -> None:
    ranked = sorted(report.operators, key=lambda operator: -operator.share)
    shown = [operator for operator in ranked[:top] if operator.share]
    columns: dict[str, list[object]] = {
        "#": [op.place for op in shown],
        "kernel": [op.kernel for op in shown],
        "library": [op.library for op in shown],
        "runs": [op.runs if op.runs % 1 else int(op.runs) for op in shown],
        "multiply-adds": [op.multiply_adds for op in shown],
        "instructions": [op.instructions for op in shown],
        "ms": [op.milliseconds for op in shown],
        "%": [round(100 * op.share) for op in shown],
    }
    blank = {"runs": {1}, "instructions": {None}, "ms": {None}}
    columns = {name: cells for name, cells in columns.items() if set(cells) != blank.get(name)}
    if shown:
        print_table(list(columns), zip(*columns.values(), strict=True))
    if rest := ranked[len(shown) :]:
        say(f"and {len(rest):,} more, with {sum(op.share for op in rest):.0%}")
