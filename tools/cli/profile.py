"""microtwin profile"""

from typing import Annotated

import typer

from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.inputs import random_inputs
from microtwin.tools.profiling import profile

app = typer.Typer()


@app.command("profile")
@options.with_flags
def command(
    model: options.ModelArgument,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to take the median of.")] = 20,
    allocator: options.AllocatorOption = "static",
    inplace: options.InplaceOption = False,
    *,
    setup: options.HostSetup,
    json: options.JsonOption = False,
) -> None:
    """Show each operator's time on this computer, its multiply-adds and its variant."""
    interpreter = setup.interpreter(model, allocator=allocator, inplace=inplace)
    interpreter.prepare()
    found = profile(interpreter, random_inputs(interpreter.inputs, 1, 0)[0], runs)
    if json:
        print_json(found)
        return
    total = sum(op.microseconds for op in found.operators)
    print_table(
        ("#", "operator", "variant", "multiply-adds", "µs", "%"),
        (
            (
                op.index,
                op.name,
                op.variant,
                op.multiply_adds,
                op.microseconds,
                round(100 * op.microseconds / total),
            )
            for op in found.operators
        ),
    )
    say(f"\nOne run takes {found.microseconds:,.1f} µs (median of {runs}, on random input).")
