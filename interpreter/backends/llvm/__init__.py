"""Compiled kernels. Importing this package registers them as the `native` target."""

from microtwin.interpreter.backends.llvm import (
    binary,
    convolution,
    integers,
    matrices,
    movement,
    recurrent,
    reduction,
    resizing,
    signal,
    softmax,
    unary,
)
