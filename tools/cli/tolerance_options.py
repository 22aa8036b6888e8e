"""The flags that say how far values may be off."""

from typing import Annotated

import typer

StepsOption = Annotated[int, typer.Option(metavar="N", help="How far an integer may be off.")]
RtolOption = Annotated[
    float, typer.Option(help="How far a float may be off, as a share of its tensor's largest.")
]
AtolOption = Annotated[float, typer.Option(help="How much further a float may be off.")]
