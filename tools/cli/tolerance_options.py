"""The flags that say how far values may be off."""

from typing import Annotated

import typer

from microtwin.tools.cli.options import Flags
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Tolerance


def _tolerance(
    *,
    steps: Annotated[
        int, typer.Option(metavar="N", help="How many quantisation steps an integer may be off.")
    ] = DEFAULT_TOLERANCE.steps,
    rtol: Annotated[
        float, typer.Option(help="How far a float may be off, as a share of its channel's largest.")
    ] = DEFAULT_TOLERANCE.rtol,
    atol: Annotated[
        float, typer.Option(help="How much further a float may be off.")
    ] = DEFAULT_TOLERANCE.atol,
) -> Tolerance:
    return Tolerance(steps, rtol, atol)


ToleranceFlags = Annotated[Tolerance, Flags(_tolerance)]
