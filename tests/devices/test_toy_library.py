"""A kernel library defined in this file alone, which memory, check and optimize must obey."""

from dataclasses import replace

import pytest

from microtwin import check_model, measure_memory, optimize_model
from microtwin.devices.abi import ARM_EABI
from microtwin.devices.build import Device, assemble
from microtwin.devices.defects import Defect, fused_activation
from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference.history import MEASURED_TFLM
from microtwin.schema import Op, UsageError
from support.builder import Builder

SIZE = 4096
"""The bytes of each tensor."""


def one_row(node):
    return [4 * node.output.shape[-1]]


def is_add(node, position, output):
    return node.name == "ADD" and node.input(position).shape == output.shape


TOY = Library(
    "toy",
    operators=(Op.ADD, Op.MUL),
    rules=({Op.MUL: {"init": (100,), "scratch": (one_row,)}},),
    defects=(
        Defect("toy-clamp", Op.ADD, "ignores its activation", "Unfuse it", when=fused_activation),
    ),
    aliasing=Aliasing(same_address=is_add),
)


def on(library):
    return Device(library.name, "", assemble(MEASURED_TFLM, ARM_EABI, library))


def model_of(operator, activation=0):
    b = Builder()
    data, output = b.input((16, 64)), b.output((16, 64))
    if operator == "RELU":
        b.op(operator, [data], [output])
    else:
        b.op(operator, [data, data], [output], fused_activation_function=activation)
    return b.build()


def test_memory_counts_its_allocations():
    toy, plain = (measure_memory(model_of("MUL"), d).arena for d in (on(TOY), "cortex-m4"))
    assert (toy.head - plain.head, toy.tail - plain.tail) == (256, 112 - 48)
    assert measure_memory(model_of("ADD"), on(TOY)).arena == measure_memory(model_of("ADD")).arena


def test_check_reports_its_defects():
    assert check_model(model_of("ADD"), on(TOY)).passed
    (blocker,) = check_model(model_of("ADD", activation=1), on(TOY)).blockers
    assert (blocker.defect, blocker.location.operator) == ("toy-clamp", 0)
    assert check_model(model_of("ADD", activation=1), "cortex-m4").passed


@pytest.mark.parametrize(
    ("operator", "head"),
    [("ADD", SIZE), ("MUL", 2 * SIZE + 256), ("RELU", SIZE)],
    ids=["declared safe", "not declared", "left to the reference kernels"],
)
def test_optimize_shares_only_what_is_declared_safe(operator, head):
    optimized = optimize_model(model_of(operator), inplace=True, device=on(TOY), time_limit=0)
    assert optimized.report.after.head == head
    assert check_model(optimized.data, on(TOY)).passed


def test_a_plan_that_shares_more_is_blocked():
    planned = optimize_model(model_of("MUL"), inplace=True, time_limit=0).data
    assert {blocker.cause for blocker in check_model(planned, on(TOY)).blockers} == {"plan"}
    trusting = replace(TOY, aliasing=Aliasing(same_address=lambda *operands: True))
    assert check_model(planned, on(trusting)).passed


def test_a_library_with_no_loop_order_refuses_overlap():
    with pytest.raises(UsageError, match="toy kernels"):
        optimize_model(model_of("ADD"), overlap=True, device=on(TOY))
