"""Compiled kernels. Importing this package registers them as the `native` target."""

from microtwin.interpreter.native import (  # noqa: F401
    binary,
    convolution,
    matrices,
    movement,
    recurrent,
    reduction,
    resizing,
    softmax,
    unary,
)
