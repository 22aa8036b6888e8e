import numpy as np
import pytest
from flatbuffers import flexbuffers

from microtwin.interpreter import Interpreter
from microtwin.schema import ExecutionError, Limits, ModelError
from support.builder import Builder, table
from support.cases import Family

family = Family(__file__)


def dense(b, source, result):
    weights = b.random_constant((result.shape[1], source.shape[1]))
    b.op("FULLY_CONNECTED", [source, weights, None], [result], keep_num_dims=False)


def counting_loop(b, turns, width=3):
    """x = dense(x), `turns` times, which may be an array or a function that draws one."""
    condition, body = b.subgraph(), b.subgraph()
    shapes = [((1,), "int32"), ((1, width), "float32")]
    left, _ = (condition.input(*shape) for shape in shapes)
    condition.op(
        "GREATER", [left, condition.constant([0], "int32")], [condition.output((1,), "bool")]
    )
    left, x = (body.input(*shape) for shape in shapes)
    body.op("SUB", [left, body.constant([1], "int32")], [body.output(*shapes[0])])
    dense(body, x, body.output(*shapes[1]))
    b.op(
        "WHILE",
        [b.input(*shapes[0], values=turns), b.input(*shapes[1])],
        [b.output(*shape) for shape in shapes],
        cond_subgraph_index=condition.index,
        body_subgraph_index=body.index,
    )


@family.generator("float32", runs=4)
def while_(b, kind):
    counting_loop(b, lambda rng: rng.integers(0, 5), b.integer(1, 20))


@family.generator("float32")
def stablehlo_composite(b, kind):
    shape, result, body = (1, b.integer(1, 40)), (1, b.integer(1, 40)), b.subgraph()
    dense(body, body.input(shape), body.output(result))
    operator = b.op("STABLEHLO_COMPOSITE", [b.input(shape)], [b.output(result)])
    operator.builtinOptions2Type = 21
    operator.builtinOptions2 = table(
        "StableHLOCompositeOptions",
        name="example.dense",
        composite_attributes=list(flexbuffers.Dumps({})),
        decomposition_subgraph_index=body.index,
    )


@family.generator("two branches", "one branch twice", runs=4)
def if_(b, kind):
    shape, result = (1, b.integer(1, 40)), (1, b.integer(1, 40))
    branches = [b.subgraph() for _ in range(2 if kind == "two branches" else 1)]
    for branch in branches:
        hidden = branch.tensor((1, b.integer(1, 60)))
        dense(branch, branch.input(shape), hidden)
        dense(branch, hidden, branch.output(result))
    b.op(
        "IF",
        [b.input((1,), "bool"), b.input(shape)],
        [b.output(result)],
        then_subgraph_index=branches[0].index,
        else_subgraph_index=branches[-1].index,
    )


def handle(b):
    tensor = b.tensor((), "resource")
    b.op("VAR_HANDLE", [], [tensor], container="", shared_name="previous")
    return tensor


@family.generator(
    *((t, i) for t in ("float32", "int8") for i in ("initialised", "blank")), seeds=2, runs=3
)
def delay_line(b, kind):
    shape = b.shape(2)
    like = (kind[0], *b.quantization(kind[0]))
    if kind[1] == "initialised":
        init = b.subgraph()
        init.op("ASSIGN_VARIABLE", [handle(init), init.random_constant(shape, *like)], [])
        b.op("CALL_ONCE", [], [], init_subgraph_index=init.index)
    variable = handle(b)
    b.op("READ_VARIABLE", [variable], [b.output(shape, *like)])
    b.op("ASSIGN_VARIABLE", [variable, b.input(shape, *like)], [])


test_generated = family.test()


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_reset_restores_initial_values(allocator):
    b = Builder()
    delay_line(b, ("int8", "initialised"))
    interpreter = Interpreter(b.build(), allocator=allocator)
    x = b.sample()
    (initial,) = interpreter.run(*x)
    assert np.array_equal(interpreter.run(*x)[0], x[0])
    interpreter.reset()
    assert np.array_equal(interpreter.run(*x)[0], initial)
    assert not np.array_equal(initial, x[0])


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_iteration_limit_counts_each_run_anew(allocator):
    b = Builder()
    counting_loop(b, [10])
    interpreter = Interpreter(b.build(), allocator=allocator, limits=Limits(iterations=10))
    _, x = b.sample()
    with pytest.raises(ExecutionError, match=r"operator 0 \(WHILE\).*over 10 times.*iterations="):
        interpreter.run([11], x)
    for _ in range(2):
        assert interpreter.run([10], x)[0] == [0]


def test_branch_of_another_shape_is_refused():
    b = Builder()
    branch = b.subgraph()
    dense(branch, branch.input((1, 2)), branch.output((1, 3)))
    inputs = [b.input((1,), "bool"), b.input((1, 2))]
    b.op("IF", inputs, [b.output((1, 4))], then_subgraph_index=1, else_subgraph_index=1)
    with pytest.raises(ModelError, match=r"subgraph 1 gives \(float32\[1, 3\]\)"):
        Interpreter(b.build()).prepare()
