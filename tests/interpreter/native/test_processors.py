"""The code for other processors than this one, and the cache of machine code."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.native import lowering
from microtwin.interpreter.native.codegen import compiler, isa
from support.digits import FLOAT, INT8
from support.shared import ROOT

AVX2 = "+avx2,+fma"
PROCESSORS = {
    "generic": ("generic", "", "8 False False"),
    "avx2": ("haswell", AVX2, "8 True False"),
    "avx512bw": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512vl", "16 True False"),
}


def python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    result = subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.mark.parametrize("feature", PROCESSORS)
def test_native_equals_the_fallback(feature):
    if feature != "generic" and not isa.host().has(feature):
        pytest.skip(f"this processor cannot execute {feature}")
    name, features, expected = PROCESSORS[feature]
    result = python("-m", "support.native_cases", NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert result.stdout.strip() == expected


def test_the_generic_kernels_compile_for_arm(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    assembly = []

    def compile_only(description, target, body):
        assembly.append(
            machine.emit_assembly(compiler.optimized_module("k", target, body, machine))
        )
        return 1

    monkeypatch.setattr(isa, "host", lambda: isa.describe("generic", "+neon"))
    monkeypatch.setattr(lowering, "function_address", compile_only)
    monkeypatch.setattr("microtwin.interpreter.native.program._entry", lambda *_: None)
    for model in (INT8, FLOAT):
        Interpreter(model, target="native").prepare()
    assert "fmla" in "".join(assembly) and "smull" in "".join(assembly)


def test_kernels_are_compiled_once_and_kept_outside_the_installation(tmp_path):
    script = f"from microtwin.interpreter import Interpreter as I; I({str(INT8)!r}).prepare()"

    def compiles(home):
        return (
            "compiling" in python("-c", script, XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR="").stderr
        )

    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]
    next(path for path in tmp_path.rglob("k*") if path.is_file()).write_bytes(b"damaged")
    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]
