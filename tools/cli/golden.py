"""microtwin golden record, and microtwin golden check"""

from typing import Annotated, Any

import typer

from microtwin.schema import UsageError
from microtwin.tools.cli import input_options as given
from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import print_json, say, warn
from microtwin.tools.cli.tolerance_options import ToleranceFlags
from microtwin.tools.cli.verdicts import warn_about_device
from microtwin.tools.common.outputs import refuse_misleading_name
from microtwin.tools.golden import check_golden, check_log, load_golden, record_golden, save_golden
from microtwin.tools.io.files import refuse_overwrite

app = typer.Typer(
    name="golden", help="Record outputs, and check against them.", no_args_is_help=True
)

_FLAGS = flags_of(
    record_golden,
    layers=Flag("Store every operator's output too."),
    reset_every=Flag("Reset a stateful model every N runs.", "N", min=1),
    feeds=given.FEEDS,
)
_GROWTH = Flag("Fail if the arena grew by more.", "BYTES", min=0)


@app.command()
@options.with_flags
def record(
    model: options.ModelArgument,
    files: given.InputsArgument = None,
    *,
    output: Annotated[str, Flag("Where to write the golden.", "G.npz", options.OUTPUT)],
    random: given.RandomOption = None,
    seed: given.SeedOption = 0,
    flags: Annotated[dict[str, Any], _FLAGS],
    setup: options.RunSetup,
    json: options.JsonOption = False,
    input_options: given.InputFlags,
) -> None:
    """Store a model's inputs and outputs."""
    loaded = setup.load(model)
    refuse_overwrite(output, [model, *(files or ()), *setup.files])
    refuse_misleading_name(output, ".npz")
    flags |= setup.keywords | {"options": input_options, "note": given.note, "warn": warn}
    golden = record_golden(loaded, files or (), random=random, seed=seed, **flags)
    warn_about_device(golden.on_device)
    save_golden(golden, output)
    sequences = int(golden.resets.sum())
    counts = {"runs": golden.runs, "sequences": sequences, "layers": len(golden.layers)}
    if json:
        written = {"output": output, "model_sha256": golden.model_sha256}
        settings = {"arithmetic": golden.arithmetic, "feeds": list(map(str, golden.feeds))}
        print_json({**written, **counts, **settings, "on_device": golden.on_device})
    else:
        say(f"Wrote {output} ({', '.join(f'{name}: {n:,}' for name, n in counts.items())}).")


@app.command()
@options.with_flags
def check(
    paths: Annotated[
        list[str], typer.Argument(metavar="MODEL G.npz", help="With --log, MODEL is optional.")
    ],
    log: Annotated[str | None, Flag("Judge what a device's self-test printed.", "FILE")] = None,
    *,
    tolerance: ToleranceFlags,
    max_arena_growth: Annotated[int | None, _GROWTH] = None,
    setup: options.RunSetup,
    json: options.JsonOption = False,
) -> bool:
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
    warn_about_device(report.on_device)
    (print_json if json else say)(report)
    return report.passed
