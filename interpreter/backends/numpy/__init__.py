"""Plain NumPy kernels: the `fallback` target, which has every primitive and defines its result."""

from microtwin.interpreter.backends.numpy import (
    detection,
    fft,
    formulas,
    movement,
    signal,
    stateful,
    weighted,
)
