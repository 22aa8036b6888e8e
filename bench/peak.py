"""How many multiply-adds a second this processor can do at most."""

import ctypes
from functools import cache

import numpy as np

from measuring import call_times
from microtwin.interpreter.backends.llvm.codegen import ir, vectors
from microtwin.interpreter.backends.llvm.codegen.compiler import function_address
from microtwin.interpreter.backends.llvm.codegen.isa import host

TURNS, SUMS = 5000, 12


@cache
def peak_rate(is_float):
    """That of a loop of nothing but the instruction that the product kernel uses."""
    isa = host()
    if is_float:
        data, add = np.float32, lambda total, a, b: vectors.multiply_add(a, b, total)
    elif isa.dot_bytes:
        data, add = np.int8, vectors.add_quad_products
    else:
        data, add = np.int16, vectors.add_pair_products
    lane, products = np.float32 if is_float else np.int32, 4 * isa.lanes // np.dtype(data).itemsize

    def body(memory):
        totals = [ir.Variable(ir.load(memory, lane, isa.lanes, i)) for i in range(SUMS)]
        weights = ir.load(memory, data, products)
        for _ in ir.loop(ir.constant(TURNS)):
            for total in totals:  # A sum is its own input, so that no product can leave the loop.
                total.value = add(total.value, total.value.view(data), weights)
        for place, total in enumerate(totals):
            ir.store(memory, total.value, place * isa.lanes)

    address = function_address(f"peak {is_float} {TURNS} {SUMS}", isa, body)
    loop, memory = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), np.zeros(1024, np.int32)
    times = call_times({"loop": loop}, [memory.ctypes.data], rounds=300)
    return TURNS * SUMS * products / times["loop"].best
