"""Native kernels check no bounds, so every operand and buffer here ends at a guard."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.backends.llvm import lowering, workspace
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import NATIVE
from support.compare import assert_all_equal
from support.generated import all_cases
from support.native_layers import LAYER_CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guard pages need Linux")

PAGE, PATTERN = mmap.PAGESIZE, 0xA5


class Guards:
    """Reading or writing past a block's end faults, and writing before its start shows."""

    def __init__(self):
        self.margins = []

    def block(self, count):
        size = -(-(count + 256) // PAGE) * PAGE
        memory = np.frombuffer(mmap.mmap(-1, size + PAGE), np.uint8)
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), PAGE, 0)
        memory[:size] = PATTERN
        self.margins.append(memory[: size - count])
        return memory[size - count : size]

    def copy(self, array):
        copy = np.ndarray(array.shape, array.dtype, self.block(array.nbytes))
        copy[...] = array
        return copy


def test_every_lowering_stays_inside_its_memory(monkeypatch):
    guards, seen = Guards(), set()
    monkeypatch.setattr(workspace, "aligned_bytes", guards.block)
    monkeypatch.setattr(workspace, "_CHUNK_BYTES", 0)

    def guarded(step, io, execute):
        if step.target != NATIVE or any(t.type == "resource" for t in step.node.outputs):
            return execute()
        inputs, outputs = ([guards.copy(x) for x in side] for side in (io.inputs, io.outputs))
        step.execute(Operands(io.node, inputs, outputs, [], False, io.runtime))
        for original, copy in zip(io.inputs + io.outputs, inputs + outputs, strict=True):
            if original.flags.writeable:
                original[...] = copy
            assert original.tobytes() == copy.tobytes(), "an input was written"
        return seen.update(() if step.node.folded else type(step.node.primitive).__mro__)

    for case in all_cases() + LAYER_CASES:
        model, (inputs, *_), _ = case.build()
        found = Interpreter(model, target="native").observe(inputs, guarded)
        assert_all_equal(found, Interpreter(model, target="fallback").run(*inputs), case.id)
        assert all((margin == PATTERN).all() for margin in guards.margins), case.id
        guards.margins.clear()
    assert not set(lowering._LOWERINGS) - seen
