"""The flags that say how far values may be off."""

from typing import Annotated

from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.common.comparison import Tolerance

_FLAGS = flags_of(
    Tolerance,
    Tolerance,
    steps=Flag("How many quantisation steps an integer may be off.", "N"),
    rtol=Flag("How far a float may be off, as a share of its channel's largest."),
    atol=Flag("How much further a float may be off."),
)
ToleranceFlags = Annotated[Tolerance, _FLAGS]
