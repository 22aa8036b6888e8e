"""Overlap offsets against the wheel, whose loops are the ones that they must suit."""

from collections import Counter

import numpy as np
import pytest

from microtwin.devices.reference.access_order import _LOOPS, COPIES
from microtwin.interpreter import CONFIGURE, Interpreter, Trait
from microtwin.schema import Op, load_model
from microtwin.static_alloc import TensorKey
from microtwin.static_alloc.offline import OFFLINE_PLAN, encode_offline_plan
from microtwin.tools.check import check_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.generated import all_cases
from support.networks import edited
from support.peers import needs_tflm, run_tflm
from support.windows import draw_window

pytestmark = needs_tflm

WINDOWED = "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"


def bits(model, runs):
    return [[x.tobytes() for x in outputs] for outputs in run_tflm(model, runs).outputs]


def windowed(operator, seed):
    """In float32 with no activation, so that any overwritten input shows."""
    b = Builder(seed)
    window = draw_window(b, dilated="CONV" in operator)
    batches, depth = b.integer(1, 3), 4 * b.integer(1, 3)
    inputs, channels = [b.input((batches, *window.input, depth))], depth
    options = window.options | {"fused_activation_function": 0}
    if operator == "CONV_2D":
        channels = 2 * b.integer(1, 8)
        inputs.append(b.random_constant((channels, *window.taps, depth // b.choice(1, 1, 2))))
    elif operator == "DEPTHWISE_CONV_2D":
        channels = depth * options.setdefault("depth_multiplier", b.integer(1, 3))
        inputs.append(b.random_constant((1, *window.taps, channels)))
    else:
        options |= {"filter_height": window.taps[0], "filter_width": window.taps[1]}
    inputs += [b.random_constant((channels,))] if inputs[1:] else []
    b.op(operator, inputs, [b.output((batches, *window.output, channels))], **options)
    return b.build(), [b.sample()]


def with_distance(model, distance):
    """The output starts `distance` bytes below the input."""
    loaded = load_model(model)
    (source,), (result,) = loaded.main.inputs, loaded.main.outputs
    offsets = {TensorKey(0, source): distance, TensorKey(0, result): 0}
    return edited(model, lambda b: b.metadata(OFFLINE_PLAN, encode_offline_plan(loaded, offsets)))


@pytest.mark.parametrize("operator", WINDOWED)
@pytest.mark.parametrize("seed", range(20))
def test_the_validator_agrees_with_the_wheel_to_the_element(operator, seed):
    model, runs = windowed(operator, seed)
    expected, size = bits(model, runs), Interpreter(model).outputs[0].nbytes
    unsafe, safe = -4, size
    while safe - unsafe > 4:
        middle = (safe + unsafe) // 8 * 4
        passed = check_model(with_distance(model, middle)).passed
        safe, unsafe = (middle, unsafe) if passed else (safe, middle)
    assert bits(with_distance(model, safe), runs) == expected
    result = optimize_model(model, overlap=True, device="cortex-m4")
    assert bits(result.data, runs) == expected
    assert result.report.after.head < max(size, safe + runs[0][0].nbytes) + 32


def test_one_element_closer_goes_wrong_on_the_wheel_and_is_reported():
    b = Builder()
    inputs = [b.input((1, 6, 6, 4)), b.random_constant((4, 3, 3, 4)), b.random_constant((4,))]
    b.op("CONV_2D", inputs, [b.output((1, 6, 6, 4))], stride_h=1, stride_w=1)
    model, runs, lead = b.build(), [b.sample()], 4 * (7 * 4 + 3)
    assert check_model(with_distance(model, lead)).passed
    assert bits(with_distance(model, lead), runs) == bits(model, runs)
    (blocker,) = check_model(with_distance(model, lead - 4)).blockers
    assert (blocker.cause, blocker.location.operator) == ("plan", 0)
    assert bits(with_distance(model, lead - 4), runs) != bits(model, runs)


def test_every_other_operator_that_may_overlap():
    elementwise = (
        op for op, entry in CONFIGURE.items() if Trait.ELEMENTWISE in entry.traits and entry.types
    )
    known, tried = {*_LOOPS, *COPIES, *elementwise, Op.EXPAND_DIMS}, Counter()
    for case in sorted(all_cases(), key=lambda case: case.seed):
        model, runs, _ = case.build()
        interpreter = Interpreter(model, target="fallback")
        opcodes = {op.opcode for op in interpreter.model.main.operators} & known
        passable = all(tensor.dtype != np.uint16 for tensor in interpreter.outputs)
        if any(tried[opcode] < 8 for opcode in opcodes) and passable and not interpreter.findings:
            result = optimize_model(model, overlap=True, device="cortex-m4", time_limit=0)
            if result.report.after.head < result.report.before.head:
                assert bits(result.data, runs) == bits(model, runs), case.id
                tried.update(opcodes)
    assert not {Op(opcode).name for opcode in known - set(tried)}
