"""The primitives: typed, plain data that configuring returns and that back ends execute."""

# ruff: noqa: F403
from microtwin.interpreter.core.fixed_point import INT32_MAX, INT32_MIN, Multiplier, Requantization
from microtwin.interpreter.core.primitives.expression import *
from microtwin.interpreter.core.primitives.formulas import *
from microtwin.interpreter.core.primitives.movement import *
from microtwin.interpreter.core.primitives.stateful import *
from microtwin.interpreter.core.primitives.windows import *
