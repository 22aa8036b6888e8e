"""The kernels for the DSP extension, on an emulated Cortex-M4."""

import subprocess
from dataclasses import replace

import pytest

from support.bare_metal import BOARDS, assert_exact_on_core, compiler_command, needs_emulators
from support.tuned_layers import binary, convolution, dense, depthwise, job, pool

pytestmark = needs_emulators
M4 = BOARDS["m4"].target
WEIGHTED = [convolution, depthwise, dense] * 8


@pytest.mark.parametrize(
    ("seed", "type", "compiler", "level", "options"),
    [
        (0, "int8", "gcc", "-O2", {}),
        (1, "int8", "clang", "-O2", {}),
        (2, "int8", "gcc", "-O0", {}),
        (3, "int8", "clang", "-O0", {"arithmetic": "single-rounding"}),
        (4, "int8", "gcc", "-Os", {"target": replace(M4, small=True)}),
        (5, "int8", "clang", "-Os", {"input_rows": True}),
        (6, "int16", "gcc", "-Os", {}),
    ],
)
def test_layers_with_weights_are_exact(seed, type, compiler, level, options):
    program, *rest = job(seed, WEIGHTED, type, **{"target": M4} | options)
    tuned = [any("/" in c.template for c in x.calls) for x in program.layers]
    assert sum(tuned) >= len(WEIGHTED) - 2
    assert_exact_on_core([(program, *rest)], "m4", compiler=compiler, level=level)


@pytest.mark.parametrize(("seed", "compiler"), [(9, "gcc"), (10, "clang")])
def test_pools_and_binary_layers_are_exact(seed, compiler):
    program, *rest = job(seed, [pool, binary] * 12, "int8", M4)
    assert any(c.template == "dsp/max_pool" for x in program.layers for c in x.calls)
    assert_exact_on_core([(program, *rest)], "m4", compiler=compiler)


@pytest.mark.parametrize(("seed", "compiler"), [(7, "gcc"), (8, "clang")])
def test_float_layers_agree(seed, compiler):
    program, *rest = job(seed, WEIGHTED[:12], "float32", M4)
    assert sum(c.template == "tuned/floats" for x in program.layers for c in x.calls[:1]) >= 12
    assert_exact_on_core([(program, *rest)], "m4", compiler=compiler)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("core", ["m0", "rv32"])
def test_the_build_stops_on_another_core(core, compiler, tmp_path):
    for name, text in job(0, [dense], "int8", M4)[0].files().items():
        (tmp_path / name).write_text(text)
    command = [*compiler_command(BOARDS[core], compiler), "-E", "net.c"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode
    assert "a Cortex-M with the DSP extension" in built.stderr
