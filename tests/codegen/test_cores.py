"""Compiled models on the emulated M0+, M4, M55 and RV32, and their C for the M0+ on the host."""

import os
import re
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from microtwin.interpreter import Interpreter, UnsupportedModelError
from support import small_layers
from support.bare_metal import (
    BOARDS,
    assert_exact_on_core,
    compiler_command,
    measure,
    needs_emulators,
)
from support.builder import Builder
from support.compare import random_runs
from support.compiled import assert_runs_equal, call, compiled, run_on_host
from support.generated import all_cases
from support.programs import needs
from support.shared import model_path, needs_shared
from support.tuned_layers import (
    binary,
    convolution,
    dense,
    depthwise,
    heavy,
    job,
    matrices,
    mean,
    pool,
    quantize,
    table,
)

SEEDS = int(os.environ.get("MICROTWIN_SEEDS", 0))
"""If it is set, every generated case runs on every core, and so many seeds of each other test."""

WIDE = [partial(layer, depths=(48, 72, 130, 260)) for layer in (convolution, depthwise)]
WEIGHTED = [convolution, depthwise, dense] * 4 + WIDE + [heavy] * 2
OTHERS = [binary, pool, mean] * 2 + [table, matrices, quantize]
BUILDS = {
    "gcc-O2": ("int8", "gcc", "-O2", {}),
    "clang-O2": ("int8", "clang", "-O2", {}),
    "gcc-O0-fed": ("int8", "gcc", "-O0", {"input_rows": True}),
    "clang-O0-single": ("int8", "clang", "-O0", {"arithmetic": "single-rounding"}),
    "gcc-Os-small": ("int8", "gcc", "-Os", {"small": True}),
    "clang-Os-16x8": ("int16", "clang", "-Os", {}),
}


def tuned_job(core, build, seed):
    type, _, _, options = BUILDS[build]
    options = dict(options)
    target = replace(BOARDS[core].target, small=options.pop("small", False))
    seed = [seed, list(BOARDS).index(core), list(BUILDS).index(build)]
    program, *rest = job(seed, WEIGHTED + OTHERS, type, target, drop_channels=False, **options)
    general = [c for x in program.layers for c in x.calls if c.template == "convolution"]
    assert not general
    return program, *rest


@needs_emulators
@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("core", BOARDS)
def test_tuned_kernels_are_exact(core, build, seed):
    _, compiler, level, _ = BUILDS[build]
    assert_exact_on_core([tuned_job(core, build, seed)], core, compiler=compiler, level=level)


@needs("cc")
@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize("core", ["m0", "rv32"])
def test_portable_kernels_pass_the_sanitisers(core, seed):
    program, reference, runs = tuned_job(core, "gcc-O2", 100 + seed)
    assert_runs_equal(program, reference, runs, run_on_host(program, runs))


@needs_emulators
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_float_layers_agree(compiler):
    program, *rest = job(len(compiler), WEIGHTED[:12], "float32", BOARDS["m4"].target)
    assert sum(c.template == "tuned/floats" for x in program.layers for c in x.calls[:1]) >= 12
    assert_exact_on_core([(program, *rest)], "m4", compiler=compiler)


@needs_emulators
def test_gcc_does_not_vectorise_the_choice_of_rows():
    """With Helium, GCC 12 at -O2 took the last of these four rows for one of the image's."""
    b = Builder()
    small_layers.convolution(b, small_layers.data(b, (2, 2, 1, 64)), (4, 2), 16, stride=2)
    program = compiled(model := b.build(), BOARDS["m55"].target)
    assert_exact_on_core([(program, Interpreter(model, target="fallback"), [b.sample()])], "m55")


@needs_emulators
@pytest.mark.parametrize("core", BOARDS)
def test_generated_cases(core):
    """The host runs them all. To save time, each core takes a different eighth."""
    cases, jobs = [case for case in all_cases() if case.seed == 0], []
    for case in cases if SEEDS else cases[2 * list(BOARDS).index(core) :: 8]:
        model, runs, _ = case.build()
        try:
            program = compiled(model, BOARDS[core].target)
        except UnsupportedModelError:
            continue
        jobs.append((program, Interpreter(model, target="fallback"), runs))
    assert len(jobs) > 60
    assert_exact_on_core(jobs, core)


