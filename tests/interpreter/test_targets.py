"""Which variant each node gets."""

import json
import platform
import subprocess
import sys

import numpy as np
import pytest

from microtwin.interpreter import Decline, Interpreter, Kernel, register_kernel
from microtwin.interpreter.backends.llvm.codegen import isa
from microtwin.schema import ExecutionError, ModelError, UsageError
from support.builder import Builder
from support.cli import microtwin
from support.digits import INT8

X = np.ones((1, 1, 1, 1), np.float32)
POOL = {"filter_height": 1, "filter_width": 1, "stride_h": 1, "stride_w": 1}


def two_pools():
    """Each passes its input on, so that an output shows which kernel wrote it."""
    b = Builder()
    source = b.input(X.shape)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        b.op(name, [source], [b.output(X.shape)], **POOL)
    return b.build()


def results(**options):
    return [output.item() for output in Interpreter(two_pools(), **options).run(X)]


def filling(value):
    return lambda inputs, outputs, userdata: outputs[0].fill(value)


@pytest.fixture(autouse=True)
def targets():
    for value, target in enumerate("abcd", start=2):
        for operator in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            register_kernel(operator, target, filling(value))


def test_precedence(monkeypatch):
    assert results() == [1, 1]
    monkeypatch.setenv("MICROTWIN_KERNEL", "a")
    assert results() == [2, 2]
    monkeypatch.setenv("MICROTWIN_KERNEL_MAX_POOL_2D", "b")
    assert results() == [3, 2]
    assert results(target={"AVERAGE_POOL_2D": "d"}) == [3, 5]
    assert results(target="c") == [4, 4]
    assert results(target={"*": "c", "MAX_POOL_2D": "d"}) == [5, 4]


def test_a_target_that_lacks_an_operator_or_declines_yields_to_the_fallback():
    class Never(Kernel):
        def configure(self, node):
            node.request_scratch(1000)
            raise Decline

    register_kernel("MAX_POOL_2D", "partial", filling(9))
    register_kernel("MAX_POOL_2D", "never", Never)
    assert results(target="partial") == [9, 1]
    assert results(target="never") == [1, 1]
    assert Interpreter(two_pools(), target="never").arena_bytes == 48


def test_unknown_names_list_the_known_ones(monkeypatch):
    with pytest.raises(UsageError, match=r"unknown target 'z'.*a, b, c, d, fallback, native"):
        results(target="z")
    with pytest.raises(UsageError, match="unknown builtin operator 'POOL'"):
        results(target={"POOL": "a"})
    monkeypatch.setenv("MICROTWIN_KERNEL_MAX_POOL_2D", "y")
    with pytest.raises(UsageError, match="unknown target 'y'"):
        results()


@pytest.mark.parametrize("target", ["a", "fallback", "native"])
def test_a_name_is_taken_once(target):
    with pytest.raises(UsageError, match="already taken"):
        register_kernel("MAX_POOL_2D", target, filling(0))


def test_a_failure_names_the_node():
    register_kernel("AVERAGE_POOL_2D", "broken", lambda inputs, outputs, userdata: [][0])
    with pytest.raises(ExecutionError, match=r"operator 1 \(AVERAGE_POOL_2D\).*IndexError"):
        results(target="broken")


def test_operators_limit_an_interpreter_as_a_resolver_does():
    assert results(operators=["MAX_POOL_2D", "AVERAGE_POOL_2D"]) == [1, 1]
    with pytest.raises(ModelError, match=r"operator 1 \(AVERAGE_POOL_2D\).*not among"):
        results(operators=["MAX_POOL_2D"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("sys.modules['llvmlite'] = None", "llvmlite cannot be loaded"),
        ("import llvmlite.binding as b; b.get_process_triple = lambda: 'i686-pc'", "support i686"),
    ],
)
def test_without_a_usable_llvm_it_runs_on_numpy_and_says_so(change, reason):
    program = f"import sys; {change}; from microtwin.tools.cli import main; sys.exit(main())"
    arguments = "run", INT8, "--random", "2", "--target", "native", "--json"
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert (result.returncode, result.stderr.decode().count(reason)) == (0, 1)
    found, expected = json.loads(result.stdout), microtwin(*arguments).json
    assert (found["compiled"], expected["compiled"]) == (False, True)
    assert found["runs"] == expected["runs"]


def test_an_emulated_process_takes_no_features_of_the_machine(monkeypatch):
    """On Windows on Arm, x64 Python reports an ARM64 machine."""
    features = isa._detected_features()
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")
    assert isa._detected_features() == features
