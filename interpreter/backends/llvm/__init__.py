"""Compiled kernels. Importing this package registers them as the `native` target."""

from microtwin.interpreter.backends.llvm import (
    convolution,
    elementwise,
    fft,
    movement,
    recurrent,
    reduction,
    signal,
)
