"""The Interpreter's contract, whatever the operators."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, UnsupportedModelError
from microtwin.schema import InputError, Limits, ModelError, UsageError
from support.builder import Builder
from support.compare import CONFIGURATIONS, assert_all_equal, random_runs
from support.shared import ROOT

DIGITS = ROOT / "examples" / "digits" / "digits_int8.tflite"
configurations = pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)


def chain(length=3, width=64):
    """-x, again and again."""
    b = Builder()
    tensor = b.input((1, width), name="x")
    for step in range(length):
        source, tensor = tensor, (b.output if step == length - 1 else b.tensor)((1, width))
        b.op("NEG", [source], [tensor])
    return b.build()


def adder(type="float32", *quantization):
    b = Builder()
    inputs = [b.input((1, 2), type, *quantization, name=name) for name in ("left", "right")]
    b.op("ADD", inputs, [b.output((1, 2), type, *quantization)])
    return b.build()


def accumulator():
    b = Builder()
    handle, before, after = b.tensor((), "resource"), b.tensor((1,)), b.output((1,))
    b.op("VAR_HANDLE", [], [handle], container="", shared_name="total")
    b.op("READ_VARIABLE", [handle], [before])
    b.op("ADD", [before, b.input((1,))], [after])
    b.op("ASSIGN_VARIABLE", [handle, after], [])
    return b.build()


@configurations
def test_arrays_stay_the_callers(configuration):
    interpreter = Interpreter(chain(), **configuration)
    x = np.ones((1, 64), np.float32)
    (first,) = interpreter.run(x)
    trace = interpreter.trace(x)
    interpreter.run(x * 5)
    assert (x == 1).all()
    assert (first == -1).all()
    assert {index: values[0, 0] for index, values in trace.items()} == {0: 1, 1: -1, 2: 1, 3: -1}


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
@pytest.mark.parametrize(("inplace", "size"), [(False, 512), (True, 256)])
def test_inplace_halves_a_chain(allocator, inplace, size):
    interpreter = Interpreter(chain(), allocator=allocator, inplace=inplace)
    interpreter.run(np.zeros((1, 64)))
    assert interpreter.arena_bytes == size


@configurations
def test_a_tensor_that_is_still_needed_is_not_overwritten(configuration):
    b = Builder()
    x, negated = b.input((4,)), b.output((4,))
    square = b.tensor((4,))
    b.op("NEG", [x], [negated])
    b.op("MUL", [negated, negated], [square])
    b.op("ADD", [square, x], [b.output((4,))])
    outputs = Interpreter(b.build(), **configuration).run([1, 2, 3, 4])
    assert [output.tolist() for output in outputs] == [[-1, -2, -3, -4], [2, 6, 12, 20]]


@configurations
def test_state_lasts_until_reset(configuration):
    interpreter = Interpreter(accumulator(), **configuration)
    assert [interpreter.run([2])[0].item() for _ in range(3)] == [2, 4, 6]
    interpreter.reset()
    assert interpreter.run([2])[0].item() == 2


def test_inputs_come_one_by_one_in_a_list_or_by_name():
    interpreter = Interpreter(adder())
    left, right = np.array([[1, 2]], np.float32), np.array([[10, 20]], ">f8")
    for arguments in [(left, right), ([left, right],), ({"right": right, "left": left},)]:
        assert interpreter.run(*arguments)[0].tolist() == [[11, 22]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((1, 2), np.int8)], r"got 1 inputs.*takes 2: 'left' int8\[1, 2\]"),
        ([np.zeros(2, np.int8)] * 2, r"'left'.*got int8\[2\], but expects int8\[1, 2\]"),
        ([np.zeros((1, 2), np.uint8)] * 2, "got uint8"),
        ([np.zeros((1, 2))] * 2, "scale 0.5 and the zero point 3"),
        ([[[1, 200]]] * 2, "expects int8"),
        ([[[1], [2, 3]]] * 2, "got no array"),
        ([{"x": 0}], r"takes \['left', 'right'\]"),
    ],
)
def test_wrong_inputs_show_what_is_expected(arguments, message):
    with pytest.raises(InputError, match=message):
        Interpreter(adder("int8", 0.5, 3)).run(*arguments)


@pytest.mark.parametrize("name", ["allocator", "arithmetic", "target", "signature"])
def test_unknown_choices(name):
    with pytest.raises(UsageError, match="'nonsense'"):
        Interpreter(adder(), **{name: "nonsense"})


def test_one_error_lists_every_unsupported_part():
    b = Builder()
    x = b.input((4,))
    b.op("HASHTABLE_SIZE", [x], [b.output((4,))])
    b.op("NEG", [x], [b.output((4,))])
    b.custom("FlexErf", [x], [b.output((4,))])
    b.op("ADD", [x, b.input((4,), "bool")], [b.output((4,))])
    with pytest.raises(UnsupportedModelError, match="3 parts cannot be run") as caught:
        Interpreter(b.build()).prepare()
    found = [(f.location.operator, f.cause) for f in caught.value.findings]
    assert found == [(0, "operator"), (2, "flex"), (3, "types")]


@pytest.mark.parametrize("allocator", ["static", "dynamic"])
def test_the_arena_limit_is_adjustable(allocator):
    with pytest.raises(ModelError, match=r"512, over the limit of 511.*arena_bytes=N"):
        Interpreter(chain(), allocator=allocator, limits=Limits(arena_bytes=511)).prepare()
    Interpreter(chain(), allocator=allocator, limits=Limits(arena_bytes=512)).prepare()


def test_a_bad_offline_plan_corrupts_results_as_on_a_chip():
    b = Builder()
    x, negated = b.input((4,)), b.tensor((4,))
    b.op("NEG", [x], [negated])
    b.op("ADD", [x, negated], [b.output((4,))])
    b.metadata("OfflineMemoryAllocation", np.array([1, 0, 3, 0, 0, 16], np.int32).tobytes())
    assert Interpreter(b.build(), allocator="dynamic").run([1] * 4)[0].tolist() == [0] * 4
    assert Interpreter(b.build()).run([1] * 4)[0].tolist() == [-2] * 4


@configurations
@pytest.mark.parametrize("workers", [None, 1, 3])
def test_run_batch_equals_a_loop(configuration, workers):
    interpreter = Interpreter(DIGITS, **configuration)
    distinct = np.array([inputs[0] for inputs in random_runs(interpreter, 40)])
    answers = np.array([interpreter.run(sample)[0] for sample in distinct])
    picks = np.random.default_rng(0).integers(40, size=1001)  # Several spans, also on native.
    samples, expected = distinct[picks], [answers[picks]]
    assert_all_equal(interpreter.run_batch(samples, workers=workers), expected)
    assert interpreter.run_batch(samples[:0], workers=workers)[0].shape == expected[0][:0].shape


def test_run_batch_keeps_a_stateful_model_in_order():
    totals = Interpreter(accumulator()).run_batch(np.ones((50, 1)), workers=2)
    assert totals[0].ravel().tolist() == list(range(1, 51))


def test_run_batch_refuses_uneven_stacks():
    with pytest.raises(InputError, match=r"same number of samples: \[2, 3\]"):
        Interpreter(adder()).run_batch(np.zeros((2, 1, 2)), np.zeros((3, 1, 2)))


@pytest.mark.parametrize("target", ["fallback", "native"])
def test_separate_interpreters_work_in_separate_threads(target):
    def outputs(seed):
        interpreter = Interpreter(DIGITS, target=target)
        return [interpreter.run(inputs)[0] for inputs in random_runs(interpreter, 200, seed)]

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(outputs, range(4)))
    assert np.array_equal(threaded, [outputs(seed) for seed in range(4)])


@pytest.mark.parametrize("target", ["fallback", "native"])
def test_threads_that_share_an_interpreter_get_their_own_results(target):
    interpreter = Interpreter(DIGITS, target=target)
    runs = random_runs(interpreter, 400)
    expected = [interpreter.run(run) for run in runs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert np.array_equal(list(pool.map(interpreter.run, runs)), expected)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": None},
        {"model": 3},
        {"target": 3},
        {"target": {"CONV_2D": 3}},
        {"planner": "compact"},
        {"operators": "CONV_2D"},
        {"arithmetic": ["tflm"]},
        {"inplace": "no"},
        {"limits": {"tensors": 1}},
        {"signature": 0},
        {"expected_runs": "many"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_a_usage_error(wrong):
    with pytest.raises(UsageError):
        Interpreter(**{"model": DIGITS} | wrong)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_goes_on_from_the_same_state(duplicate):
    first = Interpreter(accumulator(), allocator="dynamic")
    (run,) = random_runs(first, 1)
    start = first.run(run)
    second = duplicate(first)
    assert second.plan is None
    assert np.array_equal(second.run(run), first.run(run))
    assert not np.array_equal(second.run(run), start)
    assert np.array_equal(first.clone().run(run), start)


def test_repr_is_short():
    expected = f"<Interpreter of {DIGITS}: int8[1, 8, 8, 1] -> int8[1, 10]>"
    assert repr(Interpreter(DIGITS)) == expected
