"""An emitter for each primitive, in portable C. Importing a module here registers its emitters."""

from microtwin.codegen.emitters import (
    copies,
    detection,
    maps,
    recurrent,
    reductions,
    slices,
    state,
    tuned,
    weighted,
    windows,
)
