"""Intel's matrix unit: eight registers of 16 rows by 64 bytes, and a product of two of them."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product

import numpy as np

from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.ir import Value, constant, store
from microtwin.interpreter.backends.llvm.codegen.isa import Isa

ROWS, ROW_BYTES = 16, 64
SIDE = 2 * ROWS
"""The side of a square of sums in four registers. Two more hold its inputs, and two its weights."""
SUM_ROW_BYTES = 4 * SIDE

_ARCH_PRCTL, _ASK_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_QUARTERS = list(enumerate(product(range(2), repeat=2)))
_INPUTS, _WEIGHTS = 4, 6


@cache
def is_usable(isa: Isa) -> bool:
    """Return whether AMX may be used. Linux lends its registers only to a process that asks."""
    if not (isa.has("amx-int8") and isa.lanes == ROWS and sys.platform == "linux"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ASK_PERMISSION, _TILE_DATA))
    return not ctypes.CDLL(None).syscall(*request)


@contextmanager
def registers() -> Iterator[None]:
    """Set up for each call of a kernel, since other code on the thread may shape them otherwise."""
    settings = ir.stack_bytes(64)
    eight = constant(0, np.uint16, 8)
    store(settings, ir.join([eight, eight + ROW_BYTES, eight, eight]))
    store(settings, constant(ROWS, np.uint8, 8), 48)
    store(settings, constant(1, np.uint8))  # The palette.
    ir.effect("x86.ldtilecfg", ir.pointer(settings))
    yield
    ir.effect("x86.tilerelease")


def sum_square(
    sums: Value, biases: Value, inputs: Value, stride: Value, weights: Value, depth: Value
) -> None:
    """Write the int32 [SIDE, SIDE] `sums` of uint8 [SIDE, depth] by int8 [depth / 4, SIDE, 4].

    The rows of `inputs` lie `stride` apart, and `depth` is a multiple of ROW_BYTES.
    """

    def move(name: str, register: int, address: Value, stride: Value) -> None:
        ir.effect(f"x86.tile{name}d64", constant(register, np.int8), ir.pointer(address), stride)

    for register, (_, right) in _QUARTERS:
        move("load", register, biases + right * ROW_BYTES, constant(0))
    for start in ir.loop(depth, step=ROW_BYTES, at_least_once=True):
        for half in range(2):
            move("load", _INPUTS + half, inputs + start + stride * (half * ROWS), stride)
            columns = weights + start * SIDE + half * ROW_BYTES
            move("load", _WEIGHTS + half, columns, constant(SUM_ROW_BYTES))
        for register, (lower, right) in _QUARTERS:
            operands = register, _INPUTS + lower, _WEIGHTS + right
            ir.effect("x86.tdpbusd", *(constant(number, np.int8) for number in operands))
    for register, (lower, right) in _QUARTERS:
        corner = sums + lower * ROWS * SUM_ROW_BYTES + right * ROW_BYTES
        move("store", register, corner, constant(SUM_ROW_BYTES))
