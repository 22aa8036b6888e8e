"""microtwin golden record, and microtwin golden check"""

from typing import Annotated

import typer

from microtwin.schema import UsageError
from microtwin.tools.cli import input_options as inputs
from microtwin.tools.cli import options
from microtwin.tools.cli.input_options import InputFlags
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.golden import (
    check_golden,
    check_log,
    load_golden,
    record_golden,
    save_golden,
)
from microtwin.tools.io.files import refuse_overwrite

app = typer.Typer(
    name="golden", help="Record outputs, and check against them.", no_args_is_help=True
)


@app.command()
@options.with_flags
def record(
    model: options.ModelArgument,
    files: inputs.InputsArgument = None,
    *,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="G.npz", help="Where to write the golden.")
    ],
    random: inputs.RandomOption = None,
    seed: inputs.SeedOption = 0,
    layers: Annotated[
        bool, typer.Option("--layers", help="Store every operator's output too.")
    ] = False,
    reset_every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Reset a stateful model every N runs.")
    ] = None,
    feed: options.FeedOption = None,
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: InputFlags,
) -> None:
    """Store a model's inputs and outputs."""
    loaded = setup.load(model)
    refuse_overwrite(output, [model, *(files or ()), *setup.files])
    refuse_misleading_name(output, ".npz")
    golden = record_golden(
        loaded,
        files or (),
        layers=layers,
        reset_every=reset_every,
        feeds=feed or (),
        random=random,
        seed=seed,
        options=input_options,
        note=inputs.note,
        warn=warn,
        **setup.keywords,
    )
    warn_about_device(golden.on_device or OnDevice())
    save_golden(golden, output)
    counts = {
        "runs": golden.runs,
        "sequences": int(golden.resets.sum()),
        "layers": len(golden.layers),
    }
    if json:
        print_json(
            {
                "output": output,
                "model_sha256": golden.model_sha256,
                **counts,
                "arithmetic": golden.arithmetic,
                "feeds": list(map(str, golden.feeds)),
                "on_device": golden.on_device,
            }
        )
    else:
        say(f"Wrote {output} ({', '.join(f'{name}: {n:,}' for name, n in counts.items())}).")


@app.command()
@options.with_flags
def check(
    paths: Annotated[
        list[str], typer.Argument(metavar="MODEL G.npz", help="With --log, MODEL is optional.")
    ],
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge what a device's self-test printed.")
    ] = None,
    *,
    tolerance: ToleranceFlags,
    max_arena_growth: Annotated[
        int | None, typer.Option(metavar="BYTES", min=0, help="Fail if the arena grew by more.")
    ] = None,
    setup: options.RunSetup,
    json: options.JsonOption = False,
) -> None:
    """Compare a model or a device with a golden. Exits 1 on a difference."""
    if len(paths) not in ((1, 2) if log else (2,)):
        raise UsageError(f"got {len(paths)} files, but needs a model and a golden")
    if log and (setup.arithmetic or setup.target or max_arena_growth is not None):
        raise UsageError(
            "--device, --target, --arithmetic and --max-arena-growth cannot be used with --log"
        )
    model, limits = setup.load(paths[0]) if paths[1:] else None, setup.limits
    golden = load_golden(paths[-1], limits=limits)
    if log:
        report = check_log(log, golden, model=model, tolerance=tolerance, limits=limits)
    else:
        assert model is not None
        arithmetic = setup.arithmetic or golden.arithmetic
        interpreter = setup.interpreter(model, arithmetic=arithmetic, expected_runs=golden.runs)
        report = check_golden(
            interpreter,
            golden,
            tolerance=tolerance,
            max_arena_growth=max_arena_growth,
            device=setup.device,
        )
    warn_about_device(report.on_device or OnDevice())
    (print_json if json else say)(report)
    raise typer.Exit(0 if report.passed else 1)
