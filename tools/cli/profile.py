"""microtwin profile"""

from dataclasses import astuple
from typing import Annotated, Literal

from microtwin.tools.cli import options
from microtwin.tools.cli.options import Flag
from microtwin.tools.cli.terminal import print_json, print_table, say
from microtwin.tools.inputs import random_inputs
from microtwin.tools.profiling import profile


def command(
    model: options.ModelArgument,
    runs: Annotated[int, Flag("How many runs to take the median of.", min=1)] = 20,
    allocator: Annotated[Literal["static", "dynamic"], options.ALLOCATOR] = "static",
    inplace: Annotated[bool, options.INPLACE] = False,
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
    rows = [(*astuple(op), round(100 * op.microseconds / total)) for op in found.operators]
    print_table(("#", "operator", "variant", "multiply-adds", "µs", "%"), rows)
    say(f"\nOne run takes {found.microseconds:,.1f} µs (median of {runs}, on random input).")