@needs_shared
@needs_emulators
@pytest.mark.parametrize("core", BOARDS)
def test_real_models(core):
    jobs = []
    for name in ("ds_cnn_s", "vad_v2", "trained_lstm_int8"):
        reference = Interpreter(model_path(name), target="fallback")
        program = compiled(model_path(name), BOARDS[core].target)
        jobs.append((program, reference, random_runs(reference, 2)))
    assert_exact_on_core(jobs, core)


@needs_emulators
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("written_for", "core", "extension"),
    [
        ("m4", "m0", "the DSP extension"),
        ("m4", "rv32", "the DSP extension"),
        ("m55", "m4", "Helium"),
    ],
)
def test_the_build_stops_on_another_core(written_for, core, extension, compiler, tmp_path):
    for name, text in job(0, [dense], "int8", BOARDS[written_for].target)[0].files().items():
        (tmp_path / name).write_text(text)
    command = [*compiler_command(BOARDS[core], compiler), "-E", "net.c"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode
    assert f"a Cortex-M with {extension}" in built.stderr


@needs_emulators
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("core", ["m4", "m55"])
def test_no_flag_adds_instructions_to_assembly(core, compiler, tmp_path):
    """A canary's check would overwrite an argument, and the layer would go wrong in silence."""
    files = job(0, [dense], "int8", BOARDS[core].target)[0].files()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = "-O2", "-fstack-protector-all", "-finstrument-functions", "-S", "-o-", "net.c"
    listing = call(*compiler_command(BOARDS[core], compiler), *flags, cwd=tmp_path).decode()
    names = re.findall(r"NAKED void (\w+)", files["net.c"])
    assert names
    for name in names:
        body = listing.partition(f"\n{name}:")[2]
        instructions = re.findall(r"^\s+([a-z][\w.]*)\s+(?!\s|\.req)(.*)", body, re.M)
        assert re.fullmatch(r"push \{r4.*r11, lr\}", " ".join(instructions[0]).replace(".w", ""))


def with_statement(core, statement):
    """Return a job whose only layer ends with this C."""
    b = Builder()
    b.op("NEG", [b.input((8,))], [b.output((8,))])
    model = b.build()
    program = compiled(model, BOARDS[core].target)
    program.layers[0].lines.append(statement)
    return program, Interpreter(model, target="fallback"), [b.sample()]


@needs_emulators
@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("arena[NET_ARENA_SIZE] ^= 1;", "outside its arena"),
        ("arena[-1] ^= 1;", "outside its arena"),
        ('__asm__ volatile("ldr %0, [%0]" : : "l"(arena + 1));', "exception"),
        ("for (int i = 0; i < NET_ARENA_SIZE; ++i) arena[i] ^= 64;", "tensor 1"),
    ],
)
def test_the_harness_sees_faults(statement, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_exact_on_core([with_statement("m0", statement)], "m0")


@needs_emulators
def test_the_harness_measures_what_is_added():
    added = "sub sp, #800\\n.rept 1000\\nldm %0, {r2, r3}\\n.endr\\npush {r2}\\nadd sp, #804"
    statement = '__asm__ volatile("{}" : : "r"(arena) : "r2", "r3");'
    plain, longer = (
        measure(*with_statement("m55", statement.format(x)), "m55", loads=True) for x in ("", added)
    )
    assert longer.instructions - plain.instructions == pytest.approx(1003, abs=4)
    assert longer.by_layer[0] - plain.by_layer[0] == pytest.approx(1003, abs=4)
    assert longer.loads - plain.loads == 2000
    assert longer.stack - plain.stack == pytest.approx(804, abs=8)
    assert longer.flash - plain.flash == pytest.approx(4008, abs=8)
