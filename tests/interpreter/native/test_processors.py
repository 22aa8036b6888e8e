"""The code for other processors than this one."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from microtwin.interpreter import Interpreter
from microtwin.interpreter.backends.llvm import lowering
from microtwin.interpreter.backends.llvm.codegen import amx, compiler, isa
from microtwin.interpreter.backends.llvm.tiling import Tiling
from support.compare import assert_all_equal
from support.digits import FLOAT, INT8
from support.native_layers import LAYER_CASES
from support.shared import ROOT

AVX2 = "+avx2,+fma"
PROCESSORS = {
    "generic": ("generic", "", "8 None"),
    "avx2": ("haswell", AVX2, "8 None"),
    "avxvnni": ("alderlake", f"{AVX2},+avxvnni", "8 uint8"),
    "avx512bw": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512vl", "16 None"),
}


@pytest.mark.parametrize("feature", PROCESSORS)
def test_native_equals_the_fallback(feature):
    if feature != "generic" and not isa.host().has(feature):
        pytest.skip(f"this processor cannot execute {feature}")
    name, features, expected = PROCESSORS[feature]
    command = [sys.executable, "-m", "support.native_cases", *expected.split()]
    environment = os.environ | {"MICROTWIN_CPU_NAME": name, "MICROTWIN_CPU_FEATURES": features}
    result = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:].decode()


@pytest.mark.parametrize("is_lent", [True, False])
def test_matrices_take_amx_only_if_the_system_lends_it(monkeypatch, is_lent):
    if is_lent and not amx.is_usable(isa.host()):
        pytest.skip("this processor has no AMX")
    tilings = []

    def plan(*arguments):
        tilings.append(Tiling(*arguments))
        return tilings[-1]

    monkeypatch.setattr(amx, "is_usable", lambda _: is_lent)
    monkeypatch.setattr("microtwin.interpreter.backends.llvm.product.plan_tiling", plan)
    case = next(case for case in LAYER_CASES if case.kind[2:6] == (31, 13, 128, 100))
    model, (inputs,), _ = case.build()
    assert_all_equal(*(Interpreter(model, target=t).run(*inputs) for t in ("native", "fallback")))
    assert [tiling.tile.pixels == amx.SIDE for tiling in tilings] == [is_lent]


@pytest.mark.parametrize(("features", "product"), [("+neon", "smull"), ("+neon,+dotprod", "sdot")])
def test_the_kernels_compile_for_arm(monkeypatch, features, product):
    """`make emulated` runs them."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("", features)
    assembly = []

    def compile_only(description, target, body):
        assembly.append(
            machine.emit_assembly(compiler.optimized_module("k", target, body, machine))
        )
        return 1

    monkeypatch.setattr(isa, "host", lambda: isa.describe("generic", features))
    monkeypatch.setattr(lowering, "function_address", compile_only)
    monkeypatch.setattr("microtwin.interpreter.backends.llvm.program._entry", lambda *_: print)
    for model in (INT8, FLOAT):
        Interpreter(model, target="native").prepare()
    assert "fmla" in "".join(assembly) and product in "".join(assembly)
