"""An element-wise operator is one registration, as docs/contributing.md says."""

import numpy as np
import pytest

from microtwin.interpreter import CONFIGURE, Interpreter
from microtwin.interpreter.core.primitives import where
from microtwin.interpreter.ops.common.formulas import elementwise, real_map
from microtwin.schema import Op, load_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.compare import assert_all_equal
from support.compiled import assert_compiles_exactly
from support.programs import needs
from support.small_layers import convolution, data, like


@pytest.fixture(autouse=True)
def sign():
    @elementwise(Op.SIGN, types="float32 int8")
    def configure_sign(node):
        return real_map(node, lambda x: where(x.equals(0), x, x / abs(x)))

    yield
    del CONFIGURE[Op.SIGN]


def alone(*kind):
    b = Builder()
    b.op("SIGN", [b.input((1, 64), *kind)], [b.output((1, 64), *kind)])
    return b.build(), b.sample()


@pytest.mark.parametrize("target", ["fallback", "native"])
@pytest.mark.parametrize(("kind", "one"), [(("float32",), 1), (("int8", 0.25, 0), 4)])
def test_it_runs_in_place(target, kind, one):
    model, inputs = alone(*kind)
    plain, shared = (Interpreter(model, target=target, inplace=x) for x in (False, True))
    for interpreter in (plain, shared):
        assert_all_equal(interpreter.run(*inputs), [one * np.sign(inputs[0])])
        assert interpreter.is_compiled == (target == "native")
    assert 2 * shared.arena_bytes == plain.arena_bytes


def test_it_is_planned_in_place():
    report = optimize_model(alone("float32")[0], inplace=True, device="cortex-m4").report
    assert 2 * report.after.head == report.before.head


def test_it_splits():
    b = Builder()
    wide = convolution(b, data(b, (1, 32, 32, 1)), (1, 1), 32, output=False)
    signs = like(b, wide, wide.shape, output=False)
    b.op("SIGN", [wide], [signs])
    convolution(b, signs, (1, 1), 1)
    model, inputs = b.build(), b.sample()
    result = optimize_model(model, split=True, device="cortex-m4")
    assert [op.name for op in load_model(result.data).main.operators].count("SIGN") > 1
    assert result.report.after.head < np.prod(wide.shape)
    assert_all_equal(Interpreter(result.data).run(*inputs), Interpreter(model).run(*inputs))


@needs("cc")
def test_it_compiles():
    model, inputs = alone("float32")
    assert_compiles_exactly(model, [inputs])
